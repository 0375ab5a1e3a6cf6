"""The part of the report that says what a model would do, against counts from the out-of-fold predictions."""

import base64
import html
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import dmlx
from dmlx.evaluation.gains import gains_of
from dmlx.explanations.drivers import drivers_of
from dmlx.pipeline import traits
from dmlx.plots.palette import COLOURS
from dmlx.report.text import as_share
from dmlx.report.usefulness import ModelTraits, Usefulness

FEATURES = ["rises", "falls", "peaks", "<b>kind</b>", "noise"]
GAINS = {"true_positive": 9, "false_positive": -1}
TUNED = {"type": "TunedThresholdClassifierCV", "cv": 2, "scoring": GAINS, "estimator": {"type": "LogisticRegression"}}


def rows_of(n_rows=3000):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.standard_normal((n_rows, 4)), columns=["rises", "falls", "peaks", "noise"])
    rows["<b>kind</b>"] = rng.choice(["<i>good", "plain", "bad"], n_rows)
    effect = rows["<b>kind</b>"].map({"<i>good": 1.0, "plain": 0, "bad": -1})
    rows["amount"] = 2 * rows["rises"] - rows["falls"] - rows["peaks"].abs() + effect + rng.standard_normal(n_rows)
    return rows.assign(answer=np.where(rows["amount"] > 1.5, "buys", "leaves"), weight=rng.integers(1, 4, n_rows))


def run_of(folder, models, **options):
    rows_of().to_parquet(folder / "rows.parquet")
    data = {"path": folder / "rows.parquet", "target": "answer", "pos_label": "buys", "features": FEATURES}
    evaluate = {"cv": 2, "n_resamples": 50, "metrics": ["roc_auc"], "predictions": {"keep": ["answer"]}}
    return dmlx.run({"data": data, "models": models, "evaluate": evaluate}, folder / "run", **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    models = {"tuned": TUNED, "boosting": {"type": "GradientBoostingClassifier", "n_estimators": 60, "max_depth": 2}}
    models["neighbours"] = {"type": "KNeighborsClassifier", "n_neighbors": 1}
    return run_of(tmp_path_factory.mktemp("usefulness"), models)


def page_of(run):
    with open(f"{run.folder}/report.html", encoding="utf-8") as file:
        return file.read()


def captured(predictions, score, target, weight, top):
    """Return the share of the weighted target in the top rows of each fold."""
    total = 0
    for _, fold in predictions.assign(score=score, target=target, weight=weight).groupby("fold"):
        fold = fold.sort_values("score", ascending=False)
        total += (fold["target"] * fold["weight"])[fold["weight"].cumsum() <= top * fold["weight"].sum()].sum()
    return total / (target * weight).sum()


@pytest.mark.parametrize("weighted", [False, True])
def test_the_gains_curve_is_that_of_the_out_of_fold_predictions(weighted):
    rows = rows_of().assign(amount=lambda rows: np.exp(rows["amount"] / 3))
    options = {"cv": 2, "n_resamples": 0, "sample_weight": "weight" if weighted else None}
    for model, target in [(dmlx.LogisticRegression(), "answer"), (dmlx.LinearRegression(), "amount")]:
        columns = [*FEATURES, target, *["weight"] * weighted]
        result = dmlx.cross_validate(model, rows[columns], target, **options)
        predictions = result.predictions
        is_class = target == "answer"
        score = predictions.iloc[:, -1]
        truth = rows[target] == "leaves" if is_class else rows[target]
        for top, share in gains_of(result)["captured"].items():
            weight = rows["weight"] if weighted else pd.Series(1, rows.index)
            assert share == pytest.approx(captured(predictions, score, truth, weight, top), abs=0.005)


def test_a_target_of_both_signs_has_errors_and_means_but_no_shares():
    rows = rows_of()[[*FEATURES, "amount"]]
    result = dmlx.cross_validate(dmlx.LinearRegression(), rows, "amount", cv=2, n_resamples=0)
    usefulness = Usefulness("linear", "amount", result, ModelTraits())
    errors = (result.predictions["prediction"] - rows["amount"]).abs().quantile([0.5, 0.9])
    assert list(usefulness.as_data()["absolute_error"].values()) == pytest.approx(list(errors), rel=0.03)
    assert usefulness.gains["captured"].isna().all()
    assert usefulness.conclusions()[1].headline.startswith("The top 10 % of rows average about 3.")


@pytest.mark.slow
def test_the_outcomes_and_the_gain_are_those_of_the_out_of_fold_predictions(run):
    for name, model in run.metrics["models"].items():
        predictions = run.predictions(name).to_pandas()
        flagged = predictions["prediction"] == "buys"
        caught = (flagged & (predictions["answer"] == "buys")).sum()
        figures = model["threshold"]
        assert (figures["class"], figures["flagged"], figures["true_positives"]) == ("buys", flagged.sum(), caught)
        if name == "tuned":
            assert figures["gain"]["this_threshold"] == 9 * caught - (flagged.sum() - caught)
            assert figures["gain"]["this_threshold"] > figures["gain"]["default_threshold"]
            assert figures["threshold"] == run.load_model(name).threshold_
        else:
            assert (figures["threshold"], figures["gain"]) == (0.5, None)


@pytest.mark.slow
def test_the_page_says_what_metrics_json_does_and_folds_the_details(run):
    page = page_of(run)
    paragraphs = [" ".join(parts) for parts in re.findall(r"<h3>(.*)</h3>\s*<p>(.*)</p>", page)]
    in_use = run.metrics["in_use"]
    assert list(map(html.unescape, paragraphs)) == [text for texts in in_use.values() for text in texts]
    assert re.match(r"The top 10 % of rows hold \d\d % of the positives", paragraphs[0])
    assert "neighbours" not in in_use and "drivers" not in run.metrics["models"]["neighbours"]
    assert "&lt;i&gt;good" in page and "<i>" not in page and "<b>kind" not in page
    assert page.count("<details>") == 4


@pytest.mark.slow
def test_a_model_has_one_colour_on_every_chart(run):
    def colours_in(part):
        charts = [base64.b64decode(code).decode() for code in re.findall(r'base64,([^"]+)', part)]
        return [{colour for colour in COLOURS if colour in chart} for chart in charts]

    page = page_of(run)
    assert colours_in(page.partition("<nav>")[0])[0] == set(COLOURS[:3])
    for name, colour in zip(run.metrics["models"], COLOURS, strict=False):
        details = page.partition(f"Details of {name}</h2>")[2].partition("</details>")[0]
        assert set().union(*colours_in(details)) == {colour}


@pytest.mark.slow
def test_a_failure_to_find_drivers_does_not_fail_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(traits, "drivers_of", lambda *arguments: 1 / 0)
    result = run_of(tmp_path, {"linear": {"type": "LogisticRegression"}})
    assert len(result.metrics["in_use"]["linear"]) == 2
    assert "drivers could not be found" in (tmp_path / "run" / "run.log").read_text()


@pytest.mark.slow
def test_drivers_have_their_order_and_direction():
    rows = rows_of()
    model = dmlx.GradientBoostingRegressor(60).fit(rows[FEATURES], rows["amount"])
    drivers = {driver.column: driver for driver in drivers_of(model, dmlx.as_table(rows)).columns}
    assert next(iter(drivers)) == "rises" and drivers["noise"].share < 0.05
    assert [drivers[name].direction for name in FEATURES[:4]] == ["up", "down", "varies", None]
    assert drivers["falls"][3:] == ("lower values", "higher values") and drivers["<b>kind</b>"][3:] == (
        "<i>good",
        "bad",
    )
    low, high = map(float, drivers["peaks"].raised_by.split(" to "))
    assert low < 0 < high


@pytest.mark.slow
def test_drivers_name_times_missing_values_and_words():
    rng = np.random.default_rng(0)
    day, gap, word = rng.integers(0, [[300], [2], [2]], (3, 1000))
    rows = pd.DataFrame({"day": np.datetime64("2020-01-01") + day, "size": np.where(gap, np.nan, rng.random(1000))})
    rows["note"] = [
        f"order {row} of the shop was {['poor', 'great'][is_good]} today" for row, is_good in enumerate(word)
    ]
    model = dmlx.GradientBoostingRegressor(50, text_features=["note"]).fit(rows, day / 100 + gap + word)
    raised_by = {driver.column: driver.raised_by for driver in drivers_of(model, dmlx.as_table(rows)).columns}
    assert raised_by["day"] == "later values" and raised_by["size"].startswith("missing")
    assert raised_by["note"] == 'text with "great"'


@pytest.mark.slow
def test_a_long_sorted_table_is_sampled_throughout_and_the_forest_keeps_its_trees(tune):
    tune(max_block_rows=64)
    rows = rows_of().sort_values("rises", ignore_index=True)
    model = dmlx.RandomForestRegressor(120, min_samples_leaf=1).fit(rows[FEATURES], rows["amount"])
    strongest = drivers_of(model, dmlx.as_table(rows)).columns[0]
    assert (strongest.column, strongest.direction, len(model.trees_)) == ("rises", "up", 120)


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0 %"), (0.00004, "0.004 %"), (0.042, "4.2 %"), (0.404, "40 %"), (0.9996, "99.96 %")]
)
def test_a_share_is_never_rounded_to_none_or_all(share, text):
    assert as_share(share) == text


# Linear RGB as it is seen without, and with, each kind of colour blindness (Machado, Oliveira and Fernandes, 2009).
VISION = [
    np.eye(3),
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
]
TO_XYZ = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])  # scaled so that white is 1


@pytest.mark.parametrize("vision", VISION)
def test_twelve_colours_stay_apart_for_colour_blind_readers(vision):
    linear = (np.array([list(bytes.fromhex(colour[1:])) for colour in COLOURS]) / 255) ** 2.2
    x, y, z = np.cbrt(TO_XYZ @ np.clip(vision @ linear.T, 0, 1))
    lab = np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])
    assert len(lab) == 12 and min(np.linalg.norm(one - other) for one, other in combinations(lab, 2)) > 14

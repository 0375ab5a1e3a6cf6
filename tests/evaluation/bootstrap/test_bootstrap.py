import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn import metrics as peer

import dmlx
from dmlx import stats
from tests.helpers import write_parts


def frame_of(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    x, y = np.round(rng.exponential(size=n_rows), 1), rng.standard_normal(n_rows)
    columns = {
        "x": np.where(rng.random(n_rows) < 0.1, np.nan, x),
        "y": 1e6 + x + y,
        "score": np.round(1 / (1 + np.exp(-y)), 1).clip(0.1, 0.9),
        "flag": y + rng.standard_normal(n_rows) > 0,
        "guess": y > 0,
        "w": rng.choice([0, 0.5, 2], n_rows),
        "kind": rng.choice(["a", "b", "c"], n_rows),
        "said": rng.choice(["a", "b", "c"], n_rows),
        "site": rng.integers(0, 2, n_rows),
        "cluster": rng.integers(0, 25, n_rows),
    }
    return pd.DataFrame(columns).assign(near=lambda f: 1e6 + x)


def weighted(metric, *columns, **options):
    return lambda f: metric(*(f[name] for name in columns), sample_weight=f["w"], **options)


BUILT_IN = [
    (stats.mean("x"), lambda f: f["x"].mean()),
    (stats.mean("y", sample_weight="w"), lambda f: np.average(f["y"], weights=f["w"])),
    (stats.sum("x"), lambda f: f["x"].sum()),
    (stats.variance("y"), lambda f: f["y"].var()),
    (stats.std("x", ddof=0), lambda f: f["x"].std(ddof=0)),
    (stats.median("x"), lambda f: f["x"].median()),
    (stats.quantile("y", [1, 0, 0.33]), lambda f: f["y"].quantile([0, 0.33, 1])),
    (stats.ratio("x", "score"), lambda f: f["x"].sum() / f["score"][f["x"].notna()].sum()),
    (stats.correlation("x", "y"), lambda f: f["x"].corr(f["y"])),
    (stats.difference_of_means("x", "flag"), lambda f: f["x"][f["flag"]].mean() - f["x"][~f["flag"]].mean()),
    (stats.difference_of_means("x", "kind", "a", "c"), lambda f: f.groupby("kind")["x"].mean() @ [1, 0, -1]),
    *(
        (stats.metric(name, *columns, sample_weight="w"), weighted(metric, *columns, **options))
        for name, metric, columns, options in [
            ("roc_auc", peer.roc_auc_score, ("flag", "score"), {}),
            ("average_precision", peer.average_precision_score, ("flag", "score"), {}),
            ("brier_score", peer.brier_score_loss, ("flag", "score"), {}),
            ("precision", peer.precision_score, ("flag", "guess"), {}),
            ("f1_macro", peer.f1_score, ("kind", "said"), {"average": "macro"}),
            ("mcc", peer.matthews_corrcoef, ("kind", "said"), {}),
            ("r2", peer.r2_score, ("y", "near"), {}),
        ]
    ),
]


@pytest.mark.parametrize(
    "design", [{}, {"by": "site", "stratify": "kind"}, {"by": "site", "groups": "cluster"}], ids=str
)
@pytest.mark.parametrize(("statistic", "by_hand"), BUILT_IN, ids=[statistic.name for statistic, _ in BUILT_IN])
def test_a_built_in_statistic_equals_its_definition_on_real_resamples(statistic, by_hand, design):
    ours, plain = (dmlx.bootstrap(frame_of(300), s, n_resamples=6, **design) for s in (statistic, by_hand))
    assert_allclose(ours.estimate, plain.estimate, rtol=1e-8)
    assert_allclose(ours.distribution, plain.distribution, rtol=1e-8)


@given(st.lists(st.sampled_from([-1.5, 0.0, 2.0, 7.0, np.nan]), min_size=1, max_size=12), st.floats(0, 1))
@pytest.mark.filterwarnings("ignore:.*undefined")
def test_quantiles_of_tiny_tables_are_exact(values, share):
    frame = pd.DataFrame({"x": values})
    ours, plain = (
        dmlx.bootstrap(frame, s, n_resamples=5) for s in (stats.quantile("x", share), lambda f: f["x"].quantile(share))
    )
    assert_allclose(ours.distribution, plain.distribution, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"by": "site", "stratify": "kind"}, {"groups": "cluster"}], ids=str)
def test_many_blocks_give_one_answer_on_any_cluster_and_files(design, cluster, tmp_path):
    rows = pa.table(frame_of(140_000)[["x", "site", "kind", "cluster"]])
    folder, options = write_parts(rows, tmp_path / "parts", 7), {"n_resamples": 4, **design}
    for statistic, by_hand in (BUILT_IN[0], BUILT_IN[5]):
        spread = dmlx.bootstrap(folder, statistic, **options)
        with dask.config.set(scheduler="synchronous"):
            assert_frame_equal(dmlx.bootstrap(rows, statistic, **options).summary, spread.summary, check_exact=True)
        assert_allclose(spread.distribution, dmlx.bootstrap(folder, by_hand, **options).distribution)


def test_resamples_keep_sizes_strata_and_whole_clusters():
    frame = frame_of(10_000).assign(n=np.arange(10_000))
    shape = dmlx.bootstrap(frame, lambda f: [len(f), f["n"].nunique() / len(f)], n_resamples=20).distribution
    assert (shape.iloc[:, 0] == 10_000).all()
    assert shape.iloc[:, 1].mean() == pytest.approx(1 - np.exp(-1), abs=0.003)

    sizes = dmlx.bootstrap(frame, lambda f: f["kind"].value_counts(), stratify="kind", n_resamples=5)
    assert (sizes.distribution == frame["kind"].value_counts()[sizes.distribution.columns]).all(axis=None)

    whole = frame["cluster"].value_counts()
    times = dmlx.bootstrap(
        frame, lambda f: (f["cluster"].value_counts() / whole).fillna(0), groups="cluster", n_resamples=9
    )
    assert (times.distribution % 1 == 0).all(axis=None)
    assert (times.distribution.sum(axis=1) == 25).all()


def test_a_ranking_metric_is_a_mean_over_resampled_queries():
    frame = frame_of(600)
    queries = {query: peer.ndcg_score([rows["flag"]], [rows["score"]], k=5) for query, rows in frame.groupby("cluster")}
    ours = dmlx.bootstrap(frame, stats.metric("ndcg@5", "flag", "score"), groups="cluster", n_resamples=9)
    by_query = pd.DataFrame(queries.items(), columns=["cluster", "ndcg"])
    plain = dmlx.bootstrap(by_query, stats.mean("ndcg"), groups="cluster", n_resamples=9)
    assert_allclose([ours.estimate, *ours.distribution], [plain.estimate, *plain.distribution])


def test_pooled_groups_keep_the_standard_error(tune):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat(np.arange(4000), 5), "x": np.repeat(rng.standard_normal(4000), 5)})
    tune(max_listed_groups=512)
    found = dmlx.bootstrap(frame, stats.mean("x"), groups="id")
    assert found.summary["n"].item() <= 512
    assert found.standard_error == pytest.approx(4000**-0.5, rel=0.12)
    with pytest.raises(dmlx.DmlxError, match="Aggregate them"):
        dmlx.bootstrap(frame, stats.sum("x"), groups="id")


@pytest.mark.parametrize("method", ["percentile", "basic", "BCa"])
def test_the_law_schools(reference_data, method):
    frame = pd.read_parquet(reference_data / "law_school" / "law_school.parquet")
    statistic = stats.correlation("LSAT", "GPA")
    few = dmlx.bootstrap(frame, statistic, n_resamples=3200)
    assert (few.estimate, few.standard_error) == (pytest.approx(0.7763745), pytest.approx(0.134, abs=0.006))
    ours = dmlx.bootstrap(frame, statistic, n_resamples=50_000, method=method)
    theirs = scipy.stats.bootstrap(
        (frame["LSAT"], frame["GPA"]),
        lambda x, y, axis: scipy.stats.pearsonr(x, y, axis=axis).statistic,
        paired=True,
        n_resamples=50_000,
        method=method,
        rng=0,
    )
    assert_allclose(ours.confidence_interval, theirs.confidence_interval, atol=0.015)


@pytest.mark.parametrize(("n_rows", "level"), [(40, 0.9), (600, 0.95)], ids=["each row left out", "slots left out"])
def test_bca_equals_scipys_on_the_same_resamples(n_rows, level):
    values = np.random.default_rng(1).lognormal(size=n_rows)
    ours = dmlx.bootstrap(values, stats.mean("x0"), method="BCa", confidence_level=level, n_resamples=4000)
    given = scipy.stats.bootstrap((values,), np.mean, n_resamples=2, method="percentile")
    given.bootstrap_distribution = ours.distribution
    theirs = scipy.stats.bootstrap((values,), np.mean, n_resamples=0, bootstrap_result=given, confidence_level=level)
    assert_allclose(ours.confidence_interval, theirs.confidence_interval, rtol=1e-9 if n_rows < 128 else 0.005)
    assert ours.bias == pytest.approx(ours.distribution.mean() - values.mean())


def test_by_names_every_group_and_admits_what_it_cannot_know():
    frame = pd.DataFrame({"shop": ["a"] * 20 + [None] * 20 + ["b"], "sold": [True, False] * 10 + [False] * 21})
    summary = dmlx.bootstrap(frame, stats.mean("sold"), by="shop", method="BCa").summary
    assert summary["n"].tolist() == [20, 1, 20]
    assert summary.index[:2].tolist() == ["a", "b"] and pd.isna(summary.index[2])
    assert np.isnan(summary.loc["b", "standard_error"])
    wilson = scipy.stats.binomtest(0, 20).proportion_ci(method="wilson")
    assert summary.iloc[2][["low", "high"]].tolist() == pytest.approx(wilson)


def test_undefined_resamples_are_counted_and_reported():
    frame = pd.DataFrame({"x": [0.1, 0.1, 0.1, 0.7], "y": [1.0, 2, 3, 4]})
    with pytest.warns(RuntimeWarning, match=r"undefined in \d+ of 1,000"):
        found = dmlx.bootstrap(frame, stats.correlation("x", "y"))
    assert found.n_undefined == np.isnan(found.distribution).sum()
    assert found.n_undefined == pytest.approx(1000 * (0.75**4 + 0.25**4), abs=45)
    assert np.isfinite(found.confidence_interval).all()


def test_the_seed_chooses_the_resamples():
    first, again, other = (dmlx.bootstrap(frame_of(50)["y"], stats.mean("y"), random_state=s).bias for s in (0, 0, 1))
    assert first == again != other


def test_coefficients_equal_least_squares_on_real_resamples():
    frame = frame_of(200)[["near", "score", "y"]] - [1e6, 0, 1e6]
    ours = dmlx.bootstrap(frame, stats.coefficients(dmlx.LinearRegression(), "y"), n_resamples=8)
    plain = dmlx.bootstrap(
        frame, lambda f: np.linalg.lstsq(np.c_[np.ones(200), f.iloc[:, :2]], f["y"])[0], n_resamples=8
    )
    assert ours.estimate.index.tolist() == ["(intercept)", "near", "score"]
    assert_allclose(ours.distribution, plain.distribution, atol=1e-5)


@pytest.mark.parametrize(
    ("statistic", "by", "n_charts"),
    [(stats.mean("y"), (), 1), (stats.mean("y"), ["kind", "flag"], 1), (stats.quantile("y", [0.1, 0.9]), "kind", 2)],
)
def test_results_plot_and_display(statistic, by, n_charts):
    found = dmlx.bootstrap(frame_of(200), statistic, by=by, n_resamples=50)
    assert len(found.plot().axes) == n_charts
    assert "95 % percentile" in repr(found) and "standard_error" in found._repr_html_()


def test_tables_past_a_limit_are_refused_with_the_way_out(tune):
    tune(max_function_cells=100)
    with pytest.raises(dmlx.DmlxError, match=r"Select only the columns.*dmlx\.stats"):
        dmlx.bootstrap(frame_of(50), len)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: stats.mean("kinds"), {}, "Did you mean 'kind'"),
        (lambda: stats.median("kind"), {}, "must hold numbers"),
        (lambda: stats.mean("huge"), {}, "'huge' is infinite in row 0"),
        (lambda: stats.mean, {}, "statistic must be like"),
        (lambda: lambda f: "text", {}, "must give a number"),
        (lambda: stats.quantile("x", 50), {}, "q must be"),
        (lambda: stats.metric("auc", "flag", "score"), {}, "Unknown metric"),
        (lambda: stats.metric("map", "flag", "score"), {}, "scored by query"),
        (lambda: stats.difference_of_means("x", "kind"), {}, "has 3 values"),
        (lambda: stats.difference_of_means("x", "kind", "a", "z"), {}, "never 'z'"),
        (lambda: stats.coefficients(dmlx.DecisionTreeRegressor(), "y"), {}, "has no coefficients"),
        (lambda: stats.mean("y"), {"method": "normal"}, "method must be"),
        (lambda: stats.mean("y"), {"n_resamples": 1}, "n_resamples"),
        (lambda: stats.mean("y"), {"confidence_level": 95}, "confidence_level"),
        (lambda: stats.mean("y"), {"groups": "x"}, "'x' is missing"),
        (lambda: stats.mean("y"), {"groups": "cluster", "stratify": "kind"}, "more than one stratum"),
        (lambda: stats.mean("y"), {"by": ["y", "near", "cluster"]}, "more than 10,000 groups"),
    ],
)
def test_bad_input_is_named(make, options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.bootstrap(frame_of(100).assign(huge=np.inf), make(), **options)

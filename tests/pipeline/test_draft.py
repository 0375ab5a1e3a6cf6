import re
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dmlx
from dmlx.errors import DmlxError
from dmlx.metrics.measure import positive_class
from dmlx.pipeline.advice.draft import draft
from dmlx.pipeline.advice.draft_text import draft_text
from dmlx.pipeline.checks import review
from dmlx.pipeline.file import Document
from dmlx.pipeline.preparation import prepare
from dmlx.pipeline.schema import PipelineSpec

N = 200
NOISE = np.random.default_rng(0).standard_normal(N)
AWKWARD = ["", "null", "No", "007", "1e3", "2020-01-01", "a: b", "a #b", "- a", "<<", "=", "*a", " a ", "it's", '"\\']
NAMES = st.text(max_size=8).filter(lambda name: "\0" not in name) | st.sampled_from(
    [*AWKWARD, "a\n", "true\n", "\x85\u2028\ufeff", "é" * 1100]
)


def drafted(target, task=None, **columns):
    return draft(dmlx.as_table(pa.table({"x": NOISE[: len(target)], "y": target} | columns)), "y", task)


def spec_of(found, name="name", path="path"):
    return PipelineSpec.model_validate(Document.read("p", draft_text(found, name, path).encode()).values)


@settings(max_examples=30)
@given(st.lists(NAMES, min_size=5, max_size=5, unique=True))
@example(AWKWARD[:5])
@example(AWKWARD[5:10])
@example(AWKWARD[10:])
@example(["a", "b", "é" * 1100, "c", "d"])
@pytest.mark.slow
def test_any_name_or_label_reads_back(names):
    target, row, text, rare, common = names
    columns = {target: [rare, common, common, common] * (N // 4), row: np.arange(N), text: NOISE.round().astype(str)}
    found = draft(dmlx.as_table(pa.table(columns | {"the feature": NOISE})), target, "classification")
    spec = spec_of(found, f"name{rare}", f"path{common}")
    assert (spec.name, spec.data.path) == (f"name{rare}", [f"path{common}"])
    assert (spec.data.target, spec.data.pos_label, spec.data.drop) == (target, rare, [row])
    assert spec.data.derive == found.derives


@pytest.mark.parametrize(
    ("values", "task", "expected", "pos_label"),
    [
        ([True, True, False, True], None, "classification", False),
        ([0, 1], None, "classification", 1),
        ([1.0, 2.0, 2.0, None], None, "classification", 1.0),
        (["1", "2", "2", "2"], None, "classification", "1"),
        ([3, 4, 5, 6], None, "classification", None),
        ([3, 4, 5, 6], "regression", "regression", None),
        ([0.5, 1.5], None, "regression", None),
        (list(range(25)), None, "regression", None),
        (list(range(25)), "classification", "classification", None),
        ([f"{n}.5" for n in range(25)], None, "regression", None),
    ],
)
def test_the_task_and_the_positive_class_follow_the_target(values, task, expected, pos_label):
    found = drafted(values * (N // len(values)), task)
    assert (found.task, repr(spec_of(found).data.pos_label)) == (expected, repr(pos_label))


@pytest.mark.parametrize("gap", [None, np.nan, np.inf, "?"])
def test_rows_without_a_target_are_filtered_out(gap):
    values = NOISE[::-1].astype(str if gap == "?" else float).tolist()
    found = drafted([gap, gap, *values[2:]])
    table = dmlx.as_table(pa.table({"y": [gap, *values]}))
    assert (found.n_unlabelled, len(table.filter(spec_of(found).data.filter))) == (2, N)


def test_a_derive_reads_the_rows_without_a_target_too():
    prices = ["N/A", *NOISE[:0:-1].round(2).astype(str)]
    found = drafted([None, 1, 0, 1] * 50, price=prices)
    derived = dmlx.as_table(pa.table({"price": prices})).assign(**found.derives).to_arrow()
    assert derived["price"].to_pylist() == [None, *map(float, prices[1:])]


def test_the_folds_and_the_models_suit_the_table():
    assert drafted(["a", "b"] * 20 + ["c"] * 3).cv == 3
    assert spec_of(drafted(["a", "b"] * 20 + ["c"])).evaluate.cv == {"type": "KFold", "n_splits": 5}
    assert list(drafted(["a", "b"] * 20, z=[np.inf, 1.0, 2.0, 3.0, 4.0] * 8).models) == ["forest", "boosting"]
    assert list(drafted([f"c{n}" for n in range(25)] * 8).models) == ["linear", "forest"]


def test_the_task_follows_all_the_rows(tune):
    tune(survey_sample_rows=1000)
    target = np.append(np.arange(50_000) % 3, 0.5)
    table = dmlx.as_table(pa.table({"x": np.arange(len(target)) % 7, "y": target}))
    assert draft(table, "y").task == "regression"


def test_numbers_that_cannot_be_cast_stay_only_if_they_repeat():
    found = drafted(["a", "b"] * 100, share=[*map(str, range(1, 25)), "<1"] * 8, X=NOISE.astype(str))
    assert (found.derives, spec_of(found).data.drop, found.features) == ({}, ["X"], ["x", "share"])
    assert "'share' stays as it is" in draft_text(found, "name", "path")


def prepared(found, table, folder, uncommented=None):
    """The draft as a checked run, with one commented line made live in place of any that has the same key."""
    pq.write_table(table, folder / "rows.parquet")
    lines = draft_text(found, "name", "rows.parquet").splitlines()
    if uncommented:
        (line,) = (line for line in lines if re.match(rf" *# {uncommented}", line))
        live = line.replace("# ", "", 1)
        lines = [live if own == line else own for own in lines if not own.startswith(live.partition(":")[0] + ":")]
    text = "\n".join(lines)
    (folder / "p.yaml").write_text(text.replace("# derive:", "derive:") if uncommented else text)
    review(run := prepare(folder / "p.yaml"))
    return run


def test_ambiguous_dates_are_named_and_both_readings_are_offered(tmp_path):
    table = pa.table(
        {"x": NOISE, "y": [0, 1] * 100, "sold": ["03/04/2021", "05/06/2021", "07/08/2021"] * 66 + [""] * 2}
    )
    found = draft(dmlx.as_table(table), "y")
    (concern,) = found.tolerated
    assert (concern.column, "ambiguous" in concern.reason, found.derives) == ("sold", True, {})
    for order, expected in (("day", date(2021, 4, 3)), ("month", date(2021, 3, 4))):
        run = prepared(found, table, tmp_path, f"sold: .* # {order} first")
        assert run.table.to_arrow()["sold"][0].as_py() == expected


def test_the_offered_lines_work_as_they_are(tmp_path):
    days = np.datetime64("2020-01-01") + np.arange(N)
    columns = {"birth_date": days[::-1] - 9000, "sold": days.astype(str), "user_id": np.arange(N) // 8}
    table = pa.table(columns | {"y": [0, 1] * 100})
    found = draft(dmlx.as_table(table), "y")
    assert found.features == list(columns)
    assert repr(prepared(found, table, tmp_path, "cv: ").cv) == repr(dmlx.TimeSeriesSplit(5, column="sold"))
    assert prepared(found, table, tmp_path, "groups: ").models["linear"].inputs.groups == "user_id"
    assert prepared(found, table, tmp_path, "categorical: ").file.spec.data.categorical == ["user_id"]
    assert drafted([0, 1] * 100, year_built=1900 + np.arange(N) % 50).offers.made == []


@pytest.mark.slow
def test_an_id_of_many_levels_that_repeat_stays_for_every_model(tmp_path):
    rng = np.random.default_rng(0)
    users = np.tile(np.arange(66_000), 2).astype(str)
    table = pa.table({"user_id": users, "x": rng.random(len(users)), "y": rng.random(len(users)) < 0.3})
    found = draft(dmlx.as_table(table), "y")
    run = prepared(found, table, tmp_path)
    assert (run.features, list(run.models)) == (["user_id", "x"], ["linear", "forest", "boosting"])
    assert run.models["forest"].model.fit(table.slice(0, 50), "y").input_columns == ["user_id", "x"]
    assert found.survey.concerns == []


@pytest.mark.parametrize("labels", [[b"no", b"yes"], [Decimal(0), Decimal(1)], [2**63, 2**63 + 1]])
def test_the_positive_class_of_any_type_is_found_again(tmp_path, labels):
    target = pa.array([labels[0], *labels] * 60, pa.uint64() if isinstance(labels[0], int) else None)
    table = pa.table({"x": NOISE[:180], "y": target})
    run = prepared(draft(dmlx.as_table(table), "y"), table, tmp_path)
    assert positive_class(target.unique(), run.file.spec.data.pos_label) == 1


def test_credentials_stay_out_of_the_file():
    text = draft_text(drafted([0, 1] * 100), "name", "s3://KEY:hunter2hunter2@bucket/rows")
    assert "hunter2" not in text
    assert "path: 's3://bucket/rows'" in text
    assert "credentials were left out" in text


@pytest.mark.parametrize(
    ("values", "task", "words"),
    [
        (["a"] * 50, None, "at least two classes"),
        (["a", "b", None] * 4, None, "needs 10 rows with a value of 'y', not 8"),
        (["a", "b"] * 20, "regression", "no number"),
        ([*NOISE[1:].astype(str), "1.2.3"], None, "but also '1.2.3'"),
        (NOISE, "classification", "continuous"),
        (np.arange(50).astype("datetime64[D]"), None, "Choose one of text"),
        (NOISE > 0, None, "No column is left to predict 'y' from.\n.*'x': It gives the target away"),
    ],
)
def test_a_hopeless_target_is_refused(values, task, words):
    with pytest.raises(DmlxError, match=words):
        drafted(values, task)

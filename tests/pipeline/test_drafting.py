import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dmlx
from dmlx.errors import DmlxError
from dmlx.pipeline.document import Document
from dmlx.pipeline.draft_text import draft_text
from dmlx.pipeline.drafting import draft
from dmlx.pipeline.schema import Pipeline

N = 200
NOISE = np.random.default_rng(0).standard_normal(N)
AWKWARD = ["", "null", "No", "007", "1e3", "2020-01-01", "a: b", "a #b", "- a", "<<", "=", "*a", " a ", "it's", '"\\']
NAMES = st.text(max_size=8) | st.sampled_from([*AWKWARD, "a\n", "true\n", "\x85\u2028\ufeff", "é" * 1100])


def drafted(target, task=None, **columns):
    return draft(dmlx.as_table(pa.table({"x": NOISE[: len(target)], "y": target} | columns)), "y", task)


def spec_of(found, name="name", path="path"):
    return Pipeline.model_validate(Document.read("p", draft_text(found, name, path).encode()).values)


@settings(max_examples=30)
@given(st.lists(NAMES, min_size=5, max_size=5, unique=True))
@example(AWKWARD[:5])
@example(AWKWARD[5:10])
@example(AWKWARD[10:])
@example(["a", "b", "é" * 1100, "c", "d"])
def test_any_name_or_label_reads_back(names):
    target, row, text, rare, common = names
    columns = {target: [rare, common, common, common] * (N // 4), row: np.arange(N), text: NOISE.round().astype(str)}
    found = draft(dmlx.as_table(pa.table(columns | {"the feature": NOISE})), target, "classification")
    spec = spec_of(found, f"name{rare}", f"path{common}")
    assert (spec.name, spec.data.path) == (f"name{rare}", [f"path{common}"])
    assert (spec.data.target, spec.data.pos_label, spec.data.drop) == (target, rare, [row])
    assert spec.data.derive == found.casts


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


def test_the_folds_and_the_models_suit_the_table():
    assert drafted(["a", "b"] * 20 + ["c"] * 3).cv == 3
    assert spec_of(drafted(["a", "b"] * 20 + ["c"])).evaluate.cv == {"type": "KFold", "n_splits": 5}
    assert list(drafted(["a", "b"] * 20, z=[np.inf, 1.0, 2.0, 3.0, 4.0] * 8).models) == ["forest", "boosting"]
    assert list(drafted([f"c{n}" for n in range(25)] * 8).models) == ["linear", "forest"]


def test_numbers_that_cannot_be_cast_stay_only_if_they_are_few():
    twin = NOISE.astype(str)
    found = drafted(["a", "b"] * 100, share=["1%", "2%", "3%", "4%", "5%"] * 40, X=twin)
    assert (found.casts, spec_of(found).data.drop, found.features) == ({}, ["X"], ["x", "share"])
    assert "'share' stays, as categories" in draft_text(found, "name", "path")


@pytest.mark.parametrize(
    ("values", "task", "words"),
    [
        (["a"] * 50, None, "at least two classes"),
        (["a", "b", None] * 4, None, "needs 10 rows with a value of 'y', not 8"),
        (["a", "b"] * 20, "regression", "no number"),
        (NOISE, "classification", "continuous"),
        (np.arange(50).astype("datetime64[D]"), None, "Choose one of text"),
        (NOISE > 0, None, "No column is left to predict 'y' from.\n.*'x': It gives the target away"),
    ],
)
def test_a_hopeless_target_is_refused(values, task, words):
    with pytest.raises(DmlxError, match=words):
        drafted(values, task)

"""What every estimator does with weights, files, lazy input and awkward tables."""

import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import dmlx
from dmlx import names
from dmlx.report.page import Report, Section, render
from tests.contract.cases import all_cases, for_cases, is_standard
from tests.helpers import model_bytes

SMALL = 1500


def replaced(rows, name, values):
    return rows.set_column(rows.column_names.index(name), name, pa.array(values))


def test_every_estimator_has_a_case():
    assert {type(case.model).__name__ for case in all_cases()} >= set(names.ESTIMATORS)


@for_cases()
def test_every_parameter_has_a_rule(case):
    assert set(type(case.model)._rules) == set(case.model.get_params(deep=False))
    for name in case.model.get_params(deep=False):
        with pytest.raises(dmlx.DmlxError, match=name):
            clone(case.model).set_params(**{name: object()}).check_params()


@for_cases(lambda case: case.sklearn_checks)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_scikit_learn_protocol(case):
    model = clone(case.model if case.sklearn_model is None else case.sklearn_model)
    # A sparse matrix gives the model of its dense rows, and so fails the same checks.
    twins = {name.replace("_dense_", "_sparse_"): reason for name, reason in case.sklearn_failures.items()}
    failures = case.sklearn_failures | twins
    results = check_estimator(model, expected_failed_checks=failures, on_fail=None)
    assert {r["check_name"]: repr(r["exception"]) for r in results if r["status"] == "failed"} == {}
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(failures)


@for_cases()
def test_a_loaded_model_predicts_and_saves_the_same(case, tmp_path):
    model, unseen = case.fitted(case.rows(SMALL)), case.rows(SMALL, seed=1)
    dmlx.save(model, tmp_path / "model.dmlx")
    loaded = dmlx.load(tmp_path / "model.dmlx")
    assert_array_equal(case.outputs(loaded, unseen), case.outputs(model, unseen))
    assert model_bytes(loaded) == (tmp_path / "model.dmlx").read_bytes()


@pytest.mark.slow
def test_models_predict_in_a_new_process(tmp_path):
    expected = {}
    for case in filter(is_standard, all_cases()):
        model, rows = case.fitted(case.rows(SMALL)), case.rows(50, seed=1)
        dmlx.save(model, tmp_path / f"{case.name}.dmlx")
        pq.write_table(rows, tmp_path / f"{case.name}.parquet")
        expected[case.name] = model.predict(rows)
    script = (
        "import dmlx, pathlib\n"
        "for path in pathlib.Path().glob('*.dmlx'):\n"
        "    dmlx.predict(dmlx.load(path), path.with_suffix('.parquet')).to_parquet(path.stem)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name, predictions in expected.items():
        assert_array_equal(pq.read_table(tmp_path / name)["prediction"].to_numpy(), predictions)


@for_cases()
def test_an_unfitted_model_says_so(case):
    with pytest.raises(NotFittedError):
        case.outputs(clone(case.model), case.rows(SMALL))


@for_cases()
def test_every_kind_of_input_gives_the_same_model(case):
    rows = case.rows(SMALL)
    frame = dmlx.as_table(rows).to_pandas()
    padded = pa.concat_tables([rows.slice(0, 99), rows]).append_column("n", pa.array(np.arange(len(rows) + 99)))
    others = [frame, dd.from_pandas(frame, npartitions=4), dmlx.as_table(padded).filter("n >= 99").drop("n")]
    assert {model_bytes(case.fitted(data)) for data in others} == {model_bytes(case.fitted(rows))}


@for_cases()
def test_lazy_input_gives_the_same_outputs(case):
    rows = case.rows(SMALL)
    model = case.fitted(rows)
    lazy = case.outputs(model, dmlx.as_table(rows))
    assert case.apply or isinstance(lazy, da.Array)
    assert_array_equal(np.asarray(lazy), case.outputs(model, rows))


@for_cases()
def test_report_items_render(case):
    items = case.fitted(case.rows(SMALL)).report_items()
    assert render(Report("title", "", {}, [Section(case.name, "", items)])).count("<figure>") == len(items)


@for_cases(is_standard)
def test_it_learns_even_from_sorted_rows(case):
    model = case.fitted(case.rows(4000).sort_by(case.y))
    assert model.score(case.rows(2000, seed=1), case.y) > 0.6


@for_cases(is_standard)
def test_columns_match_by_name(case):
    rows = case.rows(SMALL)
    model = case.fitted(rows)
    shuffled = rows.select(rows.column_names[::-1]).append_column("extra", pa.array(["x"] * SMALL))
    assert_array_equal(case.outputs(model, shuffled), case.outputs(model, rows))
    with pytest.raises(dmlx.DmlxError, match="'age'"):
        case.outputs(model, rows.drop_columns("age"))


@for_cases(is_standard)
def test_storage_types_do_not_matter(case):
    rows = case.rows(SMALL)
    other = replaced(rows, "age", rows["age"].cast(pa.float32()).combine_chunks())
    other = replaced(other, "colour", rows["colour"].combine_chunks().dictionary_encode())
    other = replaced(other, "day", rows["day"].cast(pa.timestamp("ns")).combine_chunks())
    other = replaced(other, "size", rows["size"].to_numpy())  # NaN for null
    assert model_bytes(case.fitted(other)) == model_bytes(case.fitted(rows))


@for_cases(is_standard)
def test_awkward_columns_give_finite_outputs(case):
    rows = case.rows(SMALL).append_column("constant", pa.array([7] * SMALL)).append_column("void", pa.nulls(SMALL))
    model = case.fitted(rows)
    strange = replaced(replaced(rows, "colour", ["never seen"] * SMALL), "age", pa.nulls(SMALL))
    assert np.isfinite(case.outputs(model, strange)).all()
    assert len(case.outputs(model, rows.slice(0, 0))) == 0


@for_cases(lambda case: is_standard(case) and case.weights_repeat_rows)
def test_whole_weights_equal_repeated_rows(case):
    rows, unseen = case.rows(SMALL), case.rows(SMALL, seed=1)
    weights = np.random.default_rng(0).integers(0, 4, SMALL)
    weighted = case.fitted(rows.append_column("w", pa.array(weights)), sample_weight="w")
    repeated = case.fitted(rows.take(np.repeat(np.arange(SMALL), weights)))
    assert_allclose(case.outputs(weighted, unseen), case.outputs(repeated, unseen), rtol=1e-6, atol=1e-6)


@for_cases(lambda case: is_standard(case) and case.takes_weights)
def test_rows_of_weight_zero_teach_nothing(case):
    rows, unseen = case.rows(SMALL), case.rows(200, seed=1)
    weights = np.tile([1.5, 0.0, 0.25], SMALL // 3)
    others = np.where(weights > 0, np.arange(SMALL), SMALL + np.arange(SMALL))
    changed = pa.concat_tables([rows, case.rows(SMALL, seed=2)]).take(others)
    first, second = (case.fitted(data, sample_weight=weights) for data in (rows, changed))
    assert_allclose(case.outputs(first, unseen), case.outputs(second, unseen), rtol=1e-9, atol=1e-12)


@for_cases(is_standard)
def test_bad_input_is_named(case):
    rows = case.rows(SMALL)
    gap = replaced(rows, case.y, [None, *rows[case.y].to_pylist()[1:]])
    attempts = [
        (rows.slice(0, 0), {}, "no rows"),
        (gap, {}, f"'{case.y}' is missing"),
        (rows.select([0, 1]), {}, case.y),
    ]
    if case.takes_weights:
        for bad, words in [(-1.0, "'w' is negative in row 3"), (None, "'w' is missing")]:
            weights = pa.array([1.0, 1.0, 1.0, bad] + [1.0] * (SMALL - 4))
            attempts.append((rows.append_column("w", weights), {"sample_weight": "w"}, words))
    if is_classifier(case.model):
        attempts.append((replaced(rows, case.y, [rows[case.y][0].as_py()] * SMALL), {}, "only one class"))
    for data, options, words in attempts:
        with pytest.raises(dmlx.DmlxError, match=words):
            case.fitted(data, **options)

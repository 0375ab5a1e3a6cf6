"""Matrices as input: every way to store the same numbers gives the same profile, bins and model."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import dmlx
from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs, load_dataset
from dmlx.data.edges import capped_shares
from dmlx.data.matrices import MatrixReader
from dmlx.data.moments import column_moments
from dmlx.data.packed import matrix_rows
from dmlx.models.trees.binning import Binner, fit_binner


def awkward(n_rows, dtype=np.float64):
    """Columns that are mostly zeros, dense, far from zero, constant, empty and partly missing."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 21)) * (rng.random((n_rows, 21)) < 0.05)
    X[:, 0] = rng.standard_normal(n_rows)
    X[:, 1] = 1e6 + rng.standard_normal(n_rows)
    X[:, 2] = 3
    X[:, 3] = 0
    X[:, 4] = np.nan
    X[::7, 5] = np.nan
    X[:, 6] = rng.poisson(1, n_rows)
    X[1:, 7] = 50 + rng.random(n_rows - 1)
    return X.astype(dtype)


def sparse_frame(X):
    columns = {f"x{index}": pd.arrays.SparseArray(values, fill_value=0) for index, values in enumerate(X.T)}
    return pd.DataFrame(columns | {"x1": X[:, 1]})


STORAGES = [np.ascontiguousarray, np.asfortranarray, sparse.csr_array, sparse_frame]


@pytest.mark.parametrize("n_rows", [1, 33, 700])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_moments_agree_with_numpy_and_have_the_same_bits_in_every_layout(n_rows, is_weighted):
    X = awkward(n_rows)
    weights = np.random.default_rng(1).random(n_rows) if is_weighted else None
    moments, *others = (column_moments(store(X), weights) for store in STORAGES[:3])
    assert all(other.by_column() == moments.by_column() for other in others)
    for values, column in zip(X.T, moments.by_column(), strict=True):
        present = ~np.isnan(values)
        assert column.n_zeros == (values == 0).sum()
        if present.any():
            kept = None if weights is None else weights[present]
            mean = np.average(values[present], weights=kept)
            assert column.mean == pytest.approx(mean, rel=1e-12)
            assert column.variance == pytest.approx(np.average((values[present] - mean) ** 2, weights=kept), rel=1e-10)
            assert (column.low, column.high) == (np.nanmin(values), np.nanmax(values))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_every_storage_gives_the_same_profile_and_bins(is_weighted, tune):
    tune(max_block_rows=512, min_profile_task_cells=1000)
    X = awkward(1500)
    weights = np.random.default_rng(1).random(1500).round(1) if is_weighted else None
    results = []
    for store in STORAGES:
        data = load_dataset(Inputs.of(store(X), sample_weight=weights), None, bins=40)
        binner = fit_binner(data.features, 40)
        [blocks] = dmlx.engine.compute([data.blocks().map(lambda block: [block.rows]).reduce("rows", list.__add__)])
        moments = [(feature.moments, feature.nonzero_share) for feature in data.features]
        results.append(
            (moments, [edges.tolist() for edges in binner.edges], [binner(rows).tolist() for rows in blocks])
        )
    assert all(result == results[0] for result in results)
    assert [feature.is_sparse for feature in data.features] == [index in (3, *range(8, 21)) for index in range(21)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_are_those_of_a_binary_search(dtype):
    rng = np.random.default_rng(0)
    edges = [np.sort(rng.standard_normal(size)) for size in (0, 1, 15, 16, 17, 254, 255, 256, 4095, 4096, 9000)]
    special = [np.nan, np.inf, -np.inf, 0, -0.0]
    X = np.column_stack([rng.permutation([*special, *rng.choice([0, *at], 300), *rng.normal(size=99)]) for at in edges])
    X = X.astype(dtype)
    expected = np.column_stack([1 + np.searchsorted(at, values) for at, values in zip(edges, X.T, strict=True)])
    expected[np.isnan(X)] = 0
    binner = Binner([Column(f"x{index}", "numbers") for index in range(len(edges))], edges)
    for rows in (matrix_rows(X), matrix_rows(sparse.csr_array(X)), dmlx.as_table(X).to_arrow()):
        bins = binner(rows).astype(np.int64)
        offsets = binner.layout.offset
        assert np.array_equal((bins[:, offsets] + 256 * bins[:, offsets + 1]) & binner.layout.mask, expected)
        features = np.array([1, 5, 6, 10])
        entries = binner.sparse(rows, features)
        filled = np.tile(binner.zero_bins, (len(X), 1))
        filled[np.repeat(np.arange(len(X)), np.diff(entries.starts)), entries.features] = entries.bins
        assert np.array_equal(filled[:, features], expected[:, features])
        assert (entries.bins != binner.zero_bins[entries.features]).all()


def test_shares_are_proportional_up_to_their_cap():
    assert capped_shares(np.array([1e30, 1e15, 3.0, 1.0, 0.0]), 3) == pytest.approx([1, 1, 0.75, 0.25, 0], abs=1e-5)


def test_a_reader_converts_mixed_types_exactly():
    rows = pa.table(
        {
            "a": pa.array([2**24 + 1, None, 0], pa.int32()),
            "b": pa.array([0.1, 0, None], pa.float32()),
            "c": pa.array([200, 0, 1], pa.uint8()),
            "d": pa.array([-100, 0, None], pa.int8()),
            "e": pa.array([2**63, 0, 1], pa.uint64()),
            "f": [True, None, False],
        }
    )
    rows = pa.concat_tables([rows, rows]).slice(1)
    for names in ("ab", "bc", "cd", "de", "c", "bf", "abcdef"):
        reader = MatrixReader([Column(name, "numbers") for name in names])
        expected = np.column_stack([column.numbers(rows) for column in reader.columns])
        for actual in (reader.dense(rows, order="C"), reader.dense(rows), reader.sparse(rows).toarray()):
            assert actual.dtype == expected.dtype == reader.dtype(rows.schema)
            assert np.array_equal(actual, expected, equal_nan=True)


def test_an_array_reaches_a_reader_without_a_copy():
    X = awkward(50, np.float32)
    reader = MatrixReader([Column(f"x{index}", "numbers") for index in range(21)])
    assert np.shares_memory(reader.dense(matrix_rows(X).slice(10), order="C"), X)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_every_sparse_format_is_a_table(kind, dtype):
    X = np.array([[0, 2, 0], [0, 0, 0], [1, 0, 0]], dtype)
    for make in (sparse.coo_array, sparse.coo_matrix):
        table = pickle.loads(pickle.dumps(dmlx.as_table(make(X).asformat(kind))))
        assert np.array_equal(table.to_pandas(), X)
        assert table.filter("x0 > 0").select(["x2", "x0"]).to_pandas().to_numpy().tolist() == [[0, 1]]


def test_repeated_unsorted_and_zero_entries_are_tidied_in_a_copy():
    X = sparse.csr_array(([1.0, 0.0, 2.0, 3.0], [2, 1, 0, 2], [0, 4]), shape=(1, 3))
    read = MatrixReader([Column(f"x{index}", "numbers") for index in range(3)]).sparse(matrix_rows(X))
    assert (read.indices.tolist(), read.data.tolist()) == ([0, 2], [2, 4])
    assert (X.indices.tolist(), X.data.tolist()) == ([2, 1, 0, 2], [1, 0, 2, 3])


@pytest.mark.parametrize("indices", [[1, 2, 0, 1], [2, 1, 0, 1], [1, 2, 1, 1], [1, 2, 1, 0], [0, 1, 1, 2]])
def test_the_order_of_indices_matters_only_within_a_row(indices):
    X = sparse.csr_array(([1.0, 2.0, 3.0, 4.0], indices, [0, 0, 2, 2, 4, 4]), shape=(5, 3))
    read = MatrixReader([Column(f"x{index}", "numbers") for index in range(3)]).sparse(matrix_rows(X))
    expected = sparse.csr_array(X.toarray())
    assert (read.indices.tolist(), read.data.tolist()) == (expected.indices.tolist(), expected.data.tolist())


def test_a_sparse_matrix_with_an_index_out_of_range_is_refused():
    X = sparse.csr_array(np.eye(3))
    X.indices[1] = 7
    with pytest.raises(dmlx.DmlxError, match="damaged"):
        dmlx.as_table(X)


def test_a_sparse_column_that_is_the_target_is_no_feature():
    frame = sparse_frame(np.random.default_rng(0).poisson(0.5, (40, 3)).astype(float))
    for target in (frame["x2"], "x2"):
        assert dmlx.DecisionTreeRegressor().fit(frame, target).input_columns == ["x0", "x1"]


@pytest.mark.parametrize("stored", [np.array, sparse.csr_array])
@pytest.mark.parametrize("derive", [lambda values: values, lambda values: values > 0])
def test_a_series_named_after_a_column_of_a_matrix_is_no_feature(stored, derive):
    X = np.random.default_rng(0).integers(0, 3, (40, 3)).astype(float)
    y = pd.Series(derive(X[:, 1]), name="x1")
    assert Inputs.to_score(stored(X), y).feature_names == ["x0", "x2"]
    assert Inputs.to_score(stored(X), y.rename("x3")).feature_names == ["x0", "x1", "x2"]


@pytest.mark.parametrize("kind", ["integer", "block"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_sparse_dummies_may_stand_beside_sparse_numbers(dtype, kind):
    rng = np.random.default_rng(0)
    dense = pd.get_dummies(pd.DataFrame({"count": rng.integers(0, 3, 40).astype(dtype), "city": list("abcd") * 10}))
    frame = pd.DataFrame(
        {
            name: pd.arrays.SparseArray(values, fill_value=values.dtype.type(0).item(), kind=kind)
            for name, values in dense.items()
        }
    )
    assert dmlx.as_table(frame).to_arrow().equals(dmlx.as_table(dense).to_arrow())
    y = rng.normal(size=40)
    tree = dmlx.DecisionTreeRegressor(random_state=0)
    np.testing.assert_array_equal(tree.fit(frame, y).predict(frame), tree.fit(dense, y).predict(dense))

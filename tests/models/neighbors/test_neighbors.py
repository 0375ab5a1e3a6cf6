import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import neighbors as peers

import dmlx
from dmlx.data.dataset import Inputs
from tests.helpers import FEATURES, mixed_table, model_bytes

METRICS = {"euclidean": "euclidean", "manhattan": "cityblock", "cosine": "cosine"}
ON_WORKERS = {"dmlx.rows-kept-in-model": 0}


def brute_force(queries, rows, k, metric="euclidean"):
    distances = cdist(queries, rows, METRICS[metric])
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), order


def assert_same_neighbours(actual, expected):
    assert_array_equal(actual[1], expected[1])
    assert_allclose(actual[0], expected[0], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("n_columns", [2, 70])
def test_neighbours_equal_brute_force(metric, n_columns):
    rows, queries = np.split(np.random.default_rng(0).standard_normal((3100, n_columns)), [2500])
    actual = dmlx.NearestNeighbors(7, metric=metric).fit(rows).kneighbors(queries)
    assert_same_neighbours(actual, brute_force(queries, rows, 7, metric))


@given(
    st.integers(0, 1000), st.integers(1, 40), st.sampled_from(["euclidean", "manhattan"]), st.sampled_from([0, 1e12])
)
def test_ties_go_by_row_number(seed, k, metric, offset):
    rows, queries = np.split(np.random.default_rng(seed).integers(0, 4, (70, 3)) + offset, [40])
    actual = dmlx.NearestNeighbors(k, metric=metric).fit(rows).kneighbors(queries)
    assert_same_neighbours(actual, brute_force(queries, rows, k, metric))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("scale", [1e-40, 1e-22, 1.0, 1e19, 1e60])
def test_float32_never_decides(metric, scale):
    """Two clouds, so far apart that float32 sees each as one point."""
    rng = np.random.default_rng(0)
    rows, queries = np.split(scale * (rng.standard_normal((900, 4)) + 1e9 * rng.integers(0, 2, (900, 1))), [800])
    assert_array_equal(
        dmlx.NearestNeighbors(metric=metric).fit(rows).kneighbors(queries, return_distance=False),
        brute_force(queries, rows, 5, metric)[1],
    )


@pytest.mark.parametrize("scale", [1e-40, 1e-18, 1.0, 1e13, 1e60])
@pytest.mark.parametrize("separation", [0, 100, 1e4])
def test_rounding_to_integers_never_decides(scale, separation):
    rng = np.random.default_rng(0)
    clouds = separation * rng.standard_normal((3, 41))[rng.integers(0, 3, 700)]
    rows, queries = np.split(scale * (rng.standard_normal((700, 41)) + clouds), [600])
    rows[5] *= 1e20
    numbers = dmlx.NearestNeighbors().fit(rows).kneighbors(queries, return_distance=False)
    assert_array_equal(numbers, brute_force(queries, rows, 5)[1])


def test_timestamps_are_compared_in_seconds():
    times = pd.DataFrame({"at": pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 1, 3, 10**8], "s")})
    distances, numbers = dmlx.NearestNeighbors(2).fit(times).kneighbors(times + pd.Timedelta(250, "ms"))
    assert numbers.tolist() == [[0, 1], [1, 0], [2, 1], [3, 2]]
    assert distances[:3].tolist() == [[0.25, 0.75], [0.25, 1.25], [0.25, 2.25]]


@pytest.mark.parametrize("metric", METRICS)
def test_raw_columns_act_as_imputed_scaled_and_one_hot(metric):
    rows = mixed_table(700).select(["size", "age", "colour", "group"])
    frame = rows.to_pandas()
    numbers = frame[["size", "age"]]
    numbers = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    matrix = np.hstack([numbers, pd.get_dummies(frame["colour"]), pd.get_dummies(frame["group"])]).astype(float)
    model = dmlx.NearestNeighbors(6, metric=metric, standardize=True, categorical_features=["group"]).fit(rows)
    assert_allclose(model.kneighbors(rows)[0], brute_force(matrix, matrix, 6, metric)[0], atol=1e-9)


def test_categories_alone():
    rows = pd.DataFrame({"a": ["x", "y", None, "x"], "b": ["p", "q", "q", "q"]})
    distances, numbers = dmlx.NearestNeighbors(4, metric="manhattan").fit(rows).kneighbors(rows[3:])
    assert (distances.tolist(), numbers.tolist()) == ([[0, 1, 2, 2]], [[3, 2, 0, 1]])


def test_cosine_of_multiples_right_angles_and_zero_vectors():
    rows = np.array([[0, 0, 5], [3, 6, 0], [0, 0, 0], [1, 2, 0], [-1, -2, 0]])
    distances, numbers = dmlx.NearestNeighbors(5, metric="cosine").fit(rows).kneighbors([[7, 14, 0], [0, 0, 0]])
    assert numbers.tolist() == [[1, 3, 0, 2, 4], [0, 1, 2, 3, 4]]
    assert_allclose(distances, [[0, 0, 1, 1, 2], [1, 1, 1, 1, 1]], rtol=1e-15)


def test_without_queries_no_row_is_its_own_neighbour():
    rows = np.array([[0.0], [0.0], [0.0], [0.0], [5.0], [7.0]])
    expected = [[1, 2], [0, 2], [0, 1], [0, 1], [5, 0], [4, 0]]
    assert dmlx.NearestNeighbors(2).fit(rows).kneighbors()[1].tolist() == expected
    assert dmlx.NearestNeighbors(2).fit(dmlx.as_table(rows)).kneighbors()[1].compute().tolist() == expected


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_votes_equal_scikit_learns(weights):
    rng = np.random.default_rng(0)
    rows, labels, amounts = rng.standard_normal((400, 3)), rng.integers(0, 4, 400), rng.standard_normal(400)
    queries = np.vstack([rng.standard_normal((50, 3)), rows[:5]])
    ours, theirs = (m.KNeighborsClassifier(7, weights=weights).fit(rows, labels) for m in (dmlx, peers))
    assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))
    assert_array_equal(ours.predict(queries), theirs.predict(queries))
    ours, theirs = (m.KNeighborsRegressor(7, weights=weights).fit(rows, amounts) for m in (dmlx, peers))
    assert_allclose(ours.predict(queries), theirs.predict(queries))


@pytest.mark.parametrize("p", [1, 2])
def test_minkowskis_power_is_scikit_learns(p):
    rows = np.random.default_rng(0).standard_normal((100, 3))
    ours, theirs = (m.NearestNeighbors(metric="minkowski", p=p, n_jobs=1).fit(rows).kneighbors() for m in (dmlx, peers))
    assert_allclose(ours, theirs)


def test_weights_multiply_votes_and_zero_removes_a_row():
    model = dmlx.KNeighborsRegressor(2).fit([[0], [1], [2], [9]], [10, 99, 20, 99], sample_weight=[1, 0, 3, 1])
    assert model.predict([[1]]).tolist() == [17.5]
    assert model.kneighbors([[1]])[1].tolist() == [[0, 2]]


@pytest.fixture(scope="module")
def three_blocks(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("neighbors") / "rows.parquet"
    matrix = rng.integers(0, 300, (140_000, 2))
    pq.write_table(pa.table({"a": matrix[:, 0], "b": matrix[:, 1], "y": matrix.sum(axis=1) % 3}), path)
    return path, matrix


@pytest.mark.slow
def test_rows_that_stay_on_the_workers(cluster, three_blocks, tmp_path):
    path, matrix = three_blocks
    queries = pd.DataFrame(matrix[:60] + 0.5, columns=["a", "b"])
    small = dmlx.KNeighborsClassifier().fit(path, "y")
    with dask.config.set(ON_WORKERS):
        model = dmlx.KNeighborsClassifier().fit(path, "y")
        dmlx.save(model, tmp_path / "model.dmlx")
        loaded = dmlx.load(tmp_path / "model.dmlx")
    assert max(len(pickle.dumps(model)), len(pickle.dumps(loaded))) < 50_000 < len(pickle.dumps(small))
    assert model_bytes(small) == model_bytes(loaded) == (tmp_path / "model.dmlx").read_bytes()
    expected = brute_force(queries, matrix, 5)
    for fitted in (model, loaded):
        assert_same_neighbours(fitted.kneighbors(queries), expected)
        in_a_task = cluster.submit(type(fitted)._class_scores, fitted, pa.table(queries), pure=False)
        assert_array_equal(in_a_task.result(), small.predict_proba(queries))


@pytest.mark.slow
def test_many_queries_keep_their_order(cluster, three_blocks):
    path, matrix = three_blocks
    train = pd.DataFrame({"a": [0, 299, 150], "b": [0, 0, 299], "y": ["x", "y", "z"]})
    model, nearest = dmlx.KNeighborsClassifier(1).fit(train, "y"), brute_force(matrix, train[["a", "b"]], 1)[1][:, 0]
    lazy, table = model.predict(path), dmlx.predict(model, path, keep="a").to_pandas()
    assert isinstance(lazy, da.Array)
    assert lazy.compute().tolist() == table["prediction"].tolist() == train["y"][nearest].tolist()
    assert_array_equal(table["a"], matrix[:, 0])


def test_a_changed_source_or_model_file_is_an_error(tmp_path):
    rows, path, file = mixed_table(200).select([*FEATURES, "amount"]), tmp_path / "a.parquet", tmp_path / "m.dmlx"
    pq.write_table(rows, path)
    values = np.asfortranarray(np.random.default_rng(0).random((50, 2)))
    with dask.config.set(ON_WORKERS):
        model = dmlx.NearestNeighbors().fit(values)
        dmlx.save(dmlx.KNeighborsRegressor().fit(path, "amount"), file)
        loaded = dmlx.load(file)
    values[0] = 9  # the table shares this memory
    with pytest.raises(dmlx.DmlxError, match="changed since the model was fitted"):
        pickle.loads(pickle.dumps(model)).kneighbors(values)
    dmlx.save(dmlx.KNeighborsRegressor().fit(rows.slice(1), "amount"), file, overwrite=True)
    with pytest.raises(dmlx.DmlxError, match="changed since it was loaded"):
        loaded.predict(rows)


def test_neighbours_as_a_table_and_as_a_score():
    model, queries = dmlx.NearestNeighbors(2).fit(pd.DataFrame({"x": [0, 1, 5]})), pd.DataFrame({"x": [4, 0]})
    listed = {"neighbor_1": [2, 0], "neighbor_2": [1, 1], "distance_1": [1, 0], "distance_2": [3, 1]}
    assert dmlx.predict(model, queries).to_arrow().to_pydict() == listed
    scores = model.unit_scores(Inputs.of(queries, sample_weight=[2, 1]), ["neighbor_distance"])
    assert scores.table.to_arrow().to_pydict() == {"distance": [4, 0.5], "weight": [2, 1]}


def test_bad_input_is_named():
    rows = pd.DataFrame({"x": [0.0, 1.0, 2.0]})
    with pytest.raises(dmlx.DmlxError, match=r"n_neighbors needs 5 training rows.*n_samples=3"):
        dmlx.NearestNeighbors().fit(rows)
    model = dmlx.NearestNeighbors(3).fit(rows)
    for call, words in [
        (lambda: model.kneighbors(rows, 4), "needs 4 training rows"),
        (lambda: model.kneighbors(), "needs 4 training rows"),
        (lambda: model.kneighbors(rows, 0), "n_neighbors must be"),
        (lambda: model.kneighbors(rows + np.inf), "'x' holds infinity"),
        (lambda: model.kneighbors(rows + 1e200), "overflow"),
    ]:
        with pytest.raises(dmlx.DmlxError, match=words):
            call()


def test_letters(reference_data):
    rows = pq.read_table(reference_data / "letters" / "letters.parquet")
    model = dmlx.KNeighborsClassifier(5, standardize=True).fit(rows.slice(0, 15_000), "lettr")
    assert 1 - model.score(rows.slice(15_000), "lettr") <= 0.059

"""Iterative fits give the same bytes when their rows do not fit in memory, and when they are resumed."""

import gc
from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_regressor
from sklearn.tree import DecisionTreeClassifier

import dmlx
from dmlx import engine
from tests.helpers import interrupted, mixed_table, model_bytes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROWS = mixed_table(24_000)
ROWS = ROWS.select(["colour", "flag", "amount", "group"]).append_column("size", ROWS["size"].cast(pa.float32()))
ROWS = ROWS.append_column("weight", pa.array(np.random.default_rng(0).random(len(ROWS))))
NO_ROOM = {"dmlx.memory-for-rows": 0}
STUMP = dmlx.DecisionTreeClassifier(max_depth=1)
# Each with the stage that one of its steps ends in.
CASES = {
    "boosting": (dmlx.GradientBoostingClassifier(4, max_depth=2, subsample=0.8, n_iter_no_change=2), "boost-rounds"),
    "huber": (dmlx.GradientBoostingRegressor(3, loss="huber", max_depth=2), "boost-rounds"),
    "newton": (dmlx.LogisticRegression(), "linear-pass-merge"),
    "hinge": (dmlx.LinearSVC(loss="hinge", solver="lbfgs", max_iter=6), "linear-pass-merge"),
    "sgd": (dmlx.LogisticRegression(solver="parallel_sgd", max_iter=3, n_replicas=2), "sgd-round-merge"),
    "kernel": (dmlx.KernelSVC(n_components=8), "linear-pass-merge"),
    "kmeans": (dmlx.KMeans(4, max_iter=4, n_init=2, silhouette_size=50), "kmeans-round"),
    "bagging": (dmlx.BaggingClassifier(dmlx.LogisticRegression(), 2), "linear-pass-merge"),
    "bagged-trees": (dmlx.BaggingClassifier(STUMP, 3), "tree-grow"),
    "adaboost": (dmlx.AdaBoostRegressor(n_estimators=4), "adaboost-loss-merge"),
}
MODELS = {name: model for name, (model, _) in CASES.items()}


@pytest.fixture(autouse=True)
def small_units(tune, monkeypatch):
    """Six blocks stand for a large table."""
    monkeypatch.setattr(dmlx.engine.tuning, "max_block_rows", 4096)
    tune(max_small_job_cells=0)
    tune(job_memory_share=0)
    tune(spilled_shard_memory_share=1e-6, max_steps_per_task=1)


@pytest.fixture(autouse=True)
def solvers_on_the_driver(tune):
    """Each pass of a solver is a task graph, which the tests can count."""
    tune(max_solver_task_bytes=0, direct_calls=False, kernel_cells_per_block=8 * 1500, sgd_task_cells=4000)


def fit(model):
    target = "amount" if is_regressor(model) else "flag"
    table = dmlx.as_table(ROWS).filter('"group" % 9 > 0').select(["size", "colour", target, "weight"])
    return clone(model).fit(table, target, "weight")


def heard(kind, action):
    events = []
    with engine.listening(events.append):
        return action(), [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("name", MODELS)
def test_without_room_and_resumed(name):
    job = partial(fit, MODELS[name])
    expected, notes = heard(engine.Note, job)
    assert not any("again" in note.text or "disk" in note.text for note in notes)
    with dask.config.set(NO_ROOM | {"num_workers": 3}):
        starved, notes = heard(engine.Note, job)
    assert any("again" in note.text or "disk" in note.text for note in notes)
    assert model_bytes(starved) == model_bytes(expected)

    def on_one_core():
        with dask.config.set(num_workers=1):
            model, events = heard(engine.Progress, job)
        return model_bytes(model), sum(event.done == 0 and event.stage == CASES[name][1] for event in events)

    (resumed, n_steps_left), n_steps = interrupted(job, after=2, again=on_one_core), on_one_core()[1]
    assert resumed == model_bytes(expected) and n_steps_left < n_steps


@pytest.mark.parametrize(
    ("name", "curve", "attribute"),
    [
        ("boosting", "training loss", "history_"),
        ("boosting", "validation loss", "validation_history_"),
        ("adaboost", "member's error", "estimator_errors_"),
        ("sgd", "training loss", "history_"),
    ],
)
def test_the_live_curve_is_the_models_own(name, curve, attribute):
    model, points = heard(engine.Point, partial(fit, MODELS[name]))
    own = [(point.step, point.value) for point in points if point.curve == curve and point.step]
    assert own == list(enumerate(getattr(model, attribute), 1))


def test_inertia_and_an_exact_solvers_loss_are_reported():
    model, points = heard(engine.Point, partial(fit, dmlx.KMeans(3, max_iter=3)))
    assert_array_equal([point.value for point in points], model.inertia_curve_)
    model, points = heard(engine.Point, partial(fit, dmlx.LinearRegression(solver="lbfgs")))
    assert_allclose(points[-1].value, model.history_[-1])


def test_passes_beyond_the_checkpoints_limit_are_taken_again(tune):
    job = partial(fit, MODELS["hinge"])
    tune(max_replayed_bytes=1500)
    assert model_bytes(interrupted(job, after=2)) == model_bytes(job())


def test_members_that_no_checkpoint_can_hold_are_fitted_again():
    bagging = dmlx.BaggingClassifier(DecisionTreeClassifier(max_depth=1), 2)

    def job():
        return fit(bagging).oob_score_, fit(MODELS["newton"]).n_iter_

    assert interrupted(job, after=3) == job()


def test_float32_columns_cluster_as_their_float64_copies_do():
    values = np.random.default_rng(0).standard_normal((5000, 19), np.float32) + np.arange(19, dtype=np.float32)
    values[::7, 17] = np.nan
    narrow, wide = (dmlx.KMeans(5, standardize=True).fit(values.astype(kind)) for kind in (np.float32, np.float64))
    assert_allclose(narrow.encoded_centers_, wide.encoded_centers_, atol=1e-9)
    assert_array_equal(narrow.labels_, wide.labels_)


@pytest.mark.parametrize(
    ("model", "length"),
    [
        (dmlx.GradientBoostingRegressor(max_depth=1), "n_estimators"),
        (dmlx.LogisticRegression(solver="parallel_sgd", n_replicas=2, tol=0), "max_iter"),
        (dmlx.KMeans(30, init="random", tol=0, silhouette_size=50), "max_iter"),
        (dmlx.AdaBoostRegressor(), "n_estimators"),
    ],
    ids=["boosting", "sgd", "kmeans", "adaboost"],
)
@pytest.mark.slow
def test_the_schedulers_tasks_do_not_grow_with_the_fit(model, length, cluster, tune):
    tune(max_restart_steps=2)
    counts = []

    def count(event):
        if isinstance(event, engine.Point):
            counts.append(cluster.run_on_scheduler(_n_tasks))

    gc.collect()
    with (
        dask.config.set({"dmlx.plan": "auto" if isinstance(model, dmlx.AdaBoostRegressor) else "spread"}),
        engine.listening(count),
    ):
        fit(clone(model).set_params(**{length: 12}))
    assert len(counts) >= 8 and min(counts[-4:]) <= max(counts[:4])


def _n_tasks(dask_scheduler):
    return len(dask_scheduler.tasks)

"""Every plan boosts the same trees, also when shards forget all but their rows, or their worker dies."""

from copy import deepcopy

import dask
import pytest
from dask.utils import key_split
from distributed import get_task_stream
from numpy.testing import assert_equal
from sklearn.base import clone, is_classifier

import dmlx
from dmlx import engine
from dmlx.cluster.clients import local_cluster
from dmlx.models.trees.boosting import shards
from dmlx.models.trees.boosting.partition import TreeSplits
from tests.contract.test_one_answer import Saboteur
from tests.helpers import FEATURES, mixed_table, model_bytes

MODELS = [
    dmlx.GradientBoostingClassifier(2, max_depth=3, subsample=0.8, n_iter_no_change=1),
    dmlx.GradientBoostingRegressor(2, loss="huber", max_leaf_nodes=5, subsample=0.8),
    dmlx.GradientBoostingClassifier(3, multi_strategy="multi_output_tree", max_depth=3, max_features_per_tree=0.7),
]
for_models = pytest.mark.parametrize("model", MODELS, ids=["softmax", "huber", "one tree"])


@pytest.fixture(autouse=True)
def small_blocks(tune):
    tune(max_block_rows=256)


def fit(model, plan, n_rows=2000):
    target = "label" if is_classifier(model) else "amount"
    with dask.config.set({"dmlx.plan": plan}):
        return model_bytes(clone(model).fit(mixed_table(n_rows).select([*FEATURES, target]), target))


@for_models
def test_every_plan_gives_the_same_bytes(model, tune):
    expected = fit(model, "replicated")
    assert fit(model, "spread") == expected
    tune(max_steps_per_task=1, direct_calls=False, max_small_level_seconds=0)
    assert fit(model, "replicated") == expected
    with dask.config.set(num_workers=7):
        assert fit(model, "spread") == expected


@for_models
def test_a_pass_gives_the_same_result_whatever_the_shard_remembers(model, monkeypatch, tune):
    """A shard that was lost remembers nothing, and one whose task is repeated remembers later passes."""
    tune(max_small_level_seconds=0)
    passes = []
    aggregate = engine.Shards.aggregate

    def recording_aggregate(self, reduction, *args):
        def chunk(rows, state, *_):
            result, state = reduction.chunk(rows, state, *args)
            passes.append((reduction.chunk, rows, deepcopy(state), deepcopy(args), as_arrays(result)))
            return result, state

        return aggregate(self, reduction._replace(chunk=chunk), *args)

    monkeypatch.setattr(engine.Shards, "aggregate", recording_aggregate)
    fit(model, "replicated")
    assert len(passes) > 10
    for chunk, rows, state, args, expected in passes:
        blank = shards.ShardState(rows)
        blank.n_trees, blank.scores, blank.normalisers = state.n_trees, state.scores, state.normalisers
        for other in [blank, *(other for _, _, other, _, _ in passes if other.n_trees == state.n_trees)]:
            assert_equal(as_arrays(chunk(rows, deepcopy(other), *args)[0]), expected)


def as_arrays(result):
    if isinstance(result, tuple):
        return list(map(as_arrays, result))
    return deepcopy(getattr(result, "sums", result))


@pytest.mark.parametrize("plan", ["replicated", "spread"])
def test_an_undisturbed_shard_walks_no_trees(plan, monkeypatch, tune):
    expected = fit(MODELS[0], plan)
    tune(max_steps_per_task=1)
    monkeypatch.setattr(TreeSplits, "of_tree", None)
    assert fit(MODELS[0], plan) == expected


def test_the_passes_over_few_shards_skip_the_scheduler(cluster):
    model = dmlx.GradientBoostingRegressor(8, max_depth=3)
    with get_task_stream() as stream:
        spread = fit(model, "spread")
    stages = {key_split(task["key"]) for task in stream.data}
    assert "boost-shard" in stages and "boost-count" not in stages
    assert spread == fit(model, "replicated")


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[:2], ids=["softmax", "huber"])
def test_many_shards_in_task_graphs_survive_a_killed_worker(model, tmp_path, tune):
    model = clone(model).set_params(max_depth=2)
    expected = fit(model, "replicated", n_rows=5000)
    tune(max_shard_rows=250, direct_calls=False)
    events = []
    with (
        local_cluster(workers=2, threads=1) as client,
        dask.config.set({"dmlx.memory-for-rows": 0}),
        engine.listening(events.append),
    ):
        client.register_plugin(Saboteur(tmp_path, fatal=250))
        assert fit(model, "spread", n_rows=5000) == expected
    assert (tmp_path / "killed").exists()
    (plan,) = (event.text for event in events if isinstance(event, engine.Note) and "shards" in event.text)
    assert int(plan.split()[-2]) > 16


@pytest.mark.slow
def test_direct_calls_survive_a_worker_that_is_lost_between_rounds():
    model = dmlx.GradientBoostingClassifier(4, max_depth=3, subsample=0.8)
    expected = fit(model, "replicated")
    restarted = []
    with local_cluster(workers=2, threads=1) as client:

        def restart_a_worker(event):
            if isinstance(event, engine.Point) and event.step == 2:
                restarted.append(client.restart_workers([min(client.nthreads())]))

        with engine.listening(restart_a_worker):
            assert fit(model, "spread") == expected
    assert restarted

"""Every plan boosts the same trees, also when the shards forget all but their rows."""

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal
from sklearn.base import clone, is_classifier

import dmlx
from dmlx import engine
from dmlx.data.sketch import to_keys
from dmlx.engine.graph import dask_graph, stage_name
from dmlx.models.trees.boosting import plans, working
from dmlx.models.trees.boosting.quantiles import Brackets
from dmlx.models.trees.boosting.working import Worksite
from tests.helpers import FEATURES, mixed_table, model_bytes

MODELS = [
    dmlx.GradientBoostingClassifier(2, max_depth=3, subsample=0.8, n_iter_no_change=1),
    dmlx.GradientBoostingRegressor(2, loss="huber", max_leaf_nodes=5, subsample=0.8),
]


def fit(model, where, n_rows=80_000):
    target = "label" if is_classifier(model) else "amount"
    with dask.config.set({"dmlx.plan": where}):
        return model_bytes(clone(model).fit(mixed_table(n_rows).select([*FEATURES, target]), target))


@pytest.mark.parametrize("model", MODELS, ids=["softmax", "huber"])
def test_every_plan_gives_the_same_bytes(model, monkeypatch):
    expected = fit(model, "replicated")
    monkeypatch.setattr(plans, "_STEPS_A_GRAPH", 5)
    assert fit(model, "spread") == expected
    monkeypatch.setattr(dmlx.engine.tuning, "max_block_rows", 8192)
    monkeypatch.setattr(plans, "_FAN_IN", 2)
    with dask.config.set(num_workers=7):
        assert fit(model, "spread") == fit(model, "replicated")


@pytest.mark.parametrize("model", MODELS, ids=["softmax", "huber"])
def test_a_shard_gives_the_same_answer_from_any_state(model, monkeypatch):
    steps, answer = [], Worksite.answer

    def record(site, request, trees):
        steps.append((site, request, trees, answer(site, request, trees), site.latest))
        return steps[-1][3]

    monkeypatch.setattr(Worksite, "answer", record)
    fit(model, "replicated", n_rows=2000)
    for site, request, trees, expected, _ in steps:
        for site.latest in [None, *(step[-1] for step in steps)]:
            assert_equal(tuple(answer(site, request, trees)), tuple(expected))


def test_a_cluster_takes_few_round_trips_and_chains_no_batches(cluster, monkeypatch):
    model, n_tasks = dmlx.GradientBoostingRegressor(16, max_depth=3), []
    monkeypatch.setattr(plans, "_STEPS_A_GRAPH", 10)
    compute_one = engine.compute_one

    def count_ancestors(node):
        if stage_name(node) == "boost-lead":
            n_tasks.append(len(dask_graph([node], lambda node: None, lambda key: key)))
        return compute_one(node)

    monkeypatch.setattr(engine, "compute_one", count_ancestors)
    assert fit(model, "spread") == fit(model, "replicated")
    assert len(n_tasks) == 5 and max(n_tasks) == n_tasks[0]


def test_an_undisturbed_shard_walks_no_trees(monkeypatch):
    monkeypatch.setattr(plans, "_STEPS_A_GRAPH", 4)
    expected = fit(MODELS[0], "spread")
    monkeypatch.setattr(working, "find_leaves", None)
    assert fit(MODELS[0], "spread") == expected


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(0, 3), st.integers(0, 1)), min_size=1),
    st.sampled_from([0.125, 0.5, 0.75]),
)
def test_brackets_close_on_numpys_weighted_quantiles(rows, level):
    values, weights, groups = map(np.array, zip(*rows, strict=True))
    order, middle = np.argsort(groups).astype(np.uint32), np.sum(groups == 0)
    brackets, ranges = Brackets.around_all(level, 2), np.array([[0, middle], [middle, len(rows)]])
    for _ in range(8):
        brackets = brackets.narrowed(brackets.buckets(to_keys(values), weights, order, ranges))
    for group, found in enumerate(brackets.quantiles):
        own = np.repeat(values, weights * (groups == group))
        assert found == (np.quantile(own, level, method="inverted_cdf") if len(own) else 0)

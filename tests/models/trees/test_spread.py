"""The spread plan against the whole-tree plan, byte for byte; its budgets; the choice between the two; and resuming."""

from collections import Counter
from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dask.sizeof import sizeof
from numpy.testing import assert_array_equal

import dmlx
from dmlx import engine
from dmlx.models.trees.spread import top_trees
from dmlx.models.trees.tree import CATEGORY_SET
from tests.helpers import FEATURES, interrupted, mixed_table, model_bytes


def taking(plan):
    return dask.config.set({"dmlx.plan": plan})


@pytest.fixture
def small_blocks(tune):
    tune(max_block_rows=512)


@contextmanager
def spread(**thresholds):
    """Force the spread plan with some thresholds, and count its passes and its batches of subtrees."""
    steps = Counter()

    def count(event):
        if isinstance(event, engine.Progress) and event.done == 0:
            steps[{"tree-count-merge": "passes", "tree-subtrees": "batches"}.get(event.stage)] += 1

    thresholds.setdefault("direct_calls", False)  # only a pass that is a task graph reports its progress
    with engine.tuning.override(**thresholds), taking("spread"), engine.listening(count):
        yield steps


def whole_bytes(model, *data):
    with taking("replicated"):
        return model_bytes(model.fit(*data))


def awkward_table(n_rows, seed):
    """Beside the usual kinds: a wide category that matters, constant and nearly constant columns, and weights."""
    rows, rng = mixed_table(n_rows, seed), np.random.default_rng(seed)
    rank = rows["amount"].to_numpy().argsort().argsort()
    shop = rng.permutation(300)[(rank + rng.integers(0, n_rows // 50, n_rows)) * 290 // n_rows]
    extra = {
        "shop": pa.array(shop.astype(str), mask=rng.random(n_rows) < 0.02),
        "same": np.ones(n_rows),
        "rare": rng.random(n_rows) < 0.002,
        "whole": rng.integers(0, 4, n_rows) * 10,
        "uneven": rng.choice([0, 0.3, 1, 7.5], n_rows),
        "many": rank * 12 // n_rows,
        "steps": (rank * 4 // n_rows).astype(float),
    }
    return pa.table({name: rows[name] for name in rows.column_names} | extra)


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    family, target = (
        ["RandomForest", "ExtraTrees", "DecisionTree"][seed % 3],
        ["flag", "amount", "many", "steps", "label"][seed % 5],
    )
    is_regression = target in ("amount", "steps")
    params = {
        "max_depth": pick(None, None, 6, 9),
        "max_leaf_nodes": pick(None, None, 40),
        "min_samples_leaf": pick(1, 1, 7),
        "max_features": pick(1, 3, None),
        "max_bins": pick(8, 255, 1000),
        "random_state": seed,
    }
    if not is_regression:
        params |= {"criterion": pick("gini", "gini", "entropy"), "class_weight": pick(None, None, "balanced")}
    if family != "DecisionTree":
        sampling = pick({"oob_importance": True}, {"max_samples": 0.6}, {"bootstrap": False}, {})
        params |= {"n_estimators": 3, **sampling}
    model = getattr(dmlx, family + ("Regressor" if is_regression else "Classifier"))(**params)
    weight, rows = pick(None, None, "whole", "uneven"), awkward_table(2500, seed)
    rows = rows.sort_by(target) if seed % 2 else rows
    rows = rows.select([*FEATURES, "same", "rare", *pick([], ["shop"]), target, *([weight] if weight else [])])
    sizes = {
        "subtree_task_rows": pick(60, 200),
        "max_histogram_bytes": pick(200_000, 2**24),
        "subtree_tasks_per_batch": pick(8, 30),
    }
    return model, (rows, target, weight), sizes | {"forest_shard_rows": pick(512, 1024)}


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 30))])
def test_both_plans_give_the_same_bytes(seed, small_blocks):
    model, data, sizes = random_case(seed)
    with dask.config.set(scheduler="synchronous"):
        expected = whole_bytes(model, *data)
        with spread(**sizes) as steps:
            assert model_bytes(model.fit(*data)) == expected
    assert steps["passes"] >= 2
    assert not (steps["batches"] and model.max_leaf_nodes)


@pytest.mark.parametrize(
    "model",
    [
        dmlx.DecisionTreeRegressor(min_samples_split=9),
        dmlx.DecisionTreeRegressor(max_leaf_nodes=25),
        dmlx.RandomForestRegressor(2, max_depth=5, max_features=2),
        dmlx.ExtraTreesRegressor(2, max_samples=20),
    ],
    ids=["deep", "best first", "forest", "few draws"],
)
@pytest.mark.parametrize("huge", ["amount", "uneven"])
def test_huge_targets_and_weights_give_the_same_bytes_in_both_plans(model, huge, small_blocks):
    frame = awkward_table(1500, 0).select([*FEATURES, "shop", "same", "amount", "uneven"]).to_pandas()
    frame.loc[[3, 700, 1400], huge] = [2.0**63, 1e100, 1e18]
    with dask.config.set(scheduler="synchronous"):
        expected = whole_bytes(model, frame, "amount", "uneven")
        with spread(subtree_task_rows=200, forest_shard_rows=512):
            assert model_bytes(model.fit(frame, "amount", "uneven")) == expected


def test_the_size_of_part_of_a_tree_is_stated_as_a_lower_bound():
    rows = mixed_table(4000).select([*FEATURES, "amount"])
    limit = dask.config.set({"dmlx.max-model-size": "10 kB"})
    with (
        limit,
        spread(subtree_task_rows=300, subtree_tasks_per_batch=1),
        pytest.raises(dmlx.DmlxError, match="would take at least"),
    ):
        dmlx.RandomForestRegressor(20).fit(rows, "amount")


def test_category_sets_in_the_top_and_in_subtrees_are_grafted(small_blocks):
    rows, model = awkward_table(12_000, 0).select(["colour", "shop", "age", "amount"]), dmlx.RandomForestRegressor(2)
    expected = whole_bytes(model, rows, "amount")
    kinds = model.trees_[0].nodes >> 62
    assert kinds[0] == CATEGORY_SET
    assert np.sum(kinds == CATEGORY_SET) > 8
    with spread(subtree_task_rows=3000, subtree_tasks_per_batch=2) as steps:
        assert model_bytes(model.fit(rows, "amount")) == expected
    assert steps["batches"] >= 3


def test_a_search_too_large_for_one_pass_is_continued():
    rows = awkward_table(2000, 1).select([*FEATURES, "shop", "flag"])
    model = dmlx.DecisionTreeClassifier(max_depth=2, generate_features=False)
    expected = whole_bytes(model, rows, "flag")
    with spread(max_histogram_bytes=1, subtree_task_rows=1) as steps:
        assert model_bytes(model.fit(rows, "flag")) == expected
    assert steps["passes"] == 3 * 6  # one for each node and feature


def test_trees_share_their_passes():
    rows = mixed_table(2000).select(["size", "age", "flag"])
    with spread(subtree_task_rows=1) as steps:
        dmlx.RandomForestClassifier(30, max_depth=3, max_features=None).fit(rows, "flag")
    assert (steps["passes"], steps["batches"]) == (3, 0)


@pytest.mark.parametrize(("max_bins", "is_shipped"), [(4, False), (1000, True)])
def test_the_last_levels_go_the_way_that_sends_less(max_bins, is_shipped):
    rows, tree = mixed_table(4000).select(["size", "day", "amount"]), dmlx.DecisionTreeRegressor(max_depth=3)
    with spread(subtree_task_rows=4000) as steps:
        tree.set_params(max_bins=max_bins).fit(rows, "amount")
    assert bool(steps["batches"]) == is_shipped


def test_a_limit_on_leaves_takes_a_pass_a_level_and_not_a_split():
    with spread() as steps:
        tree = dmlx.DecisionTreeRegressor(max_leaf_nodes=200).fit(
            mixed_table(3000).select(["size", "amount"]), "amount"
        )
    assert tree.get_n_leaves() == 200
    assert steps["passes"] <= 2 * tree.get_depth()


@pytest.mark.parametrize("y", [np.arange(50.0), np.arange(50) % 2])
def test_resamples_without_weight_and_more_trees_than_grow_at_once(y):
    model = (dmlx.RandomForestRegressor if y.dtype == float else dmlx.RandomForestClassifier)(40)
    data = np.c_[:50], y, np.isin(np.arange(50), [6, 7])
    expected = whole_bytes(model, *data)
    with spread():
        assert model_bytes(model.fit(*data)) == expected


def test_per_row_predictions_are_the_same(small_blocks):
    rows, model = mixed_table(3000).select([*FEATURES, "label"]), dmlx.RandomForestClassifier(4, max_depth=5)
    expected = model.fit(rows, "label").oob_decision_function_
    with spread(forest_shard_rows=1024):
        assert_array_equal(model.fit(rows, "label").oob_decision_function_, expected)


def test_histograms_and_subtree_rows_keep_to_their_sizes(small_blocks, monkeypatch):
    """Dense histograms of the ids would take 130 kB per node."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(5000).astype(str), "x": rng.random(5000), "y": rng.random(5000)})
    histogram_sizes = []
    received_sizes = []
    merge = top_trees.merge_histograms
    shuffle = engine.Blocks.shuffle

    def measured(value, sizes):
        sizes.append(sizeof(value))
        return value

    def measured_shuffle(*args, **options):
        return shuffle(*args, **options).map(lambda rows: measured(rows, received_sizes))

    monkeypatch.setattr(top_trees, "merge_histograms", lambda *parts: measured(merge(*parts), histogram_sizes))
    monkeypatch.setattr(engine.Blocks, "shuffle", measured_shuffle)
    with spread(max_histogram_bytes=300_000, subtree_task_rows=400, forest_shard_rows=2048) as steps:
        dmlx.ExtraTreesRegressor(2, generate_features=False).fit(frame.assign(y=frame.x + frame.y / 10), "y")
    assert 150_000 < max(histogram_sizes) < 310_000
    assert steps["passes"] < 20
    row_bytes = 4 + 2 + 32 + 1
    assert 300 * row_bytes < max(received_sizes) < 400 * row_bytes + 1000


def test_the_size_of_the_model_is_checked_early():
    rows = mixed_table(5000).select([*FEATURES, "flag"])
    small = dask.config.set({"dmlx.max-model-size": "10 MB"})
    with small, spread(subtree_tasks_per_batch=2) as steps, pytest.raises(dmlx.DmlxError, match="min_samples_leaf"):
        dmlx.RandomForestClassifier(100_000).fit(rows, "flag")
    assert steps["batches"] == 1


class TestTheChoiceOfPlan:
    rows = mixed_table(3000).select([*FEATURES, "flag"])

    def events(self, kind):
        events = []
        with engine.listening(events.append):
            self.forest = dmlx.RandomForestClassifier(5, max_depth=5).fit(self.rows, "flag")
        return [event for event in events if isinstance(event, kind)]

    def test_it_follows_the_memory_and_is_announced(self, tune):
        assert any(note.text.startswith("Plan: replicated") for note in self.events(engine.Note))
        expected = model_bytes(self.forest)
        tune(min_chunk_bytes=30_000, chunk_memory_share=0)
        with dask.config.set({"dmlx.memory-for-rows": 0}):  # so the shards and the subtrees' rows go to disk
            assert any(note.text.startswith("Plan: spread") for note in self.events(engine.Note))
            assert model_bytes(self.forest) == expected
            with taking("replicated"):
                assert any(note.text.startswith("Plan: replicated") for note in self.events(engine.Note))

    def test_an_unknown_plan_is_refused(self):
        with taking("fast"), pytest.raises(dmlx.DmlxError, match=r"dmlx\.plan"):
            self.events(engine.Note)

    def test_the_out_of_bag_curve_is_reported(self):
        points = [(point.step, point.value) for point in self.events(engine.Point)]
        assert points == list(enumerate(self.forest.oob_errors_, 1))


@pytest.mark.parametrize("first", ["replicated", "spread"])
@pytest.mark.parametrize("second", ["replicated", "spread"])
def test_an_interrupted_forest_continues_under_either_plan(first, second, tune):
    rows = mixed_table(2000).select([*FEATURES, "label"])
    model = dmlx.RandomForestClassifier(9, max_depth=8, oob_importance=True)
    expected = whole_bytes(model, rows, "label")
    tune(tree_visits_per_task=1, trees_per_pass=3)
    events = []

    def fit(plan):
        events.clear()
        with taking(plan), dask.config.set(scheduler="synchronous"), engine.listening(events.append):
            return model.fit(rows, "label")

    assert model_bytes(interrupted(lambda: fit(first), after=2, again=lambda: fit(second))) == expected
    n_finished = [event.done for event in events if isinstance(event, engine.Progress) and event.stage == "trees"]
    assert 0 < n_finished[0] < n_finished[-1] == 9


@pytest.mark.slow
class TestOnRealData:
    def check(self, model, rows, target, subtree_task_rows):
        with dask.config.set(scheduler="threads"):
            expected = whole_bytes(model, rows, target)
        with spread(subtree_task_rows=subtree_task_rows, forest_shard_rows=1) as steps:
            assert model_bytes(model.fit(rows, target)) == expected
        assert steps["passes"] >= 4
        assert steps["batches"]

    def test_flights(self, cluster):
        flights = dmlx.datasets.flights().filter("arr_delay IS NOT NULL").assign(late="arr_delay > 15")
        flights = flights.select(["late", "month", "day", "sched_dep_time", "carrier", "origin", "dest", "tailnum"])
        self.check(dmlx.RandomForestClassifier(2, min_samples_leaf=5, oob_importance=True), flights, "late", 40_000)

    def test_covertype(self, reference_data):
        self.check(dmlx.RandomForestClassifier(3), reference_data / "covertype", "Cover_Type", 8000)

    def test_ames(self, reference_data):
        self.check(dmlx.RandomForestRegressor(3, oob_importance=True), reference_data / "ames", "Sale_Price", 200)

"""Where the steps of a fit run. Every plan gives the same trees.

The client submits many steps at once: as one task if there is one shard, and otherwise as one graph. A batch depends on
the shards and on the trees so far, but on no earlier batch. So a lost worker costs one batch, and one walk of its rows
down the trees.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import chain, pairwise
from typing import Any, NamedTuple

import dask
import dask.threaded
import numpy as np

from dmlx import engine, rules
from dmlx.engine.context import reporter
from dmlx.engine.execution import LocalBackend, current_backend
from dmlx.errors import DmlxError
from dmlx.models.trees.boosting.leading import Fitted, Progress, begin, lead
from dmlx.models.trees.boosting.losses import Loss
from dmlx.models.trees.boosting.messages import Answer, Recipe
from dmlx.models.trees.boosting.shards import join_parts
from dmlx.models.trees.boosting.working import Worksite
from dmlx.models.trees.splitting import NEWTON_SLOTS
from dmlx.models.trees.tree import Tree

# Seconds, roughly: a step's work for each row and feature, and what spreading adds to a step and for each shard.
_CELL_SECONDS = 3e-10
_THREAD_COSTS, _CLUSTER_COSTS = (5e-4, 1e-4), (4e-3, 1.5e-3)
_TASK_SECONDS = 0.5
_STEPS_A_GRAPH, _MOST_STEPS_A_TASK = 128, 512
_FEW_SHARDS, _FAN_IN = 4, 8
_SHARD_SHARE, _HISTOGRAM_SHARE = 0.25, 0.2  # of a worker's memory
_MOST_SHARD_ROWS = 2**30


class Outcome(NamedTuple):
    trees: list[Fitted]  # up to the best round
    history: np.ndarray  # float64 (rounds, 2): the mean training and held-out loss


class _Turn(NamedTuple):
    """An answer to the request of `progress`, or None if there is none yet. One turn of a step carries `progress`."""

    answer: Any
    progress: Progress | None


def boost(binned: Sequence[engine.Blocks], n_rows: int, loss: Loss, recipe: Recipe) -> Outcome:
    """`binned` are the training blocks and any held-out ones, each block as its bins and its `Part`."""
    memory, progress, trees = engine.worker_memory(), begin(loss, recipe), list[Fitted]()
    _check_histograms(n_rows, recipe, memory)
    sites = engine.persist(_worksites(binned, _n_shards(n_rows, recipe, memory), recipe))
    if len(sites) > 1:
        # Dask places a task by counting each worker's tasks, so any others now could put two shards on one worker.
        ready = engine.stage("boost-ready")
        engine.compute([ready(bool, site) for site in sites])
    steps_a_task = min(_MOST_STEPS_A_TASK, math.ceil(_TASK_SECONDS / _step_seconds(n_rows, recipe)))
    report = reporter("boost-rounds", recipe.n_rounds)
    while not progress.is_done:
        model = engine.constant("boost-model", [fitted.tree for fitted in trees])
        if len(sites) == 1:
            last = engine.stage("boost-grow")(_take_steps, sites[0], model, progress, recipe, steps_a_task)
        else:
            n_trees_left = recipe.n_rounds * recipe.n_outputs - progress.request.number
            n_steps = min(_STEPS_A_GRAPH, n_trees_left * min(recipe.limits.max_depth, 16) + 2)
            last = (_among_few if len(sites) <= _FEW_SHARDS else _among_many)(sites, model, progress, recipe, n_steps)
        progress = engine.compute_one(last)
        trees += progress.trees
        progress = progress._replace(trees=())
        report(recipe.n_rounds if progress.is_done else len(progress.history))
    return Outcome(trees[: progress.best_round * recipe.n_outputs], np.array(progress.history))


def _check_histograms(n_rows: int, recipe: Recipe, memory: int) -> None:
    limits = recipe.limits
    widest = min(2 ** min(limits.max_depth - 1, 62), 2 * limits.max_leaves, n_rows // limits.min_leaf)
    if (needed := widest * int(recipe.layout.n_bins.sum()) * NEWTON_SLOTS * 8) > _HISTOGRAM_SHARE * memory:
        raise DmlxError(
            f"A level of up to {widest:,} nodes needs {needed / 1e9:.1f} GB of histograms, too much for workers with "
            f"{memory / 1e9:.1f} GB. Lower max_depth, max_leaf_nodes or max_bins, or raise min_samples_leaf."
        )


def _step_seconds(n_rows: int, recipe: Recipe) -> float:
    return n_rows * (len(recipe.layout.n_bins) + 8) * _CELL_SECONDS


def _n_shards(n_rows: int, recipe: Recipe, memory: int) -> int:
    plan, cores, backend = dask.config.get("dmlx.plan", "auto"), engine.cores(), current_backend()
    rules.one_of("auto", "replicated", "spread").check("The Dask setting dmlx.plan", plan)
    fewest = math.ceil(max(Worksite.size(n_rows, recipe) / (_SHARD_SHARE * memory), n_rows / _MOST_SHARD_ROWS))
    if plan != "auto":
        return 1 if plan == "replicated" else max(2, cores, fewest)
    if fewest > cores:
        return cores * math.ceil(fewest / cores)
    if isinstance(backend, LocalBackend) and backend.get is not dask.threaded.get:
        return fewest  # a pool of processes would copy the shards for every step
    a_step, a_shard = _THREAD_COSTS if isinstance(backend, LocalBackend) else _CLUSTER_COSTS
    seconds = _step_seconds(n_rows, recipe)
    return min(range(fewest, cores + 1), key=lambda n: seconds / n + (n > 1) * (a_step + n * a_shard))


def _worksites(binned: Sequence[engine.Blocks], n_shards: int, recipe: Recipe) -> list[engine.Node]:
    make = engine.stage("boost-shard")
    if n_shards == 1:
        return [
            make(_join_runs, [(iter, (node,)) for blocks in binned for node in blocks.per_run("boost-bin")], recipe)
        ]
    # A shard reads its own rows, so that binned rows never travel.
    n_shards = min(n_shards, max(len(blocks.runs) for blocks in binned))
    dealt: list[list[Any]] = [[] for _ in range(n_shards)]
    for blocks in binned:
        ends = pairwise(len(blocks.runs) * shard // n_shards for shard in range(n_shards + 1))
        for own, (start, stop) in zip(dealt, ends, strict=True):
            own += [(run.produce, run.args) for run in blocks.runs[start:stop]]
    return [make(_join_runs, own, recipe) for own in dealt]


def _join_runs(runs: list[tuple[Callable[..., Iterable[Any]], tuple]], recipe: Recipe) -> Worksite:
    return Worksite(join_parts(chain.from_iterable(produce(*args) for produce, args in runs), recipe.layout), recipe)


def _answer(site: Worksite, model: list[Tree], progress: Progress) -> Answer | None:
    """Steps that come after the end of the fit do nothing."""
    return None if progress.is_done else site.answer(progress.request, model + [new.tree for new in progress.trees])


def _take_steps(site: Worksite, model: list[Tree], progress: Progress, recipe: Recipe, n_steps: int) -> Progress:
    for _ in range(n_steps):
        if (progress := lead(_answer(site, model, progress), progress, recipe)).is_done:
            break
    return progress


def _among_few(
    sites: list[engine.Node], model: engine.Node, start: Progress, recipe: Recipe, n_steps: int
) -> engine.Node:
    """Every shard gets all the answers and leads for itself, so a step waits for the scheduler only once."""
    make, turns = engine.stage("boost-step"), list[Any]([_Turn(None, start)])
    for _ in range(n_steps):
        turns = [make(_lead_and_answer, site, model, turns, recipe, site is sites[0]) for site in sites]
    return engine.stage("boost-lead")(_lead, turns, recipe)


def _lead_and_answer(site: Worksite, model: list[Tree], turns: list[_Turn], recipe: Recipe, is_first: bool) -> _Turn:
    progress = _lead(turns, recipe)
    return _Turn(_answer(site, model, progress), progress if is_first else None)


def _among_many(
    sites: list[engine.Node], model: engine.Node, start: Progress, recipe: Recipe, n_steps: int
) -> engine.Node:
    """Answers merge in a tree, one task leads, and no histogram comes back."""
    ask, count, merge, finish = (engine.stage(f"boost-{name}") for name in ("ask", "count", "merge", "lead"))
    progress: Any = start
    for _ in range(n_steps):
        request = ask(_without_histograms, progress)
        answers = [count(_answer, site, model, request) for site in sites]
        while len(answers) > _FAN_IN:
            answers = [merge(_merged, answers[first : first + _FAN_IN]) for first in range(0, len(answers), _FAN_IN)]
        progress = finish(_lead_from, answers, progress, recipe)
    return progress


def _without_histograms(progress: Progress) -> Progress:
    return progress._replace(growth=progress.growth._replace(parents=[]))


def _merged(answers: list[Any]) -> Answer | None:
    return None if answers[0] is None else reduce(lambda first, second: first.merged(second), answers)


def _lead(turns: list[_Turn], recipe: Recipe) -> Progress:
    assert turns[0].progress
    return _lead_from([turn.answer for turn in turns], turns[0].progress, recipe)


def _lead_from(answers: list[Any], progress: Progress, recipe: Recipe) -> Progress:
    return progress if answers[0] is None else lead(_merged(answers), progress, recipe)

"""The graphs of a fit's steps. Every plan gives the same trees.

The client submits many steps at once: as one task if there is one shard, and otherwise as one graph. A batch depends on
the shards and on the trees so far, but on no earlier batch. So a lost worker costs one batch, and one walk of its rows
down the trees. A resumed fit costs that walk too.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.engine.context import reporter
from dmlx.errors import DmlxError
from dmlx.models.trees.boosting.leading import Fitted, Progress, begin, lead, rewound
from dmlx.models.trees.boosting.messages import Answer, Recipe
from dmlx.models.trees.boosting.placing import step_seconds, worksites
from dmlx.models.trees.boosting.working import Worksite
from dmlx.models.trees.splitting import NEWTON_SLOTS
from dmlx.models.trees.tree import Tree
from dmlx.optimize.losses import Loss

_TASK_SECONDS = 0.5
_STEPS_A_GRAPH, _MOST_STEPS_A_TASK = 128, 512
_FEWEST_STEPS_A_GRAPH, _ANSWERS_A_GRAPH = 4, 2048
_FEW_SHARDS, _FAN_IN = 4, 8
_HISTOGRAM_SHARE = 0.2  # of a worker's memory


class Outcome(NamedTuple):
    trees: list[Fitted]  # up to the best round
    history: np.ndarray  # float64 (rounds, 2): the mean training and held-out loss


class _Turn(NamedTuple):
    """An answer to the request of `progress`, or None if there is none yet. One turn of a step carries `progress`."""

    answer: Any
    progress: Progress | None


def boost(binned: Sequence[engine.Blocks], n_rows: int, loss: Loss, recipe: Recipe) -> Outcome:
    """`binned` are the training blocks and any held-out ones, each block as its bins and its `BlockTargets`."""
    _check_histograms(n_rows, recipe, engine.worker_memory())
    journal, report = engine.journal("boost-rounds"), reporter("boost-rounds", recipe.n_rounds)
    trees = [fitted for entry in journal.entries for fitted in entry.trees]
    progress = journal.entries[-1]._replace(trees=()) if journal.entries else begin(loss, recipe)
    sites = [] if progress.is_done else worksites(binned, n_rows, recipe)
    n_written, n_reported = len(trees), 0
    while not progress.is_done:
        progress = engine.compute_one(_batch(sites, trees, progress, recipe, n_rows))
        trees += progress.trees
        progress = progress._replace(trees=())
        if len(trees) > n_written and journal.is_due:
            journal.append(rewound(progress, recipe)._replace(trees=tuple(trees[n_written:])))
            n_written = len(trees)
        _report_losses(progress.history, n_reported)
        n_reported = len(progress.history)
        report(recipe.n_rounds if progress.is_done else n_reported)
    return Outcome(trees[: progress.best_round * recipe.n_outputs], np.array(progress.history))


def _batch(sites: list[engine.Task], trees: list[Fitted], start: Progress, recipe: Recipe, n_rows: int) -> engine.Task:
    """The progress after some more steps."""
    model = engine.broadcast("boost-model", [fitted.tree for fitted in trees])
    if len(sites) == 1:
        n_steps = min(_MOST_STEPS_A_TASK, math.ceil(_TASK_SECONDS / step_seconds(n_rows, recipe)))
        return engine.stage("boost-grow")(_take_steps, sites[0], model, start, recipe, n_steps)
    n_trees_left = recipe.n_rounds * recipe.n_outputs - start.request.number
    n_steps_left = n_trees_left * min(recipe.limits.max_depth, 16) + 1 - start.request.splits.depth
    n_steps = min(_STEPS_A_GRAPH, max(_FEWEST_STEPS_A_GRAPH, _ANSWERS_A_GRAPH // len(sites)), max(1, n_steps_left) + 1)
    return (_among_few if len(sites) <= _FEW_SHARDS else _among_many)(sites, model, start, recipe, n_steps)


def _report_losses(history: Sequence[tuple[float, float]], n_reported: int) -> None:
    for number, (training, held_out) in enumerate(history[n_reported:], n_reported + 1):
        engine.report_point("training loss", number, training)
        if not math.isnan(held_out):
            engine.report_point("validation loss", number, held_out)


def _check_histograms(n_rows: int, recipe: Recipe, memory: int) -> None:
    limits = recipe.limits
    widest = min(2 ** min(limits.max_depth - 1, 62), 2 * limits.max_leaves, n_rows // limits.min_leaf)
    if (needed := widest * int(recipe.layout.n_bins.sum()) * NEWTON_SLOTS * 8) > _HISTOGRAM_SHARE * memory:
        raise DmlxError(
            f"A level of up to {widest:,} nodes needs {needed / 1e9:.1f} GB of histograms, too much for workers with "
            f"{memory / 1e9:.1f} GB. Lower max_depth, max_leaf_nodes or max_bins, or raise min_samples_leaf."
        )


def _answer(site: Worksite, model: list[Tree], progress: Progress) -> Answer | None:
    """Steps that come after the end of the fit do nothing."""
    return None if progress.is_done else site.answer(progress.request, model + [new.tree for new in progress.trees])


def _take_steps(site: Worksite, model: list[Tree], progress: Progress, recipe: Recipe, n_steps: int) -> Progress:
    for _ in range(n_steps):
        if (progress := lead(_answer(site, model, progress), progress, recipe)).is_done:
            break
    return progress


def _among_few(
    sites: list[engine.Task], model: engine.Task, start: Progress, recipe: Recipe, n_steps: int
) -> engine.Task:
    """Every shard gets all the answers and leads for itself, so a step waits for the scheduler only once."""
    make, turns = engine.stage("boost-step"), list[Any]([_Turn(None, start)])
    for _ in range(n_steps):
        turns = [make(_lead_and_answer, site, model, turns, recipe, site is sites[0]) for site in sites]
    return engine.stage("boost-lead")(_lead, turns, recipe)


def _lead_and_answer(site: Worksite, model: list[Tree], turns: list[_Turn], recipe: Recipe, is_first: bool) -> _Turn:
    progress = _lead(turns, recipe)
    return _Turn(_answer(site, model, progress), progress if is_first else None)


def _among_many(
    sites: list[engine.Task], model: engine.Task, start: Progress, recipe: Recipe, n_steps: int
) -> engine.Task:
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

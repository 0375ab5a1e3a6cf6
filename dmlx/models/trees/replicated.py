"""The plan in which tasks grow whole trees.

One pass bins the table, and each worker receives the result once: a byte a feature, or two. A task then grows a few
trees without talking to anyone.
"""

import math
from collections.abc import Sequence
from itertools import chain, pairwise

from dmlx import engine
from dmlx.models.trees.budget import check_model_size, room_for_model
from dmlx.models.trees.training import GrownTree, TrainingRows, TreeParams, grow_tree, join_rows

_VISITS_A_TASK = 3e6  # rows × features tried: about a tenth of a second
_TASKS_A_CORE = 3  # at least, so that the cores finish together


def whole_table(binned: engine.Blocks) -> engine.Task:
    """All the blocks as one persisted `TrainingRows`, which each worker that grows trees holds once."""
    return engine.persist([engine.stage("tree-table", broadcast=True)(_join_runs, binned.per_partition("tree-bin"))])[0]


def _join_runs(runs: list[list[TrainingRows]]) -> TrainingRows:
    return join_rows(chain.from_iterable(runs))


def grow_batches(whole: engine.Task, params: TreeParams, numbers: range) -> list[engine.Task]:
    """Nodes that give the trees `numbers` as lists of `GrownTree`, in order."""
    if not numbers:
        return []
    visits = len(numbers) * (params.bootstrap.n_draws or params.bootstrap.n_rows) * params.rules.n_tried
    fewest = _TASKS_A_CORE * engine.cores() if visits > _VISITS_A_TASK / 10 else 1
    n_tasks = min(len(numbers), max(fewest, math.ceil(visits / _VISITS_A_TASK)))
    make, room = engine.stage("tree-grow", broadcast=True), room_for_model()
    ends = pairwise(len(numbers) * task // n_tasks for task in range(n_tasks + 1))
    return [make(_grow_batch, whole, params, numbers[start:stop], room) for start, stop in ends]


def _grow_batch(whole: TrainingRows, params: TreeParams, numbers: Sequence[int], room: int) -> list[GrownTree]:
    space, grown = params.workspace(params.bootstrap.n_rows), []
    for number in numbers:
        counts = params.bootstrap.counts_of(number, whole)
        frozen = grow_tree(whole.binned, counts, params.root_key(number), params, space)
        check_model_size(frozen.tree.nbytes, params.n_trees, room)
        grown.append(GrownTree.of(frozen, params.layout))
    return grown

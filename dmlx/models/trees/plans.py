"""Choosing between the two plans, and driving either. They give the same trees, so a fit can resume under the other.

Every worker holds the binned table if it can: see `replicated`. Otherwise the rows stay in shards: see `spread`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import block_rows
from dmlx.engine.caching import reserve
from dmlx.engine.context import listeners, reporter
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.budget import Budget, Workers, asked_plan
from dmlx.models.trees.replicated import grow_batches, whole_table
from dmlx.models.trees.spread.driver import grow_spread
from dmlx.models.trees.training import (
    GrownTree,
    RowScales,
    TrainingRows,
    TreeParams,
    bin_block,
    bytes_per_row,
    join_rows,
)

_TASKS_A_CORE = 4  # between two looks at the journal
_RUNS_A_CORE = 16  # at most, in a pass over the whole table

# Given nodes for all the trees, as lists of `GrownTree`, it makes a node for its result.
Analysis = Callable[[list[engine.Task]], engine.Task]


@dataclass(frozen=True)
class Shards:
    rows: engine.Blocks  # one `TrainingRows` a run, persisted
    first_blocks: list[int]


class ForestPlan(NamedTuple):
    params: TreeParams
    table: engine.Task | Shards  # a node gives the whole table
    budget: Budget
    block_rows: int

    @property
    def blocks(self) -> engine.Blocks:
        """The binned table as `TrainingRows`, cut exactly like the dataset's own blocks."""
        size = self.block_rows
        if isinstance(self.table, Shards):
            shards = zip(self.table.first_blocks, self.table.rows.partitions, strict=True)
            return engine.Blocks(
                [engine.Partition(at, _cut_shard, (run.produce, run.args, size)) for at, run in shards]
            )
        n_blocks = -(-self.params.bootstrap.n_rows // size)
        runs = engine.split_into_partitions(n_blocks, max_blocks=-(-n_blocks // (_RUNS_A_CORE * engine.cores())))
        return engine.Blocks([engine.Partition(run.start, _cut_whole, (self.table, run, size)) for run in runs])


def _cut_shard(produce: Callable[..., Iterable[TrainingRows]], args: tuple, size: int) -> Iterator[TrainingRows]:
    for shard in produce(*args):
        yield from (shard.between(start, start + size) for start in range(shard.start, shard.stop, size))


def _cut_whole(whole: TrainingRows, blocks: range, size: int) -> Iterator[TrainingRows]:
    return (whole.between(block * size, (block + 1) * size) for block in blocks)


def make_plan(data: Dataset, binner: Binner, scales: RowScales, max_bins: int, params: TreeParams) -> ForestPlan:
    """Start binning the table. Fits that run side by side on the same rows and columns share the result."""
    n_rows = len(data.table)
    asked, workers, row_bytes = asked_plan(), Workers.present(), bytes_per_row(binner.layout, data.roles, scales)
    is_spread = asked == "spread" or (asked == "auto" and not workers.can_replicate(params, row_bytes))
    budget, size = workers.budget(params, row_bytes), block_rows(len(data.column_names))

    def make() -> engine.Task | Shards:
        blocks = data.blocks(max_blocks=max(1, budget.shard_rows // size) if is_spread else None)
        binned = blocks.map(bin_block, engine.broadcast("tree-edges", binner), data.roles, scales)
        return _shards(binned, n_rows * row_bytes) if is_spread else whole_table(binned)

    roles = data.roles._replace(classes=data.roles.classes is None)
    table = data.table.memo.share(("binned", tuple(map(id, data.features)), roles, max_bins, scales, is_spread), make)
    binned = f"{format_bytes(n_rows * row_bytes)} of binned rows"
    if isinstance(table, Shards):
        engine.report_note(f"Plan: spread, with {binned} in {len(table.first_blocks):,} shard(s).")
    else:
        engine.report_note(f"Plan: replicated, with all {binned} on each worker.")
    return ForestPlan(params, table, budget, size)


def _shards(binned: engine.Blocks, n_bytes: int) -> Shards:
    rows = binned.by_partition(join_rows).map(reserve(n_bytes)).persist("tree-shard")
    # Dask places a task by counting each worker's tasks, so any others now could put the shards unevenly.
    engine.compute(rows.per_partition("tree-ready", bool))
    return Shards(rows, [run.first for run in binned.partitions])


def grow_trees(
    plan: ForestPlan, analyses: Mapping[str, Analysis] | None = None
) -> tuple[list[GrownTree], dict[str, Any]]:
    """All the trees, of which an interrupted run may have grown the first, and the result of each analysis."""
    params, analyses = plan.params, analyses or {}
    journal = engine.journal("trees") if params.n_trees > 1 else engine.Checkpoint(None, "trees")
    grown = [GrownTree(*own) for entry in journal.entries for own in entry]
    numbers, uncollected = range(len(grown), params.n_trees), []
    if isinstance(plan.table, Shards):
        _collect(grow_spread(plan.table.rows, params, plan.budget, numbers), grown, journal, params.n_trees)
        batches = [engine.broadcast("tree-model", grown)]
    else:
        uncollected = grow_batches(plan.table, params, numbers)
        batches = [engine.broadcast("tree-model", list(grown)), *uncollected] if grown else uncollected
        if journal.is_on:
            _collect(_in_turn(uncollected), grown, journal, params.n_trees)
            uncollected = []
    results = engine.compute([*(analyse(batches) for analyse in analyses.values()), *uncollected])
    late = [own for batch in results[len(analyses) :] for own in batch]
    return grown + late, dict(zip(analyses, results, strict=False))


def _in_turn(batches: list[engine.Task]) -> Iterator[list[GrownTree]]:
    """The batches' trees, a few at a time. The next few are under way before the client waits."""
    step = _TASKS_A_CORE * engine.cores()
    engine.persist(batches[:step])
    for start in range(0, len(batches), step):
        engine.persist(batches[start + step : start + 2 * step])
        with listeners.set_to(()):  # progress counts all the trees, not these few tasks
            arrived = engine.compute(batches[start : start + step])
        yield [own for batch in arrived for own in batch]


def _collect(
    arrivals: Iterable[list[GrownTree]], grown: list[GrownTree], journal: engine.Checkpoint, n_trees: int
) -> None:
    """Add the arrivals to `grown`, and now and then to the journal."""
    n_written, report = len(grown), reporter("trees", n_trees)
    report(n_written)
    for arrived in arrivals:
        grown += arrived
        report(len(grown))
        if journal.is_due:
            journal.append([tuple(own) for own in grown[n_written:]])
            n_written = len(grown)

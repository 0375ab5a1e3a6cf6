"""Metrics over every replicate. Sums take the place of the metrics' own summaries, and the same formulas finish them.

An area under a curve depends on ranks. Given each curve's thresholds, rows are tallied between them in the same pass
as everything else, which streams, and is exact when every distinct score is a threshold. Otherwise the rows are sorted.
"""

from functools import partial
from typing import Any

import numpy as np

from dmlx import engine
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.bootstrap.rank_statistics import Ranked, resampled_ranks, walk_areas
from dmlx.evaluation.bootstrap.sums import SummandBlock, Summands, centred_squares, resampled_sums
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import ROW_LOSSES, Classes, Scored, metric_named, signed_errors
from dmlx.metrics.confusion import Outcomes
from dmlx.metrics.measure import ScoringTask
from dmlx.metrics.regression import ErrorSums, shortfalls_of


def tallied_scores(blocks: engine.Blocks, task: ScoringTask, draws: Draws, thresholds: list[np.ndarray]) -> np.ndarray:
    """(replicates, cells, scores) from blocks of `Scored` with units. `thresholds` ascend, for each ranked class."""
    names = sorted({metric_named(metric).summary for metric in task.metrics})
    sums = resampled_sums(blocks.map(_tally, names, task.shape, thresholds), draws)
    return engine.compute_one(engine.stage("bootstrap-score")(_finish, sums, names, task))


def sorted_scores(
    blocks: engine.Blocks, task: ScoringTask, draws: Draws, n_rows: int, is_paired: bool = False
) -> np.ndarray:
    """The same for a task whose metrics are all areas, exactly."""
    walk = partial(walk_areas, with_precision=any("precision" in name for name in task.metrics))
    found = resampled_ranks(blocks.map(_rank, task.shape), draws, walk, n_rows, len(task.shape.ranked), is_paired)
    return task.values({"score_counts": threshold_curves.Areas(*np.moveaxis(found, -1, 0))})


def _rank(block: Scored, classes: Classes) -> Ranked:
    assert block.units is not None
    signs = np.where(block.truth == np.array(classes.ranked)[:, None], 1.0, -1.0)
    return Ranked(block.units, -block.ranking_scores.T[classes.ranked], signs * block.row_weights)


def _tally(block: Scored, names: list[str], classes: Classes, thresholds: list[np.ndarray]) -> SummandBlock:
    assert block.units is not None
    weights = block.row_weights
    tallies = []
    for name in names:
        if name == "confusion":
            tallies += _tally_outcomes(block, classes.size)
        elif name == "score_counts":
            tallies += [_tally_between(block, *pair) for pair in zip(classes.ranked, thresholds, strict=True)]
        elif name == "errors":
            misses = np.abs(shortfalls_of(block.truth, block.predicted, weights))
            tallies += [
                Summands([weights * misses**2, weights * misses]),
                Summands([weights, block.truth], is_anchored=True),
            ]
        elif name == "signed_errors":
            tallies.append(Summands(signed_errors(block)))
        else:
            tallies.append(Summands([weights * ROW_LOSSES[name](block), weights]))
    return SummandBlock(block.units, tallies)


def _tally_outcomes(block: Scored, n_classes: int) -> list[Summands]:
    """Hits and misses by actual class. With more than two classes, misses by predicted class too."""
    misses = block.row_weights * (block.truth != block.predicted)
    by_actual = Summands([block.row_weights - misses, misses], block.truth, n_classes)
    return [by_actual] if n_classes == 2 else [by_actual, Summands([misses], block.predicted, n_classes)]


def _tally_between(block: Scored, positive: int, thresholds: np.ndarray) -> Summands:
    positives = block.row_weights * (block.truth == positive)
    bins = np.searchsorted(thresholds, block.ranking_scores[:, positive], "right")
    return Summands([positives, block.row_weights - positives], bins, len(thresholds) + 1)


def _finish(sums: tuple[np.ndarray, ...], names: list[str], task: ScoringTask) -> np.ndarray:
    parts = (np.moveaxis(part, -1, 0) for part in sums)
    summaries = dict[str, Any]()
    with np.errstate(invalid="ignore", divide="ignore"):
        for name in names:
            if name == "confusion":
                hits, missed = next(parts)
                mistaken = missed[..., ::-1] if task.shape.size == 2 else next(parts)[0]
                summaries[name] = Outcomes(hits, mistaken, missed, hits + missed + mistaken > 0)
            elif name == "score_counts":
                summaries[name] = threshold_curves.Areas(
                    *np.stack([threshold_curves.areas(*next(parts)) for _ in task.shape.ranked], axis=-1)
                )
            elif name == "errors":
                squared, absolute = next(parts)[..., 0]
                weight, total, squares = next(parts)[..., 0]
                summaries[name] = ErrorSums(weight, squared, absolute, centred_squares(weight, total, squares))
            else:
                summaries[name] = np.moveaxis(next(parts)[..., 0], 0, -1)
        return task.values(summaries)

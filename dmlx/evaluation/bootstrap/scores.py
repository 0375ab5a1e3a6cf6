"""Metrics for every bootstrap replicate. Resampled sums replace the metrics' summaries, and the same formulas apply.

An area under a curve depends on ranks. Given thresholds for each curve, the rows are binned between them, in the same
pass as everything else. That is exact when every distinct score is a threshold. Otherwise the rows can be sorted.
"""

from functools import partial
from typing import Any

import numpy as np

from dmlx import engine
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.bootstrap.rank_statistics import Ranked, resampled_ranks, scan_areas
from dmlx.evaluation.bootstrap.sums import SummandBlock, Summands, centred_squares, resampled_sums
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import DEVIANCE, ROW_LOSSES, Classes, Scored, deviance_summands, metric_named, signed_errors
from dmlx.metrics.confusion import Outcomes
from dmlx.metrics.measure import ScoringTask
from dmlx.metrics.regression import shortfalls_of


def summed_scores(blocks: engine.Blocks, task: ScoringTask, draws: Draws, thresholds: list[np.ndarray]) -> np.ndarray:
    """Return (replicates, cells, scores) from one pass over blocks of `Scored` that have units.

    `thresholds` has an ascending array for each ranked class, if any metric is an area.
    """
    names = sorted({metric_named(metric).summary for metric in task.metrics})
    sums = resampled_sums(blocks.map(_summands_of, names, task.shape, thresholds), draws)
    return engine.compute_one(engine.stage("bootstrap-score")(_finish, sums, names, task))


def sorted_scores(
    blocks: engine.Blocks, task: ScoringTask, draws: Draws, n_rows: int, is_paired: bool = False
) -> np.ndarray:
    """Return (replicates, cells, scores) exactly, by sorting the rows. All the task's metrics must be areas."""
    scan = partial(scan_areas, with_precision=any("precision" in name for name in task.metrics))
    areas = resampled_ranks(blocks.map(_rank, task.shape), draws, scan, n_rows, len(task.shape.ranked), is_paired)
    return task.values({"score_counts": threshold_curves.Areas(*np.moveaxis(areas, -1, 0))})


def _rank(block: Scored, classes: Classes) -> Ranked:
    assert block.units is not None
    signs = np.where(block.truth == np.array(classes.ranked)[:, None], 1.0, -1.0)
    return Ranked(block.units, -block.ranking_scores.T[classes.ranked], signs * block.row_weights)


def _summands_of(block: Scored, names: list[str], classes: Classes, thresholds: list[np.ndarray]) -> SummandBlock:
    assert block.units is not None
    weights = block.row_weights
    summands = []
    for name in names:
        if name == "confusion":
            summands += _confusion_summands(block, classes.size)
        elif name == "score_counts":
            summands += [_binned_scores(block, *pair) for pair in zip(classes.ranked, thresholds, strict=True)]
        elif name == "errors":
            misses = np.abs(shortfalls_of(block.truth, block.predicted, weights))
            summands.append(Summands([weights * misses**2, weights * misses, weights]))
        elif name == "squares":
            summands.append(Summands([weights * shortfalls_of(block.truth, block.predicted, weights) ** 2]))
            summands.append(Summands([weights, block.truth], is_anchored=True))
        elif name == "signed_errors":
            summands.append(Summands(signed_errors(block)))
        elif name.startswith(DEVIANCE):
            summands.append(Summands(deviance_summands(block, name)))
        else:
            summands.append(Summands([weights * ROW_LOSSES[name](block), weights]))
    return SummandBlock(block.units, summands)


def _confusion_summands(block: Scored, n_classes: int) -> list[Summands]:
    """Return hits and misses by actual class and, with more than two classes, misses by predicted class."""
    misses = block.row_weights * (block.truth != block.predicted)
    by_actual = Summands([block.row_weights - misses, misses], block.truth, n_classes)
    return [by_actual] if n_classes == 2 else [by_actual, Summands([misses], block.predicted, n_classes)]


def _binned_scores(block: Scored, positive: int, thresholds: np.ndarray) -> Summands:
    positives = block.row_weights * (block.truth == positive)
    bins = np.searchsorted(thresholds, block.ranking_scores[:, positive], "right")
    return Summands([positives, block.row_weights - positives], bins, len(thresholds) + 1)


def _finish(sums: tuple[np.ndarray, ...], names: list[str], task: ScoringTask) -> np.ndarray:
    """Return the scores. `sums` are in the order in which `_summands_of` lists them."""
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
            elif name == "squares":
                (errors,) = next(parts)[..., 0]
                summaries[name] = np.stack([errors, centred_squares(*next(parts)[..., 0])], axis=-1)
            else:
                summaries[name] = np.moveaxis(next(parts)[..., 0], 0, -1)
        return task.values(summaries)

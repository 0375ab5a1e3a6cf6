"""The scores of users' metric functions, which one task computes from all of a fold's predictions.

A function is called once for each resample, on rows that are repeated as often as they were drawn. Those are the same
resamples as every other metric's, so differences stay paired.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.evaluation.bootstrap.draws import Draws, replicate_counts
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.custom import MetricFunction
from dmlx.metrics.measure import ScoringTask

MAX_RESAMPLED_ROWS = 10**8  # rows times resamples
_COPIES = 4  # the blocks, the joined arrays, a resample and the function's own


class FunctionScore(NamedTuple):
    """One function's score."""

    value: float
    greater_is_better: bool
    resampled: np.ndarray  # (resamples,), with NaN where the score is undefined or was not computed


def function_scores(blocks: engine.Blocks, task: ScoringTask, n_rows: int, draws: Draws) -> list[FunctionScore]:
    """Return the score of each of the task's functions, from blocks of `Scored`."""
    name = task.functions[0]
    engine.require_on_worker(
        _COPIES * n_rows * task.bytes_per_row,
        f"The metric {name!r} is computed in one task, and {n_rows:,} rows are too many",
        "Use one of dmlx's own metrics.",
    )
    is_affordable = n_rows * draws.n_resamples <= MAX_RESAMPLED_ROWS
    if not is_affordable:
        message = f"The metric {name!r} gets no interval, since its rows times n_resamples pass {MAX_RESAMPLED_ROWS:,}."
        warnings.warn(f"{message} Lower n_resamples to get one.", stacklevel=2)
    parts = blocks.per_partition("predict")
    shared_task = engine.broadcast("metrics", task)  # so that a worker which cannot import a function reports that
    return engine.compute_one(engine.stage("score-function")(_score, parts, shared_task, draws, is_affordable))


def _score(parts: Sequence[list[Scored]], task: ScoringTask, draws: Draws, resamples: bool) -> list[FunctionScore]:
    rows = Scored.joined(list(chain.from_iterable(parts)))
    classes = None if task.classes is None else task.classes.to_numpy(zero_copy_only=False)

    def value(function: MetricFunction, positions: np.ndarray) -> float:
        arrays = (rows.truth, rows.predicted, rows.scores, rows.decisions, rows.weights)
        truth, predicted, scores, decisions, weights = (None if part is None else part[positions] for part in arrays)
        return function.value(truth, predicted, scores, decisions, weights, classes)  # type: ignore[arg-type]

    everything = np.arange(len(rows.truth))
    results = [
        FunctionScore(
            value(function, everything),
            function.is_greater_better(rows.truth, classes),
            np.full(draws.n_resamples, np.nan),
        )
        for function in task.functions
    ]
    for number in range(draws.n_resamples if resamples else 0):
        assert rows.units is not None
        drawn = np.repeat(everything, replicate_counts(rows.units, draws, 1 + number))
        for function, result in zip(task.functions, results, strict=True):
            with suppress(ValueError, ArithmeticError):  # such as for a resample that has only one class
                result.resampled[number] = value(function, drawn)
    return results

"""The table of a search's candidates and their scores, under the keys of scikit-learn's `cv_results_`."""

from typing import Any

import numpy as np

from dmlx.evaluation.scoring import Scores
from dmlx.evaluation.trials import TrialResult


def cv_results(
    settings: list[dict[str, Any]], outcomes: list[TrialResult], like: Scores, ranked_by: str, rounds: Any
) -> dict[str, Any]:
    """Return scikit-learn's `cv_results_`. The metric that ranks appears as "score" and under its own name.

    `rounds` is 0, or the round of successive halving that each entry belongs to. Later rounds rank first.
    """
    results: dict[str, Any] = {"params": settings, "error": [outcome.error for outcome in outcomes]}
    for name in dict.fromkeys(name for params in settings for name in params):
        results[f"param_{name}"] = np.fromiter((params.get(name) for params in settings), object)
    undefined = {name: values * np.nan for name, values in _statistics(like).items()}
    statistics = [undefined | (_statistics(outcome.test) if outcome.test else {}) for outcome in outcomes]
    for suffix, metric in [("score", ranked_by), *zip(like.names, like.names, strict=True)]:
        position = like.names.index(metric)
        columns = {name: np.array([candidate[name][position] for candidate in statistics]) for name in undefined}
        losses = -columns["mean"] if like.assessments[0].greater_is_better[position] else columns["mean"]
        losses = np.where(np.isfinite(losses), losses, np.inf)
        results |= {f"{name}_test_{suffix}": values for name, values in columns.items()}
        places = np.searchsorted(np.sort(losses), losses) - len(losses) * rounds
        results[f"rank_test_{suffix}"] = 1 + np.searchsorted(np.sort(places), places).astype(np.int64)
    return results


def _statistics(scores: Scores) -> dict[str, np.ndarray]:
    """Return the mean, interval, deviation and each fold's value of every score."""
    statistics = scores._statistics
    return statistics | {f"split{fold}": values for fold, values in enumerate(scores._by_fold)}

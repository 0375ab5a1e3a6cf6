"""Scores that still order the rows where probabilities have rounded to 0 or 1.

A saturated probability becomes a value outside [0, 1], on the same side, that grows with its log odds. All others
are kept, so blocks with and without saturated rows can be ranked together, and clipping gives the probabilities back.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from scipy.special import logsumexp

# Floats are dense near 0 and sparse near 1, so a probability loses its precision much sooner at the upper end.
_LOWEST = 1e-300
_HIGHEST = 1 - 1e-9
_LARGEST_LOGIT = 1e300


def ranking_scores(
    probabilities: np.ndarray, rows: pa.Table, logits_of: Callable[[pa.Table], np.ndarray | None]
) -> np.ndarray | None:
    """Return (rows, classes) scores to rank by, or None if the `probabilities` will do.

    `logits_of` is asked only about the saturated rows. It returns scores whose softmax is the probabilities, or for two
    classes the log odds of the second, or None if the model has nothing finer than its probabilities.
    """
    if not probabilities.size or (probabilities.min() >= _LOWEST and probabilities.max() <= _HIGHEST):
        return None
    is_saturated = ((probabilities < _LOWEST) | (probabilities > _HIGHEST)).any(axis=1)
    if (logits := logits_of(rows.filter(is_saturated))) is None:
        return None
    log_odds = _log_odds(np.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))
    rounded = probabilities[is_saturated]
    scores = probabilities.copy()
    beyond = [np.minimum(log_odds, 0), 1 + np.maximum(log_odds, 0)]
    scores[is_saturated] = np.select([rounded < _LOWEST, rounded > _HIGHEST], beyond, rounded)
    return scores


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Return the log odds of each row's likeliest class, and the log probabilities of the others.

    The two are equal for a probability near 0, and only the likeliest class can be near 1.
    """
    if logits.ndim == 1:
        return np.column_stack([-logits, logits])
    likeliest = np.arange(len(logits)), logits.argmax(axis=1)
    others = logits.copy()
    others[likeliest] = -np.inf
    log_odds = logits - logsumexp(logits, axis=1, keepdims=True)
    log_odds[likeliest] = logits[likeliest] - logsumexp(others, axis=1)
    return log_odds

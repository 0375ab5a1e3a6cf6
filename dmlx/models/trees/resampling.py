"""How many rows each member of a forest or of a bagging ensemble draws, and with what chances.

As in scikit-learn, rows are drawn in proportion to their weights, and each draw then counts once. Where the weights are
equal, exactly that many rows are drawn. Otherwise each row gets a Poisson count, which needs no other row.
"""

from numbers import Integral

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.errors import ParameterError
from dmlx.models.trees.training import RowSampler
from dmlx.models.trees.weights import summarise_weights
from dmlx.sampling.bootstrap import expected_draws

_NEVER_EMPTY = 40  # with so many expected draws, the chance of none is below 1e-17


def check_max_samples(max_samples: float | None, data: Dataset) -> None:
    """Refuse more draws than there are observations, be they rows or units of weight."""
    n_rows = len(data.table)
    total = data.weights.total
    if isinstance(max_samples, Integral) and max_samples > max(n_rows, total):
        weight = f", of total weight {total:,.0f}" if total > n_rows else ""
        message = f"max_samples is {max_samples:,}, but there are only {n_rows:,} rows{weight}."
        raise ParameterError(message, "max_samples")


def count_draws(max_samples: float | None, n_rows: int, total_weight: float = 0.0) -> int:
    """Return the number of draws. A fraction is of the total weight, or of the rows if they are more."""
    if max_samples is None:
        return n_rows
    if isinstance(max_samples, Integral):
        return int(max_samples)
    return max(1, round(max_samples * max(n_rows, total_weight)))


def plan_bootstrap(data: Dataset, max_samples: float | None, seed: int, n_members: int) -> RowSampler:
    """Say how `n_members` members draw from `data` with replacement."""
    n_rows = len(data.table)
    if data.roles.weight is None:
        return RowSampler(seed, n_rows, count_draws(max_samples, n_rows))
    summary = summarise_weights(data)
    # Outliers get their draws on top of these, since they would otherwise leave none to the other rows.
    n_ordinary, total_weight, _ = summary.ordinary()
    n_draws = count_draws(max_samples, n_ordinary, total_weight)
    if summary.lowest == summary.highest and n_draws <= n_ordinary == n_rows:
        return RowSampler(seed, n_rows, n_draws)
    bootstrap = RowSampler(seed, n_rows, min(n_draws, n_rows), rate=n_draws / total_weight)
    return bootstrap if n_draws >= _NEVER_EMPTY else _without_empty_resamples(bootstrap, data, n_members)


def _without_empty_resamples(bootstrap: RowSampler, data: Dataset, n_members: int) -> RowSampler:
    """Let members that drew no row draw again. Each attempt takes one pass over the weights."""
    name = str(data.roles.weight)
    attempts = np.zeros(n_members, np.uint8)
    pending = np.arange(n_members)
    while len(pending):
        bootstrap = bootstrap._replace(attempts=attempts.tobytes())
        partials = data.table.blocks([name]).map(_count_drawn, name, bootstrap, pending)
        pending = pending[engine.compute_one(partials.reduce("tree-draws", engine.add)) == 0]
        attempts[pending] += 1
    return bootstrap


def _count_drawn(block: Block, name: str, bootstrap: RowSampler, members: np.ndarray) -> np.ndarray:
    weights = weights_of(block, name)
    assert weights is not None and bootstrap.rate is not None
    means, _ = expected_draws(weights, bootstrap.rate)
    stop = block.start + len(means)
    return np.array([np.count_nonzero(bootstrap.counts(member, block.start, stop, means)) for member in members])

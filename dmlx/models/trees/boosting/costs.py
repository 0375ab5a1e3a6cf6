"""Rough times and sizes, from which boosting chooses how to divide its work. None of this changes a result."""

from typing import NamedTuple

from dmlx.models.trees.boosting.bins import PANEL_BYTES, SPARSE, FeatureTable
from dmlx.models.trees.boosting.params import BoostingParams

SECONDS_PER_BIN = 2.5e-10  # to count one feature of one row, or to write one cell
SECONDS_PER_SPARSE_BIN = 1.5e-9
SECONDS_PER_SEARCHED_CELL = 7e-10

_SECONDS_PER_ROW = 1.5e-9  # of a pass, beside counting its bins
_SECONDS_PER_SHARED_CELL = 3e-9  # to write a cell once more, send it and add it
_COUNTED_SHARE = 0.4  # of the rows, in an average pass
_BEST_FIRST_PASSES = 2  # for each doubling of the leaves


class FitCosts(NamedTuple):
    """The size of all the shards, and the seconds that an average pass takes on one core."""

    n_bytes: int
    over_rows: float
    searching: float
    sharding: float  # what having several shards adds


def binned_row_bytes(table: FeatureTable, sparse_per_row: float) -> float:
    """Return the size of one copy of a row's bins."""
    return int((table.storage[table.storage != SPARSE] + 1).sum()) + 6 * sparse_per_row


def estimate_costs(n_rows: int, sparse_per_row: float, params: BoostingParams) -> FitCosts:
    """`sparse_per_row` is how many values of sparse features an average row has."""
    table = params.features
    share = params.features_per_tree / len(table.n_bins)
    dense_widths = table.storage[table.storage != SPARSE] + 1
    dense_bytes = int(dense_widths.sum())
    by_row_bytes = share * (dense_bytes + 4 * sparse_per_row) + 8 * bool(sparse_per_row)
    bin_bytes = binned_row_bytes(table, sparse_per_row) + by_row_bytes
    n_floats = len(params.baseline) + (params.subsample < 1) + 2 * params.loss.is_costly + params.loss.has_normalisers
    # A row's target, weight, leaf and place in the partition take the rest.
    n_bytes = n_rows * (bin_bytes + 8 * (n_floats + params.n_gradients) + 24)

    per_row = len(dense_widths) * SECONDS_PER_BIN + sparse_per_row * SECONDS_PER_SPARSE_BIN
    counting = _COUNTED_SHARE * n_rows * share * per_row * (1 if params.n_gradients == 1 else 1 + params.n_gradients)
    n_leaves = params.limits.max_leaves
    if params.limits.is_best_first:
        n_counted_nodes = n_leaves / (_BEST_FIRST_PASSES * n_leaves.bit_length())
    else:
        n_counted_nodes = n_leaves / 2 / n_leaves.bit_length()
    n_cells = n_counted_nodes * share * int(table.n_bins[table.usable].sum())
    sharding = n_cells * _SECONDS_PER_SHARED_CELL
    if share * dense_bytes >= 2 * PANEL_BYTES * params.team.size:
        sharding += counting * (1 - 1 / params.team.size)  # idle threads would have saved this for one shard
    over_rows = counting + n_rows * _SECONDS_PER_ROW
    return FitCosts(int(n_bytes), over_rows, 2 * n_cells * SECONDS_PER_SEARCHED_CELL, sharding)

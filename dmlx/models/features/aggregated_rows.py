"""Recognising a table whose rows are the result of a GROUP BY, with their counts as weights.

Folds say nothing true of such rows. The same features come once for each class, so the other folds' mean target is the
opposite of a row's own.
"""

from dmlx.data.columns import holds
from dmlx.data.profile import Weights
from dmlx.data.table import Table
from dmlx.models.features.category_sample import SampledCategory, sample_rows

_MIN_MEAN_COUNT = 1.1  # That of a bootstrap sample is 1.
_MAX_DISTINCT_SHARE = 0.9  # of the rows, in each column
_MAX_EXAMINED_COLUMNS = 64


def is_aggregated(table: Table, features: list[str], weight: str, weights: Weights) -> bool:
    """Return whether the weights look like counts, and each of the `features` repeats its values."""
    if weights.n_fractional or weights.total < _MIN_MEAN_COUNT * len(table):
        return False
    names = [field.name for field in table.schema_of(features[:_MAX_EXAMINED_COLUMNS]) if holds(field.type)]
    rows = sample_rows(table, [*names, weight], weight, seed=0)
    return all(SampledCategory.of(rows[name]).n_levels <= _MAX_DISTINCT_SHARE * len(rows) for name in names)

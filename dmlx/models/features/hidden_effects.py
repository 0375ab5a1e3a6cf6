"""The last test before a column is left out: does it matter in a way that the target's plain means do not show?

Stronger columns may hide its effect, outliers may drown it, or it may only change the effect of another column. So a
sample's target is fitted to the other columns by least squares, and the column is tested against the residuals and
against their products with those columns. Every sampled row counts once, since uneven weights also hide an effect.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import chdtrc

from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs
from dmlx.models.features.category_sample import (
    MAX_SAMPLED_ROWS,
    MAX_SEARCHED_OUTPUTS,
    CategorySample,
    SampledCategory,
    orthonormal,
    sample_rows,
    without,
)
from dmlx.models.features.fold_sums import Outputs, outputs_for
from dmlx.models.features.inner_folds import InnerFolds, with_inner_folds
from dmlx.models.features.request import FeatureRequest

_N_FOLDS = 5
_MIN_ROWS = 20
_MAX_SAMPLED_COLUMNS = 256
_MAX_CONDITIONS = 32  # numeric columns, and as many categories. Those that say most of the target are taken.
_NUMBER_BINS = 16
_MIN_MODERATOR_SHARE = 0.1  # of the rows, for a level of another category to be tried in products
_LINES_AT_ONCE = 16
_MIN_TERM_ROWS = 20
_MIN_IDENTIFIED_SHARE = 0.9


class ResidualSample(CategorySample):
    """A sample of the rows, and what the columns that are not under test leave unexplained in it."""

    @classmethod
    def draw(
        cls, inputs: Inputs, request: FeatureRequest, tested: Sequence[str], max_rows: int = MAX_SAMPLED_ROWS
    ) -> Self | None:
        """Return a sample that also has the `tested` columns, or None if it would be too small to show anything."""
        others = [name for name in inputs.feature_names if name not in tested][:_MAX_SAMPLED_COLUMNS]
        others += [] if inputs.offset is None else [inputs.offset]
        fields = [field for field in inputs.table.schema_of(others) if holds(field.type)]
        table, folds = with_inner_folds(inputs, _N_FOLDS, request.seed)
        needs = [*tested, *(field.name for field in fields), *inputs.role_columns, folds.column]
        rows = sample_rows(table, needs, inputs.weight, request.seed, max_rows)
        if len(rows) < _MIN_ROWS:
            return None
        rows = _without_copies(rows, [str(inputs.target), *(field.name for field in fields)], tested)
        outputs = outputs_for(inputs, request)
        return cls(rows, fields, folds, outputs._replace(roles=outputs.roles._replace(weight=None)), request)

    def __init__(
        self, rows: pa.Table, fields: list[pa.Field], folds: InnerFolds, outputs: Outputs, request: FeatureRequest
    ) -> None:
        names = [field.name for field in fields if request.is_category(field)]
        super().__init__(rows, names, folds, outputs)
        self.rows = rows
        self._outputs = self._outputs[:MAX_SEARCHED_OUTPUTS]
        if outputs.by_class is None:  # the target's ranks resist outliers, and their squares show its spread
            ranks = _ranks(self._outputs)
            self._outputs = self._standardised(np.vstack([self._outputs, ranks, (ranks - 0.5) ** 2]))

        columns = [Column.of(field).numbers(rows) for field in fields if field.name not in names]
        numbers = np.array(columns, np.float64).reshape(len(columns), len(rows))
        plain = self._standardised(np.nan_to_num(numbers, posinf=0, neginf=0))
        chosen = self._most_telling(plain)
        ranks = _ranks(numbers[chosen])
        binned = [SampledCategory((line * _NUMBER_BINS).astype(np.int64), _NUMBER_BINS + 1) for line in ranks]
        categories = list(self.categories.values())
        first_statistics = np.array([self._statistics(category)[0] for category in categories]).reshape(-1, len(rows))
        categories = [categories[position] for position in self._most_telling(self._standardised(first_statistics))]

        statistics = [self._statistics(category) for category in (*binned, *categories)]
        residuals = []
        for position, target in enumerate(self._outputs):
            terms = np.vstack([np.ones(len(rows)), plain[chosen], *(lines[position] for lines in statistics)])
            residuals.append(without(orthonormal(terms), target))
        self._residuals = self._standardised(np.array(residuals))

        # The moderators are what the tested column may interact with. A linear model could not use that.
        moderators = np.vstack([ranks, (ranks - 0.5) ** 2, *map(_common_levels, categories)])
        moderators = self._standardised(moderators[: 0 if request.family == "linear" else None])
        self._moderators = moderators[moderators.any(axis=1)]

    def hidden_p_value(self, category: SampledCategory) -> float:
        """Return the chance that a useless category would seem to have so large a hidden effect."""
        is_single = np.bincount(category.codes)[category.codes] == 1
        codes, distinct = pd.factorize(np.where(is_single, -1, category.codes))  # together they may say something
        category = SampledCategory(codes, len(distinct))
        return float(min(1.0, *(self._p_value(category, lines) / share for lines, share in self._tests())))

    def term_p_values(self, terms: Any) -> np.ndarray:
        """Return the same for each column of a sparse matrix of `terms`, corrected for their number."""
        has_term = (terms > 0).astype(np.float64)
        counts = has_term.sum(axis=0)
        tested = np.flatnonzero(np.minimum(counts, len(self.rows) - counts) >= _MIN_TERM_ROWS)
        has_term = has_term[:, tested]
        shares = counts[tested] / len(self.rows)
        p_values = np.ones(len(counts))
        for lines, share in self._tests():
            # A term's variance is taken from its own rows if that is more, so that a few outliers prove nothing.
            variances = np.maximum(counts[tested], lines**2 @ has_term) * (1 - shares)
            chi_squared = ((lines @ has_term) ** 2 / variances).max(axis=0)
            p_values[tested] = np.minimum(p_values[tested], chdtrc(1, chi_squared) * len(tested) * len(lines) / share)
        return p_values

    def _tests(self) -> Iterator[tuple[np.ndarray, float]]:
        """Yield standardised (lines, rows) to test against, with their share of the chance of a false finding."""
        n_moderators = len(self._moderators)
        yield self._residuals, 0.5 if n_moderators else 1.0
        for residuals in self._residuals:
            for start in range(0, n_moderators, _LINES_AT_ONCE):
                products = self._standardised(residuals * self._moderators[start : start + _LINES_AT_ONCE])
                yield products, 0.5 * len(products) / (n_moderators * len(self._residuals))

    def _most_telling(self, lines: np.ndarray) -> np.ndarray:
        """Return the positions of the standardised `lines` that are most correlated with an output."""
        return np.argsort(-np.abs(lines @ self._outputs.T).max(axis=1), kind="stable")[:_MAX_CONDITIONS]


def by_rows(inputs: Inputs) -> Inputs:
    """Return `inputs` with inner folds of single rows, which also find an effect that lies within a group or period."""
    return replace(inputs, in_time=False, groups=None, carried=(*inputs.carried, *inputs.role_columns))


def _without_copies(rows: pa.Table, others: list[str], tested: Sequence[str]) -> pa.Table:
    """Return each row once, since its copies in other folds would make any column seem to predict it.

    Equal rows are copies only if the `others` nearly tell the rows apart. Among few values they are equal by chance.
    """
    identity = SampledCategory(np.zeros(len(rows), np.int64), 1)
    n_distinct = []
    for name in (*others, *tested):
        identity = identity.combined_with(SampledCategory.of(rows[name]))
        if identity.n_levels == len(rows):
            return rows
        n_distinct.append(identity.n_levels)
    if n_distinct[len(others) - 1] < max(_MIN_ROWS, _MIN_IDENTIFIED_SHARE * identity.n_levels):
        return rows
    return rows.take(np.unique(identity.codes, return_index=True)[1])


def _ranks(lines: np.ndarray) -> np.ndarray:
    """Return each line's ranks, from 0 to 1. A missing value gets 0."""
    return pd.DataFrame(lines.T).rank(pct=True).fillna(0.0).to_numpy(np.float64).T


def _common_levels(category: SampledCategory) -> np.ndarray:
    """Return whether each row has each common level, as (levels, rows). One of two levels says it all."""
    common = np.flatnonzero(np.bincount(category.codes) >= _MIN_MODERATOR_SHARE * len(category.codes))
    return category.codes == common[: 1 if category.n_levels == 2 else None, None]

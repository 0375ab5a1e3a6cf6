"""From a table's profile to a linear solver's problem, and from the solver's terms back to the encoding's.

A solver takes the ordered columns that are stored whole first, and then those that are mostly zeros. The latter stay
uncentred, so that their zeros cost nothing. So do all columns in a model without an intercept.
"""

from dataclasses import dataclass, replace

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Encoding, fit_encoding
from dmlx.data.tfidf import TextVocabulary
from dmlx.optimize.losses import CompiledLoss
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import RowReader, read_rows

_MIN_SPARSE_COLUMNS = 16  # fewer save less than a row's list of entries costs
_MIN_BLOCKS = 16  # that a short table is cut into, if they stay large enough
_MIN_BLOCK_ROWS = 512
_MAX_TEXT_BLOCK_CELLS = 2**21


@dataclass(frozen=True)
class TermPlan:
    """How a solver sees a table's columns. The arrays are over the ordered columns, in the solver's order."""

    encoding: Encoding  # whose terms have unit size
    order: np.ndarray  # the columns' positions in the encoding
    n_dense: int  # of the columns
    has_intercept: bool
    deviations: np.ndarray  # the standard deviations, or 1 for a constant
    precisions: np.ndarray
    nonzero_shares: np.ndarray
    texts: list[TextVocabulary]

    @classmethod
    def of(cls, data: Dataset, has_intercept: bool, texts: list[TextVocabulary]) -> "TermPlan":
        encoding = fit_encoding(data.features, standardize=True)
        ordered = [feature for feature in data.features if feature.column.levels is None]
        deviations = encoding.scales
        spreads = np.sqrt([feature.moments.variance for feature in ordered])
        if encoding.tolerances is not None:
            spreads[encoding.tolerances > 0] = 0  # such a column varies by rounding alone
        if not has_intercept:
            # The terms are not centred then, so their size is the root of their mean square.
            sizes = np.hypot(encoding.centres, spreads)
            encoding = replace(encoding, scales=np.where(sizes > 0, sizes, 1.0))
        # Under uneven weights even a mostly-zero column can be far from 0, and then it needs centring.
        is_sparse = np.array([feature.is_sparse for feature in ordered], bool) & (np.abs(encoding.centres) <= spreads)
        if encoding.tolerances is not None:
            is_sparse &= encoding.tolerances == 0
        is_sparse &= is_sparse.sum() >= _MIN_SPARSE_COLUMNS
        order = np.argsort(is_sparse, stable=True)
        # Even an exact column has a rounded mean, which stands in for its missing values.
        roundings = np.array([0.0 if feature.column.is_integer else feature.moments.precision for feature in ordered])
        precisions = np.maximum(roundings * (spreads > 0), 2.0**-53)
        shares = np.maximum([feature.nonzero_share for feature in ordered], 1 / data.weights.n_positive)
        n_dense = len(ordered) - int(is_sparse.sum())
        return cls(encoding, order, n_dense, has_intercept, deviations[order], precisions[order], shares[order], texts)

    @property
    def sparse_columns(self) -> np.ndarray:
        return self.order[self.n_dense :]

    @property
    def shifts(self) -> np.ndarray:
        """What each of the solver's terms has more than the encoding's, which are all centred."""
        shifts = (self.encoding.centres / self.encoding.scales)[self.order]
        shifts[: self.n_dense] *= not self.has_intercept
        return shifts

    def problem(self, data: Dataset, loss: CompiledLoss, l1: float, l2: float, standardize: bool) -> Problem:
        """Return the problem whose coefficients have penalties of these strengths."""
        dense = slice(self.n_dense)
        sparse = slice(self.n_dense, None)
        scales = self.encoding.scales[self.order]
        shifts = self.shifts
        level_weights = [feature.levels.weight for feature in data.features if feature.levels is not None]
        level_shares = [weights / weights.sum() for weights in level_weights]
        n_levels = sum(map(len, level_weights))
        n_text_terms = sum(map(len, self.texts))
        text_shares = [vocabulary.shares for vocabulary in self.texts]
        text_squares = [vocabulary.mean_squares for vocabulary in self.texts]
        # A solver's coefficient times its unit is the coefficient that is penalised. The intercept's unit is 0.
        units = np.concatenate(
            [[0.0], (self.deviations if standardize else 1.0) / scales, np.ones(n_levels + n_text_terms)]
        )
        centres = self.encoding.centres[self.order[dense]]
        return Problem(
            loss=loss,
            design=Design(float(self.has_intercept), centres, 1 / scales[dense], shifts[dense]),
            l1=l1 * units,
            l2=l2 * units**2,
            total_weight=data.weights.total,
            n_rows=data.weights.n_positive,
            sparse_shares=np.concatenate([self.nonzero_shares[sparse], *level_shares, *text_shares]),
            sparse_squares=np.concatenate([1 + self.has_intercept * shifts[sparse] ** 2, *level_shares, *text_squares]),
            n_levels=n_levels,
            n_text_terms=n_text_terms,
            precisions=self.precisions,
        )

    def weights(self, point: np.ndarray) -> np.ndarray:
        """Return what multiplies 1 and the encoding's terms, given a solver's point."""
        ordered = point[:, 1 : 1 + len(self.order)]
        weights = point.copy()
        weights[:, 1 + self.order] = ordered
        weights[:, 0] += ordered @ self.shifts
        return weights


def solver_block_rows(data: Dataset, problem: Problem, cost_per_cell: int = 1) -> int:
    """Return the rows in a solver's block. A short table is cut finer than usual, so that cores can share it."""
    size = data.block_rows
    cells_per_row = cost_per_cell * problem.terms_per_row * (1 + problem.loss.n_scores // 4)
    min_rows = max(_MIN_BLOCK_ROWS, len(data.table) / _MIN_BLOCKS, engine.tuning.min_solver_block_cells / cells_per_row)
    if problem.n_text_terms:
        min_rows = min(min_rows, _MAX_TEXT_BLOCK_CELLS / problem.terms_per_row)
    while size >= 1.5 * min_rows:
        size //= 2
    return size


def problem_blocks(data: Dataset, problem: Problem, reader: RowReader, is_temporary: bool = False) -> engine.Blocks:
    """Return the table as lazy blocks of `ProblemRows`. Temporary ones will not be cached."""
    blocks = data.blocks(rows_per_block=solver_block_rows(data, problem))
    return blocks.map(read_rows, engine.broadcast("linear-reader", reader), is_temporary)

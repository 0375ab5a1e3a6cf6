"""The problem that every linear solver gets, its rows, and their scores.

    minimise  Σᵢ wᵢ loss(θ xᵢ, yᵢ) / Σᵢ wᵢ  +  Σⱼ (l2ⱼ θⱼ² / 2 + l1ⱼ |θⱼ|)

A value of θ is called a point, and has the shape (scores, terms). The terms of x are a constant, the dense terms, and
then the levels of the categorical columns. Solvers always see dense terms of unit size: the units in which a model is
penalised only change `l1` and `l2`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.dataset import Roles
from dmlx.data.encoding import Encoding, Terms
from dmlx.data.plan import Block
from dmlx.jit import kernel, reordering_helper
from dmlx.optimize.losses import SOFTMAX, CompiledLoss

TARGET_AND_WEIGHT_BYTES = 16  # per row, at most

_CHUNK_CELLS = 2**17  # as float64, about the size of one core's cache
_MIN_CHUNK_ROWS = 500


class Design(NamedTuple):
    """Dense term j is (value − centres[j]) × factors[j], or 0 for a missing value, plus shifts[j]."""

    constant: float  # 1, or 0 without an intercept
    centres: np.ndarray
    factors: np.ndarray
    shifts: np.ndarray  # 0 with an intercept; without one, they undo the centring


@dataclass(frozen=True)
class Problem:
    """The loss, the penalties and the scaling of the terms: all of a fit but its rows."""

    loss: CompiledLoss
    design: Design
    level_shares: list[np.ndarray]  # for each categorical column, roughly the share of the weight that each level has
    l1: np.ndarray  # (terms,)
    l2: np.ndarray  # (terms,)
    total_weight: float
    loss_unit: float = 1.0  # turns the objective into the target's own units
    omitted_loss: float = 0.0  # the constant part of the objective that the loss leaves out
    weight_ratio: float = 1.0  # see `typical_weight_ratio`
    # (dense terms but the constant,): the share of its size by which rounding may have moved a column's value
    precisions: np.ndarray | None = None
    # (directions, terms), from `qr.rounding_directions`. Half the squares of θ's components along them are penalised.
    rounding_directions: np.ndarray | None = None
    # The terms that occur, for each categorical column in which every row has one: they add up to the constant.
    redundant_levels: list[np.ndarray] = field(default_factory=list)

    @property
    def n_dense(self) -> int:
        """The number of dense terms, the constant included."""
        return 1 + len(self.design.centres)

    @property
    def n_terms(self) -> int:
        return len(self.l2)

    @property
    def n_levels(self) -> int:
        return self.n_terms - self.n_dense

    @property
    def terms_per_row(self) -> int:
        """The most terms of one row that are not 0."""
        return self.n_dense + len(self.level_shares)

    @property
    def mean_squares(self) -> np.ndarray:
        """Roughly each term's mean square over the rows."""
        return np.concatenate([np.ones(self.n_dense), *self.level_shares])

    def origin(self) -> np.ndarray:
        """Return the point at which all coefficients are 0."""
        return np.zeros((self.loss.n_scores, self.n_terms))

    def lasso(self, point: np.ndarray) -> float:
        """Return the L1 penalty."""
        return float((self.l1 * np.abs(point)).sum())

    def ridge(self, point: np.ndarray) -> float:
        """Return the L2 penalty, with that on the `rounding_directions`."""
        return float((self.ridge_gradient(point) * point).sum()) / 2

    def ridge_gradient(self, point: np.ndarray) -> np.ndarray:
        if self.rounding_directions is None:
            return self.l2 * point
        return self.l2 * point + point @ self.rounding_directions.T @ self.rounding_directions

    def with_target_scale(self, scale: float) -> "Problem":
        """Return the same problem for a target that is divided by `scale`."""
        return replace(self, l1=self.l1 / scale, loss_unit=scale * scale)

    def reported(self, objective: float) -> float:
        """Return the objective as users see it: whole, and in the target's own units."""
        return (objective + self.omitted_loss) * self.loss_unit

    def balanced(self, point: np.ndarray) -> np.ndarray:
        """Return the point that an L2 penalty prefers, among those that predict the training rows as `point` does.

        Such moves change the objective too little for a solver to see, but decide the coefficients that users see.
        """
        point = point.copy()
        for terms in self.redundant_levels:
            means = point[:, terms].mean(axis=1, keepdims=True)
            point[:, terms] -= means
            point[:, :1] += means
        if self.loss.kind == SOFTMAX:
            point -= point.mean(axis=0) * (self.l1 == 0)
        return point


class RowReader(NamedTuple):
    """How a task turns a block into the rows of a problem. The solvers' target is (y − centre) / scale."""

    encoding: Encoding
    roles: Roles
    centre: float = 0.0
    scale: float = 1.0

    def weighted_rows(self, block: Block) -> tuple[pa.Table, np.ndarray, np.ndarray]:
        """Return the rows whose weight is above 0, with their targets and weights as in `ProblemRows`."""
        targets = self.roles.targets(block)
        with np.errstate(over="ignore"):  # Huber's loss can take an infinite target
            targets = (targets - self.centre) / self.scale if self.roles.classes is None else targets.astype(np.int16)
        weights = self.roles.weights(block)
        if weights is None:
            return block.rows, targets, np.empty(0)
        if weights.all():
            return block.rows, targets, weights
        has_weight = weights > 0
        return block.rows.filter(has_weight), targets[has_weight], weights[has_weight]


class ProblemRows(NamedTuple):
    """A block as the solvers that make whole passes cache it."""

    values: np.ndarray  # (ordered columns, rows) as stored, in float32 where that loses nothing
    active: np.ndarray  # as in `Terms`, so level a is term a + 1
    targets: np.ndarray  # float64, or int16 class codes
    weights: np.ndarray  # empty if all are 1


def read_rows(block: Block, reader: RowReader) -> ProblemRows:
    """Return the block's rows that have weight, in their most compact exact form."""
    rows, targets, weights = reader.weighted_rows(block)
    values = reader.encoding.values(rows)
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    is_exact = narrow is values or bool(((narrow == values) | np.isnan(values)).all())
    return ProblemRows(narrow if is_exact else values, reader.encoding.active(rows), targets, weights)


def chunks(rows: ProblemRows, design: Design) -> Iterator[ProblemRows]:
    """Yield `rows` in chunks that fit the processor's cache, with the dense terms in float64 as their `values`.

    Each chunk overwrites the one before.
    """
    n_dense = 1 + len(rows.values)
    n_rows = len(rows.targets)
    size = max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // (n_dense + 1) // 16 * 16 + 8)  # an odd number of cache lines
    buffer = np.empty(n_dense * min(size, n_rows))
    for start in range(0, n_rows, size):
        part = slice(start, min(n_rows, start + size))
        dense = buffer[: n_dense * (part.stop - start)].reshape(n_dense, -1)
        _fill_dense_terms(rows.values, start, design, dense)
        yield ProblemRows(dense, rows.active[part], rows.targets[part].astype(np.float64), rows.weights[part])


@kernel(writes=("dense",))
def _fill_dense_terms(values: np.ndarray, start: int, design: Design, dense: np.ndarray) -> None:
    for row in range(dense.shape[1]):
        dense[0, row] = design.constant
    for column in range(len(values)):
        source = values[column, start:]
        out = dense[column + 1]
        centre = design.centres[column]
        factor = design.factors[column]
        shift = design.shifts[column]
        for row in range(len(out)):
            term = (source[row] - centre) * factor
            out[row] = (term if term == term else 0.0) + shift


def chunk_scores(chunk: ProblemRows, point: np.ndarray) -> np.ndarray:
    """Return the scores of one of the `chunks`, in the shape (rows, scores). The dense terms go through BLAS."""
    scores = chunk.values.T @ point[:, : len(chunk.values)].T
    if chunk.active.size:
        _gather_levels(chunk.active, point, scores)
    return scores


@kernel(writes=("scores",))
def _gather_levels(active: np.ndarray, point: np.ndarray, scores: np.ndarray) -> None:
    for score in range(len(point)):
        for row in range(len(active)):
            for level in active[row]:
                if level >= 0:
                    scores[row, score] += point[score, level + 1]


def predicted_scores(encoding: Encoding, rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    """Return `linear_scores` of raw rows, in which a level that training did not see counts as the typical row's."""
    return linear_scores(encoding.typical_terms(rows), encoding.with_typical_effects(weights))


def linear_scores(terms: Terms, point: np.ndarray) -> np.ndarray:
    """Return scores in the shape (rows, scores). `point` is (scores, 1 + terms), with the intercepts first.

    Unlike BLAS, this gives a row the same bits whichever rows share the call.
    """
    scores = np.empty((len(terms.dense), len(point)))
    _fill_scores(terms, point, scores)
    return scores


@kernel(writes=("scores",), reorder_sums=True)
def _fill_scores(terms: Terms, point: np.ndarray, scores: np.ndarray) -> None:
    for row in range(len(scores)):
        for score in range(len(point)):
            scores[row, score] = row_score(terms.dense[row], terms.active[row], point[score])


@reordering_helper
def row_score(dense: np.ndarray, active: np.ndarray, weights: np.ndarray) -> float:
    """Return one score of one row. `weights` begin with the intercept."""
    total = 0.0
    coefficients = weights[1:]
    for term in range(len(dense)):
        total += coefficients[term] * dense[term]
    for level in active:
        if level >= 0:
            total += coefficients[level]
    return total + weights[0]

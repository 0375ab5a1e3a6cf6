"""The problem that every solver gets, and the rows as the solvers that take whole passes hold them.

    minimise  Σᵢ wᵢ loss(θ xᵢ, yᵢ) / Σᵢ wᵢ  +  Σⱼ (l2ⱼ θⱼ² / 2 + l1ⱼ |θⱼ|)

θ is (scores, terms). The terms of x are a constant, the dense terms, and then the levels of the categorical columns.
Solvers always see dense terms of unit size: the units in which a model is penalised only change `l1` and `l2`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.dataset import Roles
from dmlx.data.encoding import Encoding
from dmlx.data.plan import Block
from dmlx.jit import kernel
from dmlx.optimize.losses import SOFTMAX, CompiledLoss

ROLE_BYTES = 16  # a row's target and weight, at most

_CHUNK_CELLS = 2**17  # as float64, about a core's own cache
_FEWEST_CHUNK_ROWS = 500


class Design(NamedTuple):
    """Dense term j is (value − centres[j]) × factors[j], or 0 for a missing value, plus shifts[j]."""

    constant: float  # 1, or 0 without an intercept
    centres: np.ndarray
    factors: np.ndarray
    shifts: np.ndarray  # 0 with an intercept; without one, they undo the centring


@dataclass(frozen=True)
class Problem:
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
    # (directions, terms), from `collinearity`. Half the squares of θ's components along them join the penalty.
    rounding_directions: np.ndarray | None = None
    # The terms that occur, for each categorical column in which every row has one: they add up to the constant.
    redundant_levels: list[np.ndarray] = field(default_factory=list)

    @property
    def n_dense(self) -> int:
        """The constant counts as a dense term."""
        return 1 + len(self.design.centres)

    @property
    def n_terms(self) -> int:
        return len(self.l2)

    @property
    def terms_a_row(self) -> int:
        return self.n_dense + len(self.level_shares)

    @property
    def mean_squares(self) -> np.ndarray:
        return np.concatenate([np.ones(self.n_dense), *self.level_shares])

    def origin(self) -> np.ndarray:
        return np.zeros((self.loss.n_scores, self.n_terms))

    def ridge(self, point: np.ndarray) -> float:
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

    def lasso(self, point: np.ndarray) -> float:
        return float((self.l1 * np.abs(point)).sum())

    def balanced(self, point: np.ndarray) -> np.ndarray:
        """Of all the points that give the training rows the same predictions, the one that an L2 penalty prefers.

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


class Reader(NamedTuple):
    """How a task turns a block into the rows of a problem. The solvers' target is (y − centre) / scale."""

    encoding: Encoding
    roles: Roles
    centre: float = 0.0
    scale: float = 1.0

    def weighted_rows(self, block: Block) -> tuple[pa.Table, np.ndarray, np.ndarray]:
        """The rows whose weight is above 0, their targets (float64, or int16 class codes) and their weights, if any."""
        targets, weights = self.roles.targets(block), self.roles.weights(block)
        with np.errstate(over="ignore"):  # Huber's loss can take an infinite target
            targets = (targets - self.centre) / self.scale if self.roles.classes is None else targets.astype(np.int16)
        if weights is None or weights.all():
            return block.rows, targets, np.empty(0) if weights is None else weights
        return block.rows.filter(weights > 0), targets[weights > 0], weights[weights > 0]


class Rows(NamedTuple):
    values: np.ndarray  # (ordered columns, rows) as stored, in float32 where that loses nothing
    active: np.ndarray  # as in `Terms`, so level a is term a + 1
    targets: np.ndarray
    weights: np.ndarray


def read_rows(block: Block, reader: Reader) -> Rows:
    rows, targets, weights = reader.weighted_rows(block)
    values = reader.encoding.values(rows)
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    is_exact = narrow is values or bool(((narrow == values) | (values != values)).all())
    return Rows(narrow if is_exact else values, reader.encoding.active(rows), targets, weights)


def chunks(rows: Rows, design: Design) -> Iterator[Rows]:
    """`rows` a cache's worth at a time, with the dense terms in float64 as `values`. Each overwrites the one before."""
    n_dense, n_rows = 1 + len(rows.values), len(rows.targets)
    size = max(_FEWEST_CHUNK_ROWS, _CHUNK_CELLS // (n_dense + 1) // 16 * 16 + 8)  # an odd number of cache lines
    space = np.empty(n_dense * min(size, n_rows))
    for start in range(0, n_rows, size):
        part = slice(start, min(n_rows, start + size))
        dense = space[: n_dense * (part.stop - start)].reshape(n_dense, -1)
        _dense_terms(rows.values, start, design, dense)
        yield Rows(dense, rows.active[part], rows.targets[part].astype(np.float64), rows.weights[part])


@kernel(writes=("dense",))
def _dense_terms(values: np.ndarray, start: int, design: Design, dense: np.ndarray) -> None:
    for row in range(dense.shape[1]):
        dense[0, row] = design.constant
    for column in range(len(values)):
        own, out = values[column, start:], dense[column + 1]
        centre, factor, shift = design.centres[column], design.factors[column], design.shifts[column]
        for row in range(len(out)):
            term = (own[row] - centre) * factor
            out[row] = (term if term == term else 0.0) + shift

"""The problem that every linear solver gets.

    minimise  Σᵢ wᵢ loss(θ xᵢ, yᵢ) / Σᵢ wᵢ  +  Σⱼ (l2ⱼ θⱼ² / 2 + l1ⱼ |θⱼ|)

A value of θ is called a point, and has the shape (scores, terms). The terms of x are a constant, the dense terms, and
then the sparse terms: the mostly-zero columns, the levels of the categorical columns, and last the terms of texts.
Solvers always see columns of unit size: the units in which a model is penalised only change `l1` and `l2`.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmlx.optimize.losses import SOFTMAX, CompiledLoss

HARMLESS_ROUNDING = 1e-12  # as a share of a term's size: no solver resolves this
# Under a weaker penalty, the objective may fall far along a direction in which its gradient is too small to notice.
_WEAK_PENALTY = 1e-6

_TARGET_AND_WEIGHT_BYTES = 16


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
    l1: np.ndarray  # (terms,)
    l2: np.ndarray  # (terms,)
    total_weight: float
    n_rows: int  # that have weight
    # (sparse terms,): roughly the share of the rows in which each is not 0, and its mean square
    sparse_shares: np.ndarray = field(default_factory=lambda: np.empty(0))
    sparse_squares: np.ndarray = field(default_factory=lambda: np.empty(0))
    n_levels: int = 0
    n_text_terms: int = 0
    loss_unit: float = 1.0  # turns the objective into the target's own units
    omitted_loss: float = 0.0  # the constant part of the objective that the loss leaves out
    weight_ratio: float = 1.0  # see `typical_weight_ratio`
    # (ordered columns,): the share of its size by which rounding may have moved a column's value
    precisions: np.ndarray | None = None
    # (directions, terms), from `qr.screened`. Half the squares of θ's components along them are penalised.
    rounding_directions: np.ndarray | None = None
    is_nearly_collinear: bool = False  # as `qr.screened` found; only the whole Hessian then shows what is left to gain
    # The terms that occur, for each categorical column in which every row has one: they add up to the constant.
    redundant_levels: list[np.ndarray] = field(default_factory=list)
    wants_information: bool = False  # whether the solution is to come with what its standard errors need

    @property
    def n_dense(self) -> int:
        """The number of dense terms, the constant included."""
        return 1 + len(self.design.centres)

    @property
    def n_terms(self) -> int:
        return len(self.l2)

    @property
    def n_sparse(self) -> int:
        return len(self.sparse_shares)

    @cached_property
    def entries_per_row(self) -> float:
        """How many sparse terms are not 0 in a typical row."""
        return float(self.sparse_shares.sum())

    @property
    def terms_per_row(self) -> int:
        """How many terms are not 0 in a typical row."""
        return self.n_dense + round(self.entries_per_row)

    def row_bytes(self, dense_itemsize: int) -> float:
        """Return roughly the memory that a stored row takes."""
        entry_bytes = 4 if self.n_sparse == self.n_levels else 12
        return dense_itemsize * self.n_dense + entry_bytes * self.entries_per_row + _TARGET_AND_WEIGHT_BYTES

    @cached_property
    def mean_squares(self) -> np.ndarray:
        """Roughly each term's mean square over the rows."""
        return np.concatenate([np.ones(self.n_dense), self.sparse_squares])

    @cached_property
    def nonzero_shares(self) -> np.ndarray:
        """Roughly the share of the rows in which each term is not 0."""
        return np.concatenate([np.ones(self.n_dense), self.sparse_shares])

    @property
    def roundings(self) -> np.ndarray:
        """By how much rounding may have moved the term of each ordered column."""
        if self.precisions is None:
            return np.empty(0)
        offsets = np.zeros(len(self.precisions))
        offsets[: self.n_dense - 1] = np.abs(self.design.centres * self.design.factors)
        return self.precisions * (1 + offsets)

    @property
    def may_fit_rounding(self) -> bool:
        """Whether the penalty is too weak to keep an exact solver from fitting some column's rounding."""
        roundings = self.roundings
        penalties = (self.l1 + self.l2)[1 : 1 + len(roundings)]
        return bool((roundings > np.maximum(penalties, HARMLESS_ROUNDING)).any())

    @property
    def has_weak_penalty(self) -> bool:
        """Whether nearly collinear dense columns could stop a solver early, unless it has the whole Hessian."""
        penalties = (self.l1 + self.l2)[1 : self.n_dense]
        return self.precisions is not None and bool((penalties < _WEAK_PENALTY).sum() > 1)

    def origin(self) -> np.ndarray:
        """Return the point at which all coefficients are 0."""
        return np.zeros((self.loss.n_scores, self.n_terms))

    @cached_property
    def has_l1(self) -> bool:
        return bool(self.l1.any())

    def lasso(self, point: np.ndarray) -> float:
        """Return the L1 penalty."""
        return float((np.abs(point) @ self.l1).sum()) if self.has_l1 else 0.0

    def ridge(self, point: np.ndarray) -> float:
        """Return the L2 penalty, with that on the `rounding_directions`."""
        return float(np.vdot(self.ridge_gradient(point), point)) / 2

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

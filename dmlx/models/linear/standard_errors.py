"""The standard errors of an unpenalised linear model: the roots of the diagonal of φ times the inverse information.

A model has a term for every level of a category, and its columns may repeat each other, so not every coefficient can be
estimated. The first level of a category is its reference. The other terms are taken in the table's order, and one that
the earlier ones determine is left out as aliased. The estimates are those of the model without these terms. That runs
in the driver, and costs p³ for p coefficients.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import lapack
from scipy.special import stdtr, stdtrit

from dmlx.data.records import stored
from dmlx.optimize.information import Information
from dmlx.optimize.linear_algebra import upper_factor
from dmlx.optimize.objective import symmetric
from dmlx.optimize.problem import Problem

# A term is aliased if the earlier ones leave less than this share of its information, or than this of the largest.
_MIN_OWN_SHARE = 1e-10
_MIN_SHARE_OF_LARGEST = 1e-13
# Of its category's information. A level with less, such as one whose counts are all 0, has no finite effect.
_MIN_REFERENCE_SHARE = 1e-8


@stored
@dataclass(frozen=True)
class CoefficientEstimates:
    """The intercept and then the terms, as users see them. Of many classes, each but the first has a row."""

    estimates: np.ndarray  # float64 (scores, 1 + terms): 0 for a reference level, and NaN for an aliased term
    std_errors: np.ndarray  # the same, with NaN for both
    dispersion: float
    degrees_of_freedom: float | None  # of Student's t, or None for the normal distribution

    def frame(self, index: pd.Index, confidence_level: float) -> pd.DataFrame:
        """Return a row for each estimate, with its interval and the two-sided p-value of its being 0."""
        estimates = self.estimates.ravel()
        errors = self.std_errors.ravel()
        degrees = np.inf if self.degrees_of_freedom is None else self.degrees_of_freedom
        margins = errors * stdtrit(degrees, (1 + confidence_level) / 2)
        with np.errstate(divide="ignore", invalid="ignore"):
            p_values = 2 * stdtr(degrees, -np.abs(estimates / errors))
        columns = {"estimate": estimates, "std_error": errors, "low": estimates - margins, "high": estimates + margins}
        return pd.DataFrame(columns | {"p_value": p_values}, index)


class TermLayout(NamedTuple):
    """How a solver's terms, of which the first is the constant, become those that users see."""

    order: np.ndarray  # the solver's term for each of the users'
    factors: np.ndarray  # by the solver's term: what turns its weight into a coefficient
    at_origin: np.ndarray  # by the solver's term: its value where all columns are 0, which gives the intercept
    categories: list[np.ndarray]  # the terms of each category that needs a reference level


def estimate_coefficients(
    point: np.ndarray,
    information: Information,
    problem: Problem,
    layout: TermLayout,
    has_dispersion: bool,
    uses_t: bool,
) -> CoefficientEstimates:
    """Return the estimates at a solver's `point`. Weights count as repeated rows, as statsmodels' `freq_weights` do."""
    n_terms = problem.n_terms
    matrix = symmetric(information.matrix)
    if len(point) > 1:  # each class is compared with the first
        point = point[1:] - point[0]
        matrix = matrix[n_terms:, n_terms:]
    by_term = matrix.diagonal().reshape(point.shape).min(axis=0)
    references = [
        terms[np.argmax(by_term[terms] > _MIN_REFERENCE_SHARE * by_term[terms].sum())] for terms in layout.categories
    ]
    candidates = layout.order[~np.isin(layout.order, references)]
    candidates = (candidates + n_terms * np.arange(len(point))[:, None]).ravel()
    kept, inverse = _invert_independent(matrix, candidates)

    # The terms that are left out hand their effects to those that determine them.
    weights = point.ravel().copy()
    left_out = np.setdiff1d(np.arange(point.size), kept, assume_unique=True)
    weights[kept] += inverse @ (matrix[np.ix_(kept, left_out)] @ weights[left_out])
    weights[left_out] = 0
    degrees = problem.total_weight - len(kept)
    pearson = problem.loss_unit * float(information.pearson) / degrees if degrees > 0 else np.nan
    dispersion = pearson if has_dispersion else 1.0

    estimates = np.full(point.shape, np.nan)
    variances = np.full(point.shape, np.nan)
    estimates.flat[kept] = weights[kept]
    variances.flat[kept] = inverse.diagonal()
    estimates[:, references] = 0
    estimates *= layout.factors
    errors = np.sqrt(variances) * layout.factors
    for score in range(len(point) if problem.design.constant else 0):
        at_origin = np.where(kept // n_terms == score, layout.at_origin[kept % n_terms], 0.0)
        estimates[score, 0] = at_origin @ weights[kept]
        errors[score, 0] = np.sqrt(at_origin @ inverse @ at_origin)
    errors *= np.sqrt(dispersion / problem.loss_unit)
    estimates = estimates.take(layout.order, axis=1)
    errors = errors.take(layout.order, axis=1)
    return CoefficientEstimates(estimates, errors, float(dispersion), float(degrees) if uses_t else None)


def _invert_independent(matrix: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `candidates` that no earlier ones determine, and the inverse of their part of `matrix`."""
    candidates = candidates[matrix.diagonal()[candidates] > 0]
    part = matrix[np.ix_(candidates, candidates)]
    if not part.size:
        return candidates, part
    floors = _MIN_OWN_SHARE * part.diagonal() + _MIN_SHARE_OF_LARGEST * part.diagonal().max()
    factor = upper_factor(part, part.diagonal())
    if factor is None or (np.square(factor.diagonal()) <= floors).any():
        is_kept, factor = _factor_skipping(part, floors)
        candidates = candidates[is_kept]
    return candidates, symmetric(lapack.dpotri(factor)[0].T)


def _factor_skipping(matrix: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which terms have a pivot above their floor in Cholesky's method, and the upper factor of those alone."""
    lower = np.zeros(matrix.shape)
    for term in range(len(matrix)):
        column = matrix[term:, term] - lower[term:, :term] @ lower[term, :term]
        if column[0] > floors[term]:
            lower[term:, term] = column / np.sqrt(column[0])
    is_kept = lower.diagonal() > 0
    return is_kept, lower[np.ix_(is_kept, is_kept)].T

"""What the explainers share: their result, and the Shapley values of a product.

Take a game in which a coalition is worth Π aⱼ over its members, times Π bⱼ over the other players. Player i's Shapley
value is (aᵢ − bᵢ) ∫₀¹ Π_{j≠i} (bⱼ + t (aⱼ − bⱼ)) dt. For d players the integrand is a polynomial of degree d − 1, which
Gauss–Legendre quadrature integrates exactly with d / 2 points. A tree is a sum of such games, one for each leaf, and so
is an RBF kernel model, with one for each landmark.
"""

import math
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa


class Attribution(NamedTuple):
    """One output of a model for some rows, as a base value and each column's addition to it."""

    base: float
    values: np.ndarray  # float64 (columns, rows)

    @property
    def scores(self) -> np.ndarray:
        """Each row's output. The columns are added in their order, however many rows there are."""
        return sum(self.values, np.full(self.values.shape[1], self.base))


class Explainer(Protocol):
    """Explains one of a model's outputs. A row's values do not depend on the rows beside it."""

    @property
    def seconds_per_row(self) -> float:
        """A rough estimate of the time that one core takes."""

    def __call__(self, rows: pa.Table, output: int) -> Attribution: ...


@cache
def quadrature(n_players: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points in (0, 1) and their weights, for a product over at most `n_players` players.

    With q points the error falls as exp(−2q² / d), so beyond about 80 players it is below the rounding with fewer.
    """
    n_points = math.ceil(min(n_players / 2, 4.5 * math.sqrt(n_players)))
    points, weights = np.polynomial.legendre.leggauss(max(1, n_points))
    return (points + 1) / 2, weights / 2

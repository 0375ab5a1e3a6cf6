"""The factorisations that the solvers share."""

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

_JITTERS = (1e-12, 1e-9, 1e-6, 1e-3)  # shares of the diagonal that make a singular matrix solvable


def upper_factor(lower: np.ndarray, diagonal: np.ndarray) -> np.ndarray | None:
    """Return Cholesky's upper factor of the matrix with this lower triangle and this diagonal, if it has one."""
    matrix = np.array(lower, order="C")
    np.fill_diagonal(matrix, diagonal)
    factor, info = lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)
    return factor if info == 0 and np.isfinite(factor.diagonal()).all() else None


def solve_factored(factor: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Solve the linear system whose `upper_factor` is given."""
    if right_side.ndim == 2:
        return lapack.dpotrs(factor, right_side)[0]
    return blas.dtrsv(factor, blas.dtrsv(factor, right_side, trans=1))


class Cholesky:
    """Solves linear systems with a positive semi-definite matrix, of which it reads only the lower triangle."""

    def __init__(self, lower: np.ndarray) -> None:
        self._diagonal = lower.diagonal().copy()
        factors = (upper_factor(lower, self._diagonal * (1 + jitter)) for jitter in _JITTERS)
        self._factor = next((factor for factor in factors if factor is not None), None)

    def solve(self, right_side: np.ndarray) -> np.ndarray:
        """Return the solution for one right side, or for each column of several."""
        return (right_side.T / self._diagonal).T if self._factor is None else solve_factored(self._factor, right_side)


def svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the thin singular value decomposition. LAPACK's fast method fails on rare matrices."""
    try:
        return linalg.svd(matrix, full_matrices=False)
    except linalg.LinAlgError:
        return linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")

"""The exact SHAP values of a model with an RBF kernel.

The kernel is a product over the columns, so each landmark is one of the product games of `attribution`. A column that
is left out takes the values of a sample of the training rows, independently of the other columns. The landmarks are
such a sample. A row costs an exponential for each column and landmark, and a few operations for each point as well.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import Terms
from dmlx.explanations.attribution import Attribution, quadrature
from dmlx.explanations.origins import Origins, Players
from dmlx.jit import kernel
from dmlx.models.linear.nystroem import KernelModel

_BACKGROUND_ROWS = 256  # the landmarks are in random order, so the first ones are a sample too
_CELLS_AT_ONCE = 2**21


class KernelExplainer:
    """Explains the scores of a model with an RBF kernel."""

    def __init__(self, model: KernelModel, origins: Origins) -> None:
        encoding = model.encoding_
        landmarks = model.landmarks_
        self._model = model
        self._players = Players([column.name for column in (*encoding.ordered, *encoding.categorical)], origins)
        self._typical = list(landmarks.typical_levels(encoding).items())
        background = Terms(landmarks.dense.T[:_BACKGROUND_ROWS], landmarks.active.T[:_BACKGROUND_ROWS])
        self._means = np.array([self._factors(background, player).mean(axis=0) for player in range(len(self._players))])

    @property
    def seconds_per_row(self) -> float:
        return 1e-9 * self._means.size * (6 + len(quadrature(len(self._players))[0]) / 2)

    def _factors(self, terms: Terms, player: int) -> np.ndarray:
        """Return the kernel's values over one player's columns alone, as (rows, landmarks)."""
        landmarks = self._model.landmarks_
        is_own = self._players.of_features == player
        ordered, categorical = map(np.flatnonzero, np.split(is_own, [len(landmarks.dense)]))
        part = replace(
            landmarks,
            dense=landmarks.dense[ordered],
            active=landmarks.active[categorical],
            shifts=np.zeros(len(ordered)),
        )
        typical = dict(self._typical[column] for column in categorical if self._typical)
        own_terms = Terms(terms.dense[:, ordered], terms.active[:, categorical])
        return np.concatenate([values for _, values in part.similarities(own_terms, typical)])

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        model = self._model
        n_players = len(self._players)
        coefficients = model.dual_coef_[output]
        dense, active = model.encoding_.typical_terms(rows)
        values = np.zeros((len(rows), n_players))
        scratch = np.empty((n_players + 1, len(coefficients)))
        step = max(1, _CELLS_AT_ONCE // self._means.size)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            terms = Terms(dense[some], active[some])
            factors = np.stack([self._factors(terms, player) for player in range(n_players)], axis=1)
            _add_shap(factors, self._means, coefficients, *quadrature(n_players), scratch, values[some])
        base = model.intercept_[output] + (coefficients * self._means.prod(axis=0)).sum()
        return Attribution(base, self._players.by_column(values.T))


@kernel(writes=("scratch", "totals"), reorder_sums=True)
def _add_shap(
    factors: np.ndarray,
    means: np.ndarray,
    coefficients: np.ndarray,
    points: np.ndarray,
    point_weights: np.ndarray,
    scratch: np.ndarray,
    totals: np.ndarray,
) -> None:
    """`factors` is (rows, players, landmarks). `scratch` holds the products over the players before and after one."""
    n_players, n_landmarks = means.shape
    for row in range(len(factors)):
        for point in range(len(points)):
            t = points[point]
            for landmark in range(n_landmarks):
                scratch[0, landmark] = coefficients[landmark]
            for player in range(n_players):
                own = factors[row, player]
                mean = means[player]
                before = scratch[player]
                through = scratch[player + 1]
                for landmark in range(n_landmarks):
                    through[landmark] = before[landmark] * (mean[landmark] + t * (own[landmark] - mean[landmark]))
            after = scratch[n_players]
            for landmark in range(n_landmarks):
                after[landmark] = point_weights[point]
            for player in range(n_players - 1, -1, -1):
                own = factors[row, player]
                mean = means[player]
                before = scratch[player]
                total = 0.0
                for landmark in range(n_landmarks):
                    total += before[landmark] * after[landmark] * (own[landmark] - mean[landmark])
                for landmark in range(n_landmarks):
                    after[landmark] *= mean[landmark] + t * (own[landmark] - mean[landmark])
                totals[row, player] += total

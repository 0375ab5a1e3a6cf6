"""The SHAP values of a linear model: each column's part of the score, less its mean over the training rows.

Ordered terms are centred already, and the encoding has the share of each level. A text's mean is not stored, so it is
estimated from its terms' frequencies. Any error in that moves a constant between the text's value and the base value.
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import NO_TERM
from dmlx.explanations.attribution import Attribution
from dmlx.explanations.origins import Origins, Players
from dmlx.models.linear.estimator import LinearModel


class LinearExplainer:
    """Explains a linear model's scores."""

    def __init__(self, model: LinearModel, origins: Origins) -> None:
        encoding = model.encoding_
        columns = [*encoding.ordered, *encoding.categorical, *(vocabulary.column for vocabulary in model._texts)]
        self._model = model
        self._players = Players([column.name for column in columns], origins.with_generated(model))

    @property
    def seconds_per_row(self) -> float:
        return 1e-8 * len(self._players.of_features) + 5e-6 * len(self._model._texts)

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        model = self._model
        encoding = model.encoding_
        dense, active = encoding.typical_terms(model._feature_rows(rows))
        of_output = model.weights_[output]
        base = of_output[0]
        weights = encoding.with_typical_effects(of_output[None, : 1 + encoding.n_terms])[0, 1:]

        level_means = weights[encoding.n_terms :]
        if encoding.level_shares is None:  # as in files from dmlx 0.1, so each level counts equally
            by_column = [weights[start:stop] for start, stop in pairwise(encoding.first_terms)]
            level_means = np.array([of_levels.sum() / max(1, len(of_levels)) for of_levels in by_column])

        effects = [(0.0, weight * terms) for weight, terms in zip(weights, dense.T, strict=False)]
        for mean, terms in zip(level_means, active.T, strict=True):
            effects.append((mean, np.where(terms == NO_TERM, 0.0, weights[terms])))
        first = 1 + encoding.n_terms
        for vocabulary in model._texts:
            of_text = of_output[first : first + len(vocabulary)]
            mean_terms = np.sqrt(vocabulary.shares * vocabulary.mean_squares)
            effects.append(((mean_terms * of_text).sum(), vocabulary.matrix(rows) @ of_text))
            first += len(vocabulary)

        values = np.zeros((len(self._players), len(rows)))
        for player, (mean, effect) in zip(self._players.of_features, effects, strict=True):
            base += mean
            values[player] += effect - mean
        return Attribution(base, self._players.by_column(values))

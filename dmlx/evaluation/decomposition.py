"""How much of a model's loss is bias, and how much variance.

The model is fitted on many bootstrap resamples of the training rows, and every fit predicts the same held-out rows. A
row's main prediction is the fits' mean for squared loss, and their most frequent class for 0-1 loss (Domingos's
definition). Bias is the main prediction's loss, which includes the noise. Variance is the fits' mean loss against it.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.dataset import Inputs, Roles
from dmlx.data.plan import Block
from dmlx.errors import DmlxError
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.bootstrap.fits import fit_replicates
from dmlx.evaluation.bootstrap.intervals import MOST_RESAMPLES, percentile
from dmlx.evaluation.bootstrap.sums import Tallies, Tally, resampled_sums
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import Resampling
from dmlx.models.base import Estimator, Supervised
from dmlx.models.jobs import reseeded
from dmlx.models.pipeline import as_estimator
from dmlx.models.validation_rows import split_for_validation
from dmlx.plots.specs import Bars, ChartSpec
from dmlx.sampling.holdout import TEST_SIZE
from dmlx.sampling.sampling_units import number_units
from dmlx.sampling.streams import stream_key

MOST_ROUNDS = 1000
_PARTS = ["loss", "bias", "variance"]


def bias_variance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    test_size: float = 0.25,
    n_rounds: int = 50,
    sample_weight: Any = None,
    groups: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
) -> "Decomposition":
    """Decompose a regressor's squared loss, or a classifier's 0-1 loss, over `n_rounds` bootstrap fits.

    `test_size` of the rows are held out. With `groups`, whole groups are held out and resampled.
    """
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.of(X, y, sample_weight, groups)
    return decompose_loss(as_estimator(estimator), inputs, resampling, test_size=test_size, n_rounds=n_rounds)


def decompose_loss(
    model: Estimator, inputs: Inputs, resampling: Resampling, *, test_size: float = 0.25, n_rounds: int = 50
) -> "Decomposition":
    """Do the work of `bias_variance`. If `inputs` are in time, the latest rows are held out."""
    TEST_SIZE.check("test_size", test_size)
    rules.whole(2, MOST_ROUNDS).check("n_rounds", n_rounds)
    rules.whole(1, MOST_RESAMPLES).check("n_resamples", resampling.n_resamples)
    model.check_params()
    if not isinstance(scored := model.delegate(), Supervised):
        raise DmlxError(f"bias_variance needs a classifier or a regressor, not a {type(model).__name__}.")
    classes = scored.check_roles(inputs)
    seed = resampling.random_state or 0
    with engine.span("bias and variance"):
        train, test = split_for_validation(inputs, test_size, stream_key(seed, "holdout"), by_class=classes is not None)
        units = number_units(train.table, groups=inputs.groups)
        draws = Draws(stream_key(seed, "refits"), int(n_rounds), units.sizes, units.cells)
        fit = partial(_fit_round, model, seed)
        models = fit_replicates(replace(train, table=units.table), units.column, draws, range(1, n_rounds + 1), fit)
        replicates = _decompose([fits[0] for fits in models], test, classes, resampling)
    rows = [(part[0], *percentile(part[1:], resampling.confidence_level)) for part in replicates.T]
    summary = pd.DataFrame(rows, pd.Index(_PARTS, name="part"), ["estimate", "low", "high"])
    return Decomposition("squared loss" if classes is None else "0-1 loss", summary)


def _fit_round(model: Estimator, seed: int, inputs: Inputs, replicate: int) -> Estimator:
    """A model's own randomness is part of its variance, so each round has another seed."""
    return reseeded(model, seed, replicate).fit_inputs(inputs).delegate()


def _decompose(models: list[Any], test: Inputs, classes: pa.Array | None, resampling: Resampling) -> np.ndarray:
    """(replicates, parts), over resamples of the held-out rows."""
    units = number_units(test.table, groups=test.groups)
    roles = Roles(test.target, classes, test.weight, test.weight, units.column)
    shipped = [engine.broadcast("model", model) for model in models]
    blocks = units.table.blocks().map(_tally_parts, shipped, roles)
    (sums,) = engine.compute_one(resampled_sums(blocks, resampling.draws(int(units.sizes[0]))))
    with np.errstate(invalid="ignore"):
        return sums[:, 0, 0, 1:] / sums[:, 0, 0, :1]


def _tally_parts(block: Block, models: list[Supervised], roles: Roles) -> Tallies:
    truth, weights, rows = roles.targets(block), roles.weights(block), np.arange(block.rows.num_rows)
    predictions = (model._scored(block, roles).predicted for model in models)
    if roles.classes is None:
        mean, spread = np.zeros((2, len(rows)))  # of the errors, updated a model at a time
        for count, predicted in enumerate(predictions, 1):
            gap = predicted - truth - mean
            mean, spread = mean + gap / count, spread + gap**2 * (1 - 1 / count)
        parts = [mean**2 + spread / len(models), mean**2, spread / len(models)]
    else:
        votes = np.zeros((len(rows), len(roles.classes)), np.uint16)
        for predicted in predictions:
            votes[rows, predicted] += 1
        main = votes.argmax(axis=1)
        parts = [1 - votes[rows, truth] / len(models), main != truth, 1 - votes[rows, main] / len(models)]
    weights = np.ones(len(rows)) if weights is None else weights
    return Tallies(block.rows[roles.groups].to_numpy(), [Tally([weights, *(weights * part for part in parts)])])


@dataclass(frozen=True, repr=False, eq=False)
class Decomposition(Result):
    """Squared loss is `bias` plus `variance`. In 0-1 loss, variance adds where the main prediction is right, and can
    subtract where it is wrong.
    """

    loss_name: str
    _parts: pd.DataFrame

    @property
    def title(self) -> str:
        return f"Bias and variance of the {self.loss_name}"

    @property
    def summary(self) -> pd.DataFrame:
        """The intervals are from resampling the held-out rows."""
        return self._parts.copy()

    @property
    def loss(self) -> float:
        return float(self._parts["estimate"]["loss"])

    @property
    def bias(self) -> float:
        return float(self._parts["estimate"]["bias"])

    @property
    def variance(self) -> float:
        return float(self._parts["estimate"]["variance"])

    def report_items(self) -> list[ChartSpec]:
        values, low, high = self._parts.to_numpy().T
        return [Bars(self.title, self.loss_name, ["loss", "bias and noise", "variance"], values, (low, high))]

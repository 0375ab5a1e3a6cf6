"""Two diagnostics of a model: permutation importance, and the decomposition of its loss into bias and variance.

Permutation importance shuffles over the whole table, so sorted files hide nothing. `shuffled_scores` does that.

For bias and variance, the model is fitted on many bootstrap resamples of the training rows, and every fit predicts the
same held-out rows. A row's main prediction is the fits' mean for squared loss, and their most frequent class for 0-1
loss (Domingos's definition). Bias is the main prediction's loss, which includes the noise. Variance is the fits' mean
loss against the main prediction.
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
from dmlx.evaluation.bootstrap.intervals import MAX_RESAMPLES, percentile
from dmlx.evaluation.bootstrap.statistic import fit_replicates
from dmlx.evaluation.bootstrap.sums import SummandBlock, Summands, resampled_sums
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import (
    Resampling,
    Scorer,
    Scoring,
    metrics_for,
    seconds_to_resample,
    with_evaluation_parameters,
    with_own_groups,
)
from dmlx.evaluation.shuffled_scores import first_score, shuffled_scores
from dmlx.models.base import Estimator, Supervised
from dmlx.models.inference import feature_table
from dmlx.models.jobs import reseeded
from dmlx.models.pipeline import as_estimator, as_fitted
from dmlx.models.validation_rows import split_for_validation
from dmlx.plots.specs import Bars, ChartSpec
from dmlx.sampling.holdout import TEST_SIZE
from dmlx.sampling.sampling_units import number_units
from dmlx.sampling.streams import stream_key

MAX_REPEATS = 1000


@with_evaluation_parameters
def permutation_importance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Scoring = None,
    n_repeats: int = 5,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
    n_jobs: int | None = None,
) -> "Importances":
    """Measure how much worse a fitted model scores when each of its columns is shuffled.

    `X` should be rows that the model was not fitted on. Correlated columns can cover for each other.

    Parameters
    ----------
    $model
    $X
    $y
    scoring : str or callable, optional
        One metric. The default is the first of those that `evaluate` gives.
    n_repeats : int, default 5
        The number of shuffles, at most 1,000.
    $sample_weight
    $groups
    $pos_label
    $n_resamples
    $confidence_level
    $random_state
    $n_jobs

    Returns
    -------
    Importances
        Has `summary`, `importances`, `importances_mean`, `importances_std` and `plot`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row % 3, row] for row in range(20)], [2.0 * row for row in range(20)]
    >>> model = dmlx.LinearRegression().fit(X[::2], y[::2])
    >>> dmlx.permutation_importance(model, X[1::2], y[1::2], n_repeats=2).summary.index.tolist()
    ['x1', 'x0']
    """
    rules.whole(1, MAX_REPEATS).check("n_repeats", n_repeats)
    rules.N_JOBS.check("n_jobs", n_jobs)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.to_score(X, y, sample_weight, groups)
    model = as_fitted(model, inputs)
    metrics = metrics_for(model, scoring)
    resampling.check_size(int(n_repeats) * len(model.input_columns))
    inputs = only_needed_columns(model, inputs)
    model = model.delegate()

    def seconds(n_rows: int, n_columns: int) -> float:
        return n_repeats * n_columns * (model._seconds_to_predict(n_rows) + seconds_to_resample(n_rows, n_resamples))

    with (
        engine.span("permutation importance"),
        engine.limited_threads(n_jobs),
        inputs.table.in_driver_if_short(seconds),
    ):
        scorer = Scorer.after_fitting(model, inputs, metrics[:1], pos_label, resampling)
        is_by_class = len(scorer.task.classes or ()) and len(scorer.task.outputs) > 1
        if (scoring is not None and len(metrics) > 1) or is_by_class:
            raise DmlxError(
                f"permutation_importance needs one score, and {scoring!r} gives several. "
                "Name one metric, and its class with pos_label."
            )
        inputs = replace(inputs, table=inputs.table.cached(only_if_small=True))
        baseline = scorer.assess(model, inputs)
        columns = model.input_columns
        keys = [stream_key(random_state, "permutations", repeat) for repeat in range(n_repeats)]
        shuffled = shuffled_scores(model, scorer, inputs, keys)
    sign = 1 if baseline.greater_is_better[0] else -1
    losses = sign * (first_score(baseline) - shuffled)
    return Importances(
        baseline.scores[0].metric, columns, losses[..., 0].T, losses[..., 1:].mean(axis=0), confidence_level
    )


def only_needed_columns(model: Any, inputs: Inputs) -> Inputs:
    """Return `inputs` with the model's columns, under its names for them, and those that have a role."""
    inputs = with_own_groups(model, inputs)
    roles = [name for name in (inputs.target, inputs.weight, inputs.groups) if name is not None]
    table = feature_table(model, inputs.table, inputs.has_names, ignore=roles)
    return replace(inputs, table=table.select(list(dict.fromkeys([*model.input_columns, *roles]))), has_names=True)


@dataclass(frozen=True, repr=False, eq=False)
class Importances(Result):
    """The result of `permutation_importance`. A positive importance means a worse score, for any metric.

    Attributes
    ----------
    summary : DataFrame
        Each column's importance and interval, the most important first.
    importances : ndarray of shape (columns, repeats)
        How much worse the score was in each shuffle.
    importances_mean, importances_std : ndarray of shape (columns,)
        Their mean and standard deviation over the shuffles.
    columns : list of str
        The model's columns, in the order of those arrays.
    metric : str
        The metric that was scored.
    """

    metric: str
    columns: list[str]
    importances: np.ndarray  # (columns, repeats)
    _resampled: np.ndarray  # (columns, resamples)
    _level: float

    @property
    def importances_mean(self) -> np.ndarray:
        return self.importances.mean(axis=1)

    @property
    def importances_std(self) -> np.ndarray:
        return self.importances.std(axis=1)

    @property
    def title(self) -> str:
        return f"Permutation importance by {self.metric}"

    @property
    def summary(self) -> pd.DataFrame:
        """The most important column first. Its interval is from resampling rows, and `std` is between shuffles."""
        summary = pd.DataFrame({"importance": self.importances_mean}, pd.Index(self.columns, name="column"))
        if self._resampled.size:
            summary[["low", "high"]] = [percentile(values, self._level) for values in self._resampled]
        summary["std"] = self.importances_std
        if (undefined := (~np.isfinite(self._resampled)).sum(axis=1)).any():
            summary["undefined"] = undefined
        return summary.sort_values("importance", ascending=False, kind="stable")

    def report_items(self) -> list[ChartSpec]:
        summary = self.summary
        ends = (summary["low"].to_numpy(), summary["high"].to_numpy()) if "low" in summary else None
        label = f"loss in {self.metric} when shuffled"
        return [Bars(self.title, label, list(summary.index), summary["importance"].to_numpy(), ends)]


MAX_ROUNDS = 1000
_PARTS = ["loss", "bias", "variance"]


@with_evaluation_parameters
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
    """Decompose a regressor's squared loss, or a classifier's 0-1 loss, into bias and variance.

    The model is fitted on bootstrap resamples of the training rows, and every fit predicts the same held-out rows.

    Parameters
    ----------
    $estimator
    $X
    y : str or array-like
        The target: the name of a column of `X`, or an array beside in-memory `X`.
    test_size : float or int, default 0.25
        The share or the number of the rows, or of the `groups`, to hold out.
    n_rounds : int, default 50
        The number of fits, from 2 to 1,000. All their models are in memory at once.
    $sample_weight
    $groups
    $required_resamples
    $confidence_level
    $random_state

    Returns
    -------
    Decomposition
        Has `loss`, `bias`, `variance`, `summary` and `plot`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> parts = dmlx.bias_variance(dmlx.DecisionTreeRegressor(), X, y, n_rounds=3)
    >>> abs(parts.bias + parts.variance - parts.loss) < 1e-9
    True
    """
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.of(X, y, sample_weight, groups)
    return decompose_loss(as_estimator(estimator), inputs, resampling, test_size=test_size, n_rounds=n_rounds)


def decompose_loss(
    model: Estimator, inputs: Inputs, resampling: Resampling, *, test_size: float = 0.25, n_rounds: int = 50
) -> "Decomposition":
    """Do the work of `bias_variance`. If `inputs` are in time, the latest rows are held out."""
    TEST_SIZE.check("test_size", test_size)
    rules.whole(2, MAX_ROUNDS).check("n_rounds", n_rounds)
    rules.whole(1, MAX_RESAMPLES).check("n_resamples", resampling.n_resamples)
    model.check_params()
    scored = model.delegate()
    if not isinstance(scored, Supervised):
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
    """Fit one round. A model's own randomness is part of its variance, so each round has another seed."""
    return reseeded(model, seed, replicate).fit_inputs(inputs).delegate()


def _decompose(models: list[Any], test: Inputs, classes: pa.Array | None, resampling: Resampling) -> np.ndarray:
    """Return the loss, the bias and the variance, as (replicates, 3), over resamples of the held-out rows."""
    units = number_units(test.table, groups=test.groups)
    roles = Roles(test.target, classes, test.weight, test.weight, units.column)
    shared_models = [engine.broadcast("model", model) for model in models]
    blocks = units.table.blocks().map(_loss_summands, shared_models, roles)
    (sums,) = engine.compute_one(resampled_sums(blocks, resampling.draws(int(units.sizes[0]))))
    with np.errstate(invalid="ignore"):
        return sums[:, 0, 0, 1:] / sums[:, 0, 0, :1]


def _loss_summands(block: Block, models: list[Supervised], roles: Roles) -> SummandBlock:
    truth = roles.targets(block)
    weights = roles.weights(block)
    rows = np.arange(block.rows.num_rows)
    predictions = (model._scored(block, roles).predicted for model in models)
    if roles.classes is None:
        mean, spread = np.zeros((2, len(rows)))  # of the errors, updated a model at a time
        for count, predicted in enumerate(predictions, 1):
            gap = predicted - truth - mean
            mean = mean + gap / count
            spread = spread + gap**2 * (1 - 1 / count)
        parts = [mean**2 + spread / len(models), mean**2, spread / len(models)]
    else:
        votes = np.zeros((len(rows), len(roles.classes)), np.uint16)
        for predicted in predictions:
            votes[rows, predicted] += 1
        main = votes.argmax(axis=1)
        parts = [1 - votes[rows, truth] / len(models), main != truth, 1 - votes[rows, main] / len(models)]
    weights = np.ones(len(rows)) if weights is None else weights
    return SummandBlock(block.rows[roles.groups].to_numpy(), [Summands([weights, *(weights * part for part in parts)])])


@dataclass(frozen=True, repr=False, eq=False)
class Decomposition(Result):
    """The result of `bias_variance`.

    Squared loss is `bias` plus `variance`. In 0-1 loss, variance adds where the main prediction is right, and can
    subtract where it is wrong.

    Attributes
    ----------
    loss : float
        The mean loss of the fits on the held-out rows.
    bias : float
        The loss of the main prediction, which is the fits' mean or most frequent class. It includes the noise.
    variance : float
        The mean loss of the fits against the main prediction.
    summary : DataFrame
        All three, with intervals.
    loss_name : str
        "squared loss" or "0-1 loss".
    """

    loss_name: str
    _parts: pd.DataFrame

    @property
    def title(self) -> str:
        return f"Bias and variance of the {self.loss_name}"

    @property
    def summary(self) -> pd.DataFrame:
        """The loss, the bias and the variance, with intervals from resampling the held-out rows."""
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

"""A scikit-learn estimator as an ensemble's member.

It needs its rows in one array. So one task gathers the rows that have weight, which is the member's resample, and fits
it there. Rows that would not fit a worker are refused before any is moved.

Some estimators hold out rows themselves, to stop early or to cross-validate. Left alone they would draw those rows at
random, across groups, time and the copies of a resampled row. So dmlx chooses them, and hands them over as `X_val` or
as `cv`. An estimator that takes neither is refused.
"""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs, Roles
from dmlx.data.inputs import as_table
from dmlx.data.output import to_pandas
from dmlx.data.pieces import without_dictionaries
from dmlx.data.plan import Block
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Classifier, Estimator, Regressor, Supervised
from dmlx.models.validation_rows import split_for_early_stopping, splitter_within
from dmlx.sampling.streams import stream_key

_COPIES = 3  # the gathered rows, the array, and the estimator's own copy
_MAX_CELLS_PER_CALL = 2**24  # in one call of the estimator's predict
_AUTOMATIC_STOPPING_ROWS = 10_000  # above which early_stopping="auto" is on
_DEFAULT_FOLDS = 5


class _ScikitLearnModel(Supervised):
    """A scikit-learn estimator behind dmlx's interface.

    `model_` is the fitted copy of `estimator`, or None for a classifier whose resample has a single class. `fillers_`
    holds the value that replaces a missing number in each column.
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {"estimator": rules.Rule("an estimator", lambda v: hasattr(v, "fit"))}

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def _fit(self, data: Dataset) -> None:
        allows_nan = get_tags(self.estimator).input_tags.allow_nan
        self.fillers_ = np.array([np.nan if allows_nan else feature.moments.mean for feature in data.features])
        self.model_ = None
        if data.roles.classes is None or len(data.roles.classes) > 1:
            self._check_weights_and_size(data)
            time = [] if data.roles.time is None else [data.roles.time]
            names = list(dict.fromkeys([*data.column_names, *time]))
            parts = data.table.blocks(names).per_partition("member-gather", _rows_with_weight, data.roles)
            self.model_ = engine.compute_one(engine.stage("member-fit")(_fit_in_task, self, parts, data.roles))

    @property
    def _takes_weights(self) -> bool:
        return self._weight_parameter is not None

    @property
    def _weight_parameter(self) -> str | None:
        """The argument of the estimator's `fit` that takes weights, or None if it must get repeated rows instead.

        A Pipeline gets repeated rows, unless its last step would then stop early on copies of its training rows.
        """
        if has_fit_parameter(self.estimator, "sample_weight"):
            return "sample_weight"
        final = _final_step(self.estimator)
        is_weighted = _stops_early(final, math.inf) and has_fit_parameter(final, "sample_weight")
        return f"{self.estimator.steps[-1][0]}__sample_weight" if is_weighted else None

    def _must_choose_validation_rows(self, roles: Roles) -> bool:
        """Return whether rows that the estimator held out at random would be too like its training rows."""
        return roles.groups is not None or roles.in_time or (roles.weight is not None and not self._takes_weights)

    @property
    def _takes_frame(self) -> bool:
        """Whether the estimator prepares raw columns by itself."""
        is_pipeline = isinstance(self.estimator, Pipeline)
        first = self.estimator.steps[0][1] if is_pipeline else self.estimator
        if isinstance(first, ColumnTransformer | Estimator):
            return True
        return is_pipeline and hasattr(first, "fit") and get_tags(first).input_tags.categorical

    @property
    def _widths(self) -> list[int]:
        """How many of the estimator's features each column becomes."""
        return [1 if column.levels is None or self._takes_frame else len(column.levels) for column in self.columns_]

    def _check_weights_and_size(self, data: Dataset) -> None:
        name = type(self.estimator).__name__
        weights = data.weights
        if weights.n_fractional and not self._takes_weights:
            raise DmlxError(
                f"{name} takes no sample_weight, so it cannot be fitted on weights that are not whole numbers. "
                "Leave out the sample and class weights or, in AdaBoost, set resample=True."
            )
        n_rows = weights.n_positive if self._takes_weights else round(weights.total)
        width = sum(self._widths)
        if self._must_choose_validation_rows(data.roles):
            _find_validating_step(self.estimator, n_rows)
        engine.require_on_worker(
            _COPIES * 8 * n_rows * width / engine.tuning.scikit_learn_memory_share,
            f"A scikit-learn {name} is fitted in one task, and {n_rows:,} rows of {width:,} columns are too many",
            "Bag it with a lower max_samples, or use a dmlx model.",
        )

    def _features(self, rows: pa.Table) -> Any:
        """Return the estimator's input: one-hot categories, and numbers with `fillers_` where they are missing."""
        if self._takes_frame:
            return to_pandas(rows.select(self.input_columns))
        starts = np.cumsum([0, *self._widths])
        matrix = np.zeros((rows.num_rows, starts[-1]))
        for column, start, filler in zip(self.columns_, starts, self.fillers_, strict=False):
            if column.levels is None:
                values = column.numbers(rows)
                matrix[:, start] = np.where(np.isnan(values), filler, values)
            else:
                codes = column.codes(rows)
                matrix[codes >= 0, start + codes[codes >= 0]] = 1
        return matrix

    def _call(self, method: str, rows: pa.Table) -> np.ndarray:
        size = max(1, _MAX_CELLS_PER_CALL // max(1, sum(self._widths)))
        parts = (self._features(rows.slice(start, size)) for start in range(0, rows.num_rows, size))
        return np.concatenate([getattr(self.model_, method)(part) for part in parts])


def _rows_with_weight(blocks: Iterable[Block], roles: Roles) -> pa.Table:
    pairs = ((without_dictionaries(block.rows), roles.weights(block)) for block in blocks)
    return pa.concat_tables(rows if weights is None else rows.filter(weights > 0) for rows, weights in pairs)


def _fit_in_task(member: _ScikitLearnModel, parts: list[pa.Table], roles: Roles) -> Any:
    rows = pa.concat_tables(parts)
    inputs = Inputs(
        as_table(rows), roles.target, groups=roles.groups, in_time=roles.in_time, time=roles.time, gap=roles.gap
    )
    weights = roles.weights(Block(0, rows))
    origins = np.arange(rows.num_rows)  # for each row that the estimator gets, its position in `inputs`
    if weights is not None and not member._takes_weights:
        origins = np.repeat(origins, weights.astype(np.int64))
        rows = rows.take(origins)
        weights = None
    targets = roles.targets(Block(0, rows))
    if isinstance(member, ScikitLearnClassifier):
        targets = member._estimator_classes[targets]

    model = clone(member.estimator)
    step = _find_validating_step(model, len(origins)) if member._must_choose_validation_rows(roles) else None
    if step is not None and _stops_early(step, len(origins)):
        return _fit_stopping_early(model, inputs, member._features(rows), targets, weights)
    if step is not None:
        step.set_params(cv=_folds_for(step, inputs, origins))
    options = {} if weights is None else {str(member._weight_parameter): weights}
    model.fit(member._features(rows), targets, **options)
    if step is not None:
        step.set_params(cv=_final_step(member.estimator).cv)  # so that the member does not keep the rows' positions
    return model


class ScikitLearnClassifier(Classifier, _ScikitLearnModel):
    """A scikit-learn classifier as a member."""

    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    @property
    def _estimator_classes(self) -> np.ndarray:
        """The classes as the estimator knows them. scikit-learn takes no decimals or bytes, so those are numbered."""
        is_known_type = pa.types.is_primitive(self.labels_.type) or pa.types.is_string(self.labels_.type)
        return self.classes_ if is_known_type else np.arange(len(self.labels_))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        if self.model_ is None or not rows.num_rows:
            return np.ones((rows.num_rows, len(self.labels_)))
        if self.has_probabilities:
            return self._call("predict_proba", rows).astype(np.float64)
        if len(self.labels_) == 2 and hasattr(self.model_, "decision_function"):
            return np.outer(self._call("decision_function", rows), [-1.0, 1.0])
        return (self._call("predict", rows)[:, None] == self._estimator_classes).astype(np.float64)

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Return scores that still rank the rows where the probabilities have been rounded to 0 or 1."""
        if len(self.labels_) != 2 or not hasattr(self.model_, "decision_function"):
            return None
        return self._call("decision_function", rows).astype(np.float64) if rows.num_rows else np.empty(0)


class ScikitLearnRegressor(Regressor, _ScikitLearnModel):
    """A scikit-learn regressor as a member."""

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._call("predict", rows).astype(np.float64).reshape(rows.num_rows) if rows.num_rows else np.empty(0)


def _final_step(estimator: Any) -> Any:
    """Return the last step of a Pipeline, or else the estimator itself."""
    return estimator.steps[-1][1] if isinstance(estimator, Pipeline) else estimator


def _stops_early(estimator: Any, n_rows: float) -> bool:
    """Return whether this very estimator, fitted on `n_rows` rows, holds some out to stop early."""
    params = estimator.get_params(deep=False)
    if params.get("validation_fraction") is None:
        return False
    setting = params.get("early_stopping", params.get("n_iter_no_change"))
    return n_rows > _AUTOMATIC_STOPPING_ROWS if setting == "auto" else bool(setting)


def _find_validating_step(estimator: Any, n_rows: int) -> Any | None:
    """Return the step of `estimator` that holds out rows, or None. Refuse one that cannot be told which rows."""
    final = _final_step(estimator)
    nested = [estimator, *estimator.get_params().values()]
    for model in (model for model in nested if hasattr(model, "get_params") and not isinstance(model, type)):
        is_stopping = _stops_early(model, n_rows)
        holds_out_rows = is_stopping or _cross_validates(model)
        can_be_told = model is final and (not is_stopping or has_fit_parameter(model, "X_val"))
        if holds_out_rows and not can_be_told:
            raise ParameterError(
                f"This {type(model).__name__} holds out random rows, and cannot be told to respect groups, time or the "
                "copies of a resampled row. Turn its early stopping or cross-validation off, or use a dmlx model.",
                "estimator",
            )
    return final if _stops_early(final, n_rows) or _cross_validates(final) else None


def _cross_validates(model: Any) -> bool:
    cv = model.get_params(deep=False).get("cv", "prefit")
    return not isinstance(cv, str)


def _folds_for(step: Any, inputs: Inputs, origins: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return folds for `step`, which gets the rows of `inputs` at the positions `origins`, some perhaps repeated."""
    cv = _DEFAULT_FOLDS if step.cv is None else step.cv
    splitter = splitter_within(inputs, cv, _seed_of(step), by_class=is_classifier(step))
    table, splits, _ = splitter.folds(inputs.table, inputs.target, inputs.groups)
    rows = table.to_arrow().take(origins)
    return [(np.flatnonzero(split.trains_on(rows)), np.flatnonzero(split.holds_out(rows))) for split in splits]


def _fit_stopping_early(estimator: Any, inputs: Inputs, X: Any, y: np.ndarray, weights: np.ndarray | None) -> Any:
    """Fit `estimator` on `X` and `y`, the rows of `inputs`, with the right rows as its validation set."""
    final = _final_step(estimator)
    column = inputs.table.unused_name("position")
    table = inputs.table.derive(
        [(column, pa.int64())], _positions, [], per_source_batch=inputs.table.source_batch_offsets()
    )
    numbered = Inputs(
        table, inputs.target, groups=inputs.groups, in_time=inputs.in_time, time=inputs.time, gap=inputs.gap
    )
    size = final.validation_fraction
    share = int(size) / len(y) if isinstance(size, Integral) else float(size)
    sides = split_for_early_stopping(
        numbered, share, stream_key(_seed_of(final), "validation"), by_class=is_classifier(final)
    )
    training, validation = (side.table.select(column).to_arrow().column(0).to_numpy() for side in sides)

    X_training = X.take(training, axis=0)
    X_validation = X.take(validation, axis=0)
    if final is not estimator and len(estimator) > 1:
        transformers = estimator[:-1]
        X_training = transformers.fit_transform(X_training, y[training])
        X_validation = transformers.transform(X_validation)
        estimator.steps[:-1] = transformers.steps
    options = {} if weights is None else {"sample_weight": weights[training], "sample_weight_val": weights[validation]}
    if "early_stopping" in final.get_params(deep=False):
        final.set_params(early_stopping=True)  # "auto" would count the training rows alone
    final.fit(X_training, y[training], X_val=X_validation, y_val=y[validation], **options)
    return estimator


def _seed_of(step: Any) -> int:
    seed = getattr(step, "random_state", None)
    return int(seed) if isinstance(seed, Integral) else 0


def _positions(rows: pa.Table, first: int) -> list[np.ndarray]:
    return [np.arange(first, first + rows.num_rows)]

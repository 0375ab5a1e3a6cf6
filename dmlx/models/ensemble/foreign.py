"""A scikit-learn estimator as an ensemble's member.

It needs its rows in one array. So one task gathers the rows that have weight, which is the member's resample, and fits
it there. Rows that would not fit a worker are refused before any is moved.
"""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs, Roles
from dmlx.data.inputs import as_table
from dmlx.data.output import to_pandas
from dmlx.data.plan import Block
from dmlx.errors import DmlxError
from dmlx.models.base import Classifier, Estimator, Regressor, Supervised
from dmlx.models.ensemble.foreign_validation import (
    final_step,
    find_validating_step,
    fit_stopping_early,
    folds_for,
    stops_early,
)

_COPIES = 3  # the gathered rows, the array, and the estimator's own copy
_USABLE_MEMORY = 0.7
_CELLS_AT_ONCE = 2**24


class _ScikitLearnModel(Supervised):
    """`model_` is the fitted copy of `estimator`, or None for a classifier that was dealt a single class."""

    _rules: ClassVar[dict[str, rules.Rule]] = {"estimator": rules.Rule("an estimator", lambda v: hasattr(v, "fit"))}

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def _fit(self, data: Dataset) -> None:
        keeps_gaps = get_tags(self.estimator).input_tags.allow_nan
        self.fillers_ = np.array([np.nan if keeps_gaps else feature.moments.mean for feature in data.features])
        self.model_ = None
        if data.roles.classes is None or len(data.roles.classes) > 1:
            self._check_that_it_can(data)
            names = list(dict.fromkeys([*data.column_names, *([] if data.roles.time is None else [data.roles.time])]))
            parts = data.table.blocks(names).per_partition("member-gather", _rows_with_weight, data.roles)
            self.model_ = engine.compute_one(engine.stage("member-fit")(_fit_in_task, self, parts, data.roles))

    @property
    def _takes_weights(self) -> bool:
        return self._weight_parameter is not None

    @property
    def _weight_parameter(self) -> str | None:
        """A Pipeline gets repeated rows, unless its last step would then stop early on copies of its training rows."""
        if has_fit_parameter(self.estimator, "sample_weight"):
            return "sample_weight"
        final = final_step(self.estimator)
        is_weighted = stops_early(final, math.inf) and has_fit_parameter(final, "sample_weight")
        return f"{self.estimator.steps[-1][0]}__sample_weight" if is_weighted else None

    def _must_choose_validation_rows(self, roles: Roles) -> bool:
        """Whether rows that the estimator held out at random would be too like its training rows."""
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
        return [1 if column.levels is None or self._takes_frame else len(column.levels) for column in self.columns_]

    def _check_that_it_can(self, data: Dataset) -> None:
        name, weights = type(self.estimator).__name__, data.weights
        if weights.n_fractional and not self._takes_weights:
            raise DmlxError(
                f"{name} takes no sample_weight, so it cannot be fitted on weights that are not whole numbers. "
                "Leave out the sample and class weights or, in AdaBoost, set resample=True."
            )
        n_rows, width = weights.n_positive if self._takes_weights else round(weights.total), sum(self._widths)
        if self._must_choose_validation_rows(data.roles):
            find_validating_step(self.estimator, n_rows)
        needed, memory = _COPIES * 8 * n_rows * width / _USABLE_MEMORY, engine.worker_memory()
        if needed > memory:
            raise DmlxError(
                f"A scikit-learn {name} is fitted in one task, and {n_rows:,} rows of {width:,} columns need a worker "
                f"with {needed / 1e9:.3g} GB of memory. These have {memory / 1e9:.3g} GB. Bag it with a lower "
                "max_samples, or use a dmlx model."
            )

    def _features(self, rows: pa.Table) -> Any:
        """Numbers as they are, with gaps at the mean unless the estimator takes NaN, and categories one-hot."""
        if self._takes_frame:
            return to_pandas(rows.select(self.input_columns))
        firsts = np.cumsum([0, *self._widths])
        matrix = np.zeros((rows.num_rows, firsts[-1]))
        for column, first, filler in zip(self.columns_, firsts, self.fillers_, strict=False):
            if column.levels is None:
                values = column.numbers(rows)
                matrix[:, first] = np.where(np.isnan(values), filler, values)
            else:
                codes = column.codes(rows)
                matrix[codes >= 0, first + codes[codes >= 0]] = 1
        return matrix

    def _ask(self, method: str, rows: pa.Table) -> np.ndarray:
        size = max(1, _CELLS_AT_ONCE // max(1, sum(self._widths)))
        parts = (self._features(rows.slice(start, size)) for start in range(0, rows.num_rows, size))
        return np.concatenate([getattr(self.model_, method)(part) for part in parts])


def _rows_with_weight(blocks: Iterable[Block], roles: Roles) -> pa.Table:
    pairs = ((block.rows, roles.weights(block)) for block in blocks)
    return pa.concat_tables(rows if weights is None else rows.filter(weights > 0) for rows, weights in pairs)


def _fit_in_task(member: _ScikitLearnModel, parts: list[pa.Table], roles: Roles) -> Any:
    rows = pa.concat_tables(parts)
    inputs = Inputs(as_table(rows), roles.target, groups=roles.groups, in_time=roles.in_time, time=roles.time)
    weights = roles.weights(Block(0, rows))
    origins = np.arange(rows.num_rows)
    if weights is not None and not member._takes_weights:
        origins = np.repeat(origins, weights.astype(np.int64))
        rows = rows.take(origins)
        weights = None
    targets = roles.targets(Block(0, rows))
    targets = member._classes_given[targets] if isinstance(member, ScikitLearnClassifier) else targets

    model = clone(member.estimator)
    step = find_validating_step(model, len(origins)) if member._must_choose_validation_rows(roles) else None
    if step is not None and stops_early(step, len(origins)):
        return fit_stopping_early(model, inputs, member._features(rows), targets, weights)
    if step is not None:
        step.set_params(cv=folds_for(step, inputs, origins))
    options = {} if weights is None else {str(member._weight_parameter): weights}
    model.fit(member._features(rows), targets, **options)
    if step is not None:
        step.set_params(cv=final_step(member.estimator).cv)  # so that the member does not keep the rows' positions
    return model


class ScikitLearnClassifier(Classifier, _ScikitLearnModel):
    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    @property
    def _classes_given(self) -> np.ndarray:
        """The classes as the estimator knows them. scikit-learn takes no decimals or bytes, so those are numbered."""
        is_known_type = pa.types.is_primitive(self.labels_.type) or pa.types.is_string(self.labels_.type)
        return self.classes_ if is_known_type else np.arange(len(self.labels_))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        if self.model_ is None or not rows.num_rows:
            return np.ones((rows.num_rows, len(self.labels_)))
        if self.has_probabilities:
            return self._ask("predict_proba", rows).astype(np.float64)
        if len(self.labels_) == 2 and hasattr(self.model_, "decision_function"):
            return np.outer(self._ask("decision_function", rows), [-1.0, 1.0])
        return (self._ask("predict", rows)[:, None] == self._classes_given).astype(np.float64)

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Scores that still rank the rows where the probabilities have been rounded to 0 or 1."""
        if len(self.labels_) != 2 or not hasattr(self.model_, "decision_function"):
            return None
        return self._ask("decision_function", rows).astype(np.float64) if rows.num_rows else np.empty(0)


class ScikitLearnRegressor(Regressor, _ScikitLearnModel):
    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._ask("predict", rows).astype(np.float64).reshape(rows.num_rows) if rows.num_rows else np.empty(0)

"""The base of the models that wrap one other model, and learn something more from its held-out predictions.

The inner model is fitted on each fold and once on all the rows. Its held-out outputs are a lazy table, so nothing of a
row's size reaches the driver. To predict, a wrapper passes the rows to the model that saw all the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.docstrings import fill_docstring
from dmlx.errors import ParameterError
from dmlx.models.base import Classifier, Supervised
from dmlx.models.ensemble.base import check_member
from dmlx.models.ensemble.out_of_fold import FoldedInputs, fit_copy, inputs_for_fit
from dmlx.models.inference import feature_table
from dmlx.models.nesting import Work, work_of
from dmlx.models.pipeline import as_estimator, as_fitted
from dmlx.models.validation_rows import CV, split_for_validation
from dmlx.plots.specs import ChartSpec
from dmlx.sampling.streams import stream_key

_DEFAULT_FOLDS = 5

ESTIMATOR = rules.Rule("an estimator", lambda value: isinstance(value, BaseEstimator))

fill_wrapper_docstring = fill_docstring(
    classifier="""
        estimator : classifier
            Any classifier, Pipeline or search. A copy is fitted, unless it is in scikit-learn's `FrozenEstimator`.
        """,
    cv="""
        cv : int, float, splitter, list of (train, test) or "prefit", optional
            The rows to learn from, by default those that 5 folds hold out. A fraction holds out that share once. Both
            respect groups and time. "prefit" takes a fitted `estimator` as it is, which must not have seen these rows.
        """,
    response_method="""
        response_method : {"auto", "predict_proba", "decision_function"}, default "auto"
            The score that meets the threshold. "auto" takes the probability if there is one.
        """,
    pos_label="""
        pos_label : label, optional
            The positive class, by default the second of `classes_`.
        """,
    estimator_="""
        estimator_ : estimator
            The fitted inner model.
        """,
)


class Wrapper(Supervised):
    """A model around `estimator`. A subclass implements `_fit_inputs`, and how it changes that model's outputs."""

    estimator: Any
    estimator_: Any

    @property
    def _given(self) -> Any:
        """The inner model as the user made it."""
        return self.estimator.estimator if isinstance(self.estimator, FrozenEstimator) else self.estimator

    @property
    def _member(self) -> Any:
        """The same as a dmlx model."""
        return as_estimator(self._given)

    @property
    def _is_prefit(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of this model or the inner one. No data is needed."""
        super().check_params()
        check_member(self._given, self, "estimator", "estimator")
        work_of(self).check(f"This {type(self).__name__}", "estimator")

    def check_roles(self, inputs: Inputs) -> Any:
        """Raise what `fit` would for a bad target or weight, without reading features. Return any classes."""
        self._require_target(inputs)
        return self._member.delegate().check_roles(inputs)

    def _fit_inputs(self, inputs: Inputs) -> None:
        raise NotImplementedError

    def _fit_estimator(self, inputs: Inputs) -> None:
        """Fit the inner model on `inputs`, or take it as it is if it is fitted already."""
        if not self._is_prefit:
            with engine.span("all rows"):
                self._keep_estimator(engine.checkpointed(partial(fit_copy, self._member, inputs), "estimator"))
            return
        try:
            self._keep_estimator(as_fitted(self._given, inputs).delegate().frozen_copy())
        except NotFittedError:
            raise ParameterError(
                "cv='prefit' and FrozenEstimator need a fitted estimator. Cross-validation and searches fit copies, "
                "which stay fitted only inside a FrozenEstimator.",
                "estimator",
            ) from None

    def _keep_estimator(self, estimator: Any) -> None:
        self.estimator_ = estimator
        self.columns_ = estimator.columns_
        self.has_names_ = estimator.has_names_
        if isinstance(self, Classifier):
            self.labels_ = estimator.labels_

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        return self._member._seconds_to_fit(n_rows, n_columns)

    @property
    def _passes_rows_on(self) -> bool:
        """Whether only the inner model reads the rows, so that they can come in any form that it takes."""
        return isinstance(self, Classifier) and hasattr(self, "estimator_")

    @property
    def _reads_matrix(self) -> bool:  # type: ignore[override]
        return self._passes_rows_on and self.estimator_._reads_matrix

    @property
    def _stays_sparse(self) -> bool:  # type: ignore[override]
        return self._passes_rows_on and self.estimator_._stays_sparse

    def _takes_plain_rows(self) -> bool:
        return self._passes_rows_on and self.estimator_._takes_plain_rows()

    def _nanoseconds_per_row(self) -> float:
        return self.estimator_._nanoseconds_per_row()

    def _seconds_to_predict(self, n_rows: int) -> float:
        return self.estimator_._seconds_to_predict(n_rows)

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables of the inner model."""
        return self.estimator_.report_items()

    def _check_state(self) -> None:
        inner = self.estimator_
        is_alike = isinstance(inner, Supervised) and isinstance(inner, Classifier) == isinstance(self, Classifier)
        if not is_alike or inner.columns_ != self.columns_:
            raise ValueError("its estimator is of another kind, or has other columns than it has")
        if isinstance(self, Classifier) and not inner.labels_.equals(self.labels_):
            raise ValueError("its estimator has other classes than it has")


class WrapperCV(Wrapper):
    """A wrapper that learns from the inner model's outputs for rows that it was not fitted on."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "estimator": ESTIMATOR,
        "cv": CV | rules.number(0, 1, strict=True) | rules.one_of("prefit") | rules.NONE,
        "n_jobs": rules.N_JOBS,
        "random_state": rules.SEED,
    }

    cv: Any
    random_state: int | None

    @property
    def _is_prefit(self) -> bool:
        return isinstance(self.cv, str) or super()._is_prefit

    @property
    def _holds_out_once(self) -> bool:
        return isinstance(self.cv, float | np.floating)

    @property
    def _n_folds(self) -> int:
        """The number of folds, as far as it is known without the rows."""
        return int(self.cv if isinstance(self.cv, Integral) else getattr(self.cv, "n_splits", _DEFAULT_FOLDS))

    def _work(self) -> Work:
        one_fit = work_of(self.estimator)
        return Work.total([one_fit, one_fit.over_folds(self._n_folds)])

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        return (1 + self._n_folds) * super()._seconds_to_fit(n_rows, n_columns)

    def _fit_and_hold_out(self, inputs: Inputs) -> Callable[..., Inputs]:
        """Fit the inner model, and return a function that gives held-out rows as `FoldedInputs.scores` does."""
        is_classifier = isinstance(self, Classifier)
        if self._is_prefit:
            self._fit_estimator(inputs)
            return partial(_scores_of_one_model, self.estimator_, inputs)
        if self._holds_out_once:
            key = stream_key(self.random_state, "held-out rows")
            training, held_out = split_for_validation(inputs, float(self.cv), key, by_class=is_classifier)
            if not getattr(self, "refit", True):
                self._fit_estimator(training)
                return partial(_scores_of_one_model, self.estimator_, held_out)
            self._fit_estimator(inputs)
            model = engine.checkpointed(partial(fit_copy, self._member, training), "training part")
            return partial(_scores_of_one_model, model, held_out)
        cv = _DEFAULT_FOLDS if self.cv is None else self.cv
        rows = FoldedInputs.of(inputs, cv, self.random_state, by_class=is_classifier)
        self._fit_estimator(inputs_for_fit(inputs, rows.splitter))
        return partial(rows.scores, rows.fit([self._member]))


def _scores_of_one_model(
    model: Any,
    inputs: Inputs,
    names: Sequence[str],
    function: Callable[..., Any],
    *args: Any,
    keeps_features: bool = False,
) -> Inputs:
    """Return what `FoldedInputs.scores` does, for one fitted model and rows that it has not seen."""
    table = feature_table(model, inputs.table, inputs.has_names, ignore=inputs.role_columns)
    fields = [(table.unused_name(name), pa.float64()) for name in names]
    needs = list(dict.fromkeys([str(inputs.target), *model.input_columns]))
    table = table.derive(fields, _score_columns, needs, engine.broadcast("model", [model]), function, args)
    table = table.select([*dict(fields), *(model.input_columns if keeps_features else ()), *inputs.role_columns])
    return replace(inputs, table=table, has_names=True, shared_features=None)


def _score_columns(rows: pa.Table, models: list[Any], function: Callable[..., Any], args: tuple) -> list[np.ndarray]:
    return list(function(models, rows, *args).T)

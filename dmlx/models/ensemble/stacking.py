"""Stacking: a final model that learns from the out-of-fold outputs of different members.

Each member is fitted on each fold, and once on all the rows. The folds' outputs are a table that stays on the workers,
and the final model is an ordinary fit on it. To predict, the members that saw all the rows feed the final model.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from dmlx import engine, names, rules
from dmlx.data.dataset import Inputs
from dmlx.data.identity import label_texts
from dmlx.docstrings import fill_docstring
from dmlx.errors import ParameterError
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.base import check_member, votes_of
from dmlx.models.ensemble.named_members import DOCSTRING_TEXTS, NamedEnsemble
from dmlx.models.ensemble.out_of_fold import FoldedInputs, class_scores, fit_copy, inputs_for_fit, predictions
from dmlx.models.inference import per_row
from dmlx.models.nesting import Work, work_of
from dmlx.models.pipeline import as_estimator
from dmlx.models.validation_rows import CV
from dmlx.plots.specs import ChartSpec

_DEFAULT_FOLDS = 5
_METHODS = ("predict_proba", "decision_function", "predict")  # in the order in which "auto" prefers them
_RIDGE_PENALTY = 1e-4  # members' predictions are nearly collinear

_fill_docstring = fill_docstring(
    **DOCSTRING_TEXTS,
    cv="""
        cv : int, splitter, list of (train, test) or "prefit", optional
            The folds whose outputs the final model learns from, by default 5. A number respects groups and time, as in
            `cross_validate`. "prefit" takes fitted dmlx members as they are, which must not have seen these rows.
        """,
    passthrough="""
        passthrough : bool, default False
            Whether the final model also sees the features.
        """,
    final_attributes="""
        final_estimator_ : estimator
            The fitted final model. Its features are named after the members.
        stack_method_ : list of str
            The method of each member whose outputs it takes.
        """,
)


class _Stacking(NamedEnsemble):
    _rules: ClassVar[dict[str, rules.Rule]] = NamedEnsemble._rules | {
        "final_estimator": rules.Rule("an estimator", lambda value: isinstance(value, BaseEstimator)) | rules.NONE,
        "cv": CV | rules.one_of("prefit") | rules.NONE,
        "passthrough": rules.BOOLEAN,
        "random_state": rules.SEED,
    }

    final_estimator: Any
    cv: Any
    passthrough: bool
    random_state: int | None
    final_estimator_: Supervised
    stack_method_: list[str]
    output_names_: list[str]  # the final model's name for each of the members' outputs

    @property
    def _final(self) -> Any:
        """The unfitted final model."""
        if self.final_estimator is not None:
            return as_estimator(self.final_estimator)
        if isinstance(self, Classifier):
            return names.resolve("LogisticRegression")()
        return names.resolve("LinearRegression")(alpha=_RIDGE_PENALTY)

    @property
    def _is_prefit(self) -> bool:
        return isinstance(self.cv, str)

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of the ensemble or a member. No data is needed."""
        super().check_params()
        if self.final_estimator is not None:
            check_member(self.final_estimator, self, "final_estimator", "final_estimator")
        for name, member in self._members.items():
            self._method_of(name, member)

    @property
    def _n_folds(self) -> int:
        """The number of folds, as far as it is known without the rows."""
        return int(self.cv if isinstance(self.cv, Integral) else getattr(self.cv, "n_splits", _DEFAULT_FOLDS))

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        n_final_columns = len(self._members) + self.passthrough * n_columns
        of_members = (1 + self._n_folds) * super()._seconds_to_fit(n_rows, n_columns)
        return of_members + self._final._seconds_to_fit(n_rows, n_final_columns)

    def _seconds_to_predict(self, n_rows: int) -> float:
        return super()._seconds_to_predict(n_rows) + self.final_estimator_._seconds_to_predict(n_rows)

    def _work(self) -> Work:
        members = Work.total(map(work_of, self._members.values()))
        return Work.total([members, members.over_folds(self._n_folds), work_of(self.final_estimator)])

    def _method_of(self, name: str, member: Any) -> str:
        """Return the method of a member whose outputs the final model takes."""
        return "predict"

    def _fit_inputs(self, inputs: Inputs) -> None:
        self.check_roles(inputs)  # so that an error names its row in the whole table
        members = self._members
        self.stack_method_ = [self._method_of(name, member) for name, member in members.items()]
        stacked = self._prefit_outputs(inputs) if self._is_prefit else self._out_of_fold_outputs(inputs)
        self.output_names_ = stacked.table.columns[: len(self._output_names())]
        with engine.span("final model"):
            self.final_estimator_ = fit_copy(self._final, replace(stacked, table=stacked.table.cached()))
        if self.passthrough:
            known = {*self.input_columns, *self.output_names_}
            self.columns_ += [column for column in self.final_estimator_.columns_ if column.name not in known]

    def _out_of_fold_outputs(self, inputs: Inputs) -> Inputs:
        """Fit the members, and return the outputs of their copies on the folds."""
        cv = _DEFAULT_FOLDS if self.cv is None else self.cv
        rows = FoldedInputs.of(inputs, cv, self.random_state, by_class=isinstance(self, Classifier))
        super()._fit_inputs(inputs_for_fit(inputs, rows.splitter))
        by_fold = rows.fit(list(self._members.values()))
        return rows.scores(by_fold, self._output_names(), _outputs, *self._how, keeps_features=self.passthrough)

    def _prefit_outputs(self, inputs: Inputs) -> Inputs:
        """Keep the members as they are, and return their outputs."""
        members = {name: member.delegate().frozen_copy() for name, member in self._members.items()}
        for name, member in members.items():
            if not hasattr(member, "columns_"):
                raise ParameterError(f"cv='prefit' needs fitted dmlx models, unlike the member {name!r}.", "cv")
        self._keep_members(members, inputs)
        fields = [(inputs.table.unused_name(name), pa.float64()) for name in self._output_names()]
        shared_members = engine.broadcast("model", self.estimators_)
        table = inputs.table.derive(fields, _output_columns, self.input_columns, shared_members, *self._how)
        features = inputs.feature_names if self.passthrough else []
        table = table.select([*dict(fields), *features, *inputs.role_columns])
        return replace(inputs, table=table, has_names=True, shared_features=None)

    @property
    def _how(self) -> tuple[list[str], pa.Array | None]:
        """The last arguments of `_outputs`."""
        return self.stack_method_, getattr(self, "labels_", None)

    def _output_names(self) -> list[str]:
        """Return a name for each column of `_outputs`."""
        labels = label_texts(self.labels_) if isinstance(self, Classifier) else []
        return [
            f"{name}__{label}" if label is not None else name
            for name, method in zip(self.member_names_, self.stack_method_, strict=True)
            for label in (labels if len(labels) > 2 and method != "predict" else [None])
        ]

    def _member_outputs(self, rows: pa.Table) -> np.ndarray:
        return _outputs(self.estimators_, rows, *self._how)

    def _final_rows(self, rows: pa.Table) -> pa.Table:
        columns = dict(zip(self.output_names_, self._member_outputs(rows).T, strict=True))
        needed = self.final_estimator_.input_columns
        return pa.table([columns[name] if name in columns else rows[name] for name in needed], needed)

    def report_items(self) -> list[ChartSpec]:
        """Return the final model's charts and tables, which show how much it relies on each member."""
        return self.final_estimator_.report_items()

    def _check_state(self) -> None:
        super()._check_state()
        final = self.final_estimator_
        if not (
            isinstance(final, Classifier) == isinstance(self, Classifier)
            and len(self.stack_method_) == len(self.estimators_)
            and len(self.output_names_) == len(self._output_names())
            and {*self.output_names_, *self.input_columns}.issuperset(final.input_columns)
        ):
            raise ValueError("its final model does not match its members")


def _outputs(members: Sequence[Any], rows: pa.Table, methods: list[str], classes: pa.Array | None) -> np.ndarray:
    """Return the members' outputs side by side. Of two classes' scores, only the second is needed."""
    if classes is None:
        return predictions(members, rows)
    outputs = [_class_outputs(member, rows, method, classes) for member, method in zip(members, methods, strict=True)]
    return np.hstack([scores[:, -1:] if len(classes) == 2 else scores for scores in outputs], dtype=np.float64)


def _class_outputs(member: Any, rows: pa.Table, method: str, classes: pa.Array) -> np.ndarray:
    if method == "predict":
        return votes_of(member, rows, classes)[:, None]
    if method == "predict_proba":
        return class_scores([member], rows, classes)
    scores = member._decisions(rows) if member.has_probabilities else member._class_scores(rows)
    decisions = np.full((len(rows), len(classes)), np.nan)  # a class that a fold lacks has no score
    decisions[:, member._positions_in(classes)] = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
    return decisions


def _output_columns(rows: pa.Table, members: Sequence[Any], *how: Any) -> list[np.ndarray]:
    return list(_outputs(members, rows, *how).T)


@_fill_docstring
class StackingClassifier(Classifier, _Stacking):
    """A classifier that learns how to combine different classifiers, from their out-of-fold outputs.

    Parameters
    ----------
    $estimators
    final_estimator : classifier, optional
        The model that combines the members. The default is `LogisticRegression`.
    $cv
    stack_method : {"auto", "predict_proba", "decision_function", "predict"}, default "auto"
        Which of each member's outputs the final model gets. "auto" takes the first of these that the member has.
    $n_jobs
    $passthrough
    $random_state

    Attributes
    ----------
    $member_attributes
    $final_attributes
    $classes_

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [0] * 10 + [1] * 10
    >>> members = [("svm", dmlx.LinearSVC()), ("tree", dmlx.DecisionTreeClassifier())]
    >>> dmlx.StackingClassifier(members).fit(X, y).predict([[2], [17]]).tolist()
    [0, 1]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _Stacking._rules | {"stack_method": rules.one_of("auto", *_METHODS)}
    stack_method: str
    final_estimator_: Classifier

    def __init__(
        self,
        estimators: Any = None,
        final_estimator: Any = None,
        *,
        cv: Any = None,
        stack_method: str = "auto",
        n_jobs: int | None = None,
        passthrough: bool = False,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _method_of(self, name: str, member: Any) -> str:
        offered = [method for method in _METHODS if _offers(member.delegate(), method)]
        if self.stack_method not in ("auto", *offered):
            raise ParameterError(f"The member {name!r} has no {self.stack_method}.", "stack_method")
        return offered[0] if self.stack_method == "auto" else self.stack_method

    @property
    def has_probabilities(self) -> bool:
        """Whether the final model gives probabilities."""
        return self._final.delegate().has_probabilities

    @available_if(lambda self: _offers(self._final.delegate(), "decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return the final model's decision values for `X`: for two classes one for each row, that of the second."""
        return per_row(self, "_decisions", X)

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        decisions = _class_outputs(self.final_estimator_, self._final_rows(rows), "decision_function", self.labels_)
        return decisions[:, 1] if len(self.labels_) == 2 else decisions

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        final = self.final_estimator_
        return final._logits(self._final_rows(rows)) if len(final.labels_) == len(self.labels_) else None

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return class_scores([self.final_estimator_], self._final_rows(rows), self.labels_)

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        """Between two classes, the final model decides in its own way, as by a threshold."""
        final = self.final_estimator_
        return final._choose(scores) if len(final.labels_) == len(self.labels_) else super()._choose(scores)


def _offers(model: Any, method: str) -> bool:
    """Return whether a classifier has `method`. The scores of one without probabilities are its decision values."""
    return hasattr(model, method) and (
        method != "decision_function" or hasattr(model, "_decisions") or not model.has_probabilities
    )


@_fill_docstring
class StackingRegressor(Regressor, _Stacking):
    """A regressor that learns how to combine different regressors, from their out-of-fold predictions.

    Parameters
    ----------
    $estimators
    final_estimator : regressor, optional
        The model that combines the members. The default is `LinearRegression` with a slight ridge penalty.
    $cv
    $n_jobs
    $passthrough
    $random_state

    Attributes
    ----------
    $member_attributes
    $final_attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> members = [("linear", dmlx.LinearRegression()), ("tree", dmlx.DecisionTreeRegressor(max_depth=1))]
    >>> dmlx.StackingRegressor(members).fit(X, y).predict([[30]]).round().tolist()
    [61.0]
    """

    def __init__(
        self,
        estimators: Any = None,
        final_estimator: Any = None,
        *,
        cv: Any = None,
        n_jobs: int | None = None,
        passthrough: bool = False,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.final_estimator_._predict(self._final_rows(rows))

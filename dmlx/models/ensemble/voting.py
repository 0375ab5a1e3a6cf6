"""Voting: different models, fitted on the same rows, whose outputs are averaged with fixed weights.

Members are added in their order, row by row, so a row's result depends on no other row.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Inputs
from dmlx.data.records import has_form
from dmlx.docstrings import fill_docstring
from dmlx.errors import ParameterError
from dmlx.models.base import Classifier, Regressor
from dmlx.models.ensemble.base import votes_of
from dmlx.models.ensemble.named_members import DOCSTRING_TEXTS, NamedEnsemble
from dmlx.models.ensemble.out_of_fold import class_scores, predictions
from dmlx.models.trees.estimator import shares
from dmlx.plots.specs import Bars, ChartSpec, Listing

_WEIGHTS = rules.Rule(
    "a list of numbers of at least 0",
    lambda value: isinstance(value, list | tuple | np.ndarray) and all(map(rules.number(0).accepts, value)),
    ({"type": "array", "items": {"type": "number", "minimum": 0}},),
)

_fill_docstring = fill_docstring(
    **DOCSTRING_TEXTS,
    weights="""
        weights : list of float, optional
            A weight for each entry of `estimators`. By default they are equal.
        """,
    importances="""
        feature_importances_ : ndarray of shape (n_features,)
            The weighted average of the importances of those members that have any.
        """,
)


class _Voting(NamedEnsemble):
    _rules: ClassVar[dict[str, rules.Rule]] = NamedEnsemble._rules | {"weights": _WEIGHTS | rules.NONE}

    weights: Any
    weights_: np.ndarray  # float64 (members,), which add up to 1

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of the ensemble or a member. No data is needed."""
        super().check_params()
        if self.weights is not None and len(self.weights) != len(self.estimators):
            message = f"weights has {len(self.weights)} entries, but estimators has {len(self.estimators)}."
            raise ParameterError(message, "weights")
        if not 0 < self._given_weights().sum() < np.inf:
            raise ParameterError("The members' weights must have a sum that is above 0 and finite.", "weights")

    def _given_weights(self) -> np.ndarray:
        """Return the weights of the members that are not dropped."""
        weights = np.ones(len(self.estimators)) if self.weights is None else np.array(self.weights, np.float64)
        members = self._members
        return weights[[name in members for name, _ in self.estimators]]

    def _keep_members(self, members: dict[str, Any], inputs: Inputs) -> None:
        super()._keep_members(members, inputs)
        self.weights_ = shares(self._given_weights())

    def _average(self, outputs: Iterable[np.ndarray]) -> Any:
        return sum(weight * output for weight, output in zip(self.weights_, outputs, strict=True))

    @property
    def feature_importances_(self) -> np.ndarray:
        """The weighted average of the importances of those members that have any."""
        totals = pd.Series(0.0, self.input_columns)
        for member, weight in zip(self.estimators_, self.weights_, strict=True):
            if hasattr(member, "feature_importances_"):
                totals[member.input_columns] += weight * member.feature_importances_
        if not totals.any():
            raise AttributeError("None of the members has feature importances.")
        return shares(totals.to_numpy())

    def report_items(self) -> list[ChartSpec]:
        """Return the members with their weights, and the features' importances."""
        kinds = [type(getattr(member, "final", member)).__name__ for member in self.estimators_]
        members = Listing(
            "Members", pd.DataFrame({"name": self.member_names_, "model": kinds, "weight": self.weights_})
        )
        if not hasattr(self, "feature_importances_"):
            return [members]
        return [
            members,
            Bars("Feature importance", "mean share in a member", self.input_columns, self.feature_importances_),
        ]

    def _check_state(self) -> None:
        super()._check_state()
        if not has_form(self.weights_, np.float64, len(self.estimators_)):
            raise ValueError("its weights do not match its members")


@_fill_docstring
class VotingClassifier(Classifier, _Voting):
    """A weighted vote of different classifiers.

    Parameters
    ----------
    $estimators
    voting : {"hard", "soft"}, default "hard"
        "hard" counts each member's predicted class, and gives no probabilities. "soft" averages the members'
        probabilities. Ties go to the first class.
    $weights
    $n_jobs
    flatten_transform : bool, default True
        With soft voting, whether `transform` gives (n_rows, n_members × n_classes), or (n_members, n_rows, n_classes).

    Attributes
    ----------
    $member_attributes
    $importances
    $classes_

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[1], [2], [3], [6], [7], [8]], [0, 0, 0, 1, 1, 1]
    >>> members = [("linear", dmlx.LogisticRegression()), ("tree", dmlx.DecisionTreeClassifier())]
    >>> dmlx.VotingClassifier(members, voting="soft").fit(X, y).predict([[2], [7]]).tolist()
    [0, 1]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _Voting._rules | {
        "voting": rules.one_of("hard", "soft"),
        "flatten_transform": rules.BOOLEAN,
    }
    voting: str
    flatten_transform: bool

    def __init__(
        self,
        estimators: Any = None,
        *,
        voting: str = "hard",
        weights: Any = None,
        n_jobs: int | None = None,
        flatten_transform: bool = True,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of the ensemble or a member. No data is needed."""
        super().check_params()
        for name, member in self._members.items():
            if self.has_probabilities and not member.delegate().has_probabilities:
                message = f"voting={self.voting!r} needs probabilities, which the member {name!r} does not give."
                raise ParameterError(message, "voting")

    @property
    def has_probabilities(self) -> bool:
        """Whether the ensemble gives probabilities, which hard voting does not."""
        return self.voting != "hard"

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        if self.voting == "hard":
            return self._average(votes[:, None] == np.arange(len(self.labels_)) for votes in self._votes(rows))
        return self._average(class_scores([member], rows, self.labels_) for member in self.estimators_)

    def _votes(self, rows: pa.Table) -> list[np.ndarray]:
        return [votes_of(member, rows, self.labels_) for member in self.estimators_]

    def _member_outputs(self, rows: pa.Table) -> np.ndarray:
        if self.voting == "hard":
            return np.column_stack(self._votes(rows))
        return class_scores(self.estimators_, rows, self.labels_)

    def transform(self, X: Any) -> Any:
        """Return each member's probabilities or, with hard voting, the position of its class in `classes_`.

        Parameters
        ----------
        X : table
            The rows, as for `predict`.

        Returns
        -------
        array
            Its shape is (n_rows, n_members) with hard voting, and otherwise follows `flatten_transform`.
        """
        outputs = super().transform(X)
        if self.voting == "hard" or self.flatten_transform:
            return outputs
        return outputs.reshape(len(outputs), len(self.estimators_), len(self.labels_)).transpose(1, 0, 2)


@_fill_docstring
class VotingRegressor(Regressor, _Voting):
    """A weighted average of different regressors.

    Parameters
    ----------
    $estimators
    $weights
    $n_jobs

    Attributes
    ----------
    $member_attributes
    $importances

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[1], [2], [3], [4]], [2.0, 4.0, 6.0, 8.0]
    >>> members = [("linear", dmlx.LinearRegression()), ("tree", dmlx.DecisionTreeRegressor())]
    >>> dmlx.VotingRegressor(members).fit(X, y).predict([[5]]).round(1).tolist()
    [9.0]
    """

    def __init__(self, estimators: Any = None, *, weights: Any = None, n_jobs: int | None = None) -> None:
        self._set_arguments(locals())

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._average(member._predict(rows) for member in self.estimators_)

    def _member_outputs(self, rows: pa.Table) -> np.ndarray:
        return predictions(self.estimators_, rows)

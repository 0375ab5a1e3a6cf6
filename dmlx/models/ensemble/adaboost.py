"""AdaBoost over any model: a weighted vote for classes, and a weighted median for numbers."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.data.records import has_form
from dmlx.docstrings import fill_docstring
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.adaboost_rounds import AdaBoostParams, fit_rounds
from dmlx.models.ensemble.base import DOCSTRING_TEXTS, Ensemble, votes_of
from dmlx.models.inference import per_row
from dmlx.models.trees.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from dmlx.models.trees.estimator import N_ESTIMATORS
from dmlx.models.trees.weights import summarise_weights
from dmlx.plots.specs import ChartSpec, Facts, Lines

_MAX_PREDICTIONS_AT_ONCE = 2**21  # rows times members

_fill_docstring = fill_docstring(
    **DOCSTRING_TEXTS,
    rounds="""
        n_estimators : int, default 50
            The most members, up to 100,000. The fit ends earlier after a perfect or a useless member.
        learning_rate : float, default 1.0
            A factor on each member's vote, and so on each change of the weights.
        """,
    round_attributes="""
        estimator_weights_ : ndarray of shape (n_members,)
            Each member's vote.
        estimator_errors_ : ndarray of shape (n_members,)
            Each member's mean loss, under the weights of its round.
        stop_reason_ : {"n_estimators", "perfect member", "useless member", "vanished weights"}
            Why the fit ended.
        """,
)


class _AdaBoost(Ensemble):
    _rules: ClassVar[dict[str, rules.Rule]] = Ensemble._rules | {
        "n_estimators": N_ESTIMATORS,
        "learning_rate": rules.number(0, strict=True),
        "resample": rules.BOOLEAN,
    }

    n_estimators: int
    learning_rate: float
    resample: bool

    def _fit(self, data: Dataset) -> None:
        resamples = self.resample and not _has_dominant_weights(data)
        params = AdaBoostParams(
            self._member_spec(data),
            n_rounds=int(self.n_estimators),
            learning_rate=float(self.learning_rate),
            loss=getattr(self, "loss", "linear"),
            n_draws=data.weights.n_positive if resamples else None,
            total_weight=data.weights.total,
        )
        rounds, self.stop_reason_ = fit_rounds(data, params)
        self.estimators_ = [result.member for result in rounds]
        self.estimator_weights_ = np.array([result.vote for result in rounds])
        self.estimator_errors_ = np.array([result.error for result in rounds])

    @property
    def _vote_shares(self) -> np.ndarray:
        return self.estimator_weights_ / self.estimator_weights_.sum()

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows for the fitted model."""
        curve = {"": (np.arange(1, len(self.estimators_) + 1), self.estimator_errors_)}
        return [
            *super().report_items(),
            Lines("Each member's error", "member", "mean loss under its own weights", curve),
            Facts("Boosting", {"members": len(self.estimators_), "stopped by": self.stop_reason_}),
        ]

    def _check_state(self) -> None:
        super()._check_state()
        votes = self.estimator_weights_
        if not has_form(votes, np.float64, len(self.estimators_)) or (votes <= 0).any():
            raise ValueError("its members' votes are malformed")


def _has_dominant_weights(data: Dataset) -> bool:
    """Return whether a few outlying weights would take most draws. Members are then fitted on the weights instead."""
    if data.roles.weight is None:
        return False
    _, ordinary_weight, _ = summarise_weights(data).ordinary()
    return ordinary_weight < data.weights.total / 2


@_fill_docstring
class AdaBoostClassifier(Classifier, _AdaBoost):
    """AdaBoost (SAMME) over any classifier.

    Each member is fitted with more weight on the rows that the earlier ones got wrong. The class with the largest sum
    of votes is predicted, and the probabilities are the softmax of those sums.

    Parameters
    ----------
    estimator : classifier, optional
        The member: a dmlx or scikit-learn classifier, a Pipeline or a search. The default is a tree of depth 1.
    $rounds
    resample : bool, default False
        Fit each member on rows that are drawn by weight, instead of on the weights. A member that takes no weights
        needs this. If a few huge weights would take most of the draws, the weights are used all the same.
    $class_weight
    $categorical_features
    $random_state

    Attributes
    ----------
    $member_attributes
    $round_attributes
    $classes_

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[1], [2], [3], [4], [5], [6]], ["a", "a", "b", "b", "a", "a"]
    >>> model = dmlx.AdaBoostClassifier(n_estimators=5).fit(X, y)
    >>> model.predict([[1], [3], [6]]).tolist()
    ['a', 'b', 'a']
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _AdaBoost._rules | {"class_weight": rules.CLASS_WEIGHT}

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        resample: bool = False,
        class_weight: Any = None,
        categorical_features: Any = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def decision_function(self, X: Any) -> Any:
        """Return each class's share of the vote, minus the mean share of the other classes.

        Parameters
        ----------
        X : table
            The rows, as for `predict`.

        Returns
        -------
        array of shape (n_rows, n_classes) or (n_rows,)
            For two classes there is one score for each row: that of the second class minus that of the first.
        """
        return per_row(self, "_decisions", X)

    def _default_member(self) -> Supervised:
        return DecisionTreeClassifier(max_depth=1)

    def _vote_sums(self, rows: pa.Table) -> np.ndarray:
        """Return the sum of the votes for each class, as (rows, classes)."""
        rows = self._rows_for_members(rows)
        n_classes = len(self.labels_)
        sums = np.zeros(rows.num_rows * n_classes)
        row_starts = np.arange(rows.num_rows) * n_classes
        for member, vote in zip(self.estimators_, self.estimator_weights_, strict=True):
            sums[row_starts + votes_of(member, rows, self.labels_)] += vote
        return sums.reshape(-1, n_classes)

    def _logits(self, rows: pa.Table) -> np.ndarray:
        return self._vote_sums(rows)

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        shares = self._vote_sums(rows) / self.estimator_weights_.sum()
        n_classes = len(self.labels_)
        margins = (n_classes * shares - 1) / (n_classes - 1)
        return margins[:, 1] - margins[:, 0] if n_classes == 2 else margins

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        """Where the exponential loss is least, a class's probability is in proportion to exp(its summed votes)."""
        return softmax(self._vote_sums(rows), axis=1)


@_fill_docstring
class AdaBoostRegressor(Regressor, _AdaBoost):
    """AdaBoost.R2 over any regressor.

    Each member is fitted with more weight on the rows where the earlier ones had large errors. The prediction is the
    median of the members' predictions, weighted by their votes.

    Parameters
    ----------
    estimator : regressor, optional
        The member: a dmlx or scikit-learn regressor, a Pipeline or a search. The default is a tree of depth 1. A
        deeper tree usually does much better.
    $rounds
    loss : {"linear", "square", "exponential"}, default "linear"
        A row's loss, given its error r as a share of the largest: r, r² or 1 − exp(−r).
    resample : bool, default True
        Fit each member on rows that are drawn by weight, instead of on the weights. If a few huge weights would take
        most of the draws, the weights are used all the same.
    $categorical_features
    $random_state

    Attributes
    ----------
    $member_attributes
    $round_attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[1], [2], [3], [4]], [10.0, 10.0, 30.0, 30.0]
    >>> model = dmlx.AdaBoostRegressor(resample=False).fit(X, y)
    >>> model.predict([[1], [4]]).tolist(), model.stop_reason_
    ([10.0, 30.0], 'perfect member')
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _AdaBoost._rules | {
        "loss": rules.one_of("linear", "square", "exponential")
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        loss: str = "linear",
        resample: bool = True,
        categorical_features: Any = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _default_member(self) -> Supervised:
        return DecisionTreeRegressor(max_depth=1)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        rows = self._rows_for_members(rows)
        size = max(1, _MAX_PREDICTIONS_AT_ONCE // len(self.estimators_))
        starts = range(0, max(1, rows.num_rows), size)
        return np.concatenate([self._weighted_median(rows.slice(start, size)) for start in starts])

    def _weighted_median(self, rows: pa.Table) -> np.ndarray:
        """Return, for each row, the smallest of the members' predictions that has half of the vote at or below it."""
        predictions = np.column_stack([member._predict(rows) for member in self.estimators_])
        order = np.argsort(predictions, axis=1)
        cumulative_votes = np.cumsum(self.estimator_weights_[order], axis=1)
        median_rank = (cumulative_votes >= cumulative_votes[:, -1:] / 2).argmax(axis=1)
        row_numbers = np.arange(len(predictions))
        return predictions[row_numbers, order[row_numbers, median_rank]]

"""One binary classifier for each class, trained to tell it from all the others.

A member's target is a derived column, true for its class. Members are fitted concurrently, on the same table and
profile. Two classes need only one member.
"""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import log_expit
from sklearn.utils.metaestimators import available_if

from dmlx import names, rules
from dmlx.data.dataset import Dataset, Roles
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.models.base import Classifier, Supervised
from dmlx.models.ensemble.base import DOCSTRING_TEXTS, Ensemble, MemberSpec, fit_members
from dmlx.models.inference import per_row
from dmlx.models.nesting import check_ensemble_size

_FALSE_AND_TRUE = pa.array([False, True])


@fill_docstring(**DOCSTRING_TEXTS)
class OneVsRestClassifier(Classifier, Ensemble):
    """A classifier for any number of classes, made of binary classifiers that each tell one class from the rest.

    The class with the highest score is predicted. `predict_proba` scales the members' probabilities to add up to 1.

    Parameters
    ----------
    estimator : classifier, optional
        The member: a dmlx or scikit-learn classifier, a Pipeline or a search. Its labels are false and true. The
        default is `LogisticRegression`.
    $class_weight
    $categorical_features
    $n_jobs
    $random_state

    Attributes
    ----------
    $member_attributes
    $classes_

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[1], [2], [3], [4], [5], [6]], ["a", "a", "b", "b", "c", "c"]
    >>> model = dmlx.OneVsRestClassifier(dmlx.DecisionTreeClassifier()).fit(X, y)
    >>> len(model.estimators_), model.predict([[1], [4]]).tolist()
    (3, ['a', 'b'])
    """

    _rules: ClassVar[dict[str, rules.Rule]] = Ensemble._rules | {
        "class_weight": rules.CLASS_WEIGHT,
        "n_jobs": rules.N_JOBS,
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        class_weight: Any = None,
        categorical_features: Any = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def has_probabilities(self) -> bool:
        """Whether the members, and so the ensemble, give probabilities."""
        return self._member.delegate().has_probabilities

    @available_if(lambda self: not self.has_probabilities or hasattr(self._member.delegate(), "_decisions"))
    def decision_function(self, X: Any) -> Any:
        """Return each member's score for its class.

        Parameters
        ----------
        X : table
            The rows, as for `predict`.

        Returns
        -------
        array of shape (n_rows, n_classes) or (n_rows,)
            The columns follow `classes_`. For two classes there is one score for each row, that of the second class.
        """
        return per_row(self, "_margins", X)

    def _default_member(self) -> Supervised:
        return names.resolve("LogisticRegression")()

    @property
    def _classes_with_member(self) -> range:
        """The positions of the classes that have a member. Of two classes, only the second has."""
        n_classes = len(self.labels_)
        return range(1 if n_classes == 2 else 0, n_classes)

    def _fit(self, data: Dataset) -> None:
        check_ensemble_size(self, len(self._classes_with_member))
        spec = self._member_spec(data)
        self.estimators_ = fit_members(
            data, spec, partial(_fit_member, spec), self._classes_with_member, len(data.table)
        )

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        rows = self._rows_for_members(rows)
        if len(self.labels_) == 2:
            return _binary_scores(self.estimators_[0], rows)
        scores = np.column_stack([_binary_scores(member, rows)[:, 1] for member in self.estimators_])
        if not self.has_probabilities:
            return scores
        scores[~scores.any(axis=1)] = 1  # no member claims the row
        return scores / scores.sum(axis=1, keepdims=True)

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        """Between two classes, the one member decides in its own way, as by a threshold."""
        member = self.estimators_[0]
        return member._choose(scores) if len(self.labels_) == len(member.labels_) == 2 else super()._choose(scores)

    def _margins(self, rows: pa.Table) -> np.ndarray:
        rows = self._rows_for_members(rows)
        scores = np.column_stack([_margin(member, rows) for member in self.estimators_])
        return scores[:, 0] if len(self.labels_) == 2 else scores

    def _decisions_if_any(self, rows: pa.Table) -> np.ndarray | None:
        return self._margins(rows) if hasattr(self, "decision_function") else None

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Return scores that still rank the rows where the probabilities have been rounded to 0 or 1."""
        if not hasattr(self, "decision_function"):
            return None
        margins = self._margins(rows)
        return margins if margins.ndim == 1 else log_expit(margins)

    @property
    def _member_classes(self) -> pa.Array:
        return _FALSE_AND_TRUE

    def _check_state(self) -> None:
        super()._check_state()
        expected = [self.has_probabilities] * len(self._classes_with_member)
        if [member.has_probabilities for member in self.estimators_] != expected:
            raise ValueError("its members do not match its classes")


def _binary_scores(member: Classifier, rows: pa.Table) -> np.ndarray:
    """Return the member's scores for false and for true, even if it saw only one of them."""
    return member._for_classes(member._class_scores(rows), _FALSE_AND_TRUE)


def _margin(member: Any, rows: pa.Table) -> np.ndarray:
    if not member.has_probabilities:
        return _binary_scores(member, rows)[:, 1]
    if len(member.labels_) == 1:  # a class of weight 0, or the only one that has weight
        return np.full(rows.num_rows, np.inf if member.classes_[0] else -np.inf)
    return member._decisions(rows)


def _fit_member(spec: MemberSpec, table: Table, number: int) -> Supervised:
    name = table.unused_name("is_class")
    marked = table.derive([(name, pa.bool_())], _is_class, [str(spec.roles.target)], spec.roles, number)
    return spec.with_roles(target=name).fit(marked, number)


def _is_class(rows: pa.Table, roles: Roles, number: int) -> list[np.ndarray]:
    return [roles.targets(Block(0, rows)) == number]

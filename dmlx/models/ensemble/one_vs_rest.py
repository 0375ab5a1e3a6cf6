"""One binary classifier for each class, trained to tell it from all the others.

A member's target is a derived column, true for its class. Members are fitted side by side on the same table and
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
from dmlx.models.base import Classifier, Supervised
from dmlx.models.ensemble.base import Ensemble
from dmlx.models.ensemble.members import Recipe, fit_concurrently
from dmlx.models.inference import per_row
from dmlx.models.nesting import check_ensemble_size

_NO_AND_YES = pa.array([False, True])


class OneVsRestClassifier(Classifier, Ensemble):
    """Any number of classes from a binary classifier, by default logistic regression. See docs/ensembles.md."""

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
        return self._member.delegate().has_probabilities

    @available_if(lambda self: not self.has_probabilities or hasattr(self._member.delegate(), "_decisions"))
    def decision_function(self, X: Any) -> Any:
        """Each member's score for its class: a column for each of `classes_`, or for two classes one column."""
        return per_row(self, "_margins", X)

    def _default_member(self) -> Supervised:
        return names.resolve("LogisticRegression")()

    @property
    def _targets(self) -> range:
        """The classes that have a member."""
        return range(len(self.labels_) == 2, len(self.labels_))

    def _fit(self, data: Dataset) -> None:
        check_ensemble_size(self, len(self._targets))
        recipe = self._recipe(data)
        self.estimators_ = fit_concurrently(data, recipe, partial(_fit_member, recipe), self._targets, len(data.table))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        rows = self._for_members(rows)
        if len(self.labels_) == 2:
            return _no_and_yes(self.estimators_[0], rows)
        scores = np.column_stack([_no_and_yes(member, rows)[:, 1] for member in self.estimators_])
        if not self.has_probabilities:
            return scores
        scores[~scores.any(axis=1)] = 1  # no member claims the row
        return scores / scores.sum(axis=1, keepdims=True)

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        """Between two classes, the one member decides in its own way, as by a threshold."""
        member = self.estimators_[0]
        return member._choose(scores) if len(self.labels_) == len(member.labels_) == 2 else super()._choose(scores)

    def _margins(self, rows: pa.Table) -> np.ndarray:
        rows = self._for_members(rows)
        scores = np.column_stack([_margin(member, rows) for member in self.estimators_])
        return scores[:, 0] if len(self.labels_) == 2 else scores

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Scores that still rank the rows where the probabilities have been rounded to 0 or 1."""
        if not hasattr(self, "decision_function"):
            return None
        margins = self._margins(rows)
        return margins if margins.ndim == 1 else log_expit(margins)

    @property
    def _member_classes(self) -> pa.Array:
        return _NO_AND_YES

    def _check_state(self) -> None:
        super()._check_state()
        if [member.has_probabilities for member in self.estimators_] != [self.has_probabilities] * len(self._targets):
            raise ValueError("its members do not match its classes")


def _no_and_yes(member: Classifier, rows: pa.Table) -> np.ndarray:
    return member._spread(member._class_scores(rows), _NO_AND_YES)


def _margin(member: Any, rows: pa.Table) -> np.ndarray:
    if not member.has_probabilities:
        return _no_and_yes(member, rows)[:, 1]
    if len(member.labels_) == 1:  # a class of weight 0, or the only one that has weight
        return np.full(rows.num_rows, np.inf if member.classes_[0] else -np.inf)
    return member._decisions(rows)


def _fit_member(recipe: Recipe, table: Table, number: int) -> Supervised:
    name, roles = table.unused_name("is_class"), recipe.roles
    marked = table.derive([(name, pa.bool_())], _is_class, [str(roles.target)], roles, number)
    return recipe._replace(roles=roles._replace(target=name)).fit(marked, number)


def _is_class(rows: pa.Table, roles: Roles, number: int) -> list[np.ndarray]:
    return [roles.targets(Block(0, rows)) == number]

"""AdaBoost over any model: a weighted vote for classes, and a weighted median for numbers."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.data.records import has_form
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.base import Ensemble
from dmlx.models.ensemble.members import votes_of
from dmlx.models.ensemble.rounds import Settings, boost
from dmlx.models.inference import per_row
from dmlx.models.trees.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from dmlx.models.trees.estimator import N_ESTIMATORS
from dmlx.models.trees.weights import summarise_weights
from dmlx.plots.specs import ChartSpec, Facts, Lines

_CELLS_AT_ONCE = 2**21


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
        n_draws = data.weights.n_positive if self.resample and not _would_starve(data) else None
        loss = getattr(self, "loss", "linear")
        settings = Settings(self._recipe(data), float(self.learning_rate), loss, n_draws, data.weights.total)
        rounds, self.stop_reason_ = boost(data, settings, int(self.n_estimators))
        self.estimators_ = [entry.member for entry in rounds]
        self.estimator_weights_ = np.array([entry.vote for entry in rounds])
        self.estimator_errors_ = np.array([entry.error for entry in rounds])

    @property
    def _shares_of_vote(self) -> np.ndarray:
        return self.estimator_weights_ / self.estimator_weights_.sum()

    def report_items(self) -> list[ChartSpec]:
        curve = {"": (np.arange(1, len(self.estimators_) + 1), self.estimator_errors_)}
        return [
            *super().report_items(),
            Lines("Each member's error", "member", "mean loss under its own weights", curve),
            Facts("Boosting", {"members": len(self.estimators_), "stopped by": self.stop_reason_}),
        ]

    def _check_state(self) -> None:
        super()._check_state()
        if not has_form(votes := self.estimator_weights_, np.float64, len(self.estimators_)) or (votes <= 0).any():
            raise ValueError("its members' votes are malformed")


def _would_starve(data: Dataset) -> bool:
    """Say whether a few outlying weights would take most draws. Members are then fitted on the weights instead."""
    if data.roles.weight is None:
        return False
    _, ordinary_weight, _ = summarise_weights(data).ordinary()
    return ordinary_weight < data.weights.total / 2


class AdaBoostClassifier(Classifier, _AdaBoost):
    """SAMME over any classifier, by default a stump. docs/ensembles.md describes the parameters."""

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
        """Each class's share of the vote, less the mean share of the others. For two classes, one column: the second
        class's figure less the first's.
        """
        return per_row(self, "_decisions", X)

    def _default_member(self) -> Supervised:
        return DecisionTreeClassifier(max_depth=1)

    def _tally(self, rows: pa.Table) -> np.ndarray:
        """The summed votes for each class, (rows, classes)."""
        rows, n_classes = self._for_members(rows), len(self.labels_)
        tally, firsts = np.zeros(rows.num_rows * n_classes), np.arange(rows.num_rows) * n_classes
        for member, vote in zip(self.estimators_, self.estimator_weights_, strict=True):
            tally[firsts + votes_of(member, rows, self.labels_)] += vote
        return tally.reshape(-1, n_classes)

    def _logits(self, rows: pa.Table) -> np.ndarray:
        return self._tally(rows)

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        shares, n_classes = self._tally(rows) / self.estimator_weights_.sum(), len(self.labels_)
        margins = (n_classes * shares - 1) / (n_classes - 1)
        return margins[:, 1] - margins[:, 0] if n_classes == 2 else margins

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        """Where the exponential loss is least, a class's probability is in proportion to exp(its summed votes)."""
        return softmax(self._tally(rows), axis=1)


class AdaBoostRegressor(Regressor, _AdaBoost):
    """AdaBoost.R2 over any regressor, by default a stump. docs/ensembles.md describes the parameters."""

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
        rows, size = self._for_members(rows), max(1, _CELLS_AT_ONCE // len(self.estimators_))
        return np.concatenate([self._median(rows.slice(s, size)) for s in range(0, max(1, rows.num_rows), size)])

    def _median(self, rows: pa.Table) -> np.ndarray:
        """The least of the members' predictions that has half of the vote at or below it."""
        predictions = np.column_stack([member._predict(rows) for member in self.estimators_])
        order, positions = np.argsort(predictions, axis=1), np.arange(len(predictions))
        running = np.cumsum(self.estimator_weights_[order], axis=1)
        return predictions[positions, order[positions, (running >= running[:, -1:] / 2).argmax(axis=1)]]

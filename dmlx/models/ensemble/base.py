"""What the ensembles share: the member, one profile for all its copies, and asking the fitted members."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from dmlx import rules
from dmlx.data.dataset import BINS, Dataset, Inputs, load_dataset
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.foreign import ScikitLearnClassifier, ScikitLearnRegressor
from dmlx.models.ensemble.members import Recipe, as_bins, recipe_for
from dmlx.models.nesting import check_ensemble_size, profile_needs
from dmlx.models.pipeline import Chain, as_estimator
from dmlx.models.trees.estimator import TreeModel, shares
from dmlx.plots.specs import Bars, ChartSpec

_ESTIMATOR = rules.Rule("a dmlx or scikit-learn estimator", lambda value: isinstance(value, BaseEstimator))


class Ensemble(Supervised):
    """Copies of `estimator`, fitted on the ensemble's own table with other weights or targets."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "estimator": _ESTIMATOR | rules.NONE,
        "categorical_features": rules.COLUMNS,
        "random_state": rules.SEED,
    }

    estimator: Any
    random_state: int
    estimators_: list[Any]

    def _default_member(self) -> Supervised:
        raise NotImplementedError

    @property
    def _member_kind(self) -> type[Supervised]:
        return Classifier if isinstance(self, Classifier) else Regressor

    @property
    def _member(self) -> Any:
        """The unfitted member, as a dmlx model."""
        if self.estimator is None:
            return self._default_member()
        try:
            return as_estimator(self.estimator)
        except DmlxError:
            return (ScikitLearnClassifier if isinstance(self, Classifier) else ScikitLearnRegressor)(self.estimator)

    def check_params(self) -> None:
        super().check_params()
        fits_role = is_classifier if isinstance(self, Classifier) else is_regressor
        if self.estimator is not None and not fits_role(self.estimator):
            kind, given = self._member_kind.__name__.lower(), type(self.estimator).__name__
            raise ParameterError(f"estimator must be a {kind} for {type(self).__name__}, not a {given}.", "estimator")
        member = self._member
        member.check_params()
        check_ensemble_size(self)
        final = member.final if isinstance(member, Chain) else member
        if final.delegate() is not final and not final.refit:
            raise ParameterError("estimator is a search with refit=False, which gives no model.", "estimator")

    def _load(self, inputs: Inputs) -> Dataset:
        """The members share this profile, so it follows their `max_bins` and `categorical_features` too."""
        class_weight = getattr(self, "class_weight", None)
        return load_dataset(inputs, self._target_use, class_weight=class_weight, **profile_needs(self))

    def _recipe(self, data: Dataset, all_features: bool = True) -> Recipe:
        return recipe_for(self._member, data, self.has_names_, self.random_state, all_features)

    @property
    def _shares_bins(self) -> bool:
        n_features = len(self.columns_)
        return all(isinstance(member, TreeModel) and len(member.columns_) == n_features for member in self.estimators_)

    def _for_members(self, rows: pa.Table) -> pa.Table:
        """`rows` as the fitted members take them: binned once for all, if they can share that."""
        return pa.table(as_bins(rows, self.estimators_[0]._binner), [BINS]) if self._shares_bins else rows

    @property
    def _shares_of_vote(self) -> np.ndarray:
        return np.ones(len(self.estimators_))

    @property
    def feature_importances_(self) -> np.ndarray:
        """The members' importances, if they have any, averaged by their votes."""
        totals, places = np.zeros(self.n_features_in_), {name: at for at, name in enumerate(self.input_columns)}
        for member, vote in zip(self.estimators_, self._shares_of_vote, strict=True):
            totals[[places[name] for name in member.input_columns]] += vote * member.feature_importances_
        return shares(totals)

    def report_items(self) -> list[ChartSpec]:
        if not hasattr(self, "feature_importances_"):
            return []
        return [Bars("Feature importance", "mean share in a member", self.input_columns, self.feature_importances_)]

    @property
    def _member_classes(self) -> pa.Array | None:
        """The classes that a member can have."""
        return getattr(self, "labels_", None)

    def _check_state(self) -> None:
        members, known = self.estimators_, set(self.input_columns)
        if not members or not all(isinstance(m, self._member_kind) and set(m.input_columns) <= known for m in members):
            raise ValueError("its members are missing, or are not models of its columns")
        classes = self._member_classes
        if classes is not None and not all(set(m.labels_.to_pylist()) <= set(classes.to_pylist()) for m in members):
            raise ValueError("its members have other classes than it has")
        if self._shares_bins and len({member._binner.layout.n_bins.tobytes() for member in members}) > 1:
            raise ValueError("its members' bins differ")

"""What the ensembles share: the member, one profile for all its copies, and asking the fitted members."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from dmlx import rules
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.adapting import as_estimator
from dmlx.models.base import Classifier, Estimator, Regressor, Supervised
from dmlx.models.dataset import BINS, Dataset, Inputs, load_dataset
from dmlx.models.ensemble.foreign import ScikitLearnClassifier, ScikitLearnRegressor
from dmlx.models.ensemble.members import Recipe, as_bins, recipe_for
from dmlx.models.trees.estimator import TreeModel, shares
from dmlx.plots.exhibits import Bars, Exhibit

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
        if member.delegate() is not member and not member.refit:
            raise ParameterError("estimator is a search with refit=False, which gives no model.", "estimator")

    def _load(self, inputs: Inputs) -> Dataset:
        """The members share this profile, so it follows their `max_bins` and `categorical_features` too."""
        models = list(_with_nested(self))
        declared = (getattr(model, "categorical_features", None) for model in models)
        return load_dataset(
            inputs,
            self._target_use,
            bins=max(getattr(model, "max_bins", 0) for model in models),
            categorical=[entry for entries in declared if entries is not None for entry in entries],
            class_weight=getattr(self, "class_weight", None),
        )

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

    def exhibits(self) -> list[Exhibit]:
        if not hasattr(self, "feature_importances_"):
            return []
        return [Bars("Feature importance", "mean share in a member", self.input_columns, self.feature_importances_)]

    def _check_state(self) -> None:
        members, known = self.estimators_, set(self.input_columns)
        if not members or not all(isinstance(m, self._member_kind) and set(m.input_columns) <= known for m in members):
            raise ValueError("its members are missing, or are not models of its columns")
        if self._shares_bins and len({member._binner.layout.n_bins.tobytes() for member in members}) > 1:
            raise ValueError("its members' bins differ")


def _with_nested(model: Estimator) -> Iterator[Estimator]:
    yield model
    inner = model._member if isinstance(model, Ensemble) else getattr(model, "estimator", None)
    if isinstance(inner, Estimator):
        yield from _with_nested(inner)

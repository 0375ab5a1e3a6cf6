"""The base of voting and stacking: ensembles of different models, each with a name.

Every member is an ordinary fit on the ensemble's own table, and reads the columns in its own way. The table remembers
its profile, so members that need the same one share that pass.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch, TransformerTags
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.errors import ParameterError
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.base import check_member
from dmlx.models.ensemble.out_of_fold import CONCURRENT_MODELS, fit_copy
from dmlx.models.inference import per_row
from dmlx.models.nesting import check_ensemble_size
from dmlx.models.pipeline import as_estimator, as_given

DOCSTRING_TEXTS = {
    "estimators": """
        estimators : list of (str, estimator)
            The members, each with a name: dmlx or scikit-learn models, Pipelines or searches. ``set_params`` reaches a
            member's parameters as ``name__parameter``, and ``set_params(name="drop")`` leaves a member out.
        """,
    "member_attributes": """
        estimators_ : list
            The members that are not dropped, fitted on all the rows.
        named_estimators_ : Bunch
            The same by name.
        """,
    "classes_": """
        classes_ : ndarray of shape (n_classes,)
            The class labels, in ascending order.
        """,
}


def _is_dropped(estimator: Any) -> bool:
    return isinstance(estimator, str) and estimator == "drop"


def _is_named_member(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and isinstance(pair[0], str) and (isinstance(pair[1], BaseEstimator) or _is_dropped(pair[1]))


_ESTIMATORS = rules.Rule(
    "a list of one or more (name, estimator) pairs",
    lambda value: isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_named_member, value)),
)


class NamedEnsemble(Supervised):
    """Different models of one kind. A subclass implements `_fit_inputs`, and how their outputs are combined."""

    _rules: ClassVar[dict[str, rules.Rule]] = {"estimators": _ESTIMATORS, "n_jobs": rules.N_JOBS}

    estimators: Any
    n_jobs: int | None
    estimators_: list[Any]
    member_names_: list[str]

    @property
    def _pairs(self) -> Sequence[Any]:
        """The (name, estimator) pairs, or none if `check_params` would refuse them."""
        return self.estimators if _ESTIMATORS.accepts(self.estimators) else ()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, they include each member by its name, and its own parameters."""
        params = super().get_params(deep)
        for name, estimator in self._pairs if deep else ():
            nested = {} if _is_dropped(estimator) else estimator.get_params()
            params = {name: estimator} | params | {f"{name}__{key}": value for key, value in nested.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, replace members by their names, or set members' parameters as ``name__parameter``."""
        self.estimators = params.pop("estimators", self.estimators)
        if any(name in params for name, _ in self._pairs):
            self.estimators = [(name, params.pop(name, estimator)) for name, estimator in self._pairs]
        return super().set_params(**params)

    @property
    def _members(self) -> dict[str, Any]:
        """The unfitted members that are not dropped, as dmlx models."""
        return {name: as_estimator(estimator) for name, estimator in self._pairs if not _is_dropped(estimator)}

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of the ensemble or a member. No data is needed."""
        super().check_params()
        taken = set(self._rules)
        for name, estimator in self.estimators:
            if name in taken or "__" in name:
                message = f"A member's name must be unique, lack '__' and be no parameter's name, unlike {name!r}."
                raise ParameterError(message, "estimators")
            taken.add(name)
            if not _is_dropped(estimator):
                check_member(estimator, self, f"The member {name!r}", "estimators")
        if not self._members:
            raise ParameterError("Every member of estimators is dropped. Keep at least one.", "estimators")
        check_ensemble_size(self)

    def _fit_inputs(self, inputs: Inputs) -> None:
        members = self._members
        fits = [partial(_fit_member, name, member, inputs) for name, member in members.items()]
        self._keep_members(dict(zip(members, engine.run_concurrently(fits, CONCURRENT_MODELS), strict=True)), inputs)

    def _keep_members(self, members: dict[str, Any], inputs: Inputs) -> None:
        """Keep the fitted members. The ensemble needs every column that one of them does, in the table's order."""
        self.member_names_ = list(members)
        self.estimators_ = list(members.values())
        columns = {column.name: column for member in reversed(self.estimators_) for column in member.columns_}
        positions = {name: position for position, name in enumerate(inputs.table.columns)}
        self.columns_ = sorted(columns.values(), key=lambda column: positions.get(column.name, len(positions)))
        self.has_names_ = inputs.has_names
        if isinstance(self, Classifier):
            # A member's rows or class weights may leave out a class.
            self.labels_ = pa.concat_arrays([member.labels_ for member in self.estimators_]).unique().sort()

    @property
    def named_estimators_(self) -> Bunch:
        """The fitted members by name."""
        check_is_fitted(self)
        return Bunch(**dict(zip(self.member_names_, map(as_given, self.estimators_), strict=True)))

    @property
    def feature_kinds_(self) -> pd.Series:
        """How each feature was used by the first member that reads it."""
        kinds = super().feature_kinds_
        for member in reversed(self.estimators_):
            kinds.update(member.feature_kinds_)
        return kinds

    def transform(self, X: Any) -> Any:
        """Return the members' outputs, which the ensemble combines.

        Parameters
        ----------
        X : table
            The rows, as for `predict`.

        Returns
        -------
        array of shape (n_rows, n_outputs)
            The columns of each member in turn. It is a NumPy array for in-memory `X`, and otherwise a Dask array.
        """
        return per_row(self, "_member_outputs", X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Any:
        """Call `fit` with these arguments, and then `transform` on `X`."""
        return self.fit(X, y, sample_weight, groups).transform(X)

    def _member_outputs(self, rows: pa.Table) -> np.ndarray:
        raise NotImplementedError

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        return sum(member._seconds_to_fit(n_rows, n_columns) for member in self._members.values())

    def _nanoseconds_per_row(self) -> float:
        return sum(member._nanoseconds_per_row() for member in self.estimators_)

    def _seconds_to_predict(self, n_rows: int) -> float:
        return sum(member._seconds_to_predict(n_rows) for member in self.estimators_)

    def _check_state(self) -> None:
        kind = Classifier if isinstance(self, Classifier) else Regressor
        columns = set(self.input_columns)
        if not 0 < len(self.estimators_) == len(self.member_names_) or not all(
            isinstance(member, kind) and columns.issuperset(member.input_columns) for member in self.estimators_
        ):
            raise ValueError("its members are missing, or are not models of its columns")
        if isinstance(self, Classifier):
            classes = set(self.labels_.to_pylist())
            if not all(classes.issuperset(member.labels_.to_pylist()) for member in self.estimators_):
                raise ValueError("its members have other classes than it has")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags


def _fit_member(name: str, member: Supervised, inputs: Inputs) -> Any:
    with engine.span(name):
        return engine.checkpointed(partial(fit_copy, member, inputs), "member", name)

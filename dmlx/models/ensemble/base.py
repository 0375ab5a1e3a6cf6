"""What the ensembles share: fitting copies of one model, the members, and reading their votes.

A member is an ordinary fit on the ensemble's table, with a weight or target column of its own. It takes the ensemble's
profile of the features, and so profiles only its target. Trees that see every feature also take the ensemble's bins:
the source is read and binned once, and they are fitted on that one column.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.base import clone, is_classifier, is_regressor

from dmlx import engine, rules
from dmlx.data.dataset import BINS, Dataset, Inputs, Roles, load_dataset
from dmlx.data.profile import ColumnProfile
from dmlx.data.table import Table
from dmlx.errors import ParameterError
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.features.estimator import GeneratingModel
from dmlx.models.jobs import job_input, reseeded
from dmlx.models.nesting import check_ensemble_size, holds_out_rows, profile_needs
from dmlx.models.pipeline import Chain, as_estimator
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.models.trees.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from dmlx.models.trees.estimator import TreeModel, shares
from dmlx.plots.specs import Bars, ChartSpec

# Roughly what a member's fit holds, copies included: for each row, and for each feature as a bin or as a number.
_BYTES_PER_ROW = 100
_BYTES_PER_BIN = 3
_BYTES_PER_NUMBER = 16
_SECONDS_PER_MEMBER = 2e-3  # the fixed cost of a fit
_TYPICAL_CLASSES = 5  # of one-vs-rest, before the rows are read

_ESTIMATOR = rules.Rule(
    "a dmlx or scikit-learn estimator", lambda value: hasattr(value, "__sklearn_tags__") and not isinstance(value, type)
)

DOCSTRING_TEXTS = {
    "categorical_features": """
        categorical_features : list of str or int, optional
            The names or positions of numeric columns whose values are categories, beside those that `estimator` names.
        """,
    "random_state": """
        random_state : int or None, default 0
            The seed of every random choice. Each member gets a seed from it, in place of its own. None means 0.
        """,
    "member_attributes": """
        estimators_ : list
            The fitted members. Each takes the same tables as the ensemble, except for trees that use free text.
        feature_importances_ : ndarray of shape (n_features,)
            The average of the members' importances, if they have any.
        """,
    "classes_": """
        classes_ : ndarray of shape (n_classes,)
            The class labels, in ascending order.
        """,
}


class MemberSpec(NamedTuple):
    """All that is needed to fit any of an ensemble's members, in the driver or in a task."""

    member: Supervised  # unfitted
    features: list[ColumnProfile]
    roles: Roles
    has_names: bool
    is_binned: bool  # whether the features arrive as the one column `BINS`
    seed: int

    @property
    def columns(self) -> list[str]:
        """The columns that a member reads."""
        features = [BINS] if self.is_binned else [feature.column.name for feature in self.features]
        role_columns = (self.roles.target, self.roles.weight, self.roles.groups, self.roles.time)
        return features + [name for name in dict.fromkeys(role_columns) if name is not None]

    def training_table(self, data: Dataset) -> Table:
        """Return the lazy table of the columns that members read."""
        table = data.table
        if self.is_binned:
            binner = fit_binner(self.features, self.member.max_bins)
            fields = [(BINS, pa.binary(binner.layout.stride))]
            names = [column.name for column in data.columns]
            table = table.derive(fields, _bins_column, names, engine.broadcast("tree-edges", binner))
        return table.select(self.columns)

    def job_size(self, data: Dataset, n_rows_in_memory: int) -> engine.JobSize:
        """Return the size of one member's fit, which holds `n_rows_in_memory` of the rows."""
        feature_bytes = _BYTES_PER_BIN if self.is_binned else _BYTES_PER_NUMBER
        n_bytes = n_rows_in_memory * (_BYTES_PER_ROW + len(self.features) * feature_bytes)
        is_one_tree = isinstance(self.member, DecisionTreeClassifier | DecisionTreeRegressor)
        return engine.JobSize(len(data.table), len(data.table.columns), n_bytes, is_serial=is_one_tree)

    def with_roles(self, **columns: str) -> "MemberSpec":
        """Return a copy in which other columns have some roles, such as ``weight``."""
        return self._replace(roles=self.roles._replace(**columns))  # type: ignore[arg-type]

    def fit(self, table: Table, number: int) -> Any:
        """Return member `number`, fitted on a table that is like `training_table`. A search gives its best model."""
        member = reseeded(self.member, self.seed, number)
        inputs = Inputs(
            table.select(self.columns),
            self.roles.target,
            self.roles.weight,
            self.roles.groups,
            has_names=self.has_names,
            shared_features=self.features,
            is_binned=self.is_binned,
            in_time=self.roles.in_time,
            time=self.roles.time,
            gap=self.roles.gap,
        )
        member.fit_inputs(inputs)
        return copy.copy(member.delegate())  # without its per-row results, which would keep the table alive


def fit_members(
    data: Dataset, spec: MemberSpec, fit: Callable[[Table, Any], Any], jobs: Sequence[Any], n_rows_in_memory: int
) -> list[Any]:
    """Return ``fit(the training table, job)`` for each job. The fits are independent, and run concurrently."""
    rows = job_input(spec.training_table(data), cache=spec.is_binned)
    return engine.iterate_jobs("member-fit", fit, rows, jobs, spec.job_size(data, n_rows_in_memory))


def check_member(estimator: Any, ensemble: Supervised, subject: str, parameter: str) -> None:
    """Raise unless `estimator` can be a member. Messages call it `subject`, and blame the ensemble's `parameter`."""
    kind, is_of_kind = (
        ("classifier", is_classifier) if isinstance(ensemble, Classifier) else ("regressor", is_regressor)
    )
    if not is_of_kind(estimator):
        message = f"{subject} must be a {kind} for {type(ensemble).__name__}, not a {type(estimator).__name__}."
        raise ParameterError(message, parameter)
    member = as_estimator(estimator, is_member=True)
    member.check_params()
    final = member.final if isinstance(member, Chain) else member
    is_search = final.delegate() is not final
    if is_search and not final.refit:
        raise ParameterError(f"{subject} is a search with refit=False, which gives no model.", parameter)


def votes_of(member: Classifier, rows: pa.Table, classes: pa.Array) -> np.ndarray:
    """Return the class that `member` predicts for each row, as a position in `classes`, which it need not all know."""
    chosen = member._choose(member._class_scores(rows))
    return chosen if member.labels_.equals(classes) else member._positions_in(classes)[chosen]


def _bins_column(rows: pa.Table, binner: Binner) -> list[pa.Array]:
    """Return one column that holds all the bins of each row as a binary value of fixed size."""
    bins = binner(rows)
    return [pa.Array.from_buffers(pa.binary(bins.shape[1]), len(bins), [None, pa.py_buffer(bins.reshape(-1))])]


class Ensemble(Supervised, GeneratingModel):
    """Copies of `estimator`, fitted on the ensemble's own table with other weights or targets.

    For members that are trees, the ensemble leaves out useless columns. They read the others as they are, so that each
    can predict by itself. Only if there is free text does the ensemble generate features, once for them all.
    """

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
        return as_estimator(self.estimator, is_member=True)

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        n_members = getattr(self, "n_estimators", _TYPICAL_CLASSES)
        return n_members * (_SECONDS_PER_MEMBER + self._member._seconds_to_fit(n_rows, n_columns))

    def _seconds_to_predict(self, n_rows: int) -> float:
        return sum(
            member._seconds_to_predict(n_rows) if isinstance(member, Supervised) else math.inf
            for member in self.estimators_
        )

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of the ensemble or its member. No data is needed."""
        super().check_params()
        if self.estimator is not None:
            check_member(self.estimator, self, "estimator", "estimator")
        check_ensemble_size(self)

    def _load(self, inputs: Inputs) -> Dataset:
        """The members share this profile, so it follows their `max_bins` and `categorical_features` too."""
        class_weight = getattr(self, "class_weight", None)
        needs = profile_needs(self)
        if isinstance(self._member, TreeModel):
            tree = clone(self._member)
            tree.set_params(categorical_features=needs["categorical"], random_state=self.random_state)
            if class_weight is not None:
                tree.set_params(class_weight=class_weight)
            inputs, needs["categorical"] = tree._feature_inputs(inputs, keeps_columns=True)
            self._feature_plan = tree._feature_plan
        return load_dataset(inputs, self._target_use, class_weight=class_weight, **needs)

    def _takes_plain_rows(self) -> bool:
        return False

    def _member_spec(self, data: Dataset, all_features: bool = True) -> MemberSpec:
        member = self._member
        is_binned = all_features and isinstance(member, TreeModel) and BINS not in data.column_names
        keeps_roles = holds_out_rows(member) and not isinstance(member, TreeModel)  # those make no features here
        roles = data.roles if keeps_roles else data.roles._replace(groups=None, in_time=False, time=None)
        return MemberSpec(member, data.features, roles, self.has_names_, is_binned, self.random_state)

    @property
    def _shares_bins(self) -> bool:
        n_features = len(self._feature_columns)
        return all(isinstance(member, TreeModel) and len(member.columns_) == n_features for member in self.estimators_)

    def _rows_for_members(self, rows: pa.Table) -> pa.Table:
        """Return rows of the user's columns as the fitted members take them."""
        return self._binned_if_shared(self._feature_rows(rows))

    def _binned_if_shared(self, rows: pa.Table) -> pa.Table:
        """Return rows of the features, binned once for all the members if those share their bins."""
        return pa.table(_bins_column(rows, self.estimators_[0]._binner), [BINS]) if self._shares_bins else rows

    @property
    def _vote_shares(self) -> np.ndarray:
        """Each member's part in the ensemble's vote, up to a common factor."""
        return np.ones(len(self.estimators_))

    @property
    def feature_importances_(self) -> np.ndarray:
        """The members' importances, if they have any, averaged by their votes."""
        positions = {column.name: position for position, column in enumerate(self._feature_columns)}
        totals = np.zeros(len(positions))
        for member, vote in zip(self.estimators_, self._vote_shares, strict=True):
            totals[[positions[name] for name in member.input_columns]] += vote * member.feature_importances_
        return shares(self._by_column(totals))

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows for the fitted model."""
        if not hasattr(self, "feature_importances_"):
            return []
        return [Bars("Feature importance", "mean share in a member", self.input_columns, self.feature_importances_)]

    @property
    def _member_classes(self) -> pa.Array | None:
        """The classes that a member can have."""
        return getattr(self, "labels_", None)

    def _check_state(self) -> None:
        members = self.estimators_
        columns = {column.name for column in self._feature_columns}
        if not members or not all(
            isinstance(member, self._member_kind) and columns.issuperset(member.input_columns) for member in members
        ):
            raise ValueError("its members are missing, or are not models of its columns")
        if self._member_classes is not None:
            classes = set(self._member_classes.to_pylist())
            if not all(classes.issuperset(member.labels_.to_pylist()) for member in members):
                raise ValueError("its members have other classes than it has")
        if self._shares_bins and len({member._binner.layout.n_bins.tobytes() for member in members}) > 1:
            raise ValueError("its members' bins differ")

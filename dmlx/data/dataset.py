"""The arguments of `fit`, first as `Inputs` and then, checked and profiled, as a `Dataset`."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column, holds, unusable
from dmlx.data.embeddings import expand_embeddings
from dmlx.data.identity import position_of
from dmlx.data.inputs import has_column_names, is_lazy, with_roles
from dmlx.data.matrix_source import block_width, feature_blocks, special_fields
from dmlx.data.plan import Block, block_rows
from dmlx.data.profile import ColumnProfile, Profile, Use, Weights, default_use, profile
from dmlx.data.roles import class_codes, finite_numbers, weights_of
from dmlx.data.schemas import ROLE_SOURCE, has_mark
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, suggestion

TargetUse = Literal["classes", "response"]
Length = int | str | timedelta  # a number of rows, or a duration

# An ensemble of trees bins the rows once. It then hands its members this one column, of type
# ``pa.binary(layout.stride)``, in place of their features.
BINS = "__bins__"

_FEW_CLASSES = 5  # beyond so many, a fit's time grows with their number
_SECONDS_TO_COUNT_CLASSES = 0.005


class NoWeightError(DmlxError):
    """No row has a positive weight."""


@dataclass(frozen=True)
class Inputs:
    """A table and the columns that have a role in it. All others are features, an embedding as its elements."""

    table: Table
    target: str | None = None
    weight: str | None = None
    groups: str | None = None
    is_lazy: bool = True  # whether results with a row for each input row should be lazy too
    has_names: bool = True  # false for an array
    # An ensemble sets this so that its members use its label-free profile, and only these features.
    shared_features: Sequence[ColumnProfile] | None = None
    is_binned: bool = False  # whether the table holds those features as the column BINS
    # Folds in time set these, so that early stopping and searches validate on later rows than they train on.
    in_time: bool = False
    time: str | None = None  # a column that is no feature; without one, time is the order of the rows
    path: Any = None  # what the model shares with earlier fits on these rows; see `Estimator._path_position`
    carried: tuple[str, ...] = ()  # columns that the model reads by itself, and so are not profiled as features
    gap: Length = 0  # in time: what to leave out before rows that are held out
    offset: str | None = None  # a column that is added to each row's score. A model sets this from its own parameter

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", expand_embeddings(self.table, keep=self.role_columns))

    @classmethod
    def of(
        cls, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, *, packs_floats: bool = False
    ) -> "Inputs":
        """Return the arguments of a call as inputs, and warn of a column that the target takes from the features."""
        inputs = cls.to_score(X, y, sample_weight, groups, packs_floats=packs_floats)
        for name in inputs._role_sources:
            warnings.warn(
                f"Column {name!r} is left out of the features, since the target is a Series of "
                "that name and so seems to be computed from it. To keep the column, rename the Series.",
                stacklevel=_level_of_caller(),
            )
        return inputs

    @classmethod
    def to_score(
        cls, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, *, packs_floats: bool = False
    ) -> "Inputs":
        """Return the same as `of`, but without the warning, since a fitted model has already chosen its features."""
        table, roles = with_roles(X, packs_floats, y=y, sample_weight=sample_weight, groups=groups)
        return cls(table, roles["y"], roles["sample_weight"], roles["groups"], is_lazy(X), has_column_names(X))

    @property
    def role_columns(self) -> list[str]:
        """The columns that have a role, each once."""
        names = (self.target, self.weight, self.groups, self.time, self.offset)
        return [name for name in dict.fromkeys(names) if name is not None]

    @property
    def feature_names(self) -> list[str]:
        """The columns that a model learns from."""
        if self.shared_features is not None:
            return [feature.column.name for feature in self.shared_features]
        excluded = {*self.role_columns, *self._role_sources, *self.carried}
        return [name for name in self.table.columns if name not in excluded]

    @property
    def _role_sources(self) -> list[str]:
        fields = (field for field in special_fields(self.table) if has_mark(field, ROLE_SOURCE))
        return [field.name for field in fields]

    def in_driver_if_short(
        self, seconds_of: Callable[[int, int], float], *, has_classes: bool
    ) -> AbstractContextManager[None]:
        """Return `Table.in_driver_if_short` for a fit on these inputs.

        `seconds_of` assumes a few classes. They are counted only if many could make a cluster the better place.
        """

        def estimate() -> float:
            seconds = self._seconds_in_driver(seconds_of)
            is_in_doubt = _SECONDS_TO_COUNT_CLASSES < seconds <= engine.tuning.max_short_job_seconds
            if not (has_classes and is_in_doubt) or self.target is None or engine.shares_memory():
                return seconds
            levels = profile(self.table, {self.target: "classes"}).columns[0].levels
            return seconds if levels is None else seconds * max(1, len(levels.values) / _FEW_CLASSES)

        return engine.in_driver_if_short(estimate)

    def _seconds_in_driver(self, seconds_of: Callable[[int, int], float]) -> float:
        return self.table.seconds_in_driver(seconds_of)

    def decoded_once(self) -> AbstractContextManager[None]:
        """Return a context in which a fit's profile and its encoding share one decoding of the table's files.

        A table remembers its profile, so only its first fit needs that.
        """
        if self.shared_features is not None or self.table.stored is None:
            return nullcontext()
        columns = (*self.feature_names, *self.role_columns)
        token = object()
        is_first = self.table.memo.keep(("first fit", columns), lambda: token) is token
        return self.table.decoded_once(columns) if is_first else nullcontext()

    def ordered_in_time(self, column: str | None, *, is_feature: bool, gap: Length = 0) -> "Inputs":
        """Return these inputs with `column`, or else the present time or the order of the rows, as their time.

        The role goes to a copy of a column that is also a feature, since a transformer may change or drop features.
        """
        gap = gap or self.gap
        if column is None or column == self.time:
            return replace(self, in_time=True, gap=gap)
        table = self.without_time().table
        if not is_feature:
            return replace(self, table=table, in_time=True, time=column, gap=gap)
        copy = table.unused_name("time")
        table = table.derive([(copy, table.schema_of([column]).types[0])], attrgetter("columns"), [column])
        return replace(self, table=table, in_time=True, time=copy, gap=gap)

    def without_time(self) -> "Inputs":
        """Return these inputs without the role of time, and without its column unless that has another role."""
        has_own_column = self.time not in (None, self.target, self.weight, self.groups)
        table = self.table.drop(str(self.time)) if has_own_column else self.table
        return replace(self, table=table, in_time=False, time=None, gap=0)


def _level_of_caller() -> int:
    """Return the `stacklevel` at which a warning points at the first line outside dmlx."""
    level = 1
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("dmlx."):
        level += 1
        frame = frame.f_back
    return level


class Roles(NamedTuple):
    """How a task reads a block's target and weights."""

    target: str | None
    classes: pa.Array | None
    weight: str | None  # sample weights times class weights
    sample_weight: str | None  # scores use these alone
    groups: str | None
    in_time: bool = False  # as in `Inputs`
    time: str | None = None
    gap: Length = 0
    fold: str | None = None  # a column of small whole numbers, by which a fit divides the rows for itself
    offset: str | None = None

    def folds(self, rows: pa.Table) -> np.ndarray | None:
        """Return a copy of the rows' folds as int16, if they have any."""
        return None if self.fold is None else rows[self.fold].to_numpy().astype(np.int16)

    def offsets(self, block: Block) -> np.ndarray:
        """Return the rows' offsets as float64."""
        assert self.offset is not None
        return finite_numbers(block, self.offset, "offset")

    def targets(self, block: Block) -> np.ndarray:
        """Return class codes as int32, or float64 values. A class that has only rows of sample weight 0 is -1."""
        assert self.target is not None
        if self.classes is None:
            return finite_numbers(block, self.target, "target")
        return class_codes(block, self.target, self.classes)

    def weights(self, block: Block) -> np.ndarray | None:
        """Return the rows' weights for training, or None if they are all 1."""
        return weights_of(block, self.weight)


@dataclass(frozen=True)
class Dataset:
    """A training set: the table, how to read its target and weights, and the profile of each column."""

    table: Table
    roles: Roles
    features: list[ColumnProfile]
    target: ColumnProfile | None
    weights: Weights
    is_lazy: bool
    is_binned: bool = False  # whether the table holds the features as the column BINS
    stays_sparse: bool = False  # whether the model never densifies all of a sparse matrix's columns
    reads_matrix: bool = True  # whether `blocks` may pack the features
    carried: tuple[str, ...] = ()  # as in `Inputs`

    @property
    def columns(self) -> list[Column]:
        """How to read each feature."""
        return [feature.column for feature in self.features]

    @property
    def column_names(self) -> list[str]:
        """The features, then the columns that have a role or are carried."""
        roles = self.roles
        with_role = (roles.target, roles.weight, roles.sample_weight, roles.groups, roles.fold, roles.offset)
        features = [BINS] if self.is_binned else [column.name for column in self.columns]
        return features + [name for name in dict.fromkeys((*with_role, *self.carried)) if name is not None]

    @property
    def block_rows(self) -> int:
        """The number of rows in each of `blocks` but the last."""
        return block_rows(block_width(self.table, len(self.column_names), self.stays_sparse))

    def role_blocks(self) -> engine.Blocks:
        """Return blocks of the target, the weights and the offsets alone."""
        names = dict.fromkeys((self.roles.target, self.roles.weight, self.roles.offset))
        return self.table.blocks([name for name in names if name is not None])

    def blocks(self, max_blocks: int | None = None, **options: Any) -> engine.Blocks:
        """Return the blocks of the features and of the columns that have a role. `Table.blocks` has the arguments.

        With `reads_matrix`, ordered features may be packed into one column: read them with `MatrixReader` or `Column`.
        """
        names = self.column_names
        if not self.reads_matrix:
            return self.table.blocks(names, max_blocks, **options)
        n_features = 1 if self.is_binned else len(self.features)
        categorical = [feature.column.name for feature in self.features if feature.levels and not self.is_binned]
        return feature_blocks(
            self.table,
            names[:n_features],
            categorical + names[n_features:],
            stays_sparse=self.stays_sparse,
            max_blocks=max_blocks,
            **options,
        )


def load_dataset(
    inputs: Inputs,
    target_use: TargetUse | None,
    *,
    bins: int = 0,
    categorical: Sequence[str | int] | None = None,
    class_weight: str | dict[Any, float] | None = None,
    keeps_sketches: bool = False,
    stays_sparse: bool = False,
) -> Dataset:
    """Check and profile `inputs` in one pass, or two with class weights.

    `bins` asks for the features' bin edges or, with `keeps_sketches`, for sketches that also serve fewer bins.
    """
    uses = feature_uses(inputs, () if categorical is None else categorical)
    weighted = inputs
    classes = None
    if class_weight is not None:
        weighted, classes = with_class_weights(inputs, class_weight)
    profiles = load_roles(weighted, target_use, uses, bins, keeps_sketches)
    target = profiles.columns[-1] if target_use else None
    if classes is None and target and target.levels:
        classes = target.levels.values
    roles = Roles(
        inputs.target, classes, weighted.weight, inputs.weight, inputs.groups, inputs.in_time, inputs.time, inputs.gap
    )._replace(offset=inputs.offset)
    features = list(inputs.shared_features or profiles.columns[: len(uses)])
    return Dataset(
        weighted.table, roles, features, target, profiles.weights, inputs.is_lazy, inputs.is_binned, stays_sparse
    )


def load_roles(
    inputs: Inputs,
    target_use: TargetUse | None,
    uses: dict[str, Use] | None = None,
    bins: int = 0,
    keeps_sketches: bool = True,
    max_levels: int = 0,
) -> Profile:
    """Return the profiles of the columns in `uses`, followed by the target's. Refuse a table with nothing to fit on."""
    if not len(inputs.table):
        raise DmlxError("The table has no rows: found 0 sample(s) to fit on.")
    target_uses: dict[str, Use] = {inputs.target: target_use} if inputs.target is not None and target_use else {}
    profiles = profile(inputs.table, (uses or {}) | target_uses, inputs.weight, bins, keeps_sketches, max_levels)
    if not profiles.weights.n_positive:
        raise NoWeightError("Every sample weight is zero, so there is nothing to fit on.")
    return profiles


def feature_uses(inputs: Inputs, categorical: Sequence[str | int]) -> dict[str, Use]:
    """Return whether each feature is ordered or categorical. `categorical` has the names or positions to override."""
    names = inputs.feature_names
    if not names:
        raise DmlxError("The table has no feature columns: 0 feature(s) remain beside the columns that have a role.")
    if inputs.shared_features is not None:
        return {}
    uses: dict[str, Use] = dict.fromkeys(names, "ordered")
    for field in special_fields(inputs.table):
        if field.name in uses:
            if not holds(field.type):
                raise unusable(field, inputs.table.place_of(field.name))
            uses[field.name] = default_use(field)
    for name in named_features(categorical, names, "categorical_features"):
        uses[name] = "categorical"
    return uses


def named_features(entries: Sequence[str | int] | None, names: list[str], parameter: str) -> list[str]:
    """Return the features among `names` that the `entries` of a parameter give by name or by position."""
    if entries is None or not len(entries):
        return []
    known = set(names)
    for entry in entries:
        if entry not in (known if isinstance(entry, str) else range(len(names))):
            message = f"{parameter} names {entry!r}, which is not a feature. {suggestion(entry, names)}"
            raise ParameterError(message, parameter)
    return [str(entry) if isinstance(entry, str) else names[entry] for entry in entries]


def with_class_weights(inputs: Inputs, class_weight: str | dict[Any, float]) -> tuple[Inputs, pa.Array]:
    """Fold class weights into the weight column, so that nothing later needs to know of them."""
    assert inputs.target is not None
    levels = load_roles(inputs, "classes").columns[0].levels
    assert levels
    if isinstance(class_weight, str):
        factors = levels.weight.sum() / (len(levels.values) * levels.weight)
    else:
        factors = _factors_by_class(class_weight, levels.values, inputs.target)
    roles = Roles(inputs.target, levels.values, inputs.weight, inputs.weight, None)
    name = inputs.table.unused_name("weight")
    needs = [column for column in (inputs.target, inputs.weight) if column is not None]
    table = inputs.table.derive([(name, pa.float64())], _combined_weights, needs, roles, factors)
    return replace(inputs, table=table, weight=name), levels.values


def _factors_by_class(class_weight: dict[Any, float], classes: pa.Array, target: str) -> np.ndarray:
    positions = {key: position_of(key, classes) for key in class_weight}
    named = {position: class_weight[key] for key, position in positions.items() if position >= 0}
    # A fold may lack a rare class, so a key for no class is an error only where it could be a misspelling.
    unmatched = [key for key, position in positions.items() if position < 0]
    if unmatched and len(named) < len(classes):
        message = f"class_weight names {unmatched[0]!r}, but the classes of {target!r} are {classes.to_pylist()}."
        raise ParameterError(message, "class_weight")
    return np.array([named.get(position, 1.0) for position in range(len(classes))], np.float64)


def _combined_weights(rows: pa.Table, roles: Roles, factors: np.ndarray) -> list[np.ndarray]:
    block = Block(0, rows)
    class_weights = np.append(factors, 0.0)[roles.targets(block)]  # the code -1 picks the appended 0
    sample_weights = roles.weights(block)
    return [class_weights if sample_weights is None else class_weights * sample_weights]

"""What the transformers share. A fit profiles only the columns that it will change, and a transform is a lazy step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset, Inputs, Roles, feature_uses, load_roles
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.matrices import MatrixReader
from dmlx.data.output import to_pandas
from dmlx.data.profile import ColumnProfile, Use
from dmlx.data.schemas import CATEGORICAL, has_mark
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError, suggestion
from dmlx.models.base import Estimator
from dmlx.models.inference import feature_table
from dmlx.models.preprocessing.number_map import NumberMap

Fields = list[tuple[str, pa.DataType]]

_MIN_THREADED_ROWS = 256
_NAMES = rules.Rule(
    "a list of column names", lambda value: isinstance(value, list | tuple) and all(isinstance(n, str) for n in value)
)

fill_transformer_docstring = fill_docstring(
    passthrough="""
        passthrough : list of str, optional
            Columns to leave as they are, such as the weights. `transform` does not need them.
        """
)


class Transformer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Subclasses say which columns they change, and what each becomes. All others pass through as they are."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "categorical_features": rules.COLUMNS,
        "passthrough": _NAMES | rules.NONE,
    }
    _encodes_rows = False
    _max_levels: ClassVar[int] = 0  # as in `profile`
    categorical_features: Any
    passthrough: Sequence[str] | None
    changed_: np.ndarray  # positions in `columns_`

    @fill_docstring()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the statistics of the columns that this step changes.

        Parameters
        ----------
        $X
        y : str or array-like, optional
            Nothing is learned from it. If it is a column of `X`, that column passes through, and `transform` does not
            need it.
        $sample_weight

        Returns
        -------
        self
        """
        is_column = isinstance(y, str | pd.Series) or (isinstance(y, pd.DataFrame) and y.shape[1] == 1)
        return self.fit_inputs(Inputs.of(X, y if is_column else None, sample_weight))

    def transform(self, X: Any) -> Any:
        """Return `X` with each changed column replaced by what it becomes.

        Parameters
        ----------
        X : table
            Anything that `dmlx.as_table` takes, with the columns that the step was fitted on.

        Returns
        -------
        Table, DataFrame, Arrow table or ndarray
            A lazy `Table` for lazy `X`. A DataFrame, an Arrow table or an array keeps its kind.
        """
        if (transformed := self._transform_numbers(X)) is not None:
            return transformed
        return self._in_kind_of(X, self.transform_table(as_table(X), has_column_names(X)))

    def fit_transform_inputs(self, inputs: Inputs) -> Table:
        """Fit on `inputs`, and return their table as the next step is to learn from it."""
        self.fit_inputs(inputs)
        return self.transform_table(inputs.table, ignore=inputs.role_columns)

    def _in_kind_of(self, X: Any, table: Table) -> Any:
        """Return the transformed `table` as `transform` does for `X`."""
        has_names = has_column_names(X)
        if is_lazy(X):
            return table
        with engine.inline() if table.plan.source.n_rows < _MIN_THREADED_ROWS else engine.in_this_process():
            rows = table.to_arrow()
        if isinstance(X, pd.DataFrame):
            return self._as_frame(rows, table.schema, X, has_names)
        return rows if has_names else _as_array(rows)

    def _as_frame(self, rows: pa.Table, schema: pa.Schema, X: pd.DataFrame, has_names: bool) -> pd.DataFrame:
        """Return the transformed `rows` with the index of `X`. Columns that pass through keep their pandas type."""
        passed = set(X).difference(self.made_columns).intersection(rows.column_names) if has_names else set()
        frame = to_pandas(rows.select([name for name in rows.column_names if name not in passed]))
        declared = [field.name for field in schema if has_mark(field, CATEGORICAL) and field.name not in passed]
        frame = frame.astype(dict.fromkeys(declared, "category")) if declared else frame
        if passed:
            kept = X[[name for name in rows.column_names if name in passed]].reset_index(drop=True)
            frame = pd.concat([frame, kept], axis=1)[rows.column_names].rename_axis(columns=None)
        return frame.set_axis(X.index) if has_names else frame.set_axis(X.index).set_axis(range(frame.shape[1]), axis=1)

    def _transform_numbers(self, X: Any) -> Any:
        """Transform an array or a DataFrame of only numbers with no table, or return None if that is not possible."""
        n_columns = len(getattr(self, "changed_", ()))
        if type(X) not in (np.ndarray, pd.DataFrame) or not n_columns or X.shape[1:] != (n_columns,) or not len(X):
            return None
        is_frame = type(X) is pd.DataFrame
        kinds = set(X.dtypes.tolist()) if is_frame else {X.dtype}
        if not all(isinstance(kind, np.dtype) and kind.char in "bhilqBHILQfd" for kind in kinds):
            return None
        if is_frame and X.columns.tolist() != self.input_columns:
            return None
        if len(self._mappable(has_float32=np.dtype(np.float32) in kinds)) < len(self.columns_):
            return None
        mapped = self._number_map(np.arange(n_columns)).apply(np.asarray(X))
        return pd.DataFrame(mapped, X.index, self.input_columns, copy=False) if is_frame else mapped

    def _mappable(self, has_float32: bool) -> list[int]:
        """Return the positions among the changed columns of those that a `NumberMap` can transform."""
        return [
            index
            for index, column in enumerate(self._changed)
            # As a category, a float32 stands for its shortest spelling.
            if not (column.is_integer or column.wide or (column.by_identity and has_float32))
            and self._only_scales_or_fills(index, column)
        ]

    def _only_scales_or_fills(self, index: int, column: Column) -> bool:
        """Return whether `_number_map` describes what this step does to the changed column of floats at `index`."""
        return False

    def _number_map(self, indices: np.ndarray) -> NumberMap:
        """Return what this step does to some of the changed columns."""
        raise NotImplementedError

    def transform_table(self, table: Table, has_names: bool = True, ignore: Sequence[str] = ()) -> Table:
        """Return the transformed table, lazily. The columns in `ignore` are no features, and pass through."""
        matched = feature_table(self, table, has_names, ignore)
        by_name = matched is table or (has_names and self.has_names_)
        table = matched if by_name else matched.select([*self.input_columns, *ignore])
        if not len(self.changed_):
            return table
        fields = [
            field for column in self._changed for field in self._fields_of(column, table.schema.field(column.name))
        ]
        given = table.columns
        names = [given[position] + suffix for position, suffix in self._layout(given)]
        if len(set(names)) < len(names):
            index = pd.Index(names)
            twice = index[index.duplicated()][0]
            raise DmlxError(f"{type(self).__name__} would make a second column called {twice!r}. Rename one of them.")
        needs = [column.name for column in self._changed]
        stored = table.schema_of(needs).types
        mappable = self._mappable(has_float32=pa.float32() in stored)
        is_plain = {kind: pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in set(stored)}
        mapped = np.array([index for index in mappable if is_plain[stored[index]]], np.int64)
        return table.derive(fields, _changed_columns, needs, engine.broadcast("transformer", self), mapped).select(
            names
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output's features. Columns that have a role, or are in `passthrough`, are left out.

        Parameters
        ----------
        input_features : list of str, optional
            Names for the input's features. If the step was fitted with names, they must be those.

        Returns
        -------
        ndarray of str
        """
        names = self.input_columns
        if input_features is not None:
            given = list(input_features)
            if len(given) != len(names) or (self.has_names_ and given != names):
                raise DmlxError(f"input_features is not equal to feature_names_in_, which is {names}.")
            names = given
        return np.array([names[position] + suffix for position, suffix in self._layout(self.input_columns)], object)

    @property
    def made_columns(self) -> list[str]:
        """The output's columns that are not simply the input's."""
        check_is_fitted(self)
        return [column.name + suffix for column in self._changed for suffix in self._suffixes(column)]

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        return 5e-9 * n_rows * n_columns

    def _seconds_to_predict(self, n_rows: int) -> float:
        return 1e-9 * n_rows * len(getattr(self, "columns_", ()))

    @property
    def encoded_columns(self) -> list[str]:
        """The categorical columns that become numbers, perhaps under the same name."""
        return []

    def _load(self, inputs: Inputs) -> Dataset:
        """Profile only the columns that this step changes, and set `changed_`."""
        self._require_columns("passthrough", inputs.table)
        passthrough = list(dict.fromkeys(self.passthrough or ()))
        role_columns = (inputs.target, inputs.weight, inputs.groups)
        table = inputs.table.drop([name for name in passthrough if name not in role_columns])
        inputs = replace(inputs, table=table, shared_features=None)
        categorical = () if self.categorical_features is None else self.categorical_features
        uses = feature_uses(inputs, [entry for entry in categorical if entry not in passthrough])
        changed = {name: use for name, use in uses.items() if self._transforms_use(use)}
        summary = load_roles(inputs, None, changed, max_levels=self._max_levels)
        profiles = {profile.column.name: profile for profile in summary.columns}
        features = [
            profiles.get(name) or ColumnProfile(Column.of(table.schema.field(name)), use) for name, use in uses.items()
        ]
        self.changed_ = np.flatnonzero([name in profiles for name in uses])
        roles = Roles(None, None, inputs.weight, inputs.weight, None)
        return Dataset(table, roles, features, None, summary.weights, inputs.is_lazy)

    def _require_columns(self, parameter: str, table: Table) -> None:
        """Raise a `ParameterError` if `parameter`, a list of names, has one that is no column of `table`."""
        for name in getattr(self, parameter) or ():
            if name not in table.columns:
                message = f"{parameter} names {name!r}, which is no column."
                raise ParameterError(f"{message} {suggestion(name, table.columns)}", parameter)

    @property
    def _changed(self) -> list[Column]:
        """The columns that this step changes."""
        return [self.columns_[position] for position in self.changed_.tolist()]

    def _transforms_use(self, use: Use) -> bool:
        """Return whether this step changes the columns that are used as `use`: as ordered or as categorical."""
        raise NotImplementedError

    def _suffixes(self, column: Column) -> list[str]:
        """Return the suffix that each of the outputs of `column` adds to its name."""
        return [""]

    def _layout(self, names: Sequence[str]) -> list[tuple[int, str]]:
        """Return the output's columns in order, each as a position in `names` and a suffix.

        The outputs of a column stand in that column's place.
        """
        suffixes = {column.name: self._suffixes(column) for column in self._changed}
        return [(position, suffix) for position, name in enumerate(names) for suffix in suffixes.get(name, [""])]

    def _output_types(self, column: Column, stored_as: pa.DataType) -> list[pa.DataType]:
        """Return the type of each of the outputs of `column`, which the table stores as `stored_as`."""
        raise NotImplementedError

    def _transform_column(self, position: int, rows: pa.Table) -> list[Any]:
        """Return the outputs of the feature at `position` in `columns_`, each as an array."""
        raise NotImplementedError

    def _fields_of(self, column: Column, stored: pa.Field) -> list[pa.Field]:
        """Return the outputs' fields. One that keeps its name keeps its marks, so a declared category stays one."""
        pairs = zip(self._suffixes(column), self._output_types(column, stored.type), strict=True)
        return [pa.field(column.name + suffix, kind) if suffix else stored.with_type(kind) for suffix, kind in pairs]

    def _check_state(self) -> None:
        known = np.flatnonzero(np.isin(np.arange(len(self.columns_)), self.changed_))
        if self.changed_.dtype.kind != "i" or not np.array_equal(self.changed_, known):
            raise ValueError("it changes columns that it does not have")


def _changed_columns(rows: pa.Table, transformer: Transformer, mapped: np.ndarray) -> list[Any]:
    """Return all the outputs. The changed columns at the indices `mapped` are transformed together, as one matrix."""
    outputs: dict[int, list[Any]] = {}
    if len(mapped):
        reader = MatrixReader([transformer.columns_[position] for position in transformer.changed_[mapped].tolist()])
        lines = transformer._number_map(mapped).apply(reader.dense(rows, order="F")).T
        has_missing = np.isnan(lines.min(axis=1, initial=0)).tolist()
        for index, line, is_masked in zip(mapped.tolist(), lines, has_missing, strict=True):
            outputs[index] = [pa.array(line, from_pandas=is_masked)]
    return [
        values
        for index, position in enumerate(transformer.changed_.tolist())
        for values in outputs.get(index) or transformer._transform_column(position, rows)
    ]


def _as_array(rows: pa.Table) -> np.ndarray:
    columns = [column.to_numpy() for column in rows.columns]
    is_numeric = all(column.dtype.kind in "biuf" for column in columns)
    array = np.empty((rows.num_rows, len(columns)), np.float64 if is_numeric else object)
    for position, column in enumerate(columns):
        array[:, position] = column
    return array

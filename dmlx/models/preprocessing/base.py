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
from dmlx.data.output import to_pandas
from dmlx.data.profile import ColumnProfile, Use
from dmlx.data.schemas import CATEGORICAL, has_mark
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, suggestion
from dmlx.models.base import Estimator
from dmlx.models.inference import feature_table

Fields = list[tuple[str, pa.DataType]]

_NAMES = rules.Rule(
    "a list of column names", lambda value: isinstance(value, list | tuple) and all(isinstance(n, str) for n in value)
)


class Transformer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Subclasses say which columns they change, and what each becomes. All others pass through as they are."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "categorical_features": rules.COLUMNS,
        "passthrough": _NAMES | rules.NONE,
    }
    categorical_features: Any
    passthrough: Sequence[str] | None
    changed_: np.ndarray  # positions in `columns_`

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Nothing is learned from `y`. If it is a column of `X`, that column passes through."""
        is_column = isinstance(y, str | pd.Series) or (isinstance(y, pd.DataFrame) and y.shape[1] == 1)
        return self.fit_inputs(Inputs.of(X, y if is_column else None, sample_weight))

    def transform(self, X: Any) -> Any:
        """A lazy `Table` for lazy `X`, and otherwise the kind of thing that `X` is."""
        has_names = has_column_names(X)
        table = self.transform_table(as_table(X), has_names)
        if is_lazy(X):
            return table
        with engine.in_this_process():
            rows = table.to_arrow()
        if isinstance(X, pd.DataFrame):
            declared = [field.name for field in table.schema if has_mark(field, CATEGORICAL)]
            frame = to_pandas(rows).set_axis(X.index).astype(dict.fromkeys(declared, "category"))
            if not has_names:
                return frame.set_axis(range(frame.shape[1]), axis=1)
            made = set(self.made_columns)
            return frame.assign(**{name: X[name].array for name in frame if name not in made and name in X})
        return rows if has_names else _as_array(rows)

    def transform_table(self, table: Table, has_names: bool = True, ignore: Sequence[str] = ()) -> Table:
        """Each changed column gives way to what it becomes."""
        matched = feature_table(self, table, has_names, ignore)
        by_name = matched is table or (has_names and self.has_names_)
        table = matched if by_name else matched.select([*self.input_columns, *ignore])
        if not len(self.changed_):
            return table
        fields = [
            field for column in self._changed for field in self._fields_of(column, table.schema.field(column.name))
        ]
        given = table.columns
        names = [given[at] + suffix for at, suffix in self._layout(given)]
        if len(set(names)) < len(names):
            twice = pd.Index(names)[pd.Index(names).duplicated()][0]
            raise DmlxError(f"{type(self).__name__} would make a second column called {twice!r}. Rename one of them.")
        needs = [column.name for column in self._changed]
        return table.derive(fields, _changed_columns, needs, engine.broadcast("transformer", self)).select(names)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """What the features become. Columns that have a role, or are in `passthrough`, are not listed."""
        names = self.input_columns
        if input_features is not None:
            given = list(input_features)
            if len(given) != len(names) or (self.has_names_ and given != names):
                raise DmlxError(f"input_features is not equal to feature_names_in_, which is {names}.")
            names = given
        return np.array([names[at] + suffix for at, suffix in self._layout(self.input_columns)], object)

    @property
    def made_columns(self) -> list[str]:
        """The output's columns that are not simply the input's."""
        check_is_fitted(self)
        return [column.name + suffix for column in self._changed for suffix in self._suffixes(column)]

    def _load(self, inputs: Inputs) -> Dataset:
        passed = list(dict.fromkeys(self.passthrough or ()))
        if strange := [name for name in passed if name not in inputs.table.columns]:
            message = f"passthrough names {strange[0]!r}, which is no column."
            raise ParameterError(f"{message} {suggestion(strange[0], inputs.table.columns)}", "passthrough")
        roles = (inputs.target, inputs.weight, inputs.groups)
        own = replace(inputs, table=inputs.table.drop([n for n in passed if n not in roles]), shared_features=None)
        asked = () if self.categorical_features is None else self.categorical_features
        uses = feature_uses(own, [entry for entry in asked if entry not in passed])
        found = load_roles(own, None, {name: use for name, use in uses.items() if self._changes(use)})
        profiles = {entry.column.name: entry for entry in found.columns}
        fields = own.table.schema_of(list(uses))
        features = [profiles.get(f.name) or ColumnProfile(Column.of(f), uses[f.name]) for f in fields]
        self.changed_ = np.flatnonzero([name in profiles for name in uses])
        weight = inputs.weight
        return Dataset(
            own.table, Roles(None, None, weight, weight, None), features, None, found.weights, inputs.is_lazy
        )

    @property
    def _changed(self) -> list[Column]:
        return [self.columns_[at] for at in self.changed_]

    def _changes(self, use: Use) -> bool:
        raise NotImplementedError

    def _suffixes(self, column: Column) -> list[str]:
        """What each of the columns that `column` becomes adds to its name."""
        return [""]

    def _layout(self, names: Sequence[str]) -> list[tuple[int, str]]:
        """Return the output's columns in order, each as a position in `names` and a suffix.

        What a column becomes stands in that column's place.
        """
        suffixes = {column.name: self._suffixes(column) for column in self._changed}
        return [(at, suffix) for at, name in enumerate(names) for suffix in suffixes.get(name, [""])]

    def _types(self, column: Column, stored_as: pa.DataType) -> list[pa.DataType]:
        raise NotImplementedError

    def _change(self, at: int, rows: pa.Table) -> list[Any]:
        """What the feature at position `at` becomes."""
        raise NotImplementedError

    def _fields_of(self, column: Column, stored: pa.Field) -> list[pa.Field]:
        """A column that keeps its name also keeps its marks, so a declared category stays one."""
        pairs = zip(self._suffixes(column), self._types(column, stored.type), strict=True)
        return [pa.field(column.name + suffix, kind) if suffix else stored.with_type(kind) for suffix, kind in pairs]

    def _check_state(self) -> None:
        known = np.flatnonzero(np.isin(np.arange(len(self.columns_)), self.changed_))
        if self.changed_.dtype.kind != "i" or not np.array_equal(self.changed_, known):
            raise ValueError("it changes columns that it does not have")


def _changed_columns(rows: pa.Table, transformer: Transformer) -> list[Any]:
    return [values for at in transformer.changed_ for values in transformer._change(at, rows)]


def _as_array(rows: pa.Table) -> np.ndarray:
    columns = [column.to_numpy() for column in rows.columns]
    is_numeric = all(column.dtype.kind in "biuf" for column in columns)
    array = np.empty((rows.num_rows, len(columns)), np.float64 if is_numeric else object)
    for at, column in enumerate(columns):
        array[:, at] = column
    return array

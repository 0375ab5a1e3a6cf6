"""Columns that are computed by SQL expressions, as a step of a model, so that the model takes raw rows."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data import expressions as sql
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs, load_roles
from dmlx.data.embeddings import element_names, embeddings_among
from dmlx.data.inputs import as_table, has_column_names, with_roles
from dmlx.data.profile import profile
from dmlx.data.schemas import LARGEST_EXACT_FLOAT, ROLE_SOURCE, decimals_as_floats, has_mark, is_number, nan_to_null
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.inference import feature_table
from dmlx.models.preprocessing.base import Transformer

_MAX_SQL_DIGITS = 38  # of a decimal in DuckDB
_EXPRESSIONS = rules.Rule(
    "a mapping from column names to SQL expressions",
    lambda value: isinstance(value, dict) and all(isinstance(text, str) for pair in value.items() for text in pair),
    ({"type": "object", "additionalProperties": {"type": "string"}},),
)


class Derive(Transformer):
    """Add or replace columns by SQL expressions.

    This is `Table.assign` as a step of a Pipeline. It is saved with the model, which then takes raw rows in Python, on
    the command line and in ONNX. ``dmlx run`` puts one in front of each model that needs a derived column.

    Parameters
    ----------
    expressions : dict of str to str
        Each column's name and its DuckDB expression, in order. An expression can use the columns before it, and must
        follow from its own row alone.
    drop : list of str, optional
        Columns to remove afterwards, such as those that only the expressions need.
    passthrough : list of str, optional
        Columns that are no features, such as the weights, so that `transform` does not need them.

    Attributes
    ----------
    input_types_ : dict of str to str
        The Arrow type that each column which the expressions read had at `fit`. `transform` converts numbers and times
        to these, so that 7 and 7.0 give the same result.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"price": [10.0, 30.0], "area": [5, 10]})
    >>> dmlx.Derive({"rate": "price / area"}, drop=["area"]).fit_transform(rows)
       price  rate
    0   10.0   2.0
    1   30.0   3.0
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "expressions": _EXPRESSIONS,
        "drop": Transformer._rules["passthrough"],
        "passthrough": Transformer._rules["passthrough"],
    }
    expressions: dict[str, str]
    drop: Sequence[str] | None
    input_types_: dict[str, str]

    def __init__(
        self, expressions: dict[str, str], *, drop: Sequence[str] | None = None, passthrough: Any = None
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter or expression. No data is needed."""
        super().check_params()
        for text in self.expressions.values():
            try:
                sql.check_syntax(text)
            except DmlxError as error:
                raise ParameterError(str(error), "expressions") from error

    @fill_docstring()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Check the expressions against the columns of `X`, and note the types of those that they read.

        Parameters
        ----------
        $X
        y : str or array-like, optional
            The target. If it is a column of `X`, it passes through, and no expression may read or replace it.
        $sample_weight

        Returns
        -------
        self
        """
        table, names = with_roles(X, y=y if isinstance(y, str | pd.Series) else None, sample_weight=sample_weight)
        # `Inputs` would split lists into their elements, although an expression can take lists of any length.
        role_table = table.select(list(dict.fromkeys(name for name in names.values() if name is not None)))
        roles = Inputs(role_table, names["y"], names["sample_weight"], has_names=has_column_names(X))
        return self._fit_table(table, roles)

    def fit_inputs(self, inputs: Inputs) -> Self:
        """Fit on `inputs`, which bundle the arguments of `fit`."""
        return self._fit_table(inputs.table, inputs)

    def _fit_table(self, table: Table, roles: Inputs) -> Self:
        self.check_params()
        if roles.weight is not None or not len(table):
            load_roles(roles, None)  # which refuses bad weights, and a table of no rows
        joined = self._with_lists(table)
        derived = joined.assign(**self.expressions)
        for parameter in ("drop", "passthrough"):
            self._require_columns(parameter, derived)
        read = self._columns_read(joined.columns)
        role_sources = [field.name for field in table.schema if has_mark(field, ROLE_SOURCE)]
        if leaking := [name for name in read if name == roles.target or name in role_sources]:
            raise DmlxError(f"Derive reads the target {leaking[0]!r}, which would give the answer away to the model.")
        if replaced := [name for name in roles.role_columns if name in self.expressions]:
            raise DmlxError(
                f"Derive replaces {replaced[0]!r}, which is the target, the weights, the groups or the time. "
                "Derive that column with Table.assign instead."
            )
        # `transform` needs none of these columns, unless an expression reads it.
        optional = {*roles.role_columns, *role_sources, *(self.passthrough or ())}
        if roles.has_names:
            optional.update(self.expressions, self.drop or ())
        optional.difference_update(read)
        lists = _lists_among(table.columns, joined.columns)
        fields = [field for field in table.schema if lists.get(field.name, field.name) not in optional]
        if not fields:
            raise DmlxError(
                "The table has no feature columns: 0 feature(s) remain beside the columns that have a role."
            )
        self.columns_ = _columns_of(table, fields, read)
        self.changed_ = np.flatnonzero([lists.get(field.name, field.name) in read for field in fields])
        self.has_names_ = roles.has_names
        self.input_types_ = {field.name: _type_to_keep(field.type) for field in joined.schema_of(read)}
        return self

    def transform_table(self, table: Table, has_names: bool = True, ignore: Sequence[str] = ()) -> Table:
        """Return `table` with the derived columns. Those in `ignore` are no features, and are never dropped."""
        check_is_fitted(self)
        # An earlier step, or the Pipeline, may have split a list into its elements.
        split = embeddings_among(table.columns) if has_names else {}
        matching = self.frozen_copy()
        matching.columns_ = [
            column for column in self.columns_ if column.name not in split or column.name in table.columns
        ]
        matched = feature_table(matching, table, has_names, ignore)
        by_name = has_names and (self.has_names_ or set(table.columns).issuperset(self.input_columns))
        if not by_name:
            matched = matched.select([*self.input_columns, *ignore])
        joined = self._with_lists(matched)
        # The results come from a table of their own, so that the columns which pass through keep their types.
        inputs = list(self.input_types_)
        no_rows = as_table(joined.schema_of(inputs).empty_table())
        fields = list(self._results(no_rows).schema)
        made = joined.derive(fields, _results_for, inputs, engine.broadcast("derive", self))
        return made.drop([name for name in self.drop or () if name in made.columns and name not in ignore])

    def restricted_to(self, results: Sequence[str]) -> "Derive":
        """Return a fitted copy that makes only the columns `results`, and needs only their sources."""
        part = self.frozen_copy()
        part.expressions, sources = needed_expressions(self.expressions, list(self.input_types_), results)
        part.input_types_ = {name: self.input_types_[name] for name in sources}
        part.columns_ = [column for column in self.columns_ if column.name in sources]
        part.changed_ = np.arange(len(part.columns_))
        return part

    def input_type(self, column: str) -> pa.DataType | None:
        """Return the type that an input column is converted to, or None if it is never converted."""
        alias = self.input_types_[column]
        return _type_for(alias) if alias else None

    def _results(self, inputs: Table) -> Table:
        return self._as_fitted(inputs).assign(**self.expressions).select(list(self.expressions))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output's features: the input's, and then the new ones, without those dropped."""
        check_is_fitted(self)
        if input_features is not None and len(input_features) != self.n_features_in_:
            raise DmlxError(f"input_features is not equal to feature_names_in_, which is {self.input_columns}.")
        lists = _lists_among(self.input_columns, self._list_names(self.input_columns))
        names = dict.fromkeys([*(lists.get(name, name) for name in self.input_columns), *self.expressions])
        return np.array([name for name in names if name not in (self.drop or ())], object)

    @property
    def made_columns(self) -> list[str]:
        """The columns that the expressions make."""
        return list(self.expressions)

    def _columns_read(self, available: Sequence[str], results: Collection[str] | None = None) -> list[str]:
        """Return the `available` columns that the `results`, or else all the expressions, depend on."""
        return needed_expressions(self.expressions, available, results or self.expressions)[1]

    def _list_names(self, columns: Sequence[str]) -> dict[str, int]:
        """Return the length of each list that this step names, but that `columns` has as elements."""
        read = [name for text in self.expressions.values() for name in sql.check_syntax(text)]
        named = {name.lower() for name in [*read, *self.expressions, *(self.drop or ())]}
        lengths = embeddings_among(columns).items()
        return {name: length for name, length in lengths if length and name.lower() in named and name not in columns}

    def _with_lists(self, table: Table) -> Table:
        """Join the elements ``e[0]``, ``e[1]``, ... into the list ``e`` again, where this step names it."""
        for name, length in self._list_names(table.columns).items():
            elements = element_names(name, length)
            names = [
                name if column == elements[0] else column for column in table.columns if column not in elements[1:]
            ]
            kind = pa.list_(table.schema.field(elements[0]).type)
            table = table.derive([(name, kind)], _joined_elements, elements).select(names)
        return table

    def _as_fitted(self, table: Table) -> Table:
        """Convert the columns to the types that they had at `fit`, where another type could change a result."""
        other_results = [name for name, text in self.expressions.items() if not sql.is_real_arithmetic(text)]
        need_integers = self._columns_read(table.columns, other_results) if other_results else []
        for field in table.schema_of(list(self.input_types_)):
            alias = self.input_types_[field.name]
            if not alias or _type_to_keep(field.type) == alias:
                continue
            fitted = _type_for(alias)
            if pa.types.is_decimal(fitted) and not fitted.scale and pa.types.is_integer(field.type):
                continue  # these may be ids, which floats would round
            may_have_fractions = pa.types.is_integer(fitted) and field.name not in need_integers
            if pa.types.is_decimal(field.type) and (may_have_fractions or pa.types.is_decimal(fitted)):
                continue
            if pa.types.is_decimal(fitted) or (may_have_fractions and is_number(field.type)):
                fitted = pa.float64()  # `_exact_rows` finds the values that the fitted type does hold
            table = table.derive([(field.name, fitted)], _converted, [field.name], fitted)
        return table

    def _exact_rows(self, rows: pa.Table) -> tuple[np.ndarray, pa.Table] | None:
        """Find the rows whose floats are values of the integer or decimal types that their columns had at `fit`.

        SQL computes with those types exactly, so that ``floor(19.99 * 100)`` is 1999, but with floats it is 1998.
        Return a mask of those rows, and the rows with the fitted types, or None if there are none.
        """
        exact_types = {
            name: _type_for(alias)
            for name, alias in self.input_types_.items()
            if alias.startswith(("int", "decimal")) and rows[name].type == pa.float64()
        }
        is_exact = np.full(rows.num_rows, bool(exact_types))
        for name, kind in exact_types.items():
            values = rows[name].fill_null(0).to_numpy()
            scale = getattr(kind, "scale", 0)
            limit = min(LARGEST_EXACT_FLOAT, 10 ** getattr(kind, "precision", _MAX_SQL_DIGITS)) / 10**scale
            with np.errstate(over="ignore", invalid="ignore"):
                is_exact &= (np.abs(values) < limit) & (values.round(scale) == values)
        if not is_exact.any():
            return None
        rows = rows.filter(is_exact)
        for name, kind in exact_types.items():
            rows = rows.set_column(rows.column_names.index(name), name, rows[name].cast(kind))
        return is_exact, rows

    def _check_state(self) -> None:
        super()._check_state()
        self.check_params()
        for alias in filter(None, self.input_types_.values()):
            _type_for(alias)
        if self._columns_read(list(self.input_types_)) != list(self.input_types_):
            raise ValueError("its expressions do not match its columns")


def needed_expressions(
    expressions: Mapping[str, str], available: Sequence[str], results: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Find what it takes to make the columns `results`.

    Returns
    -------
    expressions : dict of str to str
        Those of `expressions` that the results depend on, in order.
    columns : list of str
        Those of the `available` columns that the results depend on, in order.
    """
    names = dict.fromkeys(available)
    reads = {}
    for name, text in expressions.items():
        reads[name] = sql.columns_read(text, list(names))
        names[name] = None
    pending = set(results)
    kept = set()
    for name in reversed(list(expressions)):
        if name in pending:
            kept.add(name)
            pending = (pending - {name}) | set(reads[name])
    needed = {name: text for name, text in expressions.items() if name in kept}
    return needed, [name for name in available if name in pending]


def _lists_among(elements: Sequence[str], lists: Collection[str]) -> dict[str, str]:
    """Return the name of the list that each of `elements` belongs to, for those of `lists`."""
    lengths = embeddings_among(elements).items()
    return {
        element: name for name, length in lengths if length and name in lists for element in element_names(name, length)
    }


def _columns_of(table: Table, fields: Sequence[pa.Field], read: Collection[str]) -> list[Column]:
    """Describe the `fields`. One pass finds whether float64, in which ONNX computes, would round one that is read."""
    columns = {field.name: Column(field.name, holds(field.type) or "nested values") for field in fields}
    may_round = [
        field.name
        for field in fields
        if field.name in read and (field.type in (pa.int64(), pa.uint64()) or getattr(field.type, "unit", "") == "ns")
    ]
    if may_round and len(table):
        for feature in profile(table, dict.fromkeys(may_round, "ordered")).columns:
            columns[feature.column.name] = replace(feature.column, ranks=None)
    return list(columns.values())


def _type_to_keep(kind: pa.DataType) -> str:
    """Return the Arrow alias of a type without its width or unit, or "" for one that is never converted."""
    if pa.types.is_integer(kind):
        return "int64"
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return "timestamp[us]" if pa.types.is_timestamp(kind) else "duration[us]"
    if pa.types.is_date(kind):
        return "date32"
    if pa.types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _MAX_SQL_DIGITS:
        return f"decimal({kind.precision}, {kind.scale})"
    return str(kind) if kind in (pa.float32(), pa.float64(), pa.bool_(), pa.string()) else ""


def _type_for(alias: str) -> pa.DataType:
    """Return the type that `_type_to_keep` wrote as `alias`. Arrow itself has no alias for decimals."""
    if decimal := re.fullmatch(r"decimal\((\d\d?), (\d\d?)\)", alias):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    return pa.type_for_alias(alias)


def _converted(rows: pa.Table, fitted: pa.DataType) -> list[Any]:
    name = rows.column_names[0]
    values = nan_to_null(rows.column(0))
    if values.null_count == len(values):  # the type of such a column means nothing
        return [pa.nulls(len(values), fitted)]
    if holds(values.type) != holds(fitted):
        raise DmlxError(f"Column {name!r} held {holds(fitted)} when the model was fitted, but now is {values.type}.")
    if pa.types.is_floating(fitted) and (pa.types.is_decimal(values.type) or values.type == pa.float32()):
        values = decimals_as_floats(values)  # so that float32's 0.1 becomes float64's 0.1
    try:
        return [values.cast(fitted, safe=not pa.types.is_floating(fitted))]
    except pa.ArrowException as error:
        raise DmlxError(
            f"Column {name!r} was {fitted} when the model was fitted, and its SQL needs that: {error}"
        ) from error


def _results_for(rows: pa.Table, step: Derive) -> list[pa.ChunkedArray]:
    """Return the derived columns of `rows`. The rows that `_exact_rows` finds get their exact results."""
    with engine.inline():
        rows = step._as_fitted(as_table(rows)).to_arrow()
        results = step._results(as_table(rows)).to_arrow().columns
        if (exact := step._exact_rows(rows)) is None:
            return results
        is_exact, exact_rows = exact
        exact_results = step._results(as_table(exact_rows)).to_arrow().columns
    # Each row's position among all the results, followed by the exact ones.
    positions = np.where(is_exact, rows.num_rows + is_exact.cumsum() - 1, np.arange(rows.num_rows))
    return [
        pa.chunked_array([*rounded.chunks, *precise.cast(rounded.type, safe=False).chunks], rounded.type).take(
            positions
        )
        for rounded, precise in zip(results, exact_results, strict=True)
    ]


def _joined_elements(rows: pa.Table) -> list[pa.Array]:
    """Return the columns of `rows` as one column of lists. A row whose elements are all missing has no list."""
    n_rows, length = rows.shape
    by_element = pa.concat_arrays([column.combine_chunks() for column in rows.columns])
    by_row = by_element.take(np.arange(n_rows * length).reshape(length, n_rows).T.ravel())
    is_missing = by_row.is_null().to_numpy(zero_copy_only=False).reshape(n_rows, length).all(axis=1)
    offsets = np.arange(n_rows + 1, dtype=np.int32) * length
    return [pa.ListArray.from_arrays(offsets, by_row, mask=pa.array(is_missing))]

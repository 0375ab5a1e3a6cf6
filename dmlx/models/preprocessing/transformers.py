"""Scaling, imputing and one-hot encoding as steps of their own. Models need none of them, and take raw columns."""

import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.columns import MISSING_INTEGER, Column
from dmlx.data.dataset import Dataset, Roles
from dmlx.data.encoding import fit_encoding, variance_of, without_rounding
from dmlx.data.identity import array_of, exactly_as, is_bytes
from dmlx.data.plan import Block
from dmlx.data.profile import ColumnProfile, Use, profile
from dmlx.data.quantiles import middle_values
from dmlx.data.records import has_form
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.preprocessing.base import Transformer, fill_transformer_docstring
from dmlx.models.preprocessing.number_map import NumberMap
from dmlx.plots.specs import ChartSpec, Listing

_MAX_ONE_HOT_COLUMNS = 5000
_MAX_LISTED = 30  # columns in a report's table
_INDICATOR = " is missing"
_FILL = rules.Rule(
    "a finite number or a text",
    lambda value: isinstance(value, str | bool) or rules.number(-math.inf).accepts(value),
)
# scikit-learn's users spell out these two parameters, which can have only one meaning here.
_DENSE = rules.Rule("False, since dmlx makes no sparse matrices", lambda value: value is False, ({"const": False},))
_NAN = rules.Rule("NaN", lambda value: isinstance(value, float) and math.isnan(value), ())


@fill_transformer_docstring
class StandardScaler(Transformer):
    """Scale each ordered column to a weighted mean of 0 and a variance of 1.

    Numbers, booleans and times become float64. Missing values stay missing, and categorical columns pass through.

    Parameters
    ----------
    with_mean : bool, default True
        Subtract the mean.
    with_std : bool, default True
        Divide by the standard deviation.
    $categorical_features
    $passthrough

    Attributes
    ----------
    mean_, var_ : ndarray of shape (n_ordered_columns,)
        Each ordered column's mean and variance.
    scale_ : ndarray of shape (n_ordered_columns,)
        What each is divided by. It is 1 for a column that is constant, or constant up to rounding.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> dmlx.StandardScaler().fit_transform(pd.DataFrame({"age": [20, 40], "city": ["Oslo", "Rome"]}))
       age  city
    0 -1.0  Oslo
    1  1.0  Rome
    """

    _rules: ClassVar[dict[str, rules.Rule]] = Transformer._rules | dict.fromkeys(
        ("with_mean", "with_std"), rules.BOOLEAN
    )
    with_mean: bool
    with_std: bool

    def __init__(
        self,
        *,
        with_mean: bool = True,
        with_std: bool = True,
        categorical_features: Any = None,
        passthrough: Any = None,
    ) -> None:
        self._set_arguments(locals())

    def _transforms_use(self, use: Use) -> bool:
        return use == "ordered"

    def _fit(self, data: Dataset) -> None:
        features = [data.features[position] for position in self.changed_]
        encoding = fit_encoding(features, standardize=self.with_std)
        self.mean_ = encoding.centres
        self.scale_ = encoding.scales
        self.var_ = np.array([variance_of(feature) for feature in features])
        self.tolerances_ = np.zeros(len(features)) if encoding.tolerances is None else encoding.tolerances

    def _upgrade_state(self, format_version: int) -> None:
        super()._upgrade_state(format_version)
        self.tolerances_ = np.zeros(len(self.mean_))

    def _check_state(self) -> None:
        super()._check_state()
        arrays = (self.mean_, self.scale_, self.tolerances_)
        is_well_formed = all(has_form(array, np.float64, len(self.changed_)) for array in arrays)
        if not is_well_formed or any(column.holds == "text" for column in self._changed):
            raise ValueError("its means and scales do not match its columns")

    def _output_types(self, column: Column, stored_as: pa.DataType) -> list[pa.DataType]:
        return [pa.float64()]

    def _only_scales_or_fills(self, index: int, column: Column) -> bool:
        return not self.tolerances_[index]

    def _number_map(self, indices: np.ndarray) -> NumberMap:
        return NumberMap(self.mean_[indices] * self.with_mean, self.scale_[indices], np.full(len(indices), np.nan))

    def _transform_column(self, position: int, rows: pa.Table) -> list[Any]:
        index = np.searchsorted(self.changed_, position)  # among the changed columns
        values = self.columns_[position].numbers(rows).astype(np.float64)
        if self.tolerances_[index]:  # a later step would magnify the rounding errors of a constant column
            values = without_rounding(values, self.mean_[index], self.tolerances_[index])
        return [pa.array((values - self.mean_[index] * self.with_mean) / self.scale_[index], from_pandas=True)]

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows for the fitted step."""
        names = [column.name for column in self._changed]
        frame = pd.DataFrame({"column": names, "mean": self.mean_, "scale": self.scale_})
        return [Listing("Scaled columns", frame.head(_MAX_LISTED))] if len(frame) else []


@fill_transformer_docstring
class OneHotEncoder(Transformer):
    """Replace each categorical column by a column of 0 and 1 for each level, named like ``carrier=UA``.

    It makes at most 5,000 columns. dmlx's models take categories as they are, which is far cheaper.

    Parameters
    ----------
    drop : {"first", "if_binary"}, optional
        Leave out the first level of every column, or only of the columns that have two levels.
    handle_unknown : {"ignore", "error"}, default "ignore"
        What an unseen level gives: all zeros, as a missing value does, or an error.
    sparse_output : bool, default False
        Only False is allowed. The parameter exists so that code for scikit-learn can pass it.
    $categorical_features
    $passthrough

    Attributes
    ----------
    categories_ : list of ndarray
        The sorted levels of each encoded column.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> dmlx.OneHotEncoder().fit_transform(pd.DataFrame({"age": [20, 40], "city": ["Oslo", "Rome"]}))
       age  city=Oslo  city=Rome
    0   20          1          0
    1   40          0          1
    """

    _rules: ClassVar[dict[str, rules.Rule]] = Transformer._rules | {
        "drop": rules.one_of("first", "if_binary") | rules.NONE,
        "handle_unknown": rules.one_of("ignore", "error"),
        "sparse_output": _DENSE,
    }
    drop: str | None
    handle_unknown: str

    def __init__(
        self,
        *,
        drop: str | None = None,
        handle_unknown: str = "ignore",
        sparse_output: bool = False,
        categorical_features: Any = None,
        passthrough: Any = None,
    ) -> None:
        self._set_arguments(locals())

    def _transforms_use(self, use: Use) -> bool:
        return use == "categorical"

    def _fit(self, data: Dataset) -> None:
        sizes = {column.name: len(column.levels or ()) for column in self._changed}
        if sum(sizes.values()) > _MAX_ONE_HOT_COLUMNS:
            widest = max(sizes, key=sizes.__getitem__)
            raise DmlxError(
                f"OneHotEncoder makes at most {_MAX_ONE_HOT_COLUMNS:,} columns, and {widest!r} alone has "
                f"{sizes[widest]:,} levels. Put it in passthrough: dmlx's models take categories as they are."
            )

    def _check_state(self) -> None:
        super()._check_state()
        if any(column.levels is None for column in self._changed):
            raise ValueError("a column that it encodes has no categories")

    @property
    def categories_(self) -> list[np.ndarray]:
        """The sorted levels of each encoded column."""
        check_is_fitted(self)
        return [np.array(column.level_values(), object) for column in self._changed]

    def _kept_levels(self, column: Column) -> range:
        n_levels = len(column.levels or ())
        drops_first = self.drop == "first" or (self.drop == "if_binary" and n_levels == 2)
        return range(int(drops_first), n_levels)

    def _suffixes(self, column: Column) -> list[str]:
        return [f"={level}" for level in column.level_values()[self._kept_levels(column).start :]]

    def _output_types(self, column: Column, stored_as: pa.DataType) -> list[pa.DataType]:
        return [pa.int8()] * len(self._kept_levels(column))

    def _transform_column(self, position: int, rows: pa.Table) -> list[Any]:
        column = self.columns_[position]
        codes = column.codes(rows)
        if self.handle_unknown == "error":
            unseen = column.identities(rows).filter(codes < 0).drop_null()
            if len(unseen):
                raise DmlxError(f"Column {column.name!r} holds {unseen[0].as_py()!r}, which the encoder has not seen.")
        levels = self._kept_levels(column)
        lines = np.zeros((len(levels), len(codes)), np.int8)
        marked = np.flatnonzero(codes >= levels.start)
        lines[codes[marked] - levels.start, marked] = 1
        return list(lines)


@fill_transformer_docstring
class SimpleImputer(Transformer):
    """Fill the missing values of every feature.

    Parameters
    ----------
    strategy : {"mean", "median", "most_frequent", "constant"}, default "mean"
        The weighted statistic that fills a column. Under the first three, a categorical column takes its commonest
        level. The median is exact, and costs a few more passes.
    fill_value : float or str, optional
        The value for ``strategy="constant"``. A number fills the numeric columns, and a text the text columns. The
        others take 0 or "missing", as does a column with no values.
    add_indicator : bool, default False
        Add a column ``NAME is missing`` for each feature that had missing values. It costs one more pass.
    missing_values : NaN or None, default None
        NaN and null always both mean missing. The parameter exists so that code for scikit-learn can pass it.
    $categorical_features
    $passthrough

    Attributes
    ----------
    statistics_ : ndarray of shape (n_features,)
        The value that fills each feature.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"age": [20, None, 40], "city": ["Oslo", "Oslo", None]})
    >>> dmlx.SimpleImputer().fit_transform(rows)
        age  city
    0  20.0  Oslo
    1  30.0  Oslo
    2  40.0  Oslo
    """

    _rules: ClassVar[dict[str, rules.Rule]] = Transformer._rules | {
        "strategy": rules.one_of("mean", "median", "most_frequent", "constant"),
        "fill_value": _FILL | rules.NONE,
        "add_indicator": rules.BOOLEAN,
        "missing_values": _NAN | rules.NONE,
    }
    strategy: str
    fill_value: float | str | None
    add_indicator: bool
    fills_: list[str | bytes | float | Decimal]  # for each column, as `Column.categories` spells its values
    flagged_: list[str]  # the columns that get an indicator
    indicators_last_: bool  # In format 1, each indicator follows its own column.

    def __init__(
        self,
        *,
        strategy: str = "mean",
        fill_value: float | str | None = None,
        add_indicator: bool = False,
        missing_values: float | None = None,
        categorical_features: Any = None,
        passthrough: Any = None,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter. No data is needed."""
        super().check_params()
        if self.fill_value is not None and self.strategy != "constant":
            raise ParameterError("fill_value needs strategy='constant'.", "fill_value")

    def _transforms_use(self, use: Use) -> bool:
        return True

    def _fit(self, data: Dataset) -> None:
        fills = self._constants(data) if self.strategy == "constant" else self._statistics(data)
        self.columns_ = [column if column.levels is None else replace(column, levels=None) for column in self.columns_]
        self.fills_ = [fills.get(column.name, "missing" if column.holds == "text" else 0) for column in self.columns_]
        self.flagged_ = _columns_with_missing(data) if self.add_indicator else []
        self.indicators_last_ = True

    def _upgrade_state(self, format_version: int) -> None:
        self.indicators_last_ = False

    def _check_state(self) -> None:
        super()._check_state()
        is_text = [column.holds == "text" for column in self.columns_]
        has_text_fill = [isinstance(fill, str | bytes) for fill in self.fills_]
        if has_text_fill != is_text or not set(self.flagged_).issubset(self.input_columns):
            raise ValueError("its fill values do not match its columns")

    def _constants(self, data: Dataset) -> dict[str, Any]:
        if self.fill_value is None:
            return {}
        holds = "text" if isinstance(self.fill_value, str) else "numbers"
        names = [column.name for column in data.columns if column.holds == holds]
        if not names:
            raise ParameterError(f"fill_value is {self.fill_value!r}, but no feature holds {holds}.", "fill_value")
        return dict.fromkeys(names, self.fill_value)

    def _statistics(self, data: Dataset) -> dict[str, Any]:
        """Return each column's fill, as `Column.categories` spells it. A column with no values has no entry."""
        ordered = [feature for feature in data.features if feature.moments.weight]
        categorical = [feature for feature in data.features if feature.levels and len(feature.levels.values)]
        fills: dict[str, Any] = {}
        if self.strategy == "most_frequent" and ordered:
            uses: dict[str, Use] = {feature.column.name: "categorical" for feature in ordered}
            as_categories = profile(data.table, uses, data.roles.weight).columns
            for feature, counts in zip(ordered, as_categories, strict=True):
                level = _commonest(counts)
                # The level is the shortest spelling of a float32, but an ordered column keeps its binary values.
                is_float32 = data.table.schema.field(feature.column.name).type == pa.float32()
                fills[feature.column.name] = float(np.float32(level)) if is_float32 else level
        elif self.strategy == "median":
            middles = middle_values(data.table, [feature.column for feature in ordered], data.roles.weight)
            fills = {name: _halfway(*pair.tolist()) for name, pair in middles.items()}
        else:
            means = fit_encoding(ordered, standardize=False).centres.tolist()
            fills = {
                feature.column.name: _from_number(feature.column, mean)
                for feature, mean in zip(ordered, means, strict=True)
            }
        return fills | {feature.column.name: _commonest(feature) for feature in categorical}

    @property
    def statistics_(self) -> np.ndarray:
        """The value that fills each feature."""
        check_is_fitted(self)
        pairs = zip(self.columns_, self.fills_, strict=True)
        values = [
            fill if column.wide else _fill_as(fill, column, _filled_type(column, pa.null())).as_py()
            for column, fill in pairs
        ]
        return np.array(values, np.float64 if all(isinstance(value, float) for value in values) else object)

    def _suffixes(self, column: Column) -> list[str]:
        return ["", _INDICATOR] if column.name in self.flagged_ else [""]

    def _layout(self, names: Sequence[str]) -> list[tuple[int, str]]:
        """As in scikit-learn, the indicators come after all the other columns."""
        layout = super()._layout(names)
        return sorted(layout, key=lambda entry: entry[1] == _INDICATOR) if self.indicators_last_ else layout

    def _output_types(self, column: Column, stored_as: pa.DataType) -> list[pa.DataType]:
        return [self._output_type(column, stored_as), pa.bool_()][: len(self._suffixes(column))]

    def _output_type(self, column: Column, stored_as: pa.DataType) -> pa.DataType:
        """Return the filled column's type.

        A `Column.wide` column has numbers that float64 and int64 would merge, so it keeps its type if the fill fits.
        """
        if not (column.wide and column.holds == "numbers"):
            return _filled_type(column, stored_as)
        is_exact = pa.types.is_integer(stored_as) or pa.types.is_decimal(stored_as)
        fill = self.fills_[self.columns_.index(column)]
        options = [stored_as, pa.decimal256(76, getattr(stored_as, "scale", 0))] if is_exact else []
        return next((kind for kind in options if _fill_as(fill, column, kind).is_valid), pa.float64())

    def _only_scales_or_fills(self, index: int, column: Column) -> bool:
        return column.name not in self.flagged_

    def _number_map(self, indices: np.ndarray) -> NumberMap:
        ones = np.ones(len(indices))
        fills = np.array([self.fills_[index] for index in indices.tolist()], np.float64)
        return NumberMap(-0.0 * ones, ones, fills)  # as in `categories`, -0.0 becomes 0.0

    def _transform_column(self, position: int, rows: pa.Table) -> list[Any]:
        column = self.columns_[position]
        kind = self._output_type(column, rows[column.name].type)
        if column.wide or pa.types.is_binary(kind):
            values = column.identities(rows).cast(kind, safe=False)
        else:
            values = column.categories(rows)
        filled = values.fill_null(_fill_as(self.fills_[position], column, values.type)).cast(kind)
        return [filled, values.is_null()][: len(self._suffixes(column))]

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows for the fitted step."""
        frame = pd.DataFrame({"column": self.input_columns, "filled with": self.statistics_})
        return [Listing("Imputed values", frame.head(_MAX_LISTED))]


def _halfway(lower: Any, upper: Any) -> Any:
    if lower == upper:
        return lower
    return (lower + upper) // 2 if isinstance(lower, int) else lower / 2 + upper / 2


def _from_number(column: Column, number: float) -> float | int:
    """Return the value for which `Column.numbers` gives `number`."""
    if column.holds != "numbers":
        return round(number * (1e9 if column.exact else 1e6))
    return min(round(number), -(MISSING_INTEGER + 1)) if column.exact else number


def _commonest(feature: ColumnProfile) -> Any:
    """Return the level with the most weight. Ties go to the smallest."""
    assert feature.levels
    return feature.levels.values[int(feature.levels.weight.argmax())].as_py()


def _fill_as(fill: Any, column: Column, kind: pa.DataType) -> pa.Scalar:
    """Return `fill` as a `kind`. That of a wide column is rounded to the type's digits, or null if out of range."""
    if not (column.wide and column.holds == "numbers"):
        return pa.scalar(fill).cast(kind, safe=False)
    if pa.types.is_floating(kind):
        return pa.scalar(float(fill), kind)
    scale = getattr(kind, "scale", 0)
    digits = round(Fraction(fill) * 10**scale)
    return exactly_as(array_of([Decimal(f"{digits}e{-scale}")]), kind)[0]


def _filled_type(column: Column, stored_as: pa.DataType) -> pa.DataType:
    unit = "ns" if column.exact else "us"
    return {
        "text": pa.binary() if column.wide or (column.by_identity and is_bytes(stored_as)) else pa.string(),
        "numbers": pa.int64() if column.exact else pa.float64(),
        "timestamps": pa.timestamp(unit, getattr(stored_as, "tz", None)),
        "durations": pa.duration(unit),
        "times of day": pa.time64(unit),
    }[column.holds]


def _columns_with_missing(data: Dataset) -> list[str]:
    partials = data.blocks().map(_count_missing, data.columns, data.roles)
    counts = engine.compute_one(partials.reduce("imputer-missing", engine.add))
    return [column.name for column, count in zip(data.columns, counts, strict=True) if count]


def _count_missing(block: Block, columns: list[Column], roles: Roles) -> np.ndarray:
    weights = roles.weights(block)
    rows = block.rows if weights is None else block.rows.filter(weights > 0)
    return np.array([column.identities(rows).null_count for column in columns])

"""Fitted generators, and how they turn the user's columns into a model's features when it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.plain_rows import MISSING_CODE, UNSEEN_CODE, PlainRows
from dmlx.data.records import stored
from dmlx.data.schemas import CATEGORICAL, with_mark
from dmlx.data.table import Table

Kind = Literal["ordered", "categorical", "text", "offset"]


class SourceValues(NamedTuple):
    """A generator's source columns, as two matrices in the order of `Generator.sources`."""

    numbers: np.ndarray  # (rows, ordered sources), as `Column.numbers` gives them
    codes: np.ndarray  # int32 (rows, categorical sources), negative for missing and unseen values


class Generator:
    """Computes some features from some of the user's columns. A subclass is a `stored` dataclass.

    A generator of a few dense features implements `values` alone, which serves Arrow rows and `PlainRows` alike. Any
    other one replaces `from_rows`, and sets `takes_plain_rows` to False.
    """

    sources: list[Column]
    names: list[str]  # of the features

    takes_plain_rows: ClassVar[bool] = True
    description: ClassVar[str]  # for messages, such as "calendar parts"

    @property
    def origins(self) -> list[tuple[str, ...]]:
        """The user's columns that each feature is made from."""
        return [tuple(column.name for column in self.sources)] * len(self.names)

    @property
    def fields(self) -> list[pa.Field]:
        """The features as a table's columns."""
        return [number_field(name) for name in self.names]

    def values(self, source: SourceValues) -> np.ndarray:
        """Return the features as float32 (rows, features), with NaN for missing."""
        raise NotImplementedError

    def is_sound(self) -> bool:
        """Return whether the fields, perhaps from a file, agree with each other."""
        raise NotImplementedError

    def read(self, rows: pa.Table) -> SourceValues:
        """Return the source columns of Arrow rows."""
        numbers = [column.numbers(rows) for column in self.sources if column.levels is None]
        codes = [column.codes(rows) for column in self.sources if column.levels is not None]
        return SourceValues(_side_by_side(numbers, len(rows), np.float64), _side_by_side(codes, len(rows), np.int32))

    def from_rows(self, rows: pa.Table) -> np.ndarray:
        """Return `values` for Arrow rows."""
        return self.values(self.read(rows))

    def add_to_rows(self, rows: pa.Table) -> pa.Table:
        """Return `rows` with the features as further columns."""
        for field, values in zip(self.fields, _features_of(rows, self), strict=True):
            rows = rows.append_column(field, values)
        return rows

    def add_to_table(self, table: Table) -> Table:
        """Return `table` with the features as further lazy columns."""
        needs = [column.name for column in self.sources]
        return table.derive(self.fields, _features_of, needs, engine.broadcast("features", self))


def number_field(name: str, *, is_category: bool = False) -> pa.Field:
    """Return the field of a generated feature. A categorical one must hold whole numbers."""
    field = pa.field(name, pa.float32())
    return with_mark(field, CATEGORICAL) if is_category else field


def arrow_columns(values: np.ndarray) -> list[pa.Array]:
    """Return the columns of a result of `Generator.values`."""
    return [pa.array(column) for column in np.ascontiguousarray(values.T, np.float32)]


def _features_of(rows: pa.Table, generator: Generator) -> list[pa.Array]:
    return arrow_columns(generator.from_rows(rows))


def _side_by_side(columns: list[np.ndarray], n_rows: int, dtype: type) -> np.ndarray:
    return np.array(columns, dtype).reshape(len(columns), n_rows).T


@stored
@dataclass(frozen=True)
class GeneratedFeatures:
    """A fitted model's generators, and the features that its trees or coefficients refer to."""

    generators: list[Generator]
    features: list[Column]  # the user's columns that the model reads directly, and then the generated ones
    kinds: list[Kind]  # how each of the user's columns is used

    def add_to_rows(self, rows: pa.Table) -> pa.Table:
        """Return `rows` with every generated feature."""
        for generator in self.generators:
            rows = generator.add_to_rows(rows)
        return rows

    def add_to_table(self, table: Table) -> Table:
        """Return `table` with every generated feature as a lazy column."""
        for generator in self.generators:
            table = generator.add_to_table(table)
        return table

    def origins(self, columns: Sequence[Column]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a feature, one of the user's `columns` that it is made from, and that column's share, as three arrays.

        A feature that is made from several columns is shared equally among them.
        """
        position_of = {column.name: position for position, column in enumerate(columns)}
        made = {
            name: origin
            for generator in self.generators
            for name, origin in zip(generator.names, generator.origins, strict=True)
        }
        origins = [made.get(feature.name, (feature.name,)) for feature in self.features]
        counts = np.array(list(map(len, origins)))
        positions = np.array([position_of[name] for origin in origins for name in origin])
        return np.repeat(np.arange(len(origins)), counts), positions, np.repeat(1 / counts, counts)

    def is_sound(self, columns: Sequence[Column]) -> bool:
        """Return whether every feature can be computed from the user's `columns`."""
        given = {column.name for column in columns}
        made = [name for generator in self.generators for name in generator.names]
        sources = {column.name for generator in self.generators for column in generator.sources}
        return (
            len(self.kinds) == len(columns)
            and len(given.union(made)) == len(given) + len(made)
            and given.issuperset(sources)
            and given.union(made).issuperset(feature.name for feature in self.features)
            and all(generator.is_sound() for generator in self.generators)
        )


class PlainGenerator:
    """Turns `PlainRows` of the user's columns into `PlainRows` of a model's features."""

    def __init__(self, columns: Sequence[Column], generated: GeneratedFeatures) -> None:
        self._generators = generated.generators
        by_name = {column.name: column for column in columns}
        sources = [column for generator in self._generators for column in generator.sources]
        self.is_usable = all(generator.takes_plain_rows for generator in self._generators) and all(
            by_name[column.name] == column for column in sources
        )
        if not self.is_usable:
            return
        # The generated values follow the user's numbers in one matrix, and the generated codes the user's codes.
        made = [name for generator in self._generators for name in generator.names]
        ordered = [column.name for column in columns if column.levels is None]
        number_of = {name: position for position, name in enumerate([*ordered, *made])}
        made_categories = [
            feature for feature in generated.features if feature.levels is not None and feature.name not in by_name
        ]
        categorical = [column.name for column in (*columns, *made_categories) if column.levels is not None]
        code_of = {name: position for position, name in enumerate(categorical)}

        def positions(selected: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
            numbers = [number_of[column.name] for column in selected if column.levels is None]
            codes = [code_of[column.name] for column in selected if column.levels is not None]
            return np.array(numbers, np.intp), np.array(codes, np.intp)

        self._sources = [positions(generator.sources) for generator in self._generators]
        self._features = positions(generated.features)
        self._made_levels = [(number_of[column.name], np.asarray(column.levels)) for column in made_categories]

    def __call__(self, rows: PlainRows) -> PlainRows:
        made = [
            generator.values(SourceValues(rows.numbers.take(numbers, axis=1), rows.codes.take(codes, axis=1)))
            for generator, (numbers, codes) in zip(self._generators, self._sources, strict=True)
        ]
        all_numbers = np.concatenate([rows.numbers, *made], axis=1)
        made_codes = [_codes_of(all_numbers[:, position], levels) for position, levels in self._made_levels]
        all_codes = np.column_stack([rows.codes, *made_codes]) if made_codes else rows.codes
        numbers, codes = self._features
        return PlainRows(all_numbers.take(numbers, axis=1), all_codes.take(codes, axis=1))


def _codes_of(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    places = levels.searchsorted(values).astype(np.int32)
    places[np.append(levels, np.nan)[places] != values] = UNSEEN_CODE
    places[np.isnan(values)] = MISSING_CODE
    return places

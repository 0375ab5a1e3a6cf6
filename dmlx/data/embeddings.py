"""Lists of numbers of one length. Models see the list ``e`` as the columns ``e[0]``, ``e[1]``, ..., in its place."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.matrix_source import special_fields
from dmlx.data.schemas import check_unique, check_width, is_number_list
from dmlx.data.sources import columns_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError

_ELEMENT = re.compile(r"(.+)\[(0|[1-9][0-9]{0,5})\]", re.DOTALL)
_LISTS_SAMPLED = 1000


class _Expanded(Table):
    """A table that remembers its lists' lengths, so that a model fitted on shorter lists can refuse it."""

    lengths: dict[str, int]


def element_names(name: str, length: int) -> list[str]:
    """Return the names of the columns that the list column `name` expands to."""
    return [f"{name}[{position}]" for position in range(length)]


def embeddings_among(names: Iterable[str]) -> dict[str, int | None]:
    """Return the length of each list that has elements among `names`, or None for one with gaps."""
    positions = defaultdict[str, set[int]](set)
    for match in filter(None, (_ELEMENT.fullmatch(name) for name in names if name[-1:] == "]")):
        positions[match[1]].add(int(match[2]))
    return {name: len(present) if max(present) < len(present) else None for name, present in positions.items()}


def with_embeddings(columns: Sequence[str], available: Sequence[str]) -> list[str]:
    """Return `columns` with each embedding in place of its elements."""
    present = set(available)
    names = [name if name in present else next(iter(embeddings_among([name])), name) for name in columns]
    return list(dict.fromkeys(names))


def expand_embeddings(table: Table, keep: Sequence[str | None] = ()) -> Table:
    """Return `table` with each embedding that is not in `keep` replaced by its elements. Other lists stay."""
    names = tuple(
        field.name for field in special_fields(table) if is_number_list(field.type) and field.name not in keep
    )
    return table.memo.keep(("embeddings", names), lambda: _expand(table, names)) if names else table


def _expand(table: Table, names: Sequence[str]) -> Table:
    lengths = {name: length for name in names if (length := _length_of(table, name))}
    check_width(len(table.schema) + sum(lengths.values()) - len(lengths), "the table with its lists' elements")
    wide = _with_elements(table, lengths)
    expanded = _Expanded(wide.plan, wide.schema, wide._row_memo)
    expanded.lengths = lengths
    return expanded


def with_elements_for(table: Table, needed: Sequence[str], keep: Sequence[str]) -> Table:
    """Return `table` with the lists expanded that a model's `needed` columns come from. Lists in `keep` also stay."""
    lengths = {}
    present = set(table.columns)
    for name, fitted in embeddings_among(needed).items():
        if isinstance(table, _Expanded) and name in table.lengths:
            _check_length(table, name, table.lengths[name], fitted)
        elif name in present and f"{name}[0]" not in present and is_number_list(table.schema.field(name).type):
            kind = table.schema.field(name).type
            length = getattr(kind, "list_size", None) or fitted or _length_of(table, name) or 0
            _check_length(table, name, length, fitted)
            lengths[name] = length
    return _with_elements(table, lengths, keep) if lengths else table


def _check_length(table: Table, name: str, length: int, fitted: int | None) -> None:
    if fitted not in (None, length):
        raise _wrong_length(f"{name!r}{table.place_of(name)}", length, fitted)


def _wrong_length(column: str, actual: int, expected: int | None) -> DmlxError:
    return DmlxError(f"Column {column} holds a list of {actual:,} numbers, but the model takes lists of {expected:,}.")


def _length_of(table: Table, name: str) -> int | None:
    """Return the length of the column's first lists, or None if they differ. The others are checked when read."""
    kind = table.schema.field(name).type
    if pa.types.is_fixed_size_list(kind):
        return kind.list_size
    first = table.keep_rows(_is_present, [name]).select(name).first_rows(_LISTS_SAMPLED)
    lengths = pc.list_value_length(first[name]).unique().to_pylist()
    return lengths[0] if len(lengths) == 1 else None


def _is_present(rows: pa.Table) -> pa.ChunkedArray:
    return rows.column(0).is_valid()


def _with_elements(table: Table, lengths: dict[str, int], keep: Sequence[str] = ()) -> Table:
    columns = []
    for name in table.columns:
        if name in keep or name not in lengths:
            columns.append(name)
        columns += element_names(name, lengths.get(name, 0))
    check_unique(columns, "the table with its lists' elements")
    for name, length in lengths.items():
        kind = table.schema.field(name).type.value_type
        fields = [(element, kind) for element in element_names(name, length)]
        table = table.derive(fields, _elements, [name], length, f"{name!r}{table.place_of()}")
    return table.select(columns)


def _elements(rows: pa.Table, length: int, column: str) -> list[pa.Array]:
    """Return a column for each element. A missing list is missing in every element."""
    lists = rows.column(0).combine_chunks()
    for actual in pc.list_value_length(lists).unique().to_pylist():
        if actual not in (None, length):
            raise _wrong_length(column, actual, length)
    values = lists.flatten()  # without the missing lists
    if not (lists.null_count or values.null_count or pa.types.is_decimal(values.type)):
        matrix = values.to_numpy(zero_copy_only=False).reshape(-1, length)
        return [pa.array(element) for element in columns_of(matrix)]
    is_missing = lists.is_null().to_numpy(zero_copy_only=False)
    firsts = (np.cumsum(~is_missing) - 1) * length
    return [values.take(pa.array(firsts + position, mask=is_missing)) for position in range(length)]

"""The users or items that a caller names: one id, a sequence of ids, or a table."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.formats import with_types
from dmlx.data.inputs import as_table, has_column_names, one_column
from dmlx.data.plan import Block
from dmlx.data.schemas import conform, plain_type
from dmlx.data.table import Table
from dmlx.errors import ParameterError
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.lists import (
    ListRequest,
)


def list_request(given: Any, known: Ids, column: str, role: str) -> tuple[ListRequest, Table | None]:
    """Return the "user" or "item" ids that the caller has `given`, or all known ones, and their table if any."""
    table = with_types(as_table(given), {column: known.values.type}) if _is_table(given) else None
    given = given if table is None else table
    ids = known.values if given is None else _as_ids(given, column, role, known.values.type)
    return ListRequest(ids, known.codes(Block(0, pa.table({role: ids})), role, role)), table


def allowed_items(given: Any, known: Ids, column: str) -> np.ndarray:
    """Return a mask of the `given` items among the `known` ones."""
    request, _ = list_request(given, known, column, "item")
    if len(request.ids) and (request.codes == UNKNOWN).all():
        raise ParameterError(f"The model knows none of the items, such as {request.ids[0].as_py()!r}.", "items")
    return np.isin(np.arange(len(known)), request.codes)


def _is_table(given: Any) -> bool:
    """A string or a sequence is taken for ids, never for paths."""
    if isinstance(given, str | list | tuple) or getattr(given, "ndim", 2) != 2:
        return False
    return not isinstance(given, pa.ChunkedArray) and not hasattr(type(given), "to_frame") and has_column_names(given)


def _as_ids(given: Any, column: str, role: str, id_type: pa.DataType) -> pa.Array:
    """Convert one id, a sequence of ids, or a table. A table gives its distinct ids, in order of first appearance."""
    if isinstance(given, Table):
        by_partition = engine.compute(given.blocks([column]).per_partition("recommend-ids", _distinct_ids, column))
        return pa.chunked_array(by_partition).unique()
    if not hasattr(given, "__len__") or isinstance(given, str | bytes):
        given = [given]
    values = one_column(sorted(given) if isinstance(given, set) else given, f"{role}s")
    if not len(values):
        return pa.array([], id_type)
    schema = pa.schema([(role, plain_type(values.type))])
    return conform(pa.table({role: values}), schema, f"the {role}s")[role].combine_chunks()


def _distinct_ids(blocks: Iterable[Block], column: str) -> pa.Array:
    return pa.chunked_array([block.rows[column].unique() for block in blocks]).unique()

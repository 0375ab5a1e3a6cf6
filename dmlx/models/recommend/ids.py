"""User and item ids of any type, and their codes. An id's code is its position among the sorted ids of the fit."""

import re
import uuid
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import holds
from dmlx.data.identity import codes_in, distinct_values, exactly_as, from_ipc, is_bytes, to_ipc
from dmlx.data.plan import Block
from dmlx.data.records import stored
from dmlx.data.roles import labels_of
from dmlx.errors import DmlxError

UNKNOWN = -1
_MAX_LOOKUP_SLOTS_PER_ID = 16
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


@stored
@dataclass(frozen=True)
class Ids:
    """The sorted, distinct ids of a model's users or of its items."""

    stream: np.ndarray  # uint8: one sorted column in Arrow's IPC format, which keeps any type as it is

    @classmethod
    def of(cls, values: pa.Array) -> "Ids":
        return cls(to_ipc(values))

    @cached_property
    def values(self) -> pa.Array:
        return from_ipc(self.stream)

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ids, (self.stream,)

    def __sizeof__(self) -> int:
        return self.stream.nbytes

    def is_sound(self) -> bool:
        """Return whether the ids, perhaps from a file, are of a type that ids can have, and rise strictly."""
        ids = self.values
        is_complete = len(ids) > 0 and not ids.null_count and holds(ids.type) is not None
        return is_complete and pc.all(pc.less(ids[:-1], ids[1:]), min_count=0).as_py()

    def codes(self, block: Block, name: str, role: str) -> np.ndarray:
        """Return the column `name` as int32 codes, with UNKNOWN for new ids. A missing id is an error."""
        given = id_column(block, name, role)
        id_type = self.values.type
        if not len(given):
            return np.empty(0, np.int32)
        if holds(given.type) != holds(id_type):
            raise DmlxError(f"The {role} ids were {id_type} when the model was fitted, but {name!r} is {given.type}.")
        if pa.types.is_signed_integer(given.type) and self._lookup is not None:
            # An id below the first wraps round to a large number, and so to the last slot too.
            offsets = (given.to_numpy().astype(np.int64, copy=False) - self.values[0].as_py()).view(np.uint64)
            return self._lookup[np.minimum(offsets, len(self._lookup) - 1).view(np.int64)]
        distinct, rows = distinct_values(given)
        if id_type == pa.binary(16) and pa.types.is_string(distinct.type):
            distinct = _uuids_as_bytes(distinct)
        elif is_bytes(distinct.type) and pa.types.is_string(id_type) and re.match(_UUID, self.values[0].as_py()):
            distinct = _uuids_as_text(distinct)
        if pa.types.is_floating(id_type):
            return codes_in(distinct, self.values)[rows]
        converted = exactly_as(distinct, id_type)
        codes = np.full(len(distinct), UNKNOWN, np.int32)
        codes[np.asarray(converted.is_valid())] = self._index.get_indexer(_as_index(converted.drop_null()))
        return codes[rows]

    @cached_property
    def _lookup(self) -> np.ndarray | None:
        """For dense integer ids, the code of each integer from the first id to the last, followed by one UNKNOWN."""
        if not pa.types.is_signed_integer(self.values.type):
            return None
        ids = self.values.to_numpy().astype(np.int64)
        span = int(ids[-1]) - int(ids[0])
        if span > _MAX_LOOKUP_SLOTS_PER_ID * len(ids):
            return None
        lookup = np.full(span + 2, UNKNOWN, np.int32)
        lookup[ids - ids[0]] = np.arange(len(ids))
        return lookup

    @cached_property
    def _index(self) -> pd.Index:
        index = _as_index(self.values)
        index.get_indexer(index[:1])  # builds the hash table, which threads must not do at once
        return index


def id_column(block: Block, name: str, role: str) -> pa.ChunkedArray:
    """Return the column `name`, after checking that it holds ids and that none is missing."""
    ids = labels_of(block, name, role)
    if holds(ids.type) is None:
        raise DmlxError(f"The {role} column {name!r} is {ids.type}. Ids are numbers, text, bytes, UUIDs or times.")
    return ids


class IdCounts(NamedTuple):
    """Distinct ids, in no fixed order, and how often each occurs."""

    ids: pa.Array
    counts: np.ndarray


def count_ids(ids: pa.ChunkedArray | pa.Array, weights: np.ndarray | None = None) -> IdCounts:
    """Count each distinct id, or sum its `weights`."""
    encoded = (ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids).dictionary_encode()
    return IdCounts(encoded.dictionary, np.bincount(encoded.indices.to_numpy(), weights, len(encoded.dictionary)))


def merge_id_counts(earlier: IdCounts, later: IdCounts) -> IdCounts:
    """Return the counts of two ranges of rows together."""
    return count_ids(pa.concat_arrays([earlier.ids, later.ids]), np.concatenate([earlier.counts, later.counts]))


def sort_id_counts(counted: IdCounts) -> tuple[Ids, np.ndarray]:
    """Return the sorted ids, and their counts in that order."""
    order = pc.sort_indices(counted.ids).to_numpy()
    return Ids.of(counted.ids.take(order)), counted.counts[order]


def _uuids_as_bytes(texts: pa.Array) -> pa.Array:
    """Convert the UUIDs among `texts`. Tables give them as text, but a model may know them by their 16 bytes."""
    is_uuid = pc.match_substring_regex(texts, _UUID).to_pylist()
    pairs = zip(texts.to_pylist(), is_uuid, strict=True)
    return pa.array([uuid.UUID(text).bytes if matches else text.encode() for text, matches in pairs], pa.binary())


def _uuids_as_text(values: pa.Array) -> pa.Array:
    spelled = [str(uuid.UUID(bytes=value)).encode() if len(value) == 16 else value for value in values.to_pylist()]
    return pa.array(spelled, pa.binary())


def _as_index(ids: pa.Array) -> pd.Index:
    if holds(ids.type) not in ("numbers", "text"):
        ids = ids.view(pa.int64() if ids.type.bit_width == 64 else pa.int32())
    values = ids.to_numpy(zero_copy_only=False)
    return pd.Index(values, dtype=object if values.dtype == object else None)

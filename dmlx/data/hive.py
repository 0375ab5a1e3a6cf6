"""Columns that are stored in folder names, as in ``year=2020/month=7/``."""

from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

_NULL = "__HIVE_DEFAULT_PARTITION__"


def hive_texts(relative_paths: Sequence[str]) -> dict[str, pa.Array]:
    """Each key's value in each file, as text."""
    keys = [keys_in(path) for path in relative_paths]
    names = dict.fromkeys(name for found in keys for name in found)
    return {name: pa.array([found.get(name) for found in keys], pa.string()) for name in names}


def keys_in(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def narrowest(texts: pa.Array) -> pa.Array:
    """The narrowest type that loses nothing: ``007`` and ``7`` are different keys, so they stay text."""
    for kind in (pa.int64(), pa.float64(), pa.date32(), pa.bool_()):
        try:
            values = texts.cast(kind)
        except pa.ArrowInvalid:
            continue
        spelt = pc.replace_substring_regex(texts, r"\.0$", "") if kind == pa.float64() else pc.utf8_lower(texts)
        if values.cast(pa.string()).equals(spelt) and len(values.unique()) == len(texts.unique()):
            return values
    return texts

"""The sample tables that ship with dmlx, known as ``sample:NAME``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from dmlx.data.files import DataFile
from dmlx.data.generated import generate_ratings
from dmlx.data.listing import find_files
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.sources import MemorySource, Source
from dmlx.errors import unknown

SAMPLE_PREFIX = "sample:"
_FOLDER = Path(__file__).parent / "sample_files"


class _PackagedFile(DataFile):
    """A worker finds this file in its own installation, wherever that is."""

    is_copied = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _packaged_file, (self.relative,)


def _packaged_file(relative: str) -> _PackagedFile:
    return _PackagedFile(LocalFileSystem(), (_FOLDER / relative).as_posix(), relative)


def _flights() -> Source:
    return ParquetSource([_packaged_file(f"flights/{file.relative}") for file in find_files(_FOLDER / "flights", None)])


def _ratings() -> Source:
    return MemorySource(generate_ratings(n_users=3000, n_items=1500, n_ratings=200_000, seed=0))


_SAMPLES: dict[str, Callable[[], Source]] = {"flights": _flights, "ratings": _ratings}


def sample_source(name: str) -> Source:
    if name not in _SAMPLES:
        raise unknown("sample", name, _SAMPLES)
    return _SAMPLES[name]()

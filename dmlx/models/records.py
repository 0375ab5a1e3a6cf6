"""The small value types that a model file may hold. A file can name only these and the public estimators."""

from typing import TypeVar

from dmlx.data.columns import Column

T = TypeVar("T", bound=type)

RECORDS: dict[str, type] = {"Column": Column}


def stored(record: T) -> T:
    """Let a NamedTuple or dataclass be part of a model's state. Its name and fields become part of the file format."""
    RECORDS[record.__name__] = record
    return record

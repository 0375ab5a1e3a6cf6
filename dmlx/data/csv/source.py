"""CSV files as a source: the Parquet file that they were converted to, under their own names."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import pyarrow as pa

from dmlx.data.csv.options import Options, has_given_type
from dmlx.data.csv.store import FOLDER_VARIABLE, converted
from dmlx.data.files import DataFile
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.pieces import value_sizes
from dmlx.data.sources import MemorySource, Stream
from dmlx.engine import tuning
from dmlx.errors import DmlxError, RunError


class CsvSource(ParquetSource):
    """The rows of CSV files. A small table travels with the tasks, so its workers need no shared storage."""

    def __init__(self, files: Sequence[DataFile], options: Options) -> None:
        self.files = list(files)
        self._options = options
        self._conversion = converted(files, options, self.place_of(None))
        super().__init__([self._conversion.file])
        self.files = list(files)
        self.provenance = {"format": "csv", "empty_rows": self._conversion.n_empty_rows}
        self._is_small = self.n_rows * sum(value_sizes(self.schema, self.value_bytes)) <= tuning.max_sent_csv_bytes

    def warn_of_empty_rows(self) -> None:
        """Say how many rows were left out, since results no longer line up with the file's lines."""
        if n_rows := self._conversion.n_empty_rows:
            rows = "1 row that has" if n_rows == 1 else f"{n_rows:,} rows that have"
            warnings.warn(f"Left out {rows} no value at all in {self.place_of(None)}.", stacklevel=4)

    def has_given_type(self, column: str) -> bool:
        """Return whether the user's options say what `column` holds."""
        return has_given_type(self._options, column)

    def with_types(self, types: Mapping[str, str]) -> "CsvSource":
        """Return the same rows with DuckDB's `types` for some columns, unless the user's options give theirs."""
        if all(map(self.has_given_type, types)):
            return self
        given = self._options.get("types", {})
        options = dict(sorted((self._options | {"types": {**types, **given}}).items()))
        source = self._memo.keep(repr(options), lambda: CsvSource(self.files, options))
        if source._conversion.contents != self._conversion.contents:
            raise RunError(f"{self.place_of(None)} has changed since the table was opened. Open the table again.")
        return source

    def fingerprint(self) -> str:
        """Return a digest of the files' content and the options."""
        return self._conversion.fingerprint

    def place_of(self, column: str | None) -> str:
        return super().place_of(None)

    def probe(self) -> Callable[[], None]:
        return partial(_check_conversion, None if self._is_small else super().probe())

    def decoded_once(  # type: ignore[override]
        self, schema: pa.Schema, ranges_of_tasks: Callable[[], list[range]]
    ) -> AbstractContextManager[None]:
        return nullcontext() if self._is_small else super().decoded_once(schema, ranges_of_tasks)

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        return self._in_memory.stream(start, stop, schema) if self._is_small else super().stream(start, stop, schema)

    @cached_property
    def _in_memory(self) -> MemorySource:
        read, arguments = self._read(0, self.n_rows, self.schema, is_kept=True)
        return MemorySource(pa.concat_tables([self.schema.empty_table(), *read(*arguments)]).combine_chunks())


def _check_conversion(probe: Callable[[], None] | None) -> None:
    try:
        if probe is not None:
            probe()
    except DmlxError as error:
        raise RunError(
            f"{error} It is the CSV as Parquet: set {FOLDER_VARIABLE} to a shared folder or URL, or use dmlx convert."
        ) from None

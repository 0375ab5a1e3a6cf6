"""Converting CSV files to one Parquet file, in this process, with one call of DuckDB's reader.

Each file is first copied as UTF-8 text to a private folder, which is all that DuckDB may touch. So any file system,
compression and encoding that Python knows can be read. The rows spill to that folder if they outgrow the memory.
"""

import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import duckdb
import psutil
from fsspec.core import OpenFile, get_compression

from dmlx.data.csv.checks import MisreadError, checked_columns
from dmlx.data.csv.options import Options, has_given_type
from dmlx.data.csv.reader import Reader, ReadRows
from dmlx.data.files import DataFile, storage_errors
from dmlx.data.parquet.hive import keys_in
from dmlx.data.sql_syntax import SETTINGS, sql_name
from dmlx.errors import DmlxError

# Left to itself, the reader would take the types from a sample, guess the order of day and month, pass over leading
# rows of another width, take rows that start with # for comments, and turn "no" and "F" into false.
_DEFAULTS: Options = {
    "sample_size": -1,
    "files_to_sniff": -1,
    "auto_type_candidates": ["BIGINT", "HUGEINT", "BIGNUM", "DOUBLE", "TIME", "DATE", "TIMESTAMP", "TIMESTAMPTZ"],
    "skip": 0,
    "comment": "",
    "quote": '"',
    "strict_mode": True,
    "dateformat": "%Y-%m-%d",
    "timestampformat": "%Y-%m-%d %H:%M:%S",  # other ISO 8601 times are read too
}
_OPTIONS_OF_THE_COPY = ("encoding", "compression")
_LONG_INTEGERS = ("HUGEINT", "UHUGEINT", "BIGNUM")  # Parquet would store these ids as rounded floats


def convert(files: Sequence[DataFile], options: Options, name: str, target: Path) -> int:
    """Write the rows of `files` to `target`, and return how many empty rows were left out.

    The folder of `target` must be private, and is left with scratch files. `name` stands for the files in messages.
    """
    folder = target.parent
    copies = [_copy_as_text(file, options, folder / str(number)) for number, file in enumerate(files)]
    arguments = _DEFAULTS | {"escape": options.get("quote", '"'), "union_by_name": len(files) > 1}
    arguments |= {"hive_partitioning": any(keys_in(file.relative) for file in files)}
    arguments |= {key: value for key, value in options.items() if key not in _OPTIONS_OF_THE_COPY}
    with _connect(folder) as connection:
        reader = Reader(connection, copies, arguments)
        try:
            rows = ReadRows(reader)
            return _write(rows, checked_columns(reader, rows, options), _casts(reader, rows, options), target)
        except (duckdb.Error, MisreadError) as error:
            raise DmlxError(f"Cannot read {name} as CSV. {_cause(error, reader, files)}") from None


def _copy_as_text(file: DataFile, options: Options, folder: Path) -> Path:
    """Copy a file as UTF-8 with one kind of line end, under the same ``key=value`` folders."""
    keys = [f"{quote(key, '')}={quote(text or 'NULL', '')}" for key, text in keys_in(file.relative).items()]
    copy = folder.joinpath(*keys, "rows.csv")
    copy.parent.mkdir(parents=True)
    encoding = options.get("encoding", "utf-8")
    try:
        compression = options.get("compression", "infer")
        compression = None if compression == "none" else get_compression(file.relative, compression)
        with (
            storage_errors("read", file, file.filesystem),
            OpenFile(file.filesystem, file.path, "rt", compression, encoding) as text,
            copy.open("w", encoding="utf-8", newline="") as target,
        ):
            start = text.read(2)
            if "\0" in start:  # UTF-16 without a byte-order mark is also valid UTF-8
                raise UnicodeError
            target.write(start.removeprefix("\ufeff"))  # DuckDB misreads a quoted name after the mark
            shutil.copyfileobj(text, target)
    except UnicodeError:
        raise DmlxError(
            f"{file} is not {encoding} text. Name its encoding with a CSV option: encoding=cp1252 for a file from a "
            "Western European or American Windows, or encoding=utf-16 for a spreadsheet's Unicode text."
        ) from None
    except DmlxError:
        raise
    except (EOFError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise DmlxError(f"Cannot decompress {file}: {error}") from None
    if not copy.stat().st_size:
        raise DmlxError(f"{file} is empty: it has not even a header.")
    return copy


def _connect(folder: Path) -> duckdb.DuckDBPyConnection:
    resources: dict[str, Any] = {
        "threads": min(8, psutil.cpu_count() or 1),
        "memory_limit": f"{max(2**29, psutil.virtual_memory().available // 2)}B",
        "temp_directory": str(folder / "spill"),
    }
    connection = duckdb.connect(config=SETTINGS | resources)
    connection.execute("SET allowed_directories = ?", [[str(folder)]])
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET enable_external_access = false")
    return connection


def _casts(reader: Reader, rows: ReadRows, options: Options) -> dict[str, str]:
    """Return the types that the reader's options cannot ask for. It gives other ISO 8601 spellings a time zone."""
    inferred = {name: kind for name, kind in rows.types.items() if not has_given_type(options, name)}
    texts = [name for name, kind in inferred.items() if kind == "VARCHAR"]
    booleans = rows.where("bool_and(strlen({0}) <= 5 AND lower({0}) IN ('true', 'false'))", texts)
    times = [name for name, kind in inferred.items() if kind == "TIMESTAMP WITH TIME ZONE"]
    zoned = reader.matching(times, r":[\d.]+ *[-+A-Za-z]")
    local = [name for name in times if name not in zoned]
    midnights = rows.where("bool_and({0} = {0}::DATE)", local)
    dates = set(midnights) - set(reader.matching(midnights, ":"))
    casts = {name: "VARCHAR" for name, kind in rows.types.items() if kind in _LONG_INTEGERS}
    casts |= {name: "DATE" if name in dates else "TIMESTAMP" for name in local}
    return casts | dict.fromkeys(booleans, "BOOLEAN")


def _write(rows: ReadRows, names: list[str], casts: dict[str, str], target: Path) -> int:
    """Write the rows that have a value, and count the others. In a single column, a blank line is a missing value."""
    columns = ", ".join(
        f"CAST({sql_name(name)} AS {casts[name]}) AS {sql_name(name)}" if name in casts else sql_name(name)
        for name in names
    )
    has_value = " OR ".join(f"{sql_name(name)} IS NOT NULL" for name in names)
    query = f"COPY (SELECT {columns} FROM csv WHERE {has_value if names[1:] else 'true'}) TO ? (FORMAT parquet)"
    ((n_written,),) = rows.connection.execute(query, [str(target)]).fetchall()
    ((n_read,),) = rows.connection.execute("SELECT count(*) FROM csv").fetchall()
    return n_read - n_written


def _cause(error: Exception, reader: Reader, files: Sequence[DataFile]) -> str:
    """Return what is wrong, and the option that would help. DuckDB's own advice includes leaving out rows."""
    if isinstance(error, MisreadError) and not error.is_about_layout:
        return str(error)
    if not isinstance(error, duckdb.BinderException | duckdb.OutOfMemoryException):
        for file, file_reader in zip(files, reader.each_file(), strict=True):
            if fault := file_reader.layout_fault():
                return fault if len(files) == 1 else f"In {file}: {fault}"
    if isinstance(error, MisreadError):
        return str(error)
    message = re.split(r"\n\n|\nThe search space|\nPossible", str(error))[0].split(" Error: ", 1)[-1]
    for file, copy in zip(files, reader.paths, strict=True):
        message = message.replace(str(copy), str(file))
    message = ". ".join(line[:150].rstrip(".") for line in message.splitlines())
    if isinstance(error, duckdb.ConversionException):
        return (
            f"{message}. Say how such values are written, with the CSV option nullstr, decimal_separator, thousands, "
            "dateformat or timestampformat."
        )
    if isinstance(error, duckdb.InvalidInputException):
        return f"{message}. Check the CSV options delim, quote, escape, skip and max_line_size."
    return f"{message}."

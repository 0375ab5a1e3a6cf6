"""DuckDB's CSV reader: its call, its rows, and its own account of a file that it cannot read."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from dmlx.data.csv.options import Options
from dmlx.data.sql_syntax import sql_name

_HEAD_ROWS = 2048
_AS_TEXT: Options = {"all_varchar": True, "types": None, "sample_size": _HEAD_ROWS, "union_by_name": None}


class Reader(NamedTuple):
    """The reader with its arguments, for some files."""

    connection: duckdb.DuckDBPyConnection
    paths: Sequence[Path]
    arguments: Options

    def query(self, sql: str, *values: Any, **changes: Any) -> list[tuple[Any, ...]]:
        """Run `sql`, whose first {} stands for the reader's arguments, with `changes`. None leaves an argument out.

        Only known options' names become SQL. Their values are bound, and then `values`.
        """
        arguments = {key: value for key, value in (self.arguments | changes).items() if value is not None}
        placeholders = "?" + "".join(f", {key} = ?" for key in arguments)
        sql = sql.replace("{}", placeholders, 1)
        paths = list(map(str, self.paths)) if self.paths[1:] else str(self.paths[0])
        return self.connection.execute(sql, [paths, *arguments.values(), *values]).fetchall()

    def each_file(self) -> list["Reader"]:
        """Return a reader for each of the files."""
        return [self._replace(paths=[path]) for path in self.paths]

    def delimiter(self) -> str:
        """Return the delimiter that DuckDB finds in a single file."""
        return self.query("SELECT Delimiter FROM sniff_csv({})", **_AS_TEXT)[0][0]

    def first_text(self, names: Sequence[str], pattern: str, is_match: bool = True) -> tuple[Any, ...] | None:
        """Return the column and the text of the first field in `names` that matches `pattern`, or that does not."""
        fields = self.query(
            "SELECT name, text FROM read_csv({}) UNPIVOT (text FOR name IN (COLUMNS(*))) "
            "WHERE list_contains(?, name) AND regexp_full_match(text, ?) = ? LIMIT 1",
            *(names, pattern, is_match),
            **_AS_TEXT,
        )
        return fields[0] if fields else None

    def matching(self, names: Sequence[str], pattern: str) -> list[str]:
        """Return those of the columns `names` in which some field's text has `pattern`."""
        if not names:
            return []
        conditions = ", ".join(f"bool_or(regexp_matches({sql_name(name)}, '{pattern}'))" for name in names)
        (matches,) = self.query("FROM read_csv({}) SELECT " + conditions, **(_AS_TEXT | {"union_by_name": True}))
        return list(compress(names, matches))

    def layout_fault(self) -> str | None:
        """Describe the title or the faulty line that DuckDB would pass over in a single file, if it were allowed to."""
        with suppress(duckdb.Error):
            sql = "SELECT SkipRows, HasHeader FROM sniff_csv({})"
            ((n_above, has_header),) = self.query(sql, skip=None, sample_size=_HEAD_ROWS, union_by_name=None)
            if has_header and n_above > self.arguments["skip"]:
                return f"The header seems to be line {n_above + 1}. If so, give the CSV option skip={n_above}."
        with suppress(duckdb.Error):
            self.query("SELECT count(COLUMNS(*)) FROM read_csv({})", store_rejects=True, rejects_limit=1, **_AS_TEXT)
            for line, cause in self.connection.execute("SELECT line, error_message FROM reject_errors").fetchall():
                return (
                    f"In line {line:,}: {cause.rstrip('.')}. Correct that line, or give a CSV option: skip for lines "
                    "above the header, delim, quote or escape for another way of writing fields, or null_padding=true "
                    "to fill short lines with missing values."
                )
        return None


class ReadRows:
    """The files' rows, as the table ``csv``. A question about all its columns is one query, since they may be many."""

    def __init__(self, reader: Reader) -> None:
        reader.query("CREATE TEMPORARY TABLE csv AS FROM read_csv({})")
        self.connection = reader.connection
        self.types: dict[str, str] = {row[0]: row[1] for row in self.connection.execute("DESCRIBE csv").fetchall()}

    def where(self, condition: str, names: Sequence[str], in_head: bool = False) -> list[str]:
        """Return those of `names` that meet an aggregate `condition`, in which the column stands as {0}."""
        if not names:
            return []
        conditions = ", ".join(condition.format(sql_name(name)) for name in names)
        rows = f"(FROM csv LIMIT {_HEAD_ROWS})" if in_head else "csv"
        return list(compress(names, self.connection.execute(f"SELECT {conditions} FROM {rows}").fetchall()[0]))

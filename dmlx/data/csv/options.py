"""The options of a CSV file, which have DuckDB's names."""

from collections.abc import Mapping
from typing import Any

from dmlx.errors import DmlxError, unknown

Options = dict[str, Any]

# The others of DuckDB's options add columns, write tables or only tune its speed.
_NAMES = (
    *("delim", "quote", "escape", "comment", "skip", "header", "names", "normalize_names", "encoding", "compression"),
    *("types", "columns", "all_varchar", "auto_type_candidates", "nullstr", "allow_quoted_nulls", "force_not_null"),
    *("decimal_separator", "thousands", "dateformat", "timestampformat"),
    *("null_padding", "strict_mode", "ignore_errors", "max_line_size"),
)
_TEXT_OPTIONS = ("delim", "quote", "escape", "comment", "decimal_separator", "thousands", "encoding", "compression")
_PYTHON_TYPES = {"str": "VARCHAR", "int": "BIGINT", "float": "DOUBLE", "float64": "DOUBLE"}
# DuckDB's and pandas' other names for the same options.
_ALIASES = {
    **dict.fromkeys(("sep", "delimiter", "separator"), "delim"),
    **dict.fromkeys(("dtype", "dtypes", "column_types"), "types"),
    "column_names": "names",
    "date_format": "dateformat",
    "decimal": "decimal_separator",
    "escapechar": "escape",
    "na_values": "nullstr",
    "quotechar": "quote",
    "skiprows": "skip",
    "timestamp_format": "timestampformat",
}


def has_given_type(options: Options, column: str) -> bool:
    """Return whether `options` settle a column's type, so that it does not follow from the values."""
    types = options.get("types", {})
    return not isinstance(types, dict) or column in types or "columns" in options or bool(options.get("all_varchar"))


def checked_options(given: Mapping[str, Any]) -> Options:
    """Return the options under their main names, in one order. An unknown name or encoding is an error."""
    options: Options = {}
    for alias, value in given.items():
        name = _ALIASES.get(alias, alias)
        if name not in _NAMES:
            raise unknown("CSV option", alias, _NAMES)
        if name in options:
            raise DmlxError(f"The CSV option {name} is given twice, once as {alias}.")
        options[name] = list(value) if isinstance(value, tuple) else value
    if not isinstance(options.get("header", True), bool):  # in pandas, 0 means that there is a header
        raise DmlxError(f"The CSV option header must be true or false, not {options['header']!r}.")
    options = {name: value for name, value in options.items() if value is not None}
    if "skip" in options:
        if not str(options["skip"]).isdecimal():
            raise DmlxError(f"The CSV option skip must be a number of lines, not {options['skip']!r}.")
        options["skip"] = int(options["skip"])
    for name in _TEXT_OPTIONS:
        if not isinstance(options.get(name, ""), str):
            raise DmlxError(f"The CSV option {name} must be text, not {options[name]!r}.")
    if isinstance(options.get("types"), dict):
        options["types"] = {str(name): _type_name(kind) for name, kind in options["types"].items()}
    if options.get("thousands") == ".":
        options.setdefault("decimal_separator", ",")
    if "nullstr" in options:  # an empty field stays missing
        marks = options["nullstr"] if isinstance(options["nullstr"], list) else [options["nullstr"]]
        options["nullstr"] = sorted({"", *map(str, marks)})
    try:
        "".encode(options.get("encoding", "utf-8"))
    except (LookupError, ValueError):
        raise DmlxError(f"Unknown encoding {options['encoding']!r}. Usual ones are cp1252 and utf-16.") from None
    return dict(sorted(options.items()))


def _type_name(kind: object) -> str:
    """Return DuckDB's name for a type that may be given as in pandas. DuckDB's own ``float`` has only 32 bits."""
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    return _PYTHON_TYPES.get(name, name)

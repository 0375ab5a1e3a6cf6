"""Errors that users can act on. The CLI prints these as one message, without a traceback."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

_MOST_NAMES_LISTED = 25

# A password may hold slashes, as AWS's do, but ``host:8000/a@b`` has none. In Azure's URLs, a container precedes the @.
_USER = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!:|\d+/)[^\s@]*@)?(?:[^\s/]*@(?![\w-]+\.(?:dfs|blob)\.))?")
_QUERY = re.compile(r"""(://[^\s?]*(?: [^\s?]+){0,8}?)\?[\w.%-]+=[^\s'"]*?(?=[:,.)]?(?:[\s'"]|$))""")
_SECRET_NAME = re.compile(r"(?:^|_)key(?:_id)?$|secret|token|passw|credential|authorization|connection_string", re.I)
_STORAGE_VARIABLE = re.compile(r"(?:AWS|AZURE|FSSPEC)_(?!.*_(?:FILE|URI|PATH)$)")
_SHORTEST_SECRET = 8  # a shorter one could be any word


class DmlxError(ValueError):
    """Bad input or a refused request. The message names the cause, and holds no credentials."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


class RunError(DmlxError):
    """The cluster, the source files or the run folder failed, whatever was being fitted."""


class MissingPathError(DmlxError, FileNotFoundError):
    """A path leads nowhere."""


class OutputExistsError(DmlxError, FileExistsError):
    """Writing would replace something that nobody asked to replace."""


class ParameterError(DmlxError):
    """One parameter has a bad value. `parameter` lets a pipeline file point at its line."""

    def __init__(self, message: str, parameter: str = "") -> None:
        super().__init__(message)
        self.parameter = parameter


class UnseenCategoryWarning(UserWarning):
    """Rows were scored that hold categories which the model did not see when it was fitted."""


def without_credentials(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """`text` less each URL's user, password and query, and with the secrets of the environment and options masked."""
    environment = {name: value for name, value in os.environ.items() if _STORAGE_VARIABLE.match(name)}
    if "://" in text:
        text = _QUERY.sub(r"\1", _USER.sub("", text))
    for secret in sorted({*_secrets(environment), *_secrets(storage_options or {})}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(str(name)):
            yield value


def suggestion(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists the choices."""
    choices = list(valid)
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    listed = ", ".join(map(repr, choices[:_MOST_NAMES_LISTED]))
    return f"Choose from: {listed}{', ...' if len(choices) > _MOST_NAMES_LISTED else '.'}"


def unknown(what: str, name: object, valid: Iterable[str]) -> DmlxError:
    """The error for a name that is not among `valid`."""
    return DmlxError(f"Unknown {what} {name!r}. {suggestion(name, valid)}")

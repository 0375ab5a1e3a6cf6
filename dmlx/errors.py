"""Errors that users can act on. The CLI prints these as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_NAMES_LISTED = 25


class DmlxError(ValueError):
    """Bad input or a refused request. The message names the cause."""


class MissingPathError(DmlxError, FileNotFoundError):
    """A path leads nowhere."""


class OutputExistsError(DmlxError, FileExistsError):
    """Writing would replace something that nobody asked to replace."""


class ParameterError(DmlxError):
    """One parameter has a bad value. `parameter` lets a pipeline file point at its line."""

    def __init__(self, message: str, parameter: str = "") -> None:
        super().__init__(message)
        self.parameter = parameter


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

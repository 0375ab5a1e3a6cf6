"""Rules for parameter values, which can say in words what they accept."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from dmlx.errors import ParameterError


@dataclass(frozen=True)
class Rule:
    """A test of one value. Combine rules with ``|``. All JSON values that pass it fit one of its JSON `schemas`."""

    words: str
    accepts: Callable[[Any], bool]
    schemas: tuple[dict[str, Any], ...] = field(default=({},), compare=False)

    def __or__(self, other: "Rule") -> "Rule":
        words = f"{self.words} or {other.words}"
        schemas = self.schemas + other.schemas
        return Rule(words, lambda value: self.accepts(value) or other.accepts(value), schemas)

    def check(self, name: str, value: object) -> None:
        """Raise a `ParameterError` about the parameter `name` unless the rule accepts `value`."""
        if not self.accepts(value):
            raise ParameterError(f"{name} must be {self.words}, not {value!r}.", name)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # an integer beyond every float
        return False


def _between(kind: str, low: float, high: float, strict: bool = False) -> tuple[dict[str, Any]]:
    keys = ("exclusiveMinimum", "exclusiveMaximum") if strict else ("minimum", "maximum")
    return ({"type": kind} | {key: end for key, end in zip(keys, (low, high), strict=True) if math.isfinite(end)},)


def whole(low: int, high: float = math.inf) -> Rule:
    """Return the rule for a whole number in [low, high]."""
    words = f"a whole number of at least {low}" if high == math.inf else f"a whole number from {low} to {high:,}"
    return Rule(words, lambda value: _is(value, Integral) and low <= value <= high, _between("integer", low, high))


def number(low: float, high: float = math.inf, *, strict: bool = False) -> Rule:
    """Return the rule for a finite number in [low, high], or with `strict` in (low, high)."""
    if high == math.inf:
        words = f"a number {'above' if strict else 'of at least'} {low}"
    else:
        words = f"a number strictly between {low} and {high}" if strict else f"a number from {low} to {high}"

    def accepts(value: Any) -> bool:
        is_finite = _is(value, Real) and _is_finite(value)
        return is_finite and (low < value < high if strict else low <= value <= high)

    return Rule(words, accepts, _between("number", low, high, strict))


def one_of(*choices: str) -> Rule:
    """Return the rule for one of some texts."""
    words = " or ".join(map(repr, choices))
    return Rule(words, lambda value: isinstance(value, str) and value in choices, ({"enum": list(choices)},))


def _is_column_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | np.ndarray)
    return is_list and all(isinstance(column, str) or _is(column, Integral) for column in value)


def _is_weight_map(value: Any) -> bool:
    return isinstance(value, dict) and all(map(number(0).accepts, value.values()))


NONE = Rule("None", lambda value: value is None, ({"type": "null"},))
BOOLEAN = Rule("true or false", lambda value: isinstance(value, bool | np.bool_), ({"type": "boolean"},))
FRACTION = Rule(
    "a fraction in (0, 1]",
    lambda value: isinstance(value, float | np.floating) and bool(0 < value <= 1),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1},),
)
SEED = whole(0, 2**63 - 1) | NONE  # None means 0, so that every fit can be repeated
N_JOBS = whole(1) | Rule("a negative whole number", lambda value: _is(value, Integral) and value < 0) | NONE
COLUMNS = Rule("a list of column names or positions", _is_column_list, ({"type": "array"},)) | NONE
_WEIGHTS = Rule("a mapping from class to a weight of at least 0", _is_weight_map, ({"type": "object"},))
CLASS_WEIGHT = one_of("balanced") | _WEIGHTS | NONE

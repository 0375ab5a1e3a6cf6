"""Lengths of time that users write as text, such as "7 days"."""

import re
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from dmlx.errors import ParameterError
from dmlx.rules import Rule

# pandas would also take "7" as nanoseconds, "1,5 days" as 15 days and "P1M" as a minute. It knows weeks only as "W".
_NUMBERS_WITH_UNITS = re.compile(r"(\s*\d+(\.\d+)?\s*[a-z]+)+\s*", re.IGNORECASE)
_WEEKS = re.compile(r"(?<![a-z])(weeks?|w)(?![a-z])")
_DAYS = re.compile(r"(?<![a-z])d(?![a-z])")
_MINUTE_OR_MONTH = re.compile(r"(?<![a-z])m(?![a-z])")


def _parsed(value: Any) -> pd.Timedelta | None:
    """Return the length of time that `value` stands for, or None if it stands for none or for a negative one."""
    if isinstance(value, str) and _NUMBERS_WITH_UNITS.fullmatch(value) and not _MINUTE_OR_MONTH.search(value.lower()):
        value = _DAYS.sub("D", _WEEKS.sub("W", value.lower()))
    elif not isinstance(value, timedelta | np.timedelta64):
        return None
    try:
        duration = pd.Timedelta(value)
    except (ValueError, OverflowError):
        return None
    return duration if duration >= pd.Timedelta(0) else None


DURATION = Rule(
    'a duration in weeks or shorter units, such as "7 days" or "90 min"',
    lambda value: _parsed(value) is not None,
    ({"type": "string"},),
)


def parse_duration(value: Any, name: str) -> pd.Timedelta:
    """Return the parameter `name`, which is a text or a timedelta, as a length of time of at least 0.

    A day is 24 hours. Months and years have no fixed length, and are refused.
    """
    if (duration := _parsed(value)) is None:
        raise ParameterError(f"{name} must be {DURATION.words}, not {value!r}.", name)
    return duration

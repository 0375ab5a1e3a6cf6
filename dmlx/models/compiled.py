"""What a fitted model derives from its state in order to predict quickly.

A compiled form is kept beside its model, and not in it, so it is never saved, pickled or copied. It remembers the
attributes that it was made from, and is made again when one of them has been replaced or, for a list, edited.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_FORMS: WeakKeyDictionary[Any, dict[Callable[..., Any], tuple[list[Any], Any]]] = WeakKeyDictionary()


def compiled(model: Any, make: Callable[..., T], *sources: Any) -> T:
    """Return ``make(*sources)``, which is kept for as long as `model` lives and its `sources` stay the same.

    Arrays among the sources must never be written to. The result must not refer to `model`.
    """
    forms = _FORMS.get(model)
    if forms is None:
        forms = _FORMS[model] = {}
    if (entry := forms.get(make)) is None or not _are_same(entry[0], list(sources)):
        snapshot = [list(source) if type(source) is list else source for source in sources]
        entry = forms[make] = (snapshot, make(*snapshot))
    return entry[1]


def _are_same(earlier: list[Any], now: list[Any]) -> bool:
    """Lists compare their items by identity first, so this takes a few nanoseconds for each unchanged item."""
    try:
        return earlier == now
    except ValueError:  # an array has been replaced, and arrays have no single truth value
        return False

"""The colours of charts. Any two of them differ clearly, also with each of the three kinds of colour blindness."""

from dataclasses import replace
from typing import TypeVar

from dmlx.plots.specs import Coloured, Lines

T = TypeVar("T")

COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#882255", "#56b4e9", "#222222"),
    *("#9988ff", "#776600", "#99bb66", "#550066", "#ccaabb", "#004411"),
)
NEUTRAL = -1  # the position of a grey that no model has
DASHES = ("-", "--", ":", "-.")


def colour_at(position: int) -> str:
    return "#7d8896" if position == NEUTRAL else COLOURS[position % len(COLOURS)]


def in_colour(item: T, position: int) -> T:
    """Return a chart in one colour, unless it has its own, or has more named curves than dashes can tell apart."""
    if not isinstance(item, Coloured) or item.colours:
        return item
    if isinstance(item, Lines) and sum(not name.startswith("fold ") for name in item.curves) > len(DASHES):
        return item
    return replace(item, colours={"": position})

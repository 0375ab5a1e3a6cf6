"""Picking the rows with the smallest keys, in one pass.

With keys of Exp(1) / chance, that is a draw without replacement in proportion to `chance`, and needs no total first.
"""

from typing import NamedTuple

import numpy as np

from dmlx.models.cluster.assignment import Rows
from dmlx.sampling.streams import uniforms


class Picked(NamedTuple):
    """At most `n` rows, by rising key. Of rows with equal keys, only one is kept."""

    n: int
    keys: np.ndarray
    rows: Rows


def pick(rows: Rows, keys: np.ndarray, n: int) -> Picked:
    """A row whose key is infinite is never picked."""
    lowest, places = np.unique(keys, return_index=True)
    places = places[:n][np.isfinite(lowest[:n])]
    return Picked(n, keys[places], rows.take(places))


def draw(rows: Rows, chances: np.ndarray | float, n: int, key: int) -> Picked:
    if not len(rows.numbers):
        return Picked(n, np.empty(0), rows)
    first = int(rows.numbers[0])
    with np.errstate(divide="ignore", over="ignore"):
        keys = -np.log(uniforms(key, first, int(rows.numbers[-1]) + 1)[rows.numbers - first]) / chances
    places = np.argpartition(keys, min(n, len(keys)) - 1)[:n]
    return pick(rows.take(places), keys[places], n)


def merge_picked(earlier: Picked, later: Picked) -> Picked:
    rows = Rows(*map(np.concatenate, zip(earlier.rows, later.rows, strict=True)))
    return pick(rows, np.concatenate([earlier.keys, later.keys]), earlier.n)


def merge_each(earlier: list[Picked], later: list[Picked]) -> list[Picked]:
    return list(map(merge_picked, earlier, later))

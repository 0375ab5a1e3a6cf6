"""The k best of a stream of candidates, for compiled code."""

import numpy as np

from dmlx.jit import helper, unsigned

NOBODY = -1


def empty_shortlists(n_lists: int, length: int, limit: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
    """(float64 keys, int64 labels), a list a row. Only keys below `limit` can enter."""
    return np.full((n_lists, length), limit), np.full((n_lists, length), NOBODY)


@helper
def offer(keys: np.ndarray, labels: np.ndarray, key: float, label: int) -> None:
    """Keep one list sorted by key and then by label, whatever the order of the offers. The last entry drops out."""
    place = len(keys) - 1
    if _precedes(key, label, keys, labels, place):
        while place and _precedes(key, label, keys, labels, place - 1):
            keys[unsigned(place)], labels[unsigned(place)] = keys[unsigned(place - 1)], labels[unsigned(place - 1)]
            place -= 1
        keys[place], labels[place] = key, label


@helper
def _precedes(key: float, label: int, keys: np.ndarray, labels: np.ndarray, place: int) -> bool:
    return key < keys[unsigned(place)] or (key == keys[unsigned(place)] and label < labels[unsigned(place)])

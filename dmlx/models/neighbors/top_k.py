"""Lists of the k candidates with the lowest keys, for compiled code."""

import numpy as np

from dmlx.jit import helper, unsigned

NO_LABEL = -1  # pads a list that has fewer than k entries


def empty_top_k(n_lists: int, k: int, limit: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 keys and int64 labels, both of shape (n_lists, k). Only keys below `limit` can enter."""
    return np.full((n_lists, k), limit), np.full((n_lists, k), NO_LABEL)


@helper
def insert_sorted(keys: np.ndarray, labels: np.ndarray, key: float, label: int) -> None:
    """Insert a candidate into one list, which is sorted by key and then by label. The last entry drops out."""
    position = len(keys) - 1
    if _precedes(key, label, keys, labels, position):
        while position and _precedes(key, label, keys, labels, position - 1):
            previous = unsigned(position - 1)
            keys[unsigned(position)], labels[unsigned(position)] = keys[previous], labels[previous]
            position -= 1
        keys[position] = key
        labels[position] = label


@helper
def _precedes(key: float, label: int, keys: np.ndarray, labels: np.ndarray, position: int) -> bool:
    other_key = keys[unsigned(position)]
    return key < other_key or (key == other_key and label < labels[unsigned(position)])

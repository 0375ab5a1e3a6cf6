"""The nodes of a tree that is still growing, and the splits that they keep.

Beside the nodes lies `sets`, the category sets in the frozen tree's format. Its entry 0 holds the number in use.
"""

import numpy as np

from dmlx.jit import helper, signed, subroutine
from dmlx.models.trees.histogram import NodeStats
from dmlx.models.trees.layout import MISSING_BIN, BinLayout
from dmlx.models.trees.splitting import NO_GAIN, SQUARED_ERROR, Histogram, Split
from dmlx.models.trees.tree import (
    CATEGORY_SET,
    MISSING_RIGHT,
    SET_HEADER,
    bit_set_words,
    is_member,
    is_past_cut,
    set_length,
)
from dmlx.sampling.streams import word_at

_LEFT, _RIGHT = 0, 1  # where a node's random stream has the keys of its children

NODE = np.dtype(
    [
        ("key", np.int64),
        ("gain", np.float64),
        ("weight", np.int64),
        ("start", np.uint32),  # its samples
        ("stop", np.uint32),
        ("left", np.uint32),  # 0 for a leaf; the right child is the next node
        ("depth", np.uint32),
        ("cut", np.uint32),  # for CATEGORY_SET, where the set starts
        ("feature", np.uint16),
        ("kind", np.uint16),
    ]
)
# Boosting takes sparse matrices of more than 65,535 columns.
WIDE_NODE = np.dtype([(name, np.uint32 if name == "feature" else NODE[name]) for name in NODE.names or ()], align=True)


@helper
def open_node(node: np.void, key: int, start: int, stop: int, depth: int) -> None:
    node["key"] = key
    node["start"] = start
    node["stop"] = stop
    node["depth"] = depth
    node["left"] = 0
    node["gain"] = NO_GAIN


@helper
def open_children(nodes: np.ndarray, index: int, left: int, middle: int) -> None:
    """Give a node the children `left` and `left + 1`, whose samples meet at `middle`."""
    node = nodes[index]
    node["left"] = left
    open_node(nodes[left], word_at(node["key"], _LEFT), node["start"], middle, node["depth"] + 1)
    open_node(nodes[left + 1], word_at(node["key"], _RIGHT), middle, node["stop"], node["depth"] + 1)


@helper
def keep_if_better(
    node: np.void,
    split: Split,
    feature: int,
    histogram: Histogram,
    totals: NodeStats,
    criterion: int,
    layout: BinLayout,
    sets: np.ndarray,
) -> None:
    """Give the node `split` if it gains more. A category set waits after those in use, until `finish_search`."""
    if split.gain > node["gain"]:
        node["gain"] = split.gain
        node["kind"] = split.kind
        node["cut"] = split.cut
        node["feature"] = feature
        if split.kind == CATEGORY_SET:
            node["cut"] = sets[0]
            _write_set(histogram, split, totals, criterion, layout.n_bins[feature], sets[sets[0] :])


@helper
def finish_search(node: np.void, layout: BinLayout, sets: np.ndarray) -> None:
    """End a node's search, and keep its category set if it has one."""
    if node["gain"] != NO_GAIN and node["kind"] == CATEGORY_SET:
        sets[0] += set_length(sets[node["cut"] + 1], layout.n_bins[node["feature"]])


@helper
def is_sent_right(bin_: int, kind: int, cut: int, sets: np.ndarray) -> bool:
    if kind == CATEGORY_SET:
        return is_member(sets, cut, bin_)
    return is_past_cut(bin_, cut, signed(kind == MISSING_RIGHT))


@subroutine
def _write_set(
    histogram: Histogram, split: Split, totals: NodeStats, criterion: int, n_bins: int, out: np.ndarray
) -> None:
    """Write a category set. Its members are the side without missing values or, if there are none, the lighter side."""
    occupied = histogram.occupied
    first_weight = 0
    missing_at = -1
    for position in range(len(occupied)):
        missing_at = position if occupied[position] == MISSING_BIN else missing_at
        for slot in range(0 if position >= split.cut else 1 if criterion == SQUARED_ERROR else totals.n_slots):
            first_weight += histogram.sums[occupied[position] * totals.n_slots + slot]
    first_is_default = missing_at < split.cut if missing_at >= 0 else 2 * first_weight >= totals.weight
    members = occupied[split.cut :] if first_is_default else occupied[: split.cut]
    write_members(members, n_bins, out)


@subroutine
def write_members(members: np.ndarray, n_bins: int, out: np.ndarray) -> None:
    """Write the category set of these bins, as a list or as a bit set."""
    payload = out[SET_HEADER:]
    if len(members) < bit_set_words(n_bins):
        out[1] = len(members)
        for n_sorted in range(len(members)):
            position = n_sorted
            while position and payload[position - 1] > members[n_sorted]:
                payload[position] = payload[position - 1]
                position -= 1
            payload[position] = members[n_sorted]
    else:
        out[1] = 0
        for word in range(bit_set_words(n_bins)):
            payload[word] = 0
        for position in range(len(members)):
            payload[members[position] >> 5] |= 1 << (members[position] & 31)

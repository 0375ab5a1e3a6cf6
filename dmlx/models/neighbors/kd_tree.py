"""A k-d tree over at most `LANES` ordered columns, for an exact search that skips most rows.

A node is split at the mean of the column in which a few of its rows vary most, and has the bounding box of its rows. A
query visits the nearer child first, and skips a box that is further away than its k-th row so far. Categorical columns
only add to a key, so the boxes bound it still. Rows are compared by `exact_key`, as in the brute-force search.
"""

from typing import Any, NamedTuple

import numpy as np

from dmlx.intrinsics import lowest_bit
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.neighbors.lanes import LANES, load, splat
from dmlx.models.neighbors.points import COSINE, MANHATTAN, Points, clear_list, copy_list, exact_key, insert, key_terms
from dmlx.models.neighbors.tiles import RawTerms, load_values, maximum, minimum, padded, prefetch_row, value_at
from dmlx.simd import add, multiply, not_above, reduce_sum, store_first, subtract

_MAX_LEAF_ROWS = 48
_SAMPLED_ROWS = 12  # that choose a node's split
_ROWS_PER_NODE = 4  # at the least, which bounds the memory of a lopsided tree
_START, _STOP, _LEFT, _COLUMN = range(4)  # the fields of a node. Its right child follows its left one.
_LEAF = -1  # in place of a column
_EQUAL_ROWS = -2  # the same, for a leaf whose rows all have the same numbers
_ROUNDING = 1 + 2.0**-30  # a box's key and a row's are summed in different orders
_PREFETCHED_ROWS = 24
_FREE_QUERIES = 32  # whose leaves a search may spend ahead


class KDTree(NamedTuple):
    """A tree, whose nodes are ranges of the reordered rows. A parent comes before its children."""

    nodes: np.ndarray  # int32 (nodes, 4)
    thresholds: np.ndarray  # float64 (nodes,): the highest value that goes left
    positions: np.ndarray  # int32 (rows,): where each row was before, rising within a leaf
    columns: np.ndarray  # float64 (ordered columns, rows)
    boxes: np.ndarray  # float64 (nodes, 2, ordered columns): the lowest and the highest values

    @classmethod
    def of(cls, rows: Points) -> "KDTree":
        n_rows = len(rows.active)
        width = len(rows.matrix.factors)
        nodes = np.empty((n_rows // _ROWS_PER_NODE + 1, 4), np.int32)
        thresholds = np.empty(len(nodes))
        positions = np.arange(n_rows, dtype=np.int32)
        scratch = (np.empty(len(nodes), np.int32), np.empty(n_rows, np.int32), np.empty((3, LANES)))
        n_nodes = _split_nodes(rows.matrix, nodes, thresholds, positions, *scratch)
        columns = np.empty((width, n_rows))
        tree = cls(
            nodes[:n_nodes].copy(), thresholds[:n_nodes].copy(), positions, columns, np.empty((n_nodes, 2, width))
        )
        _fill_boxes(rows.matrix, tree)
        return tree


def search_tree(
    queries: Points, rows: Points, tree: KDTree, metric: int, max_leaves: float, keys: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Fill `keys` and `positions`, both (queries, k), and return the queries that are left.

    The search gives up once it has visited more than `max_leaves` a query, as happens in many dimensions.
    """
    starts = np.empty(len(keys), np.int64)
    _find_leaves(queries.matrix, tree, starts)
    order = np.argsort(starts)  # queries that follow each other then need the same rows
    scratch = (np.empty((len(tree.nodes) + 1, 2)), np.empty((2, padded(keys.shape[1]))), np.empty(LANES))
    return order[_search_nodes(queries, order, rows, tree, metric, float(max_leaves), *scratch, keys, positions) :]


@kernel(writes=("nodes", "thresholds", "positions", "stack", "spare", "summary"))
def _split_nodes(
    matrix: RawTerms,
    nodes: np.ndarray,
    thresholds: np.ndarray,
    positions: np.ndarray,
    stack: np.ndarray,
    spare: np.ndarray,
    summary: np.ndarray,
) -> int:
    """Split the nodes depth first, which keeps their rows in the processor's cache, and return their number."""
    _set_leaf(nodes[0], 0, len(positions))
    n_nodes = 1
    stack[0] = 0
    n_waiting = 1
    while n_waiting and n_nodes + 2 <= len(nodes):
        n_waiting -= 1
        node = stack[n_waiting]
        start = nodes[node, _START]
        own = positions[start : nodes[node, _STOP]]
        if len(own) <= _MAX_LEAF_ROWS:
            continue
        column = _EQUAL_ROWS
        threshold = 0.0
        for step in (len(own) // _SAMPLED_ROWS, 1):  # all the rows are read only if the few are equal
            column, threshold = _choose_split(matrix, own, step, summary)
            if column != _EQUAL_ROWS:
                break
        nodes[node, _COLUMN] = column
        if column != _EQUAL_ROWS:
            n_left = _partition(matrix, own, column, threshold, spare)
            nodes[node, _LEFT] = n_nodes
            thresholds[node] = threshold
            _set_leaf(nodes[n_nodes], start, start + n_left)
            _set_leaf(nodes[n_nodes + 1], start + n_left, start + len(own))
            stack[n_waiting] = n_nodes + 1
            stack[n_waiting + 1] = n_nodes
            n_waiting += 2
            n_nodes += 2
    return n_nodes


@helper
def _set_leaf(node: np.ndarray, start: int, stop: int) -> None:
    node[_START] = start
    node[_STOP] = stop
    node[_COLUMN] = _LEAF


@helper
def _choose_split(matrix: RawTerms, positions: np.ndarray, step: int, summary: np.ndarray) -> tuple[int, float]:
    """Return a column and a threshold that leave some of every `step`-th row on each side, or `_EQUAL_ROWS`."""
    lows = highs = load_values(matrix, positions[0], 0)
    sums = splat(0.0)
    count = 0
    for i in range(0, len(positions), step):
        values = load_values(matrix, positions[unsigned(i)], 0)
        lows = minimum(values, lows)
        highs = maximum(values, highs)
        sums = add(sums, values)
        count += 1
    store_first(summary, 0, LANES, lows)
    store_first(summary, LANES, LANES, highs)
    store_first(summary, 2 * LANES, LANES, sums)
    best = _EQUAL_ROWS
    widest = -1.0
    for column in range(len(matrix.factors)):
        span = (summary[1, column] - summary[0, column]) * matrix.factors[column]
        if summary[0, column] < summary[1, column] and span > widest:
            best = column
            widest = span
    mean = summary[2, best] / count
    return best, mean if summary[0, best] <= mean < summary[1, best] else summary[0, best]


@helper
def _partition(matrix: RawTerms, positions: np.ndarray, column: int, threshold: float, spare: np.ndarray) -> int:
    """Move the rows that go left to the front, keeping the order on both sides, and return their number."""
    n_left = 0
    for i in range(len(positions)):
        row = positions[i]
        positions[unsigned(n_left)] = row
        spare[unsigned(i - n_left)] = row
        n_left += value_at(matrix, row, column) <= threshold
    right = positions[n_left:]
    for i in range(len(right)):
        right[i] = spare[i]
    return n_left


@kernel(writes=("tree",))
def _fill_boxes(matrix: RawTerms, tree: KDTree) -> None:
    """Fill `tree.columns` and `tree.boxes`."""
    width = len(tree.columns)
    last = len(tree.positions) - 1
    for i in range(last + 1):
        prefetch_row(matrix, tree.positions[unsigned(min(i + _PREFETCHED_ROWS, last))], width)
        for column in range(width):
            tree.columns[column, i] = value_at(matrix, tree.positions[i], column)
    for node in range(len(tree.nodes) - 1, -1, -1):
        left = tree.nodes[node, _LEFT]
        for column in range(width):
            if tree.nodes[node, _COLUMN] >= 0:
                low = min(tree.boxes[left, 0, column], tree.boxes[left + 1, 0, column])
                high = max(tree.boxes[left, 1, column], tree.boxes[left + 1, 1, column])
            else:
                low, high = _extremes(tree.columns[column, tree.nodes[node, _START] : tree.nodes[node, _STOP]])
            tree.boxes[node, 0, column] = low
            tree.boxes[node, 1, column] = high


@helper
def _extremes(values: np.ndarray) -> tuple[float, float]:
    low = high = values[0]
    for i in range(len(values)):
        low = values[i] if values[i] < low else low
        high = values[i] if values[i] > high else high
    return low, high


@kernel(writes=("starts",))
def _find_leaves(queries: RawTerms, tree: KDTree, starts: np.ndarray) -> None:
    """Give each query the first row of the leaf that it would belong to."""
    for query in range(len(starts)):
        node = unsigned(0)
        while tree.nodes[node, _COLUMN] >= 0:
            goes_right = value_at(queries, query, tree.nodes[node, _COLUMN]) > tree.thresholds[node]
            node = unsigned(tree.nodes[node, _LEFT] + goes_right)
        starts[query] = tree.nodes[node, _START]


@kernel(writes=("stack", "nearest", "leaf_keys", "keys", "positions"))
def _search_nodes(
    queries: Points,
    order: np.ndarray,
    rows: Points,
    tree: KDTree,
    metric: int,
    max_leaves: float,
    stack: np.ndarray,
    nearest: np.ndarray,
    leaf_keys: np.ndarray,
    keys: np.ndarray,
    positions: np.ndarray,
) -> int:
    """Search for the queries in `order`, and return how many are done. `stack` holds nodes, each with the key to its
    parent's threshold, which is a cheaper bound than its box.
    """
    k = keys.shape[1]
    factors = load(rows.matrix.factors, 0, len(tree.columns))
    n_leaves = 0
    for n_done in range(len(order)):
        if n_leaves > max_leaves * (n_done + _FREE_QUERIES):
            return n_done
        query = order[n_done]
        values = load_values(queries.matrix, query, 0)
        clear_list(nearest)
        stack[0, 0] = stack[0, 1] = 0
        n_waiting = 1
        while n_waiting:
            n_waiting -= 1
            node = unsigned(stack[unsigned(n_waiting), 0])
            split_key = stack[unsigned(n_waiting), 1]
            limit = nearest[0, unsigned(k - 1)] * _ROUNDING
            if split_key > limit or _box_key(tree.boxes[node], values, factors, metric) > limit:
                continue
            top = node
            while tree.nodes[node, _COLUMN] >= 0:
                column = tree.nodes[node, _COLUMN]
                offset = value_at(queries.matrix, query, column) - tree.thresholds[node]
                goes_right = offset > 0
                far_key = abs(offset * rows.matrix.factors[unsigned(column)])
                far_key *= 1.0 if metric == MANHATTAN else far_key
                stack[unsigned(n_waiting), 0] = tree.nodes[node, _LEFT] + 1 - goes_right
                stack[unsigned(n_waiting), 1] = far_key
                n_waiting += far_key <= limit
                node = unsigned(tree.nodes[node, _LEFT] + goes_right)
            if node == top or _box_key(tree.boxes[node], values, factors, metric) <= limit:
                n_leaves += _search_leaf(queries, query, rows, tree, tree.nodes[node], metric, k, nearest, leaf_keys)
        copy_list(nearest, keys[query], positions[query])
    return len(order)


@helper
def _box_key(box: np.ndarray, values: Any, factors: Any, metric: int) -> float:
    """Return the key from a query's `values` to the nearest point of a box."""
    width = box.shape[1]
    closest = minimum(maximum(values, load(box, 0, width)), load(box, width, width))
    return reduce_sum(key_terms(multiply(subtract(values, closest), factors), metric))


@helper
def _search_leaf(
    queries: Points,
    query: int,
    rows: Points,
    tree: KDTree,
    node: np.ndarray,
    metric: int,
    k: int,
    nearest: np.ndarray,
    leaf_keys: np.ndarray,
) -> int:
    """Insert a leaf's rows into a query's list, and return how many ordinary leaves that work amounts to."""
    is_whole_key = metric != COSINE and not rows.active.shape[1]
    start = signed(node[_START])
    stop = min(node[_STOP], start + k) if is_whole_key and node[_COLUMN] == _EQUAL_ROWS else node[_STOP]
    work = 1 + (stop - start) // (_MAX_LEAF_ROWS + 1)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        sums = splat(0.0)
        for column in range(len(tree.columns)):
            differences = subtract(value_at(queries.matrix, query, column), load(tree.columns[column], first, count))
            sums = add(sums, key_terms(multiply(differences, rows.matrix.factors[column]), metric))
        mask = not_above(sums, nearest[0, unsigned(k - 1)] * _ROUNDING) & ((1 << count) - 1)
        store_first(leaf_keys, 0, LANES, sums)
        while mask:
            lane = lowest_bit(mask)
            mask &= mask - 1
            position = signed(tree.positions[unsigned(first + lane)])
            key = leaf_keys[unsigned(lane)] if is_whole_key else exact_key(queries, query, rows, position, metric)
            insert(nearest, key, position)
            work += not is_whole_key
    return work

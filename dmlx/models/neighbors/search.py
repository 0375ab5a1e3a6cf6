"""The search for the exact nearest neighbours of some queries, among the training rows that one task sees.

Consecutive parts of those rows are joined into an `Index`, which searches by a k-d tree or by brute force. Both give
the same lists, ties included, so the choice between them only follows their costs.
"""

import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.encoding import Terms
from dmlx.jit import read_only
from dmlx.models.neighbors.brute_force import rough_training_rows, search_all_rows
from dmlx.models.neighbors.kd_tree import KDTree, search_tree
from dmlx.models.neighbors.lanes import LANES, TILE
from dmlx.models.neighbors.points import MetricSpace, Points
from dmlx.models.neighbors.rough_rows import RoughRows
from dmlx.models.neighbors.tiles import typical_row
from dmlx.models.neighbors.top_k import empty_top_k
from dmlx.models.parts import Part

_BUILD_NANOSECONDS = 40  # that a tree takes for each row
_FEW_COLUMNS = 6  # in which a tree pays even if the rows fill the space
_PROMISING_ROWS = 64  # times 2 to the number of columns, from which it does so in more
_MAX_WASTED_SHARE = 1 / 16
_OTHER_CELLS = 4  # what a row's number, target and weight count for, in the size of an index


class TrainingPart(NamedTuple):
    """One part of the training rows."""

    dense: np.ndarray  # see `MetricSpace.terms` and `in_narrowest_type`
    active: np.ndarray
    numbers: np.ndarray  # int64 (rows,), rising: where each row is in the training table
    targets: np.ndarray  # (rows,) class codes or values, or empty if there are none
    weights: np.ndarray  # float64 (rows,), or empty if there are none


class NeighborLists(NamedTuple):
    """Arrays of shape (queries, k), nearest first. Where there were fewer than k rows, the key is infinite."""

    keys: np.ndarray
    numbers: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Index:
    """Consecutive `TrainingPart`s, and what searches have derived from them so far. Threads may share it."""

    def __init__(self, parts: list[Part], space: MetricSpace) -> None:
        self._parts = parts
        self._space = space
        self._lock = threading.Lock()
        self._n_queries = 0
        self._joined: tuple[TrainingPart, Points] | None = None
        self._tree: KDTree | None = None
        self._rough: RoughRows | None = None
        self._max_neighbors = 0  # that `_rough` serves

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._parts, self._space)

    def __sizeof__(self) -> int:
        return sum(array.nbytes for part in self._parts for array in part)

    def search(self, terms: Terms, k: int) -> NeighborLists:
        """Return each query's `k` nearest rows."""
        training, rows = self._rows()
        n_rows, width = training.dense.shape
        metric = self._space.metric
        queries = self._space.points(terms, rows.matrix.centres)
        keys, positions = empty_top_k(len(terms.dense), k)
        left = np.arange(len(keys) if n_rows else 0)
        if len(left) and (tree := self._tree_for(rows, len(left), k)) is not None:
            max_leaves = brute_force_nanoseconds(n_rows, width, k) / _leaf_nanoseconds(width)
            left = search_tree(queries, rows, tree, metric, max_leaves * max(1, TILE / len(left)), keys, positions)
        if len(left):
            search_all_rows(queries, left, rows, self._rough_rows(rows, k), metric, keys, positions)
        by_row = training.numbers, training.targets, training.weights
        ones = np.broadcast_to(np.int64(1), positions.shape)
        return NeighborLists(keys, *(values.take(positions) if len(values) else ones for values in by_row))

    def _rows(self) -> tuple[TrainingPart, Points]:
        with self._lock:
            if self._joined is None:
                encoding = self._space.encoding
                for dense, active, numbers, *_ in self._parts:
                    n_rows = len(numbers)
                    if (dense.shape, active.shape) != (
                        (n_rows, len(encoding.ordered)),
                        (n_rows, len(encoding.categorical)),
                    ):
                        raise ValueError("The model's rows do not have the model's columns.")
                is_single = len(self._parts) == 1
                training = TrainingPart(
                    *(self._parts[0] if is_single else map(np.concatenate, zip(*self._parts, strict=True)))
                )
                points = self._space.points(Terms(training.dense, training.active), typical_row(training.dense))
                self._joined = (training, read_only(points))
            return self._joined

    def _tree_for(self, rows: Points, n_queries: int, k: int) -> KDTree | None:
        """Return the tree, once the queries so far would have paid for building it."""
        n_rows = len(rows.active)
        width = len(rows.matrix.factors)
        if not 0 < width <= LANES:
            return None
        # If the rows are too few for their columns, a tree helps only where those depend on each other. So building
        # one in vain must cost little beside the brute-force search.
        is_promising = width <= _FEW_COLUMNS or n_rows > _PROMISING_ROWS * 2**width
        cost = _BUILD_NANOSECONDS * n_rows / (1 if is_promising else _MAX_WASTED_SHARE)
        with self._lock:
            self._n_queries += max(n_queries, TILE)
            if self._tree is None and self._n_queries * brute_force_nanoseconds(n_rows, width, k) > cost:
                self._tree = read_only(KDTree.of(rows))
            return self._tree

    def _rough_rows(self, rows: Points, k: int) -> RoughRows:
        with self._lock:
            if self._rough is None or k > self._max_neighbors:
                self._rough = read_only(rough_training_rows(rows, self._space.metric, k))
                self._max_neighbors = k
            return self._rough


def brute_force_nanoseconds(n_rows: int, n_columns: int, k: int) -> float:
    """Return roughly how long a query takes by brute force: for scoring all the rows, and for noting the near ones."""
    return n_rows * (n_columns + 4) * 0.6 / TILE + 10 * k * math.log(2 + n_rows / k)


def _leaf_nanoseconds(n_columns: int) -> float:
    """Return roughly how long a query takes for each leaf of a tree that it visits, with the nodes on the way."""
    return 40 + 4 * n_columns


def index_cells(part: Part) -> int:
    """Return the size of a part, as the limits on an index count it."""
    dense, active, numbers, *_ = part
    return dense.size + active.size + _OTHER_CELLS * len(numbers)


def indexes_of(parts: Iterable[Part], space: MetricSpace) -> Iterator[Index]:
    """Yield the parts in indexes of a bounded size, so that a task never holds all of a long partition."""
    group: list[Part] = []
    n_cells = 0
    for part in parts:
        if group and n_cells + index_cells(part) > engine.tuning.max_index_cells:
            yield Index(group, space)
            group = []
            n_cells = 0
        group.append(part)
        n_cells += index_cells(part)
    yield Index(group, space)


def merge_neighbors(earlier: NeighborLists, later: NeighborLists) -> NeighborLists:
    """Return the nearest among the lists of two parts. The sort is stable, so ties go to the earlier rows."""
    both = [np.hstack(pair) for pair in zip(earlier, later, strict=True)]
    order = np.argsort(both[0], axis=1, kind="stable")[:, : earlier.keys.shape[1]]
    return NeighborLists(*(np.take_along_axis(values, order, axis=1) for values in both))

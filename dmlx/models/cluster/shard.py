"""Worker code: the passes of k-means over one shard, which is a list of pieces.

The shard's state holds each start's labels and gaps, with the centres that they belong to. A pass names the centres
that it needs, and the state is brought up to them from wherever it was. So the state only saves work.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dmlx.models.cluster.assignment import (
    NO_TOTALS,
    Assignment,
    Centres,
    ReassignScratch,
    cluster_totals,
    label_squares,
    reassign,
    without_padding,
    zero_totals,
)
from dmlx.models.cluster.rows import Piece


class _StartState(NamedTuple):
    centres: np.ndarray
    assignments: list[Assignment]  # one for each piece


State = dict[int, _StartState]  # by the start's number


class Request(NamedTuple):
    """Asks for the totals of a start's `centres` or, given `earlier` ones, for the rows that have changed cluster."""

    start: int
    centres: np.ndarray
    earlier: np.ndarray | None = None


def empty_state(pieces: list[Piece]) -> State:
    """Return the state of a new shard."""
    return {}


def totals_by_piece(pieces: list[Piece], state: State, requests: list[Request]) -> tuple[int, Iterable[tuple]]:
    """Return the first piece's number, and for each piece an array of totals for each request."""
    return pieces[0].number, zip(*(_answers(pieces, state, request) for request in requests), strict=True)


def labels_by_piece(pieces: list[Piece], state: State, start: int, centres: np.ndarray) -> tuple[int, Iterable[list]]:
    """Return the first piece's number, and each piece's labels in a list of their own."""
    return pieces[0].number, ([labels.copy()] for _, _, labels, _ in _assigned(pieces, state, start, centres))


def squares_by_piece(pieces: list[Piece], state: State, start: int, centres: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the squared distances of each piece's rows to their nearest centres."""
    for piece, prepared, labels, _ in _assigned(pieces, state, start, centres):
        yield label_squares(piece.rows, prepared, labels)


def _answers(pieces: list[Piece], state: State, request: Request) -> Iterator[np.ndarray]:
    start, centres, earlier = request
    if earlier is None:
        for piece, prepared, labels, _ in _assigned(pieces, state, start, centres):
            yield cluster_totals(piece.rows, prepared, labels)
        return
    if not _is_at(state, start, earlier):
        for _ in _assigned(pieces, state, start, earlier):
            pass
    for _, prepared, _, changes in _assigned(pieces, state, start, centres, with_changes=True):
        yield without_padding(changes, prepared)


def _is_at(state: State, start: int, centres: np.ndarray) -> bool:
    return start in state and (state[start].centres is centres or np.array_equal(state[start].centres, centres))


def _assigned(
    pieces: list[Piece], state: State, start: int, centres: np.ndarray, with_changes: bool = False
) -> Iterator[tuple[Piece, Centres, np.ndarray, np.ndarray]]:
    """Bring a start's state up to `centres`, and yield each piece with the centres, its labels and their changes."""
    is_current = not with_changes and _is_at(state, start, centres)
    old = state.pop(start, None)  # a pass that stops early must not leave a state that is half changed
    if old is None or old.centres.shape != centres.shape:
        old = _StartState(centres, [Assignment.unknown(piece.rows.n_rows) for piece in pieces])
    n_dense = pieces[0].rows.values.shape[1]
    prepared = Centres.of(centres, n_dense, pieces[0].rows.active.shape[1], old.centres)
    scratch = ReassignScratch.empty(max(piece.rows.n_rows for piece in pieces), n_dense, len(centres))
    for piece, assignment in zip(pieces, old.assignments, strict=True):
        changes = zero_totals(prepared) if with_changes else NO_TOTALS
        if not is_current:
            reassign(piece.rows, prepared, assignment, scratch, changes)
        yield piece, prepared, assignment.labels, changes
    state[start] = _StartState(centres, old.assignments)

"""Telling free text from categories and ids, by a sample of rows whose positions depend on the table's length alone.

Free text has several words, and its values seldom repeat. An id has one word, and the name of a category repeats.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.identity import family_of
from dmlx.data.pieces import joined
from dmlx.data.plan import Plan, read_rows
from dmlx.data.schemas import CATEGORICAL, has_mark, is_utf8
from dmlx.data.sources import window
from dmlx.data.tokens import UNSPACED

_N_WINDOWS = 3  # at the table's start, middle and end, since it may be sorted
_WINDOW_ROWS = 1024
MIN_TEXT_VALUES = 20
_MIN_WORDS = 2.5  # on average, which leaves out most names of people
_MIN_SINGLE_SHARE = 1 / 3  # of the sample, whose value occurs once in it; about as many new rows will be unseen
_LONG_WORDS = 20  # No category has so long a name, so many such values are text however they repeat.
_MIN_LONG_VALUES = 100
_MAX_EXAMINED = 256  # distinct values, and characters of each


def free_text_columns(plan: Plan, batch_offsets: Callable[[], np.ndarray], fields: Sequence[pa.Field]) -> list[str]:
    """Return the names of those `fields` that hold free text. `batch_offsets` is `Table.source_batch_offsets`."""
    names = [field.name for field in fields if family_of(field.type) == "text" and not has_mark(field, CATEGORICAL)]
    if not names:
        return []
    offsets = batch_offsets()
    n_rows = int(offsets[-1])
    if n_rows < MIN_TEXT_VALUES:
        return []
    windows = [range(n_rows)]
    if n_rows > _N_WINDOWS * _WINDOW_ROWS:
        starts = np.linspace(0, n_rows - _WINDOW_ROWS, _N_WINDOWS).astype(np.int64).tolist()
        windows = [range(start, start + _WINDOW_ROWS) for start in starts]
    make = engine.stage("text-sample")
    samples = [make(_read_window, *plan.read_rows(rows, offsets, names), len(rows)) for rows in windows]
    return engine.compute_one(engine.stage("text-recognise")(_recognise, samples))


def _read_window(read_args: tuple, skip: int, n_rows: int) -> pa.Table:
    # Unlike a slice, a copy does not keep the whole source batch alive.
    return joined(window(read_rows(*read_args), skip, n_rows)).take(np.arange(n_rows))


def _recognise(samples: list[pa.Table]) -> list[str]:
    rows = joined(samples)
    return [name for name in rows.column_names if _is_free_text(rows[name])]


def _is_free_text(values: pa.ChunkedArray) -> bool:
    distinct, counts = pc.value_counts(values.drop_null()).flatten()
    if len(distinct) < MIN_TEXT_VALUES or not is_utf8(distinct):
        return False
    distinct = distinct.cast(pa.string())
    # The commonest value often stands for a missing one, as "" or "no comment" does.
    other_counts = np.sort(counts.to_numpy())[:-1]
    seldom_repeats = (other_counts == 1).sum() >= _MIN_SINGLE_SHARE * other_counts.sum()
    if not seldom_repeats and len(distinct) < _MIN_LONG_VALUES:
        return False
    examined = pc.utf8_slice_codeunits(distinct[:: -(-len(distinct) // _MAX_EXAMINED)], 0, _MAX_EXAMINED)
    return _mean_words(examined) >= (_MIN_WORDS if seldom_repeats else _LONG_WORDS)


def _mean_words(texts: pa.Array) -> float:
    """Count what has a letter and stands between spaces, and two characters of a script without spaces, as a word."""
    pieces = pc.utf8_split_whitespace(texts).flatten()
    # Only a piece that has a letter with a case changes with it. That spares ASCII the regular expressions.
    n_words = np.array(pc.not_equal(pc.ascii_lower(pieces), pc.ascii_upper(pieces)), np.float64)
    is_ascii = np.asarray(pc.string_is_ascii(pieces))
    if not is_ascii.all():
        others = pieces.filter(~is_ascii)
        n_unspaced = pc.count_substring_regex(others, f"[{UNSPACED}]").to_numpy()
        n_words[~is_ascii] = np.maximum(pc.match_substring_regex(others, r"\pL"), n_unspaced / 2)
    return float(n_words.sum()) / len(texts)

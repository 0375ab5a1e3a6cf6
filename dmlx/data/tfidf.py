"""The vocabulary of a text column, and its rows as sparse TF-IDF terms.

A term is a word or a pair of adjacent words. One that a text has c times, and that d of the n training texts have, gets
the value (1 + ln c) × (1 + ln((1 + n) / (1 + d))). Each row is then scaled to length 1.

One pass counts the texts that have each term. A partial result keeps only its commonest terms, so its size is bounded
on any number of rows. Blocks are combined in a fixed order, so what is left out is the same on any cluster.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.plan import Block, block_rows
from dmlx.data.records import has_form, stored
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.data.tokens import Tokens, pair_keys, token_batches, word_keys, words_of_pairs

_MAX_COUNTED_TERMS = 2**19
_BLOCK_ROWS = 8192
_MIN_ROWS_TO_PRUNE = 50  # from which a term must occur in two texts
_MAX_IDF = 50.0


@stored
@dataclass(frozen=True)
class TextVocabulary:
    """The terms of one text column."""

    column: Column
    terms: pa.Array  # sorted strings; a pair has a space between its words
    idf: np.ndarray  # float64 (terms,): the inverse document frequencies

    def __len__(self) -> int:
        return len(self.terms)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached property, so that equal vocabularies have equal pickles."""
        return {"column": self.column, "terms": self.terms, "idf": self.idf}

    @property
    def term_names(self) -> list[str]:
        return [f"{self.column.name}: {term}" for term in self.terms.to_pylist()]

    @property
    def shares(self) -> np.ndarray:
        """Roughly the share of the training rows that have each term."""
        return np.exp(1 - self.idf)

    @property
    def mean_squares(self) -> np.ndarray:
        """Roughly each term's mean square over the training rows."""
        squares = self.shares * self.idf**2
        return squares / squares.sum()

    def is_sound(self) -> bool:
        """Return whether the fields, perhaps from a file, agree with each other."""
        return (
            (self.column.holds, self.column.levels, self.column.wide) == ("text", None, False)
            and self.terms.type == pa.string()
            and not self.terms.null_count
            and has_form(self.idf, np.float64, len(self.terms))
            and bool(((self.idf >= 1) & (self.idf <= _MAX_IDF)).all())
        )

    def matrix(self, rows: pa.Table) -> Any:
        """Return the terms of `rows` as a SciPy `csr_array` of float64, with sorted indices."""
        from scipy import sparse

        parts = [self._batch_matrix(tokens) for tokens in token_batches(self.column.categories(rows))]
        return parts[0] if len(parts) == 1 else sparse.vstack(parts or [sparse.csr_array((0, len(self)))], "csr")

    def _batch_matrix(self, tokens: Tokens) -> Any:
        from scipy import sparse

        keys, rows = tokens.term_keys()
        terms = self._positions(keys)
        is_known = terms >= 0
        rows, terms, counts = _count_cells(rows[is_known], terms[is_known])
        n_rows = int(tokens.rows[-1]) + 1
        values = (1 + np.log(counts)) * self.idf.take(terms)
        values /= np.sqrt(np.bincount(rows, values * values, n_rows)).take(rows)
        starts = rows.searchsorted(np.arange(n_rows + 1)).astype(np.int32)
        return sparse.csr_array((values, terms.astype(np.int32), starts), shape=(n_rows, len(self)))

    def _positions(self, keys: np.ndarray) -> np.ndarray:
        """Return the term that has each key, or -1. Arrow's hash table is built anew, which pays only for many keys."""
        known, order = self._keys
        if 4 * len(keys) >= len(known):
            return pc.index_in(keys, value_set=pa.array(known)).fill_null(-1).to_numpy()
        terms = order.take(known.searchsorted(keys, sorter=order), mode="clip")
        return np.where(known[terms] == keys, terms, -1)

    @cached_property
    def _keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The key of each term, and the order that sorts them."""
        words = pc.split_pattern(self.terms, " ")
        keys = word_keys(words.flatten())
        starts = words.offsets.to_numpy()
        first = keys[starts[:-1]]
        keys = np.where(np.diff(starts) == 1, first, pair_keys(first, keys[starts[1:] - 1]))
        return keys, np.argsort(keys, stable=True)


def _count_cells(rows: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct pairs of a row and a term in ascending order, and how often each occurs."""
    n_bits = int(terms.max(initial=0)).bit_length()
    kind: Any = np.int32 if int(rows.max(initial=0)) << n_bits < 2**31 else np.int64  # int32 sorts faster
    cells, counts = np.unique(rows.astype(kind, copy=False) << n_bits | terms, return_counts=True)
    return cells >> n_bits, cells & (2**n_bits - 1), counts


class _TermCounts(NamedTuple):
    """How many of some texts have each term."""

    n_texts: int = 0
    keys: np.ndarray = np.empty(0, np.int64)  # ascending, so the pairs come first
    counts: np.ndarray = np.empty(0, np.int64)
    words: pa.Array = pa.array([], pa.string())  # of the keys that are not negative

    def commonest(self, max_terms: int, min_count: int = 1) -> "_TermCounts":
        """Return the commonest terms. Ties go to words, so a pair's words are kept with it."""
        is_kept = self.counts >= min_count
        is_kept[np.argsort(self.counts, stable=True)[:-max_terms] if is_kept.sum() > max_terms else []] = False
        words = self.words.filter(is_kept[self.keys >= 0])
        return _TermCounts(self.n_texts, self.keys[is_kept], self.counts[is_kept], words)


def fit_vocabulary(table: Table, column: Column, weight: str | None, max_terms: int) -> TextVocabulary:
    """Return the commonest terms of the rows that have weight."""
    names = [column.name] if weight is None else [column.name, weight]
    blocks = table.blocks(names, rows_per_block=min(_BLOCK_ROWS, block_rows(len(names))))
    counting = engine.Reduction("text-terms", _count_block, _merge, _as_vocabulary, fan_in=4)
    return blocks.aggregate(counting, column, weight, max_terms)


def _count_block(block: Block, column: Column, weight: str | None, max_terms: int) -> _TermCounts:
    weights = weights_of(block, weight)
    texts = column.categories(block.rows)
    batches = map(_count_batch, token_batches(texts if weights is None else texts.filter(weights > 0)))
    return reduce(_merge, batches, _TermCounts())


def _count_batch(tokens: Tokens) -> _TermCounts:
    keys, rows = tokens.term_keys()
    encoded = pc.dictionary_encode(keys)
    counts = np.bincount(_count_cells(rows, encoded.indices.to_numpy())[1])
    distinct = encoded.dictionary.to_numpy()
    order = np.argsort(distinct)
    firsts = np.unique(word_keys(tokens.words), return_index=True)[1]
    return _TermCounts(int(tokens.rows[-1]) + 1, distinct[order], counts[order], tokens.words.take(firsts))


def _merge(earlier: _TermCounts, later: _TermCounts) -> _TermCounts:
    if not earlier.n_texts:
        return later
    keys = np.concatenate([earlier.keys, later.keys])
    distinct, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    counts = np.bincount(places, np.concatenate([earlier.counts, later.counts])).astype(np.int64)
    word_numbers = np.cumsum(keys >= 0) - 1
    words = pa.concat_arrays([earlier.words, later.words]).take(word_numbers[firsts[distinct >= 0]])
    return _TermCounts(earlier.n_texts + later.n_texts, distinct, counts, words).commonest(_MAX_COUNTED_TERMS)


def _as_vocabulary(total: _TermCounts, column: Column, weight: str | None, max_terms: int) -> TextVocabulary:
    min_count = 2 if total.n_texts >= _MIN_ROWS_TO_PRUNE else 1
    n_texts, keys, counts, words = total.commonest(max_terms, min_count)
    pair_words = words_of_pairs(keys[keys < 0], keys[keys >= 0])
    pairs = pc.binary_join_element_wise(*(words.take(pa.array(place, mask=place < 0)) for place in pair_words), " ")
    terms = pa.concat_arrays([pairs, words])
    order = pc.sort_indices(terms).to_numpy()[: len(terms) - terms.null_count]
    return TextVocabulary(column, terms.take(order), 1 + np.log((1 + n_texts) / (1 + counts[order])))

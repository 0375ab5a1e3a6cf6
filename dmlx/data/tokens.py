"""Texts as words, and words and pairs of adjacent words as 64-bit keys.

A word is a run of letters, marks and digits, in Unicode's NFKC form and in lower case. Full stops, commas,
apostrophes and hyphens only separate words. Any other sign or emoji is a word of its own, and so is each character of a
script that is written without spaces.

Arrow cuts the texts at ASCII separators, which is fast. Its regular expressions then see only the pieces that are not
plain ASCII words, and each of those once.
Changing these rules changes what saved models predict.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.identity import distinct_values
from dmlx.data.text_codes import hash_texts

MAX_CHARACTERS = 20_000  # that are read of one text
NO_WORDS = "(empty)"  # the one word of a text that is missing or has none
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

_IGNORED = ".,'-"
# Each byte in lower case, or a space if it is ignored or a control character.
_FOLDED_BYTES = bytes(32 if byte < 32 or byte == 127 or chr(byte) in _IGNORED else byte for byte in range(256)).lower()
# What is a word by itself, and what separates words. On ASCII both pairs agree, and the second compiles far faster.
_PATTERNS = (rf"([{UNSPACED}\pP\pS]\pM*)", rf"[\pZ\p{{Cc}}\p{{Cf}}\x{{2019}}{_IGNORED}]+")
_ASCII_PATTERNS = (r"([[:punct:]])", r" +")
_BATCH_BYTES = 2**21
_PREFIX_BITS = 31  # of each of its words' keys, from which a pair's key is made
_PREFIX_SHIFT = 63 - _PREFIX_BITS


class Tokens(NamedTuple):
    """The words of some texts, in order. Every text has at least one."""

    words: pa.Array  # perhaps with repeats
    codes: np.ndarray  # (tokens,): positions in `words`
    rows: np.ndarray  # (tokens,): the number of each token's text

    def term_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the key of every word and of every pair, and the number of the text that each is in."""
        keys = word_keys(self.words).take(self.codes)
        is_pair = self.rows[1:] == self.rows[:-1]
        pairs = pair_keys(keys[:-1], keys[1:])[is_pair]
        return np.concatenate([keys, pairs]), np.concatenate([self.rows, self.rows[1:][is_pair]])


def word_keys(words: pa.Array) -> np.ndarray:
    """Return a hash of each word, as int64 of at least 0."""
    return (hash_texts(words) >> np.uint64(1)).view(np.int64)


def pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the key of each pair of words, which is negative."""
    return ~(first >> _PREFIX_SHIFT << _PREFIX_BITS | second >> _PREFIX_SHIFT)


def words_of_pairs(pairs: np.ndarray, words: np.ndarray) -> list[np.ndarray]:
    """Return where the first and the second word of each pair is among the ascending keys `words`, or -1."""
    known = np.append(words >> _PREFIX_SHIFT, 1 << _PREFIX_BITS)
    prefixes = np.divmod(~pairs, 1 << _PREFIX_BITS)
    places = map(known.searchsorted, prefixes)
    return [np.where(known[place] == prefix, place, -1) for place, prefix in zip(places, prefixes, strict=True)]


def token_batches(texts: pa.ChunkedArray) -> Iterator[Tokens]:
    """Yield the tokens of consecutive batches of `texts`, whose bounded sizes depend on the values alone."""
    sizes = pc.binary_length(texts).fill_null(0).to_numpy()
    if sizes.max(initial=0) > MAX_CHARACTERS:
        texts = pc.utf8_slice_codeunits(texts, 0, MAX_CHARACTERS)
    batches = np.cumsum(np.minimum(sizes, MAX_CHARACTERS) + len(NO_WORDS)) // _BATCH_BYTES
    for start, stop in pairwise([*np.flatnonzero(np.diff(batches, prepend=-1)), len(texts)]):
        yield tokenize(texts[start:stop])


def tokenize(texts: pa.ChunkedArray) -> Tokens:
    """Return the tokens of `texts`, which may be missing."""
    validity, offsets, content = pa.concat_arrays(texts.chunks).buffers()  # a copy has only its own bytes
    folded = pa.py_buffer(content.to_pybytes().translate(_FOLDED_BYTES))
    pieces = pc.ascii_split_whitespace(pa.Array.from_buffers(pa.string(), len(texts), [validity, offsets, folded]))
    distinct, piece_codes = distinct_values(pieces.flatten())
    is_word = np.asarray(pc.ascii_is_alnum(distinct))
    inner_words, n_inner_words = _words_of(distinct.filter(~is_word))
    words = pa.concat_arrays([distinct.filter(is_word), inner_words])
    # Each piece is replaced by the positions of its words, which are listed for the plain words first.
    starts = np.concatenate([np.arange(is_word.sum() + 1), is_word.sum() + np.cumsum(n_inner_words)]).astype(np.int32)
    places = np.argsort(np.argsort(~is_word, stable=True))
    positions = pa.ListArray.from_arrays(starts, np.arange(len(words), dtype=np.int32)).take(places).take(piece_codes)
    codes = positions.flatten().to_numpy()
    first_tokens = positions.offsets.to_numpy()[pieces.offsets.to_numpy()]
    n_tokens = np.diff(first_tokens)
    if not n_tokens.all():
        codes = np.insert(codes, first_tokens[:-1][n_tokens == 0], len(words))
        words = pa.concat_arrays([words, pa.array([NO_WORDS])])
    return Tokens(words, codes, np.repeat(np.arange(len(texts), dtype=np.int32), np.maximum(n_tokens, 1)))


def _words_of(pieces: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the words of all the pieces, and how many each has."""
    if pc.all(pc.string_is_ascii(pieces), min_count=0).as_py():
        single, separator = _ASCII_PATTERNS
    else:
        single, separator = _PATTERNS
        pieces = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(pieces, "NFKC")), "ς", "σ")
    parts = pc.split_pattern_regex(pc.replace_substring_regex(pieces, single, r" \1 "), separator)
    is_word = pc.binary_length(parts.flatten()).to_numpy() > 0
    parents = pc.list_parent_indices(parts).to_numpy()
    return parts.flatten().filter(is_word), np.bincount(parents[is_word], minlength=len(pieces))

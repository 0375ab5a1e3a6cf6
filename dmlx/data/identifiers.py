"""Telling codes and ids from amounts: by a column's name, by its values in a sample, and by the target.

`outcomes` is the sample's target as float64 (rows, outputs): the ranks of an amount, or indicators of classes.
"""

import re

import numpy as np
from scipy.stats import chi2

_ID_WORDS = {"id", "uuid", "guid", "key", "uid", "qid"}
_ROW_NAME = re.compile(
    r"(?i)(row|record|line)[ _]?(index|idx|no|nr|num|number)?|index|idx||unnamed: \d+|__index_level_\d+__"
)
_ENTITY_WORDS = {"user", "customer", "client", "patient", "subject", "household", "account", "session", "device"}
_CODE_WORDS = {"code", "zip", "zipcode", "postcode", "postalcode", "postal", "plz", "fips", "sku", "upc", "ean", "gtin"}
_CODE_WORDS |= {"isbn", "barcode", "phone", "telephone", "ssn", "mcc", "naics", "icd", "version", "ref"}
_AMOUNT_WORDS = {"amount", "price", "cost", "total", "salary", "income", "revenue", "balance", "count", "quantity"}
_AMOUNT_WORDS |= {"qty", "age", "weight", "height", "length", "distance", "duration", "area", "population", "year"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "at", "year", "yr"}

_SIGNIFICANCE = 1e-4
_MIN_ROWS = 50


def words_of(name: str) -> list[str]:
    """Return the words of a column's name in lower case: ``["user", "id"]`` for userID, user_id or "User Id"."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_named_as_id(name: str) -> bool:
    """Return whether the name is like ``order_id``, ``id_order``, ``userid`` or ``row``."""
    words = words_of(name)
    if _ROW_NAME.fullmatch(name):
        return True
    if not words:
        return False
    is_joined = words[-1].endswith("id") and words[-1][:-2] in _ENTITY_WORDS | {"row", "order", "item", "product"}
    return words[-1] in _ID_WORDS or words[0] == "id" or is_joined


def is_named_as_entity(name: str) -> bool:
    """Return whether the name is that of an id, or of something that may have many rows, such as ``patient``."""
    words = [word for word in words_of(name) if word not in ("no", "nr", "number", "name")]
    return is_named_as_id(name) or (len(words) == 1 and words[0] in _ENTITY_WORDS)


def is_named_as_subject(name: str) -> bool:
    """Return whether the name speaks of whom the rows are about, such as a user or a patient."""
    return any(word.removesuffix("id") in _ENTITY_WORDS for word in words_of(name))


def is_named_as_code(name: str) -> bool:
    """Return whether the name is that of an id, or is like ``zip`` or ``invoice_no``, and unlike ``zip_population``."""
    words = words_of(name)
    is_numbered = len(words) > 1 and words[-1] in ("no", "nr", "number")
    return is_named_as_id(name) or is_numbered or bool(_CODE_WORDS.intersection(words[-1:]))


def are_times(name: str, numbers: np.ndarray) -> bool:
    """Return whether the name suggests times, and the numbers are years, days like 20240131, or ticks since 1970."""
    if not len(numbers) or not any(word in _TIME_WORDS or word.startswith("year") for word in words_of(name)):
        return False
    ranges = [(1800, 2100), (19000101, 21000101), *((3e8 * 1000**power, 4e9 * 1000**power) for power in range(4))]
    return any(low <= numbers.min() and numbers.max() <= high for low, high in ranges)


def are_whole(numbers: np.ndarray) -> bool:
    return bool((np.isfinite(numbers) & (numbers == np.rint(numbers))).all())


def are_codes(name: str, numbers: np.ndarray, outcomes: np.ndarray | None) -> bool:
    """Return whether numbers that were written as text name things, as postcodes do. None of them is missing."""
    last_word = words_of(name)[-1:]
    if not are_whole(numbers):
        return bool(_CODE_WORDS.intersection(last_word))  # such as the diagnosis 250.01
    if is_named_as_code(name) or is_named_as_entity(name):
        return True
    if numbers.min() < 0 or _AMOUNT_WORDS.intersection(last_word) or are_times(name, numbers):
        return False
    return _look_like_codes(numbers) or (outcomes is not None and _order_is_arbitrary(numbers, outcomes))


def _look_like_codes(numbers: np.ndarray) -> bool:
    """Codes have several digits and end in any of them. They are long, or repeat more than amounts would by chance."""
    distinct = np.unique(numbers)
    low = distinct[0]
    high = distinct[-1]
    n_digits = len(str(int(low)))
    has_one_width = n_digits == len(str(int(high)))
    are_round = np.isin(distinct % 10, (0, 5, 9)).mean() >= 0.8
    are_years = low >= 1800 and high <= 2100
    if len(numbers) < _MIN_ROWS or n_digits < (3 if has_one_width else 4) or are_round or are_years:
        return False
    if has_one_width and (n_digits >= 8 or (n_digits >= 5 and 3 * len(distinct) <= len(numbers))):
        return True
    # In the middle half of the rows, an amount's density is roughly even.
    first, last = np.quantile(numbers, [0.25, 0.75], method="nearest")
    middle = numbers[(first <= numbers) & (numbers <= last)]
    span = last - first + 1
    expected_distinct = -span * np.expm1(-len(middle) / span)
    return bool(len(np.unique(middle)) < 0.7 * expected_distinct)


def _order_is_arbitrary(numbers: np.ndarray, outcomes: np.ndarray) -> bool:
    """Return whether the target differs as much between adjacent values as between any two (von Neumann's ratio)."""
    counts, means, noise = _means_by_value(numbers, outcomes)
    n_values = len(counts)
    if n_values < 3 or len(numbers) < max(_MIN_ROWS, 4 * n_values):
        return False
    pair_weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
    steps = pair_weights @ (np.diff(means, axis=0) ** 2).sum(axis=1)
    # Each mean is in two steps, which takes a third off their degrees of freedom.
    if not _exceeds_noise(steps * 2 / 3, noise, (n_values - 1) * 2 / 3):
        return False
    adjacent = (steps - noise * (n_values - 1)) / pair_weights.sum()
    weights = np.minimum(counts, np.median(counts))
    squares = ((means - np.average(means, axis=0, weights=weights)) ** 2).sum(axis=1)
    any_two = 2 * np.average(squares * n_values / (n_values - 1) - noise / counts, weights=weights)
    return bool(adjacent > 0.6 * any_two)


def explains_target(groups: np.ndarray, outcomes: np.ndarray | None) -> bool:
    """Return whether the target clearly differs between a few groups of rows, by an analysis of variance."""
    if outcomes is None:
        return False
    counts, means, noise = _means_by_value(groups, outcomes)
    between = counts @ ((means - outcomes.mean(axis=0)) ** 2).sum(axis=1)
    return len(counts) > 1 and _exceeds_noise(between, noise, len(counts) - 1)


def _means_by_value(values: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the row count and mean outcomes of each value in ascending order, and the variance within values."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(codes, output) / counts for output in outcomes.T])
    return counts, means, ((outcomes - means[codes]) ** 2).sum() / max(1, len(values) - len(counts))


def _exceeds_noise(squares: float, noise: float, degrees_of_freedom: float) -> bool:
    """Return whether a sum of squares is significant in a chi-squared test, given the variance `noise`."""
    return bool(squares > noise * chi2.isf(_SIGNIFICANCE, degrees_of_freedom))


def are_serial(numbers: np.ndarray, n_rows: int) -> bool:
    """Return whether distinct whole numbers from `n_rows` rows are too dense, orderly or large to be measurements."""
    span = np.ptp(numbers) + 1
    count = len(numbers)
    chance_repeats = count**2 / (2 * span)
    is_dense = chance_repeats >= 10 or (count >= 100 and span <= 2 * n_rows)
    is_ascending = count >= 1000 and (np.diff(numbers) > 0).all()
    return bool(is_dense or is_ascending or np.median(np.abs(numbers)) > 2**53)

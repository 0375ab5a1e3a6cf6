"""The sample tables that ship with dmlx, known as ``sample:NAME``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from dmlx.data.files import DataFile
from dmlx.data.listing import find_files
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.sources import MemorySource, Source
from dmlx.errors import unknown

SAMPLE_PREFIX = "sample:"
_TASTES = 4  # the rank of the generated ratings
_CHOICES = 4  # a generated user rates the most appealing of this many items
_FOLDER = Path(__file__).parent / "sample_files"


class _PackagedFile(DataFile):
    """A worker finds this file in its own installation, wherever that is."""

    is_copied = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _packaged_file, (self.relative,)


def _packaged_file(relative: str) -> _PackagedFile:
    return _PackagedFile(LocalFileSystem(), (_FOLDER / relative).as_posix(), relative)


def _flights() -> Source:
    return ParquetSource([_packaged_file(f"flights/{file.relative}") for file in find_files(_FOLDER / "flights", None)])


def _ratings() -> Source:
    return MemorySource(generate_ratings(n_users=3000, n_items=1500, n_ratings=200_000, seed=0))


_SAMPLES: dict[str, Callable[[], Source]] = {"flights": _flights, "ratings": _ratings}


def sample_source(name: str) -> Source:
    """Return the source of the sample table `name`."""
    if name not in _SAMPLES:
        raise unknown("sample", name, _SAMPLES)
    return _SAMPLES[name]()


def generate_ratings(n_users: int, n_items: int, n_ratings: int, seed: int) -> pa.Table:
    """Return `n_ratings` distinct (user, item, rating) rows in random order: at most a tenth of all pairs.

    A rating is 3 + two biases + the product of the user's and the item's tastes + noise, in half stars from 0.5 to 5.
    Activity and popularity have long tails, and users lean towards items that suit them.
    """
    random = np.random.default_rng(seed)
    users = random.standard_normal((n_users, _TASTES + 1))  # column 0 is the bias
    items = random.standard_normal((n_items, _TASTES + 1))
    activity = random.lognormal(0, 0.8, n_users)
    popularity = random.permutation(1 / (np.arange(n_items) + 30.0))

    def affinity(user: np.ndarray, item: np.ndarray) -> np.ndarray:
        return np.einsum("...t,...t->...", users[user, 1:], items[item, 1:]) / _TASTES**0.5

    pairs = np.empty(0, np.int64)
    while (missing := n_ratings - len(pairs)) > 0:
        size = min(2**20, 2 * missing)
        user = random.choice(n_users, size, p=activity / activity.sum())
        offered = random.choice(n_items, (size, _CHOICES), p=popularity / popularity.sum())
        appeal = 1.5 * affinity(user[:, None], offered) + random.gumbel(size=offered.shape)
        pairs = np.sort(np.append(pairs, user * n_items + offered[np.arange(size), appeal.argmax(axis=1)]))
        pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
    user, item = np.divmod(random.permutation(pairs)[:n_ratings], n_items)
    biases = 0.35 * (users[user, 0] + items[item, 0])
    liking = 3.0 + biases + 0.7 * affinity(user, item) + 0.4 * random.standard_normal(n_ratings)
    return pa.table({"user": user, "item": item, "rating": np.clip(np.round(2 * liking) / 2, 0.5, 5)})

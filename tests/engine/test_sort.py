"""The distributed sort."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dmlx import engine
from dmlx.engine.sort import KeyedRows, range_bounds, sample_positions, sort_by_range


def sort_range(columns):
    keys, numbers = columns
    return numbers[np.lexsort(keys.T[::-1])]


def sorted_ranges(keys, range_rows, is_sorted=False):
    """Return the row numbers in each range."""
    blocks = np.array_split(np.arange(len(keys)), 7)
    sampled = [rows[sample_positions(number, len(rows), range_rows)] for number, rows in enumerate(blocks)]
    bounds = range_bounds(keys[np.concatenate(sampled)])
    keyed = engine.Blocks.of(KeyedRows(keys[rows], (keys[rows], rows), is_sorted) for rows in blocks)
    ranges = sort_by_range(keyed, "test", bounds, sort_range, n_bytes=keys.nbytes, ranges_per_task=2)
    return [rows for partition in engine.compute(ranges.per_partition("test-read")) for rows in partition]


@pytest.mark.parametrize("n_rows", [3, 2000])
@pytest.mark.parametrize("n_fields", [1, 3])
@pytest.mark.parametrize("budget", ["1GB", 0])
def test_the_ranges_end_to_end_are_a_stable_sort(n_rows, n_fields, budget):
    keys = np.random.default_rng(0).integers(-3, 3, (n_rows, n_fields))
    with dask.config.set({"dmlx.memory-for-rows": budget}):
        ranges = sorted_ranges(keys, 200)
    assert_array_equal(np.concatenate(ranges), np.lexsort(keys.T[::-1]))


def test_sorted_blocks_give_the_same_ranges_by_the_shortcut():
    keys = (np.arange(2000) // 30)[:, None]
    assert list(map(list, sorted_ranges(keys, 200, is_sorted=True))) == list(map(list, sorted_ranges(keys, 200)))


def test_the_ranges_of_periodic_keys_are_about_equally_large():
    keys = (np.arange(20_000) % 64 + np.random.default_rng(0).random(20_000))[:, None]
    sizes = list(map(len, sorted_ranges(keys, 2048)))
    assert len(sizes) == 10
    assert max(sizes) < 1.5 * 2048

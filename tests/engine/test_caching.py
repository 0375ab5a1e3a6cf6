import gc

import dask
import numpy as np
import pytest

from dmlx import engine
from dmlx.engine import caching


def counted_blocks(made):
    def produce(number):
        made.append(number)
        yield number

    return engine.Blocks([engine.Partition(number, produce, (number,)) for number in range(8)])


@pytest.mark.parametrize(("budget", "free_disk", "n_made"), [("1 GB", 2**62, 1), (0, 0, 1), (0, 2**62, 4)])
def test_blocks_are_made_once_unless_memory_and_disk_are_full(budget, free_disk, n_made, tune):
    tune(min_free_disk_bytes=free_disk)
    made = []
    with dask.config.set({"dmlx.memory-for-rows": budget}):
        blocks = caching.cache(counted_blocks(made), "test-rows", 800)
        assert [engine.compute_one(blocks.reduce("test-sum", engine.add)) for _ in range(3)] == [28] * 3
    assert np.bincount(made).tolist() == [n_made] * 8


def test_fits_share_the_room_until_they_drop_their_blocks():
    with dask.config.set({"dmlx.memory-for-rows": "1 TB"}):
        gc.collect()
        before = caching.memory_budget()
        blocks = caching.cache(counted_blocks([]), "test-rows", 800)
        assert caching.memory_budget() == before - 800
        del blocks
        assert caching.memory_budget() == before

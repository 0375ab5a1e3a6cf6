import gc

import dask
import numpy as np
import pytest
from numpy.testing import assert_equal

from dmlx import engine
from dmlx.engine import caching
from dmlx.errors import DmlxError


def counted_blocks(made):
    def produce(number):
        made.append(number)
        yield number

    return engine.Blocks([engine.Partition(number, produce, (number,)) for number in range(8)])


@pytest.mark.parametrize(("budget", "n_held"), [(800, 8), (799, 6), (450, 4), (0, 0)])
def test_the_runs_that_fit_are_made_once_and_the_others_in_each_pass(budget, n_held):
    made = []
    with dask.config.set({"dmlx.memory-for-rows": budget, "num_workers": 2}):
        gc.collect()
        blocks = caching.cache(counted_blocks(made), "test-rows", 800)
        assert [engine.compute_one(blocks.reduce("test-sum", engine.add)) for _ in range(3)] == [28] * 3
    assert np.bincount(made).tolist() == [1] * n_held + [3] * (8 - n_held)


def test_fits_share_the_room_until_they_drop_their_blocks():
    with dask.config.set({"dmlx.memory-for-rows": "1 TB"}):
        gc.collect()
        before = caching.memory_budget()
        blocks = caching.cache(counted_blocks([]), "test-rows", 800)
        assert caching.memory_budget() == before - 800
        del blocks
        assert caching.memory_budget() == before


def test_a_single_process_spills_to_files_that_go_with_their_arrays(tune, tmp_path):
    tune(spill_file_bytes=4096)
    values = [(np.arange(3, dtype=np.int8), np.empty((0, 2)), {"rows": np.arange(n) / 7}) for n in (5, 300, 300, 900)]
    assert caching.reserve(100)(values) is values
    with dask.config.set({"dmlx.memory-for-rows": 0}):
        spilled = list(map(caching.reserve(100), values))
        assert_equal(spilled, values)
        assert all(own[2]["rows"].flags.aligned and not own[2]["rows"].flags.writeable for own in spilled)
        file = caching._Segment._latest().file
        del spilled
        assert file.closed
        with dask.config.set(temporary_directory=tmp_path / "absent"), pytest.raises(DmlxError, match=r"in .*absent:"):
            caching.reserve(100)(values)

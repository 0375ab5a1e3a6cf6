from itertools import pairwise

import dask
import numpy as np
import pyarrow as pa
import pytest
from dask.sizeof import sizeof
from dask.utils import key_split

from dmlx import engine
from dmlx.engine.graph import dask_graph, dump_frames, load_frames

ROWS_PER_BLOCK = 50


def addressed(block, buckets):
    numbers = np.arange(block * ROWS_PER_BLOCK, (block + 1) * ROWS_PER_BLOCK)
    table = pa.table({"text": numbers.astype(str)})
    return engine.Addressed(buckets[numbers], (np.column_stack([numbers, -numbers]), table))


def shuffled(buckets, n_sources, ends):
    """Two blocks a source, and partitions of buckets between `ends`."""
    blocks = engine.Blocks([engine.Partition(first, range, (first, first + 2)) for first in range(0, 2 * n_sources, 2)])
    return blocks.map(addressed, buckets).shuffle_rows("test", [range(*bounds) for bounds in pairwise(ends)])


def graph_of(blocks):
    return dask_graph(blocks.per_partition("test"), lambda task: None, lambda key: key)


@pytest.mark.parametrize(("n_sources", "ends"), [(1, [0, 30]), (2, range(31)), (11, [0, 1, 5, 6, 9, 14, 20, 21, 30])])
@pytest.mark.parametrize("fan_out", [2, 3, 32])
def test_a_bucket_gets_its_rows_in_order_through_any_number_of_stages(n_sources, ends, fan_out, tune):
    tune(max_shuffle_fan_out=fan_out)
    buckets = np.random.default_rng(0).integers(0, 15, 2 * n_sources * ROWS_PER_BLOCK) * 2
    partitions = engine.compute(shuffled(buckets, n_sources, ends).numbered().per_partition("test"))
    by_bucket = dict(block for partition in partitions for block in partition)
    assert list(by_bucket) == list(range(30))
    for bucket, (numbers, table) in by_bucket.items():
        expected = np.flatnonzero(buckets == bucket)
        assert numbers[:, 0].tolist() == expected.tolist()
        assert table["text"].to_pylist() == expected.astype(str).tolist()


def test_tasks_grow_about_as_the_partitions_do():
    assert len(graph_of(shuffled(np.empty(0), 300, range(301)))) < 45 * 300


def test_results_know_their_size_and_sorted_rows_crowd_no_task(tune):
    tune(max_shuffle_fan_out=4)
    graph = graph_of(shuffled(np.arange(32 * ROWS_PER_BLOCK) // (2 * ROWS_PER_BLOCK), 16, range(17)))
    splits = [key for key in graph if key_split(key) == "test-split"]
    sizes = np.array(list(map(sizeof, dask.get(graph, splits)))) / (2 * ROWS_PER_BLOCK)
    assert len(splits) == 32
    assert 20 < sizes.min() <= sizes.max() < 35  # bytes a row: 16 of numbers, and the text


def test_a_source_is_handed_on_before_the_next_is_made():
    order = dask.order.order(graph := graph_of(shuffled(np.empty(0), 12, range(13))))
    stages = [key_split(key) for key in sorted(graph, key=order.get)]
    n_sources, n_chunks = (np.cumsum(np.array(stages) == name) for name in ("test-split", "test-send"))
    assert (n_sources - n_chunks / 12).max() <= 2


def test_slices_travel_without_the_rest_of_their_arrays():
    rows = pa.table({"x": np.arange(100_000), "text": np.arange(100_000).astype(str)})
    slices = pa.Table.from_batches(rows.to_batches(5000))
    frames = dump_frames(slices)
    assert sum(memoryview(frame).nbytes for frame in frames) < 1.1 * rows.nbytes
    assert load_frames(frames) == rows


def test_a_large_bucket_arrives_in_parts_and_in_order(tune):
    tune(max_task_bytes=1000)
    blocks = [engine.Addressed(numbers % 10 // 9, (numbers,)) for numbers in np.split(np.arange(1000), 10)]
    shuffled = engine.Blocks.of(blocks).shuffle_rows("test", [range(2)], in_parts=True)
    [[large, small]] = engine.compute(shuffled.map(list).per_partition("test"))
    assert max(len(numbers) for (numbers,) in large) <= 200
    assert np.concatenate([numbers for (numbers,) in large]).tolist() == [n for n in range(1000) if n % 10 != 9]
    assert np.concatenate([numbers for (numbers,) in small]).tolist() == list(range(9, 1000, 10))

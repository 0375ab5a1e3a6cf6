"""A file that is one huge row group."""

import dask
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data import plan
from dmlx.data.parquet import handles
from tests.helpers import mixed_table

N_ROWS = 12_000


def wide_variety():
    rng = np.random.default_rng(0)
    lengths = np.where(np.arange(N_ROWS) < 6000, 16, rng.integers(0, 4, N_ROWS))
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
    is_missing = pa.array((lengths == 0) & (rng.random(N_ROWS) < 0.5))
    more = {
        "id": [f"id-{n}" * 3 for n in range(N_ROWS)],  # outgrows its dictionary
        "list": pa.ListArray.from_arrays(offsets, rng.random(lengths.sum()), mask=is_missing),
        "struct": pa.StructArray.from_arrays([np.arange(N_ROWS), np.ones(N_ROWS)], ["a", "b"]),
    }
    rows = mixed_table(N_ROWS)
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | more)


ROWS = wide_variety()
SMALL_PAGES = {"data_page_size": 1000, "write_batch_size": 100, "dictionary_pagesize_limit": 20_000}
WRITERS = {
    "headers": lambda path: pq.write_table(ROWS, path, **SMALL_PAGES),
    "second version": lambda path: pq.write_table(ROWS, path, data_page_version="2.0", **SMALL_PAGES),
    "index": lambda path: pq.write_table(ROWS, path, write_page_index=True, **SMALL_PAGES),
    "two groups": lambda path: pq.write_table(ROWS, path, row_group_size=7100, compression="none", **SMALL_PAGES),
    "polars": lambda path: pl.from_arrow(ROWS).write_parquet(path, data_page_size=1000),
    "duckdb": lambda path: duckdb.from_arrow(ROWS).write_parquet(str(path)),
}


@pytest.fixture(autouse=True)
def short_partitions(monkeypatch, tune):
    """Twelve partitions of a thousand rows."""
    tune(max_skipped_bytes=0)
    monkeypatch.setattr(plan.Plan, "source_batch_rows", 1000)
    tune(max_blocks_per_read=1)


def in_source_batches(rows):
    return pa.concat_tables(rows.per_source_batch("test", pa.table, rows.columns))


@pytest.mark.parametrize("writer", WRITERS)
def test_tasks_that_start_inside_a_row_group_get_their_own_rows(tmp_path, writer):
    WRITERS[writer](tmp_path / "p")
    assert in_source_batches(dmlx.read_parquet(tmp_path)).equals(ROWS)


def test_on_a_cluster(tmp_path, cluster):
    WRITERS["headers"](tmp_path / "p")
    assert in_source_batches(dmlx.read_parquet(tmp_path)).equals(ROWS)


@pytest.mark.parametrize("writer", ["headers", "index"])
@pytest.mark.parametrize("column", ["size", "list"])
def test_the_last_task_reads_little_more_than_its_share(tmp_path, monkeypatch, tune, writer, column):
    WRITERS[writer](path := tmp_path / "p")
    rows = dmlx.read_parquet(path)
    *_, last = rows.source_batches([column]).map(len).per_partition("test")
    sizes, read = [], handles.LocalFile.read
    monkeypatch.setattr(handles.LocalFile, "read", lambda *args: sizes.append(args[2] - args[1]) or read(*args))
    tune(parquet_buffer_bytes=1024)
    with dask.config.set(scheduler="sync"):
        assert dmlx.engine.compute_one(last) == [1000]
    chunk = pq.read_metadata(path).row_group(0).column(ROWS.column_names.index(column))
    # The first two reads are of the footer, which Arrow then reads again.
    assert 0 < sum(size for size in sizes[2:] if size != 2**16) < chunk.total_compressed_size / 2

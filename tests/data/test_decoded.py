"""A fit decodes its files once."""

import gc
import pickle

import dask
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx import engine
from dmlx.data.parquet import reader
from tests.helpers import mixed_table, model_bytes, write_parts

ROWS = mixed_table(3000)


@pytest.fixture(autouse=True)
def small_tables_are_kept(tune):
    tune(min_decoded_bytes=0, max_block_rows=512)


@pytest.fixture
def decoded_cells(monkeypatch):
    """The number of cells in each piece that this process has decoded."""
    cells = []
    conform = reader.conform

    def count(rows, *args):
        cells.append(rows.num_rows * rows.num_columns)
        return conform(rows, *args)

    monkeypatch.setattr(reader, "conform", count)
    return cells


@pytest.mark.parametrize("n_files", [1, 3, 7])
def test_a_fit_decodes_each_cell_once_and_gives_the_same_model(tmp_path, decoded_cells, n_files):
    folder = write_parts(ROWS, tmp_path / "parts", n_files)
    with dask.config.set(num_workers=3):
        model = dmlx.DecisionTreeClassifier(max_depth=3).fit(folder, "label")
    assert sum(decoded_cells) == ROWS.num_rows * ROWS.num_columns
    assert model_bytes(model) == model_bytes(dmlx.DecisionTreeClassifier(max_depth=3).fit(ROWS, "label"))


def test_without_room_each_pass_reads_the_files(tmp_path, decoded_cells):
    folder = write_parts(ROWS, tmp_path / "parts", 1)
    with dask.config.set({"dmlx.memory-for-rows": ROWS.nbytes, "scheduler": "sync"}):
        dmlx.DecisionTreeClassifier(max_depth=3, generate_features=False).fit(folder, "label")
    assert sum(decoded_cells) == 2 * ROWS.num_rows * ROWS.num_columns


def test_the_rows_are_shared_until_the_last_user_leaves(tmp_path):
    pq.write_table(ROWS, tmp_path / "rows")
    table = dmlx.read_parquet(tmp_path)
    older = table.filter("age > 40").select(["label", "age"])
    expected = ROWS.filter(pc.field("age") > 40).select(["label", "age"])
    gc.collect()
    with dask.config.set({"dmlx.memory-for-rows": "1GB"}):
        free = engine.WorkerCapacity.current().cache_bytes
        with table.decoded_once(table.columns):
            (tmp_path / "rows").unlink()
            with older.decoded_once(older.columns):
                assert older.to_arrow() == expected
            assert table.to_arrow() == ROWS
            assert not engine.fits_in_cache(free)
            with pytest.raises(dmlx.DmlxError, match="is gone"):
                pickle.loads(pickle.dumps(table)).head()
        assert engine.fits_in_cache(free)
    with pytest.raises(dmlx.DmlxError, match="is gone"):
        table.to_arrow()


def test_files_that_a_filter_leaves_out_are_not_decoded(tmp_path, decoded_cells):
    for key in range(3):
        write_parts(ROWS.select(["age"]), tmp_path / f"key={key}", 2)
    table = dmlx.read_parquet(tmp_path).filter("key != 1")
    with table.decoded_once(table.columns):
        assert np.array_equal(table.to_arrow()["key"], np.repeat([0, 2], ROWS.num_rows))
    assert sum(decoded_cells) == 2 * 2 * ROWS.num_rows


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["true", "age > 30"])
def test_a_cluster_keeps_what_each_task_reads(tmp_path, cluster, condition):
    table = dmlx.read_parquet(write_parts(ROWS, tmp_path / "parts", 3)).filter(condition)
    expected = table.to_arrow()
    with table.decoded_once(table.columns):
        for file in (tmp_path / "parts").iterdir():  # The texts' size has been checked, so the decoding has ended.
            file.unlink()
        blocks = [block for part in engine.compute(table.blocks().per_partition("test")) for block in part]
    assert all(block.rows == expected.slice(block.start, 512) for block in blocks)
    assert sum(len(block.rows) for block in blocks) == len(expected)

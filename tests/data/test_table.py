import gc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx import engine
from dmlx.data.groups import grouped_blocks
from dmlx.data.inputs import with_roles
from tests.helpers import mixed_table, write_parts

ROWS = mixed_table(150_000)


def blocks_of(blocks):
    return [block for partition in engine.compute(blocks.per_partition("test")) for block in partition]


class TestCached:
    ROWS = pa.table({"x": np.arange(30_000), "y": np.arange(30_000) / 2})

    @pytest.fixture(autouse=True)
    def small_blocks(self, tune):
        tune(max_block_rows=4096, max_blocks_per_read=2)

    @pytest.mark.parametrize("budget", ["1GB", 1])
    @pytest.mark.parametrize("condition", ["x % 3 > 0", "x < 0"])
    def test_the_source_batches_are_the_blocks(self, budget, condition):
        table = dmlx.as_table(self.ROWS).filter(condition)
        with dask.config.set({"dmlx.memory-for-rows": budget}):
            cached = table.cached()
        assert cached.to_arrow() == table.to_arrow()
        assert cached.select("y").to_arrow() == table.select("y").to_arrow()
        sizes = [len(block.rows) for block in blocks_of(table.blocks()) if len(block.rows)]
        assert cached.per_source_batch("test", len, ["x"]) == sizes

    def test_rows_that_fit_are_read_once_and_count_against_the_budget(self, tmp_path):
        pq.write_table(self.ROWS, tmp_path / "rows")
        gc.collect()
        with dask.config.set({"dmlx.memory-for-rows": "1GB"}):
            free = engine.WorkerCapacity.current().cache_bytes
            cached = dmlx.read_parquet(tmp_path).cached()
            assert not engine.fits_in_cache(free)
            (tmp_path / "rows").unlink()
            assert cached.to_arrow() == self.ROWS
            del cached
            gc.collect()
            assert engine.fits_in_cache(free)

    def test_only_if_small_leaves_a_large_table_alone(self, monkeypatch):
        table = dmlx.as_table(self.ROWS)
        assert table.cached(only_if_small=True) is not table
        monkeypatch.setattr(engine, "copies_per_worker", lambda n_bytes: 2)
        assert table.cached(only_if_small=True) is table


@pytest.mark.parametrize("n_files", [1, 7, 50])
def test_filtered_blocks_follow_row_numbers_alone(tmp_path, n_files):
    table = dmlx.read_parquet(write_parts(ROWS, tmp_path / "parts", n_files)).filter("age > 20")
    expected, blocks = ROWS.filter(pc.field("age") > 20), blocks_of(table.blocks())
    assert len(table) == len(expected)
    assert [block.start for block in blocks] == [0, 65_536, 131_072]
    assert all(block.rows.equals(expected.slice(block.start, 65_536)) for block in blocks)


def test_steps_compose_like_pandas():
    table = dmlx.as_table(ROWS).assign(age="age * 2", old="age > 100").filter("old AND member").drop(["old", "day"])
    frame = ROWS.to_pandas().assign(age=lambda f: f.age * 2).query("age > 100 and member").drop(columns="day")
    pd.testing.assert_frame_equal(table.to_pandas(), frame.reset_index(drop=True))
    pd.testing.assert_frame_equal(table.head(3), frame.head(3).reset_index(drop=True))
    assert table.to_dask().age.sum().compute() == frame.age.sum()


def test_head_reads_on_until_it_has_enough():
    table = dmlx.as_table(pa.table({"n": np.arange(200_000)})).filter("n % 70000 = 1")
    assert table.head(10).n.tolist() == [1, 70_001, 140_001]


def test_an_unused_expression_is_never_evaluated():
    table = dmlx.as_table(pa.table({"text": ["1", "x"]})).assign(number="CAST(text AS INTEGER)")
    assert table.select("text").to_pandas().text.tolist() == ["1", "x"]
    with pytest.raises(dmlx.DmlxError, match="CAST"):
        table.to_pandas()


def test_an_empty_result_keeps_its_columns(tmp_path):
    table = dmlx.as_table(ROWS).filter("age < 0")
    table.to_parquet(tmp_path / "out")
    assert len(table) == 0
    assert dmlx.read_parquet(tmp_path / "out").to_arrow().equals(ROWS.slice(0, 0))


def test_large_ids_with_gaps_stay_exact():
    table = dmlx.as_table(pa.table({"id": [2**60 + 1, None]}))
    assert table.to_pandas().id[0] == table.to_dask().compute().id[0] == 2**60 + 1


def test_arrays_and_dask_collections_are_tables():
    values = np.arange(12.0).reshape(6, 2)
    frame = pd.DataFrame(values)
    for data in (values, values.tolist(), frame, da.from_array(values, (4, 1)), dd.from_pandas(frame, 3)):
        assert dmlx.as_table(data).to_arrow().equals(pa.table({"x0": values[:, 0], "x1": values[:, 1]}))


def test_a_series_of_the_frame_takes_that_column_for_its_role():
    frame = pd.DataFrame({"a": [1, 2], "late": [True, False]})
    assert with_roles(frame, y=frame["late"])[1] == {"y": "late"}
    for y in (frame["late"], frame[["late"]]):
        assert dmlx.DecisionTreeClassifier().fit(frame, y).feature_names_in_.tolist() == ["a"]


def test_pandas_intervals_periods_and_nested_names_are_ordinary_columns():
    frame = pd.DataFrame({"band": pd.cut([1, 9], [0, 5, 10]), "month": pd.period_range("2020-01", periods=2, freq="M")})
    assert dmlx.as_table(pd.concat({"top": frame}, axis=1)).to_arrow().to_pydict() == {
        "('top', 'band')": ["(0, 5]", "(5, 10]"],
        "('top', 'month')": [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-02-01")],
    }


def test_roles_beside_lazy_data_must_be_names():
    with pytest.raises(dmlx.DmlxError, match="y must be the name"):
        with_roles(dmlx.as_table(ROWS), y=np.zeros(len(ROWS)))
    with pytest.raises(dmlx.DmlxError, match="y has 2 values"):
        with_roles(ROWS, y=[1, 2])
    with pytest.raises(dmlx.DmlxError, match="Did you mean 'label'"):
        with_roles(ROWS, y="lable")


def test_groups_come_together_in_row_order():
    groups = blocks_of(grouped_blocks(dmlx.as_table(ROWS), "group", ["age"]))
    keys, seen = ROWS["group"].to_numpy(), []
    for rows, numbers, starts in groups:
        assert rows.equals(ROWS.select(["group", "age"]).take(numbers))
        assert np.array_equal(np.lexsort([numbers, keys[numbers]]), np.arange(len(rows)))
        seen += keys[numbers[starts[:-1]]].tolist()
    assert sorted(seen) == np.unique(keys).tolist()
    assert sum(len(block.rows) for block in groups) == len(ROWS)


class TestWriting:
    def test_rows_return_in_order(self, tmp_path, cluster):
        dmlx.as_table(ROWS).to_parquet(tmp_path / "out")
        assert pq.read_table(tmp_path / "out").equals(ROWS)

    def test_nothing_is_replaced_unless_asked(self, tmp_path):
        dmlx.as_table(ROWS).to_parquet(tmp_path)
        shorter = dmlx.read_parquet(tmp_path).filter("age = 30")
        with pytest.raises(FileExistsError, match="not empty"):
            shorter.to_parquet(tmp_path)
        shorter.to_parquet(tmp_path, overwrite=True)
        assert pq.read_table(tmp_path).equals(ROWS.filter(pc.field("age") == 30))

    def test_a_folder_with_other_files_is_never_replaced(self, tmp_path):
        (tmp_path / "thesis.tex").write_text("years of work")
        with pytest.raises(FileExistsError, match=r"thesis\.tex"):
            dmlx.as_table(ROWS).to_parquet(tmp_path, overwrite=True)

    def test_a_failure_leaves_the_old_output(self, tmp_path):
        dmlx.as_table(ROWS).to_parquet(tmp_path / "out")
        before = sorted(tmp_path.rglob("*"))
        for folder in ("out", "new"):
            with pytest.raises(dmlx.DmlxError, match="CAST"):
                dmlx.as_table(ROWS).assign(bad="CAST(label AS INT)").to_parquet(tmp_path / folder, overwrite=True)
        assert sorted(tmp_path.rglob("*")) == before

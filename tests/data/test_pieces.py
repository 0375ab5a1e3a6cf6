"""Long values and wide tables are read in bounded memory, whatever the footers suggest."""

from itertools import chain
from operator import attrgetter

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyRegressor

import dmlx
from dmlx import engine
from dmlx.data import output
from dmlx.data.plan import block_rows
from dmlx.pipeline.advice.survey import sample_of
from tests.helpers import mixed_table, model_bytes

N_ROWS = 3000
PIECE_BYTES = 2**17
LONG = "lorem ipsum " * 80
DISTINCT = [f"{LONG}{row}" for row in range(N_ROWS)]
REPEATED = [f"{LONG}{row % 3}" if row % 7 else None for row in range(N_ROWS)]
LATE = [LONG if row > N_ROWS // 2 else "" for row in range(N_ROWS)]
CASES = {
    "distinct": (pa.array(DISTINCT), {}),
    "plain": (pa.array(DISTINCT), {"use_dictionary": False}),
    "prefixes": (pa.array(DISTINCT), {"use_dictionary": False, "column_encoding": {"body": "DELTA_BYTE_ARRAY"}}),
    "binary": (pa.array(REPEATED, pa.binary()), {}),
    "repeated": (pa.array(REPEATED), {}),
    "small groups": (pa.array(REPEATED), {"row_group_size": 70}),
    "late": (pa.array(LATE), {}),
    "declared": (pa.array(REPEATED).dictionary_encode(), {}),
    "numbers": (pa.array([[0.5] * 120] * N_ROWS), {}),
    "list of texts": (pa.array([[LONG]] * N_ROWS), {}),
}


@pytest.fixture(autouse=True)
def small_pieces(tune):
    tune(max_piece_bytes=PIECE_BYTES, min_chunk_bytes=PIECE_BYTES)


def write_case(folder, case):
    body, options = CASES[case]
    pq.write_table(pa.table({"n": np.arange(N_ROWS), "body": body}), folder / "rows", **options)
    table = dmlx.read_parquet(folder / "rows")
    return table, pa.table({"n": np.arange(N_ROWS), "body": body.cast(table.schema.field("body").type)})


def pieces_of(table):
    partitions = engine.compute(table.plan.pieces(table.columns).map(list).per_partition("test"))
    return [rows for batches in partitions for pieces in batches for rows in pieces]


@pytest.mark.parametrize("case", CASES)
def test_pieces_are_bounded_by_bytes(tmp_path, case):
    table, expected = write_case(tmp_path, case)
    pieces = pieces_of(table.filter("n >= 0"))
    assert pa.concat_tables(pieces) == expected
    assert max(rows.nbytes for rows in pieces) < 2.5 * PIECE_BYTES


def test_a_step_that_sees_whole_batches_hands_on_pieces(tmp_path):
    table, rows = write_case(tmp_path, "repeated")
    train, _ = dmlx.train_test_split(table, random_state=0)
    pieces = pieces_of(train)
    assert pa.concat_tables(pieces) == dmlx.train_test_split(dmlx.as_table(rows), random_state=0)[0].to_arrow()
    assert max(piece.nbytes for piece in pieces) < 2.5 * PIECE_BYTES


def test_one_file_of_long_values_shortens_the_source_batches(tmp_path, tune):
    tune(max_source_batch_bytes=2**20)
    pq.write_table(pa.table({"body": ["short"] * 100_000}), tmp_path / "0")
    pq.write_table(pa.table({"body": DISTINCT}), tmp_path / "1")
    sizes = dmlx.read_parquet(tmp_path).per_source_batch("test", attrgetter("nbytes"), ["body"])
    assert 2**19 < max(sizes) <= 2**20


def test_written_row_groups_are_bounded_too(tmp_path):
    table, expected = write_case(tmp_path, "repeated")
    table.to_parquet(tmp_path / "out")
    assert pq.read_table(tmp_path / "out") == expected
    [file] = map(pq.ParquetFile, (tmp_path / "out").iterdir())
    assert max(file.read_row_group(group).nbytes for group in range(file.num_row_groups)) < 2.5 * PIECE_BYTES


@pytest.mark.slow
def test_pieces_change_no_split_sample_or_count(tmp_path, tune):
    tune(max_source_batch_bytes=2**20, survey_sample_rows=1000)
    table, rows = write_case(tmp_path, "distinct")
    in_memory = dmlx.as_table(rows)
    assert table.plan.n_source_batches > in_memory.plan.n_source_batches
    train, _ = dmlx.train_test_split(table, random_state=0)
    assert train.to_arrow() == dmlx.train_test_split(in_memory, random_state=0)[0].to_arrow()
    assert sample_of(table, table.columns) == sample_of(in_memory, table.columns)
    assert table.describe().loc["body", "levels"] == N_ROWS
    assert table.to_dask().compute().index.tolist() == list(range(N_ROWS))


def test_rows_far_above_their_footers_size_are_not_cached(tmp_path):
    table, expected = write_case(tmp_path, "repeated")
    with dask.config.set({"dmlx.memory-for-rows": expected.nbytes // 2}):
        cached = table.cached()
    assert cached.to_arrow() == expected
    (tmp_path / "rows").unlink()
    with pytest.raises(dmlx.DmlxError, match="is gone"):
        cached.to_arrow()


def test_a_block_that_would_end_the_worker_is_refused(tmp_path, tune):
    table, _ = write_case(tmp_path, "distinct")
    tune(block_memory_share=1e-7)
    with pytest.raises(dmlx.DmlxError, match=r"'body' takes about .* a row"):
        dmlx.LinearRegression().fit(table, "n")


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [dmlx.LinearRegression(), dmlx.DecisionTreeRegressor(max_depth=2)], ids=repr)
def test_long_categories_give_the_same_model_in_little_memory(tmp_path, tune, estimator):
    table, rows = write_case(tmp_path, "repeated")
    table = table.assign(weight="CASE WHEN body LIKE '%2' THEN 0 ELSE 1 END")
    expected = clone(estimator).fit(table.to_arrow(), "n", "weight")
    tune(block_memory_share=rows.nbytes / 4 / engine.worker_memory())
    [[block]] = engine.compute(table.blocks().per_partition("test"))
    assert block.rows.nbytes < rows.nbytes / 10
    assert model_bytes(clone(estimator).fit(table, "n", "weight")) == model_bytes(expected)
    assert np.array_equal(expected.predict(table).compute(), expected.predict(dmlx.as_table(rows)).compute())


@pytest.mark.parametrize("skipped_bytes", [0, 2**30])
def test_a_wide_table_is_read_in_windows(tmp_path, tune, skipped_bytes):
    tune(max_piece_bytes=2**12, max_window_bytes=2**14, max_skipped_bytes=skipped_bytes)
    rows = mixed_table(N_ROWS)
    pq.write_table(rows, tmp_path / "rows", data_page_size=500, write_batch_size=100)
    table = dmlx.read_parquet(tmp_path)
    read, arguments = table.stored.stream(100, N_ROWS, table.schema)
    windows = list(read(*arguments))
    assert pa.concat_tables(windows) == rows.slice(100)
    assert max(window.nbytes for window in windows) < 2**15


def test_a_block_of_the_widest_table_fits_a_small_worker():
    assert [block_rows(n_columns) for n_columns in (28, 3000, 10_000, 100_000)] == [65_536, 4096, 2048, 256]


def test_texts_keep_their_columns_beside_int96_times(tmp_path):
    """Each row group has its long texts in another column, which changes the order in which they are decoded."""
    times = pa.array(np.arange(600) * 1001, pa.timestamp("ns"))
    short = [str(row) for row in range(300)]
    rows = pa.table({"time": times, "a": DISTINCT[:300] + short, "b": short + DISTINCT[:300]})
    options = {"row_group_size": 300, "use_dictionary": False, "use_deprecated_int96_timestamps": True}
    pq.write_table(rows, tmp_path / "rows", **options)
    assert dmlx.read_parquet(tmp_path / "rows").to_arrow().equals(rows)


@pytest.mark.slow
def test_blocks_with_and_without_dictionaries_are_joined(tmp_path, tune):
    table, rows = write_case(tmp_path, "repeated")
    table = table.filter("body IS NOT NULL")
    model = dmlx.LinearRegression().fit(rows.slice(0, 3), "n")
    member = dmlx.BaggingRegressor(DummyRegressor(), n_estimators=1, random_state=0)

    def results():
        return (
            dmlx.unseen_categories(model, table).to_dict(),
            dmlx.metrics.ndcg_score("n", "n", data=table, groups="body"),
            dmlx.permutation_importance(model, table, "n", n_repeats=1, random_state=0).importances.tolist(),
            member.fit(table, "n").predict(rows.slice(0, 3)).tolist(),
            output.concatenate(chain(*engine.compute(table.blocks().per_partition("test")))),
        )

    tune(max_block_rows=512, max_small_job_cells=0)  # The last block is too short to need a dictionary.
    expected = results()
    tune(block_memory_share=3 * PIECE_BYTES / engine.worker_memory())
    assert results() == expected

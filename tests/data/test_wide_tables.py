"""What is done to save time on each column of a wide table changes no result."""

import pickle

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data.profile import profile
from dmlx.data.schemas import CATEGORICAL, SentSchema, with_mark

FLAT_TYPES = [pa.null(), pa.bool_(), pa.uint64(), pa.binary(3), pa.decimal256(50, 2), pa.timestamp("ns", "Europe/Oslo")]


@pytest.mark.parametrize("kinds", [[], FLAT_TYPES, [pa.list_(pa.float32(), 3), pa.map_(pa.string(), pa.int8())]])
def test_a_schema_arrives_as_it_was_sent(kinds):
    fields = [with_mark(pa.field(f"größe {number}", kind), CATEGORICAL) for number, kind in enumerate(kinds)]
    schema = pa.schema(fields)
    assert pickle.loads(pickle.dumps(SentSchema(schema))).schema.equals(schema, check_metadata=True)


def test_threads_that_share_out_the_columns_of_a_file_find_the_same_profile(tmp_path, tune):
    tune(max_block_rows=64, min_profile_task_cells=1000)
    numbers = np.random.default_rng(0).normal(size=(260, 200))
    rows = pa.table({f"x{position}": values for position, values in enumerate(numbers)})
    pq.write_table(rows, tmp_path / "wide.parquet")
    uses = dict.fromkeys(rows.column_names, "ordered")
    with dask.config.set(scheduler="threads", num_workers=3):
        from_file = profile(dmlx.read_parquet(tmp_path / "wide.parquet"), uses)
    assert from_file == profile(dmlx.as_table(rows), uses)
    assert np.allclose([entry.moments.mean for entry in from_file.columns], numbers.mean(axis=1))

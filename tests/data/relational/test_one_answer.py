"""The same bytes for any files, buckets, memory and cluster, and after a lost worker."""

import dask
import pytest

import dmlx
from dmlx.pipeline.checkpoints import digest_of
from tests.helpers import write_parts


def features(rows):
    table = dmlx.as_table(rows)
    many_groups = table.aggregate(by=["k", "t"], total="sum(x)", spread="stddev(x)", latest="last(s)")
    few_groups = table.aggregate(by="s", mean="avg(x)")
    joined = table.join(many_groups, on=["k", "t"]).join(few_groups, on="s")
    return joined.join_history(table, on="k", time="t", window="9 days", past="sum(x)", kinds="count(DISTINCT n)")


@pytest.mark.slow
def test_no_layout_changes_a_bit(tune, random_rows, tmp_path, request):
    tune(max_block_rows=512)
    rows = random_rows(3000, 0)
    expected = features(rows).to_arrow()
    tune(bucket_rows=800, max_broadcast_bytes=0, max_task_bytes=50_000)
    folder = write_parts(rows, tmp_path / "rows", 7)
    stored = dmlx.read_parquet(folder).schema
    with dask.config.set({"dmlx.memory-for-rows": 0, "scheduler": "sync"}):
        assert features(folder).to_arrow() == expected.set_column(3, "t", expected["t"].cast(stored.field("t").type))
    request.getfixturevalue("cluster")
    assert features(rows).to_arrow() == expected


@pytest.mark.slow
def test_a_lost_worker_changes_nothing(tune, random_rows, empty):
    tune(max_block_rows=512, bucket_rows=400, max_broadcast_bytes=0)
    empty.workers.scale(2)
    empty.wait_for_workers(2)
    table = features(random_rows(1500, 1))
    expected = table.to_arrow()
    address = max(empty.has_what().items(), key=lambda entry: len(entry[1]))[0]
    empty.workers.sync(empty.workers.scheduler.remove_worker, address, stimulus_id="lost")
    assert table.to_arrow() == expected
    assert table.to_dask()["past"].count().compute() == len(expected["past"].drop_null())


def test_a_checkpoints_name_follows_the_steps_and_not_their_progress():
    def chained(window):
        table = dmlx.as_table({"k": [1, 1], "t": [1, 2]})
        for number in range(3):
            table = table.join_history(table, on="k", time="t", window=window, **{f"n{number}": "count(*)"})
        return table

    computed = chained(1)
    computed.to_arrow()
    assert digest_of(computed) == digest_of(chained(1)) != digest_of(chained(2))

import duckdb
import numpy as np
import pyarrow as pa
import pytest


@pytest.fixture(params=["broadcast", "shuffled"])
def plan(request, tune):
    """Runs a test as for small tables, and as for large ones, with several blocks, buckets and segments."""
    if request.param == "shuffled":
        tune(max_block_rows=64, bucket_rows=70, max_broadcast_bytes=0, max_task_bytes=4000)
    return request.param


@pytest.fixture
def random_rows():
    """Returns a function that makes rows with missing values, a hot key and ties in time."""

    def make(n_rows, seed, n_keys=25):
        random = np.random.default_rng(seed)

        def holed(values, kind=None):
            return pa.array(values, kind, mask=random.random(n_rows) < 0.1)

        return pa.table(
            {
                "id": np.arange(n_rows),
                "k": holed(random.integers(n_keys, size=n_rows) * (random.random(n_rows) < 0.7)),
                "s": holed(random.choice(["", "é", "a long piece of text", "a long piece of texu"], n_rows)),
                "t": holed(random.integers(60, size=n_rows) * 43_200, pa.timestamp("s")),
                "x": holed(random.lognormal(0, 3, n_rows)),
                "n": holed(random.integers(-5, 6, n_rows), pa.int8()),
            }
        )

    return make


@pytest.fixture
def assert_like_sql():
    """Returns a function that compares a table with DuckDB's answer to a query over Arrow tables."""

    def check(table, query, **inputs):
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.execute("SET TimeZone = 'UTC'")
            for name, rows in inputs.items():
                connection.register(name, rows)
            expected = connection.sql(query).to_arrow_table()
        actual = table.to_arrow()
        assert actual.column_names == expected.column_names
        assert len(table) == len(expected)
        for field in table.schema:
            assert actual[field.name].type == field.type
            values = expected[field.name].cast(field.type)
            if pa.types.is_floating(field.type):
                np.testing.assert_allclose(actual[field.name], values, rtol=1e-9, atol=1e-12, err_msg=field.name)
            else:
                assert actual[field.name].to_pylist() == values.to_pylist(), field.name

    return check

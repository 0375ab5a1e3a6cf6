"""Values survive the types in which files store them, and damaged files are refused."""

import datetime as dt
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data.schemas import categorical_names
from tests.data.test_parquet import read

BIG = 2**60
FAR = [dt.datetime(2024, 1, 1), dt.datetime(9999, 12, 31), dt.datetime(1, 1, 2), None]
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def write_column(folder, *parts, **options):
    for number, values in enumerate(parts):
        pq.write_table(pa.table({"v": values}), folder / f"{number}.parquet", **options)
    return folder


def unsigned(*values):
    return pa.array(values, pa.uint64())


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ([[-1, BIG + 1], unsigned(BIG + 2)], pa.int64()),
        ([[BIG + 1], unsigned(2**64 - 1)], pa.uint64()),
        ([[-1], unsigned(2**64 - 1)], pa.decimal128(38, 0)),
        ([[BIG, BIG + 1], [float(BIG), 7.0, None]], pa.int64()),
        ([[BIG, BIG + 1], [float(BIG), 0.5]], pa.decimal128(38, 19)),
        ([[Decimal(10**25), Decimal(10**25 + 1)], [7.0]], pa.decimal128(38, 0)),
        ([pa.array([Decimal("1.25")], pa.decimal128(12, 4)), [7]], pa.decimal128(23, 4)),
        ([pa.array([Decimal("1.25")], pa.decimal32(5, 2)), pa.array([7], pa.decimal256(9, 0))], pa.decimal128(11, 2)),
        (
            [pa.array([Decimal("0.5")], pa.decimal128(38, 18)), pa.array([7], pa.decimal128(38, 0))],
            pa.decimal128(38, 18),
        ),
        ([[Decimal(10**50 + 1)], [Decimal("0.5")]], pa.decimal256(52, 1)),
        ([pa.array([2**32 - 1], pa.uint32()), pa.array([-1], pa.int8())], pa.int64()),
    ],
)
def test_numbers_of_several_types_stay_exact(tmp_path, parts, kind):
    column = dmlx.read_parquet(write_column(tmp_path, *parts)).to_arrow()["v"]
    assert column.to_pylist() == [value for part in parts for value in pa.array(part).to_pylist()]
    assert column.type == kind


@pytest.mark.parametrize("ids", [[BIG, BIG + 1], [Decimal(BIG), Decimal(BIG + 1)]])
def test_without_statistics_large_ids_beside_floats_are_refused(tmp_path, ids):
    with pytest.raises(dmlx.DmlxError, match=r"0\.parquet cannot be read as double"):
        read(write_column(tmp_path, ids, [1.0], write_statistics=False))


def test_a_float_is_the_same_value_in_either_width(tmp_path):
    values = [0.1, 1e-7, 2.0**30, -2.7, np.inf, None]
    assert read(write_column(tmp_path, pa.array(values, pa.float32()), values))["v"] == values * 2


IDS = [uuid.UUID(int=0), uuid.UUID(int=2**127 + 256), None]
PERIODS = pd.PeriodIndex(["2020-01", None, "2020-03"], freq="M")
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        (pa.array([key and key.bytes for key in IDS], pa.uuid()), [key and str(key) for key in IDS]),
        (pa.array(["{}", None, "[1]"], pa.json_()), ["{}", None, "[1]"]),
        (pa.array([1, 0, None], pa.int8()).cast(pa.bool8()), [True, False, None]),
        (pa.array(PERIODS), [dt.datetime(2020, 1, 1), None, dt.datetime(2020, 3, 1)]),
        (pa.array(pd.arrays.IntervalArray.from_tuples([(0, 0.5), None, (0.5, 2)])), ["(0.0, 0.5]", None, "(0.5, 2.0]"]),
        (TENSORS, np.arange(12.0).reshape(3, 4).tolist()),
    ],
    ids=["uuid", "json", "bool8", "period", "interval", "tensor"],
)
def test_extension_types_give_plain_values(tmp_path, stored, values):
    assert read(write_column(tmp_path, stored))["v"] == values
    assert dmlx.as_table(pa.table({"v": stored.slice(1)})).to_arrow()["v"].to_pylist() == values[1:]


def test_a_uuid_beside_its_bare_bytes_is_refused(tmp_path):
    stored = pa.array([IDS[1].bytes], pa.uuid())
    with pytest.raises(dmlx.DmlxError, match="'v' is uuid in"):
        read(write_column(tmp_path, stored, stored.storage))


def test_pandas_categories_are_marked_whichever_file_declares_them(tmp_path):
    frame = pd.DataFrame({"code": [1, 2], "plain": [1, 2]})
    for name, stored in [("k=1", frame), ("k=2", frame.astype({"code": "category"}))]:
        (tmp_path / name).mkdir()
        stored.to_parquet(tmp_path / name / "p")
    assert categorical_names(dmlx.read_parquet(tmp_path).schema) == {"code"}


class TestInt96:
    FINE = pa.array([-1, 1, 2, None], pa.timestamp("ns"))

    def test_far_years_survive(self, tmp_path):
        assert read(write_column(tmp_path, FAR, **INT96))["v"] == FAR

    def test_nanoseconds_survive(self, tmp_path):
        write_column(tmp_path, FAR[:1], self.FINE, **INT96)
        assert dmlx.read_parquet(tmp_path).to_arrow()["v"][1:].combine_chunks() == self.FINE

    def test_a_far_year_among_nanoseconds_never_wraps_around(self, tmp_path, tune):
        write_column(tmp_path, self.FINE, FAR, **INT96)
        assert read(tmp_path)["v"][4:] == FAR
        tune(int96_sample_rows=4)
        with pytest.raises(dmlx.DmlxError, match=r"1\.parquet also a time outside"):
            read(tmp_path)


def damage(path, old, new):
    content = path.read_bytes()
    start = content.rindex(old)
    path.write_bytes(content[:start] + new + content[start + len(old) :])


class TestDamage:
    VALUES = np.random.default_rng(0).random(2000)

    @pytest.mark.parametrize("buffer_bytes", [1024, 2**18])
    def test_a_page_that_fails_its_checksum(self, tmp_path, tune, buffer_bytes):
        tune(parquet_buffer_bytes=buffer_bytes)
        write_column(tmp_path, self.VALUES, write_page_checksum=True, compression="none")
        damage(tmp_path / "0.parquet", self.VALUES[500].tobytes(), bytes(8))
        with pytest.raises(dmlx.DmlxError, match=r"0\.parquet.*checksum"):
            read(tmp_path)

    def test_a_wrong_number_of_rows(self, tmp_path):
        write_column(tmp_path, self.VALUES)
        damage(tmp_path / "0.parquet", b"\x16\xa0\x1f", b"\x16\xa0\x0f")  # 2000 becomes 976
        with pytest.raises(dmlx.DmlxError, match="976 rows for 2,000 values"):
            dmlx.read_parquet(tmp_path)

    @pytest.mark.slow
    def test_a_wrong_offset_costs_no_memory(self, tmp_path):
        """A new process has its own peak. The wrong offset makes a checksum look like a page's size."""
        write_column(tmp_path, np.random.default_rng(0).standard_normal(2000, "f4"), write_page_checksum=True)
        damage(tmp_path / "0.parquet", b"\x26\x08\x1c", b"\x26\x0c\x1c")
        program = f"""
import contextlib, dmlx, pyarrow
from dmlx.engine import tuning
for tuning.parquet_buffer_bytes in (1024, 2**18):
    with contextlib.suppress(dmlx.DmlxError):
        print(dmlx.read_parquet({str(tmp_path)!r}).to_arrow())
print(pyarrow.default_memory_pool().max_memory())
"""
        assert int(subprocess.check_output([sys.executable, "-c", program])) < 2**24

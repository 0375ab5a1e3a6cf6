"""What a checkpoint file holds, and what it refuses."""

import datetime
import io
import os
from collections import Counter
from decimal import Decimal
from zoneinfo import ZoneInfo

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import engine
from dmlx.persistence.archive import write_archive
from dmlx.pipeline.checkpoints import Checkpoints
from tests.helpers import mixed_table, model_bytes

PARIS = ZoneInfo("Europe/Paris")
PADDED = np.dtype([("flag", "?"), ("pair", "f4", (2,)), ("inner", [("count", ">i8")])], align=True)


@pytest.fixture
def store(tmp_path):
    """Each call opens the same folder anew, as a resumed run does."""
    return lambda: Checkpoints(fsspec.filesystem("file"), str(tmp_path), lambda: None)


@pytest.fixture
def round_trip(store):
    def write_and_read(value):
        assert store().write("place/", value, True)
        (result,) = store().read("place/")
        return result

    return write_and_read


@pytest.mark.parametrize(
    "value",
    [
        (1, [2.5, -0.0, (None, True)], {(1, 2): "\ud800", 3: ()}, 2**80, float("nan"), float("-inf")),
        [{1}, frozenset("a"), range(1, 9, 2), b"", b"\0a", bytearray(b"a"), Decimal("1.50"), Decimal("NaN")],
        [np.float32(0.1), np.float64(2), np.uint64(2**63), np.True_, np.str_(""), np.datetime64("2020-01"), PADDED],
        [datetime.date(1, 2, 3), datetime.time(4, tzinfo=datetime.UTC), datetime.timedelta(-1, 2, 3)],
        datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=PARIS),
        [pd.Timestamp(1), pd.Timestamp(1, tz=PARIS), pd.Timedelta(1), pd.NaT],
        [engine.Point(("fold",), "loss", 1, 0.5), engine.Point, dmlx.KMeans(3), type(engine.tuning)()],
    ],
)
def test_values_keep_their_types(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.5, np.float16),
        np.zeros((0, 3)),
        np.arange(12, dtype=">i2").reshape(3, 4)[::2, ::-1],
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array([1j]),
        np.array(["a", "grün"]),
        np.array([1, 2], "datetime64[ms]"),
        np.ones(3, PADDED),
        np.array([["a", None], [(1, 2), 2.5]], object),
        np.array([("a", 1)], [("name", object), ("count", "i4")]),
    ],
)
def test_arrays_keep_their_dtype_shape_and_order(round_trip, array):
    _, result = round_trip((np.ones(1, np.uint8), array))
    np.testing.assert_array_equal(result, array, strict=True)
    assert (result.flags.fnc, result.dtype.isalignedstruct) == (array.flags.fnc, array.dtype.isalignedstruct)
    assert result.flags.aligned
    assert result.flags.writeable


def test_frames_and_arrow_arrays_come_back_as_they_were(round_trip):
    keys = pa.table({"when": pa.array([0, None], pa.timestamp("ms", "Europe/Paris")), "id": [2**60, None]})
    frame = dmlx.as_table(keys).to_pandas()
    frame = frame.assign(name=["a", None], mixed=[1, "b"], wait=pd.to_timedelta([1, None]), value=[0.5, np.nan])
    frames = [frame, frame.set_index(["when", "id", "name"]), frame.astype({"name": "category"}).set_index("name")]
    for result, expected in zip(round_trip(frames), frames, strict=True):
        pd.testing.assert_frame_equal(result, expected)
    arrays = [pa.array([1, None, 3])[1:], pa.array([], pa.string()), pa.array(["a", "b"]).dictionary_encode()]
    assert round_trip(arrays) == arrays


def test_fitted_models_come_back_and_still_share_their_parts(round_trip):
    rows = mixed_table(100).select(["size", "colour", "amount"])
    model = make_pipeline(dmlx.SimpleImputer(), dmlx.LinearRegression()).fit(rows.drop(["amount"]), rows["amount"])
    result, last_step = round_trip([model, model[-1]])
    assert model_bytes(result) == model_bytes(model)
    assert last_step is result[-1]


def test_an_entry_can_replace_those_before_it(store):
    for entry, replaces in (("superseded", False), ("first", True), ("second", False)):
        store().write("place/", entry, replaces)
    assert store().read("place/") == ["first", "second"]


def test_what_could_not_be_read_again_is_not_written(store):
    cycle = []
    cycle.append(cycle)
    for value in (os.mkdir, object(), Counter("a"), np.ma.array([1]), np.array([print]), dmlx.Table, cycle):
        assert not store().write("place/", value, False)
    assert not store()


@pytest.mark.parametrize(
    "index",
    [
        {"class": "os.system"},
        {"class": "dmlx.__main__.app"},
        {"object": "dmlx.persistence.checkpoint_file.Decimal", "attributes": {}},
        {"object": "dmlx.pipeline.folder.RunFolder", "attributes": {}},
        {"value": "eval", "arguments": ["1"]},
        {"array": ["O", [1], "C", 0]},
        {"array": ["f8", [2], "C", 0]},
    ],
)
def test_a_checkpoint_can_name_only_plain_values_and_dmlx_records(store, tmp_path, index):
    store().write("place/", None, False)
    write_archive(content := io.BytesIO(), index, buffers=[np.zeros(8, np.uint8)])
    next(tmp_path.rglob("*.entry")).write_bytes(content.getvalue())
    with pytest.raises(dmlx.DmlxError, match="is damaged"):
        store().read("place/")


@pytest.mark.parametrize("original", [b"in the JSON", b"in an array"])
def test_a_changed_byte_is_noticed(store, tmp_path, original):
    store().write("place/", ["in the JSON", np.frombuffer(b"in an array", np.uint8)], False)
    path = next(tmp_path.rglob("*.entry"))
    path.write_bytes(path.read_bytes().replace(original, original.capitalize()))
    with pytest.raises(dmlx.DmlxError, match="is damaged"):
        store().read("place/")

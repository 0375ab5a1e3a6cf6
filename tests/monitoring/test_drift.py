"""A model's summary of its training columns, `dmlx.drift`, and the warnings of `dmlx predict`."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

import dmlx
from dmlx import DmlxError
from dmlx.models.training_record import training_record_of
from tests.cli.calling import invoke
from tests.monitoring.loans import loans

MODEL = "run/models/linear.dmlx"


def changed(model, rows, **options):
    frame = dmlx.drift(model, rows, **options)
    assert ((frame["reason"] != "") == frame["changed"]).all()
    return set(frame.index[frame["changed"]])


def reader_of(rows):
    """A model that takes all the columns."""
    return dmlx.Derive({}).fit(rows)


@pytest.mark.slow
def test_later_rows_with_new_ids_are_no_change_at_any_size(home):
    model = dmlx.load(MODEL)
    for n_rows in (0, 1, 50, 5000):
        assert changed(model, loans(5000, 2, "2031-12-20")[:n_rows]) == set()


@pytest.mark.slow
def test_the_summary_is_of_the_raw_training_rows_and_has_no_ids_or_free_text(home):
    frame = dmlx.drift(dmlx.load(MODEL), "new.parquet")
    training = pd.read_parquet("old.parquet").query("status != 'open' and month < 10")
    assert frame.loc["celsius", "missing_before"] == training["celsius"].isna().mean()
    assert frame.loc["income", "typical_before"] == pytest.approx(training["income"].median(), rel=0.01)
    assert frame.loc["city", "typical_before"] == training["city"].mode()[0]
    kinds = {"loan": "id", "customer_id": "id", "purpose": "text", "opened": "time", "month": "time"}
    assert frame["kind"][list(kinds)].to_dict() == kinds
    index = json.loads(zipfile.ZipFile(MODEL).read("model.json"))
    record = json.dumps(index["model"]["pipeline"][-1][1]["state"]["training_"])
    assert "Oslo" in record and "secret" not in record and "holiday" not in record


@pytest.mark.slow
def test_changed_units_nulls_and_swaps_are_named(home):
    model = dmlx.load(MODEL)
    rows = pd.read_parquet("new.parquet")
    changes = [
        {"income": rows["income"] * 2.54},
        {"gain": rows["gain"] * 100},
        {"celsius": rows["celsius"] * 1.8 + 32},
        {"age": None, "city": np.nan, "purpose": None, "loan": None},
        {"city": rows["product"], "product": rows["city"]},
        {"age": rows["celsius"], "celsius": rows["age"]},
        {"city": rows["age"], "age": rows["city"]},
        {"opened": pd.to_datetime(rows["opened"]).dt.as_unit("s").astype("int64").astype("datetime64[ms]")},
    ]
    for change in changes:
        assert changed(model, rows.assign(**change)) == set(change)


@pytest.mark.slow
def test_predict_warns_and_still_counts_unseen_categories(home, tmp_path):
    rows = pd.read_parquet("new.parquet").assign(celsius=None, age=lambda rows: rows["age"] * 12)
    rows.loc[:2, "city"] = "Lima"
    rows.to_parquet(tmp_path / "rows.parquet")
    result = invoke("predict", MODEL, str(tmp_path / "rows.parquet"), "--out", str(tmp_path / "out"), "--json")
    printed = json.loads(result.stdout)
    assert set(printed["drift"]) == {"age", "celsius"}
    assert printed["unseen_categories"]["city"]["rows"] == 3
    assert "Column 'celsius' has changed since training. 100% of its rows are missing" in result.stderr


@pytest.mark.slow
def test_a_damaged_summary_is_refused_and_another_fit_drops_it(home, tmp_path):
    model = dmlx.load(MODEL)
    record = training_record_of(model)
    age = next(summary for summary in record.columns if summary.name == "age")
    for damage in ({"counts": age.counts[1:]}, {"cuts": age.cuts[::-1]}, {"n_missing": -1}, {"kind": "new"}):
        model[-1].training_ = replace(record, columns=[replace(age, **damage)])
        dmlx.save(model, tmp_path / "damaged.dmlx", overwrite=True)
        with pytest.raises(DmlxError, match="is damaged"):
            dmlx.load(tmp_path / "damaged.dmlx")
    refitted = model[-1].fit({"age": [1, 2, 3, 4]}, [0, 1, 0, 1])
    with pytest.raises(DmlxError, match="reference=TABLE"):
        dmlx.drift(refitted, {"age": [1]})


def test_the_distance_of_a_shift_is_kolmogorovs():
    random = np.random.default_rng(0)
    before = random.normal(size=(4000, 1))
    now = random.normal(1, size=(3000, 1))
    distance = dmlx.drift(reader_of(before), now, reference=before)["distance"].item()
    assert distance == pytest.approx(ks_2samp(before[:, 0], now[:, 0]).statistic, abs=0.02)


def test_another_storage_type_is_no_change():
    before = pd.DataFrame(
        {"rate": [0.1, 0.3, 0.7] * 99, "flag": [True, False, False] * 99, "big": [np.inf, 1, -1] * 99}
    )
    before["nothing"] = None
    assert changed(reader_of(before), before.astype("float32"), reference=before) == set()


@pytest.mark.slow
def test_the_result_is_the_same_on_a_cluster(tune, request):
    tune(max_block_rows=256)
    before = loans(2000, 0)
    now = loans(900, 1).assign(income=1.0)
    alone = dmlx.drift(reader_of(before), now, reference=before)
    request.getfixturevalue("cluster")
    pd.testing.assert_frame_equal(dmlx.drift(reader_of(before), now, reference=before), alone, check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "measured", "swapped"),
    [
        ("flights", "distance", ["carrier", "origin"]),
        ("adult/train.parquet", "age", ["occupation", "workclass"]),
        ("penguins", "bill_length_mm", ["bill_depth_mm", "flipper_length_mm"]),
        ("ames", "Gr_Liv_Area", ["Lot_Area", "Garage_Area"]),
    ],
)
def test_reference_tables_are_silent_until_they_are_changed(reference_data, path, measured, swapped):
    rows = dmlx.read_parquet(reference_data / path).to_pandas().sample(frac=1, random_state=0)[:60_000]
    training = dmlx.as_table(rows[::2])
    held_out = rows[1::2]
    model = reader_of(training)
    for n_rows in (1, 50, len(held_out)):
        assert changed(model, held_out[:n_rows], reference=training) == set()
    swap = dict(zip(swapped, swapped[::-1], strict=True))
    faulty = held_out.assign(**{measured: held_out[measured] * 2.54}).rename(columns=swap)
    assert changed(model, faulty, reference=training) == {measured, *swapped}

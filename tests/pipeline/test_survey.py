import numpy as np
import pyarrow as pa
import pytest

import dmlx
from dmlx import engine
from dmlx.data.profile import profile
from dmlx.pipeline import survey as surveying
from dmlx.pipeline.survey import Target, sample_of, survey

N = 2000
RNG = np.random.default_rng(0)
NOISE, AMOUNT = RNG.standard_normal(N), np.sort(RNG.lognormal(size=N))  # so the rows are sorted by their target
FLAG = np.median(AMOUNT) < AMOUNT


def target_of(table, name):
    return Target(name, profile(table, {name: "classes"}).columns[0].levels if name == "flag" else None)


def kinds(columns, target=None):
    table = dmlx.as_table(pa.table(columns))
    found = survey(table, [name for name in columns if name != target], target and target_of(table, target))
    return {concern.column: concern.kind + " (cast)" * concern.can_cast for concern in found.concerns}


def texts(template, values):
    return [template.format(value) for value in values]


def test_ids_are_told_from_measurements():
    ids = {
        "row": RNG.permutation(N),
        "row as float": RNG.permutation(N) + 0.0,
        "row as text": texts("{}", RNG.permutation(N)),
        "serial": np.cumsum(RNG.integers(1, 10**6, N)),
        "hash": RNG.integers(0, 2**64, N, np.uint64),
        "uuid": texts("u{:x}", RNG.integers(0, 2**62, N)),
        "orderId": RNG.integers(0, 10**12, N),
        "customer_id": RNG.integers(0, 400, N),
    }
    others = {
        "bytes": RNG.integers(0, 10**12, N),
        "paid": RNG.integers(0, 400, N),
        "noise": NOISE,
        "store_id": RNG.integers(0, 30, N),
        "town": texts("t{}", RNG.integers(0, 400, N)),
        "when": np.arange(N).astype("datetime64[s]"),
    }
    assert kinds(ids | others) == dict.fromkeys(ids, "id")


def test_numbers_as_text_are_told_from_codes():
    columns = {
        "plain": [" ", "n/a", None, " +1e3 ", *texts("{:.2f}", NOISE[4:])],
        "money": texts("${:,.2f}", 1000 * AMOUNT),
        "stray": ["unknown", *texts("{:.2f}", NOISE[1:])],
        "postcode": texts("{:05}", RNG.integers(0, 50, N)),
        "bit": texts("{}", RNG.integers(0, 2, N)),
    }
    assert kinds(columns) == {"plain": "numbers as text (cast)", "money": "numbers as text", "stray": "numbers as text"}


def test_columns_that_say_nothing():
    columns = {"one": [1] * N, "word": ["a"] * N, "none": pa.nulls(N), "nested": [{"a": 1}] * N}
    kept = {"or missing": [1, None] * (N // 2), "once": [0] * (N - 1) + [1], "vector": [[x, x] for x in NOISE]}
    assert kinds(columns | kept) == dict.fromkeys(["one", "word", "none"], "constant") | {"nested": "unusable"}


def test_leaks_of_a_class_are_told_from_good_features():
    leaks = {
        "source": AMOUNT,
        "recoded": texts("s{}", 2 * RNG.integers(0, 20, N) + FLAG),
        "gaps": pa.array(NOISE, mask=FLAG),
        "refund": np.where(FLAG, np.abs(NOISE), 0),
        "nearly": FLAG ^ (RNG.random(N) < 0.002),
    }
    others = {"good": FLAG + 0.3 * NOISE, "likely": FLAG ^ (RNG.random(N) < 0.05), "few": RNG.integers(0, 3, N)}
    assert kinds(leaks | others | {"flag": FLAG}, "flag") == dict.fromkeys(leaks, "leak")


def test_leaks_of_an_amount_are_told_from_good_features():
    leaks = {"log": np.log(AMOUNT), "inverse": 1 / AMOUNT, "as text": texts("{:.3f}", AMOUNT)}
    others = {"good": np.log(AMOUNT) + 0.25 * NOISE, "half": FLAG, "noise": NOISE}
    assert kinds(leaks | others | {"amount": AMOUNT}, "amount") == dict.fromkeys(leaks, "leak")


def test_repeated_rows_make_no_leak():
    columns = {"noise": NOISE, "source": AMOUNT, "flag": FLAG}
    assert kinds({name: np.repeat(values, 3) for name, values in columns.items()}, "flag") == {"source": "leak"}


@pytest.mark.parametrize("n_rows", [10, 40, 150])
def test_small_tables_of_noise_raise_no_alarm(n_rows):
    rng = np.random.default_rng(n_rows)
    columns = {f"x{at}": rng.integers(0, 10 ** (1 + at % 6), n_rows) for at in range(30)}
    assert kinds(columns | {"flag": rng.random(n_rows) < 0.3}, "flag") == {}


def test_the_sample_is_bounded_keeps_a_rare_class_and_is_the_same_on_a_cluster(cluster, monkeypatch):
    monkeypatch.setattr(surveying, "SAMPLE_ROWS", 2000)
    row = np.arange(150_000)
    table = dmlx.as_table(pa.table({"row": row, "flag": row >= len(row) - 50, "cause": np.maximum(row, len(row) - 51)}))
    target = target_of(table, "flag")
    sample = sample_of(table, ["row"], target)
    assert 1800 < len(sample) < 2300
    assert sample["flag"].to_numpy().sum() == 50
    assert np.median(sample["row"]) == pytest.approx(75_000, rel=0.1)
    with engine.in_this_process():
        assert sample_of(table, ["row"], target) == sample
    assert [concern[:2] for concern in survey(table, ["row", "cause"], target).concerns] == [
        ("row", "id"),
        ("cause", "leak"),
    ]

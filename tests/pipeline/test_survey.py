import numpy as np
import pyarrow as pa
import pytest

import dmlx
from dmlx import engine
from dmlx.data.profile import profile
from dmlx.pipeline.advice.survey import Target, sample_of, survey

N = 2000
RNG = np.random.default_rng(0)
NOISE, AMOUNT = RNG.standard_normal(N), np.sort(RNG.lognormal(size=N))  # so the rows are sorted by their target
FLAG = np.median(AMOUNT) < AMOUNT


def target_of(table, name):
    return Target(name, profile(table, {name: "classes"}).columns[0].levels if name == "flag" else None)


def kinds(columns, target=None):
    table = dmlx.as_table(pa.table(columns))
    found = survey(table, [name for name in columns if name != target], target and target_of(table, target))
    return {concern.column: label_of(concern) for concern in found.concerns}


def label_of(concern):
    is_kept_leak = concern.kind == "leak" and not concern.drop
    return concern.kind + " (cast)" * concern.can_cast + " (kept)" * is_kept_leak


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
        "Unnamed: 0": np.arange(N) % (N - 5),
    }
    others = {
        "customer_id": RNG.integers(0, 400, N),
        "user_id": texts("u{}", RNG.integers(0, N, N)),
        "created_at": 1_700_000_000 + np.cumsum(RNG.integers(1, 1000, N)),
        "bytes": RNG.integers(0, 10**12, N),
        "paid": RNG.integers(0, 400, N),
        "noise": NOISE,
        "store_id": RNG.integers(0, 30, N),
        "town": texts("t{}", RNG.integers(0, 400, N)),
        "when": np.arange(N).astype("datetime64[s]"),
    }
    assert kinds(ids | others) == dict.fromkeys(ids, "id")


def test_an_id_is_one_of_rows_only_if_all_the_rows_say_so(tune):
    tune(survey_sample_rows=1000)
    row = np.arange(100_000)
    assert kinds({"order_id": row // 2, "line_id": row}) == {"line_id": "id"}


def test_what_looks_like_an_id_stays_as_far_as_it_bears_on_the_target():
    rng = np.random.default_rng(1)
    has_coupon = rng.random(N) < 0.3
    columns = {
        "day": np.arange(N),
        "shuffled": rng.permutation(N),
        "coupon": pa.array(texts("c{}", range(N)), mask=~has_coupon),
        "note": pa.array(texts("n{}", range(N)), mask=rng.random(N) < 0.3),
        "amount": np.arange(N) / N + has_coupon + NOISE,
    }
    table = dmlx.as_table(pa.table(columns))
    concerns = survey(table, table.columns[:-1], Target("amount", None)).concerns
    assert {concern.column: (concern.drop, concern.derive) for concern in concerns} == {
        "shuffled": (True, None),
        "coupon": (False, '"coupon" IS NULL'),
        "note": (True, None),
    }


@pytest.mark.parametrize("seed", range(3))
def test_numbers_as_text_are_told_from_codes(seed):
    rng = np.random.default_rng(seed)
    branch, age = rng.integers(1, 40, N), rng.integers(18, 90, N)
    amounts = {
        "plain": [" ", "n/a", None, " +1e3 ", *texts("{:.2f}", NOISE[4:])],
        "money": texts("${:,.2f}", 1000 * rng.lognormal(size=N)),
        "with an effect": age,
        "count": rng.poisson(3, N),
        "score": rng.normal(650, 60, N).astype(int),
        "pay": rng.integers(30_000, 99_000, N),
        "rounded pay": 1000 * rng.integers(30, 99, N),
        "list price": rng.choice([1299, 1499, 1999, 2499, 3000], N),
        "vintage": rng.integers(1990, 2020, N),
        "num": rng.integers(0, 50, N),
        "index": rng.normal(100, 5, N).round(1),
        "debt": rng.integers(-500, 500, N),
    }
    codes = {
        "padded": texts("{:05}", rng.integers(0, 50, N)),
        "sparse": rng.choice(rng.integers(10_000, 99_999, 700), N),
        "dense": rng.integers(10_001, 10_200, N),
        "short": rng.choice(rng.integers(200, 999, 60), N),
        "long": rng.choice(rng.integers(10**17, 10**18, 50), N),
        "diagnosis_code": rng.choice([250.01, 401.9, 272.4], N),
        "store_id": rng.integers(1, 30, N),
        "branch": branch,
        "bit": rng.integers(0, 2, N),
    }
    columns = {name: pa.array(values).cast(pa.string()) for name, values in (amounts | codes).items()}
    target = rng.normal(size=40)[branch] + ((age - 50) / 20) ** 2 + NOISE
    assert kinds(columns | {"amount": target}, "amount") == dict.fromkeys(amounts, "numbers as text (cast)")


def test_one_row_outside_the_sample_can_rule_out_a_cast(tune):
    tune(survey_sample_rows=1000)
    numbers = texts("{}", np.arange(70_000) % 97)
    days = texts("{}/1/2020", 1 + np.arange(70_000) % 12)
    last_rows = {"stray": ">100", "padded": "007", "marked": "N/A"}
    columns = {name: [*numbers, last] for name, last in last_rows.items()} | {"day": [*days, "13/1/2020"]}
    table = dmlx.as_table(pa.table(columns))
    stray, marked, day = survey(table, table.columns).concerns
    assert (stray.column, stray.derive, stray.drop, "'>100'" in stray.reason) == ("stray", None, False, True)
    derived = table.assign(marked=marked.derive, day=day.derive).to_pandas()
    assert derived["marked"].isna().sum() == 1
    assert (str(derived["day"].min())[:10], str(derived["day"].max())[:10]) == ("2020-01-01", "2020-01-13")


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
    leaks |= {"half": FLAG, "band": texts("b{}", np.digitize(AMOUNT, [0.5, 1, 3]))}
    leaks |= {"partial copy": pa.array(AMOUNT, mask=NOISE > 0)}
    others = {"good": np.log(AMOUNT) + 0.25 * NOISE, "noise": NOISE}
    assert kinds(leaks | others | {"amount": AMOUNT}, "amount") == dict.fromkeys(leaks, "leak")


def test_a_feature_that_may_be_honest_is_named_but_kept():
    rng = np.random.default_rng(2)
    patient = rng.integers(0, 60, N) + 60 * FLAG
    suspects = {
        "parted": 8 * FLAG + NOISE,
        "closed_on": pa.array(rng.random(N), mask=~FLAG | (rng.random(N) < 0.3)),
        "patient_id": rng.permutation(120)[patient],
        "ward": texts("w{}", patient),
    }
    assert kinds(suspects | {"flag": FLAG}, "flag") == dict.fromkeys(suspects, "leak (kept)")
    columns = {"yesterday": np.log(AMOUNT) + 0.07 * NOISE, "amount": AMOUNT}
    assert kinds(columns, "amount") == {"yesterday": "leak (kept)"}
    assert kinds({"is_large": FLAG, "amount": 100 * FLAG + NOISE}, "amount") == {}


def test_repeated_rows_make_no_leak():
    columns = {"noise": NOISE, "source": AMOUNT, "flag": FLAG}
    assert kinds({name: np.repeat(values, 3) for name, values in columns.items()}, "flag") == {"source": "leak"}


@pytest.mark.parametrize("n_rows", [10, 40, 150])
def test_small_tables_of_noise_raise_no_alarm(n_rows):
    rng = np.random.default_rng(n_rows)
    columns = {f"x{at}": rng.integers(0, 10 ** (1 + at % 6), n_rows) for at in range(30)}
    assert kinds(columns | {"flag": rng.random(n_rows) < 0.3}, "flag") == {}


def test_the_sample_is_bounded_keeps_a_rare_class_and_is_the_same_on_a_cluster(cluster, tune):
    tune(survey_sample_rows=2000)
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

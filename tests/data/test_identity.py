"""Ids of any type behave as their text form does."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dmlx
from dmlx.data import identity, profile
from dmlx.data.columns import Column
from dmlx.data.groups import grouped_blocks
from dmlx.data.identity import codes_in, hashes_of, label_texts, position_of, union
from dmlx.errors import UnseenCategoryWarning

N_IDS, N_ROWS = 6, 240
STEPS = range(N_IDS)


def decimals(first, scale, kind):
    return pa.array([Decimal(f"{first + step}e-{scale}") for step in STEPS], kind)


# Each holds neighbouring values in rising order, so a rounding merges some.
IDS = {
    "int64 minimum": pa.array([-(2**63), -(2**63) + 1, -1, 2**53, 2**53 + 1, 2**63 - 1]),
    "large int64": pa.array([2**60 + step for step in STEPS]),
    "uint64": pa.array([0, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1], pa.uint64()),
    "decimal32": decimals(10**8, 4, pa.decimal32(9, 4)),
    "decimal64": decimals(10**17, 0, pa.decimal64(18, 0)),
    "decimal128": decimals(10**37, 0, pa.decimal128(38, 0)),
    "decimal128 fractions": decimals(10**37, 37, pa.decimal128(38, 37)),
    "decimal256": decimals(-(10**75), 10, pa.decimal256(76, 10)),
    "bytes": pa.array([b"", b"\x00", b"a\x00b", b"a\x00c", b"\xfe", b"\xff"]),
    "fixed bytes": pa.array([bytes([255, step]) for step in STEPS], pa.binary(2)),
    "float32": pa.array([float(2**30 + 128 * step) for step in STEPS], pa.float32()),
    "nanoseconds": pa.array([1_700_000_000 * 10**9 + step for step in STEPS], pa.timestamp("ns", "Asia/Tokyo")),
    "durations": pa.array(STEPS, pa.duration("ms")),
}
TEXT = pa.array([f"id{step}" for step in STEPS])
each_type = pytest.mark.parametrize("ids", IDS.values(), ids=IDS)

rng = np.random.default_rng(0)
CODES = rng.permutation(np.arange(N_ROWS) % N_IDS)
X = CODES + rng.normal(size=N_ROWS)
EFFECTS = rng.normal(size=N_IDS)


def rows_with(ids):
    return pa.table({"id": ids.take(CODES), "x": X, "y": EFFECTS[CODES] + X})


def reloaded(model, tmp_path):
    dmlx.save(model, tmp_path / "model.dmlx", overwrite=True)
    return dmlx.load(tmp_path / "model.dmlx")


@each_type
def test_categories(ids, tmp_path):
    rows, as_text = rows_with(ids), rows_with(TEXT)
    model = dmlx.LinearRegression(categorical_features=["id"])
    expected = model.fit(as_text, "y").predict(as_text)
    assert_array_equal(reloaded(model.fit(rows, "y"), tmp_path).predict(rows), expected)
    assert len(set(model.term_names_)) == N_IDS + 1
    with pytest.warns(UnseenCategoryWarning, match=f"{N_ROWS // N_IDS} rows"):
        model.fit(rows.filter(CODES != 4), "y").predict(rows)


@each_type
def test_an_imputer_keeps_categories_apart(ids, tmp_path):
    def imputed(values):
        rows = pa.table({"id": values.take(pa.array([*STEPS, 3, None]))})
        imputer = reloaded(dmlx.SimpleImputer(categorical_features=["id"]).fit(rows), tmp_path)
        assert len(imputer.statistics_) == 1
        return dmlx.OneHotEncoder(categorical_features=["id"]).fit_transform(imputer.transform(rows)).to_pandas().values

    assert_array_equal(imputed(ids), imputed(TEXT))


@each_type
def test_labels(ids, tmp_path):
    rows, as_text = rows_with(ids).drop_columns("y"), rows_with(TEXT).drop_columns("y")
    expected = dmlx.LogisticRegression(class_weight={"id3": 5.0}).fit(as_text, "id")
    model = reloaded(dmlx.LogisticRegression(class_weight={ids[3].as_py(): 5.0}).fit(rows, "id"), tmp_path)
    assert model.class_weight == {ids[3].as_py(): 5.0}
    assert_array_equal(model.predict_proba(rows), expected.predict_proba(as_text))
    assert model.score(rows, "id") == expected.score(as_text, "id")
    chosen = expected.predict_proba(as_text).argmax(axis=1)
    assert_array_equal(model.predict(rows), model.classes_[chosen])
    assert dmlx.metrics.accuracy_score(rows["id"], model.predict(rows)) == expected.score(as_text, "id")
    scored = dmlx.predict(model, rows).to_arrow()
    assert scored["prediction"].to_pylist() == ids.take(chosen).to_pylist()
    assert len(set(scored.column_names)) == N_IDS + 1


@each_type
def test_groups(ids):
    table = dmlx.as_table(rows_with(ids))
    held_out = [set(CODES[test]) for _, test in dmlx.GroupKFold(N_IDS).split(rows_with(ids), groups="id")]
    assert sorted(held_out, key=min) == [{code} for code in STEPS]
    [[groups]] = dmlx.engine.compute(grouped_blocks(table, "id", []).per_partition("groups"))
    assert_array_equal(CODES[groups.row_numbers], np.sort(CODES))
    assert_array_equal(groups.starts, np.arange(0, N_ROWS + 1, N_ROWS // N_IDS))


@each_type
def test_users_and_items(ids):
    def predictions(values):
        rows = pa.table({"user": values.take(CODES), "item": values.take(np.roll(CODES, 1)), "rating": X})
        model = dmlx.ALSRecommender(n_factors=2, max_iter=2).fit(rows, "rating")
        return model.predict(rows), model.recommend(values[4].as_py(), exclude_seen=False).to_arrow()["score"]

    assert_array_equal(np.concatenate(predictions(ids)), np.concatenate(predictions(TEXT)))


@pytest.mark.parametrize("name", [name for name in IDS if "bytes" not in name])
def test_a_tree_parts_neighbouring_ordered_values(name, tmp_path):
    rows = pa.table({"id": IDS[name].take(CODES), "y": EFFECTS[CODES]})
    model = reloaded(dmlx.DecisionTreeRegressor().fit(rows, "y"), tmp_path)
    assert_allclose(model.predict(rows), EFFECTS[CODES], atol=1e-6)


def test_ranks_of_a_sample_keep_the_order(tune):
    tune(max_ranks=50)
    rows = pa.table({"id": pa.array([Decimal(10**37 + step) for step in range(1000)])})
    column = profile.profile(dmlx.as_table(rows), {"id": "ordered"}, bins=255).columns[0].column
    expected = [sum(rank < value for rank in column.ranks.to_pylist()) for value in rows["id"].to_pylist()]
    assert len(column.ranks) == 50
    assert column.ordered(rows).tolist() == expected


@pytest.mark.parametrize("categorical", [None, ["id"]])
def test_large_hashes_only_in_the_last_block(categorical):
    codes = np.append(np.zeros(70_000, int), STEPS)
    hashes = np.array([2**62, 2**62 + 1, 2**63, 2**63 + 1, 2**63 + 2, 2**64 - 1], np.uint64)
    rows = pa.table({"id": hashes[codes], "y": EFFECTS[codes]})
    model = dmlx.DecisionTreeRegressor(categorical_features=categorical).fit(rows, "y")
    assert_allclose(model.predict(rows[-N_IDS:]), EFFECTS, atol=1e-4)


def typed(numbers, kind):
    convert = int if pa.types.is_integer(kind) else float if pa.types.is_floating(kind) else Decimal
    return pa.array([convert(number) for number in numbers], kind)


SAME_VALUES = [
    [typed(["0.1", "0.2", "7"], kind) for kind in (pa.float32(), pa.float64(), pa.decimal128(38, 18))],
    [typed([0, 1, 100], kind) for kind in (pa.int8(), pa.uint64(), pa.float32(), pa.decimal256(50, 3))],
    [typed([2**60, 2**60 + 1, 2**62], kind) for kind in (pa.int64(), pa.uint64(), pa.decimal128(25, 2))],
    [typed([1, 2**63, 2**63 + 2048], kind) for kind in (pa.uint64(), pa.float64(), pa.decimal128(20, 0))],
    [pa.array(["ab", "cd", "é"]).cast(kind) for kind in (pa.string(), pa.binary(), pa.binary(2))],
    [
        pa.array([datetime.date(2020, 1, day) for day in (1, 2, 3)]).cast(pa.timestamp("s")).cast(kind)
        for kind in (pa.date32(), pa.timestamp("ms"), pa.timestamp("ns", "America/Lima"))
    ],
]


@pytest.mark.parametrize("forms", SAME_VALUES, ids=lambda forms: str(forms[0].type))
def test_equal_values_match_across_types(forms):
    for fitted in forms:
        model = dmlx.LinearRegression(categorical_features=["id"]).fit(pa.table({"id": fitted}), EFFECTS[:3])
        for given in forms:
            assert_array_equal(model.predict(pa.table({"id": given})), model.predict(pa.table({"id": fitted})))
            assert codes_in(given[::-1], fitted).tolist() == [2, 1, 0]
            assert_array_equal(hashes_of(given), hashes_of(fitted))
            assert codes_in(given, union(fitted[:2], given[1:])).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (pa.array([2**53 + 1]), pa.array([2.0**53])),
        (pa.array([2**64 - 1], pa.uint64()), pa.array([-1, 2**63 - 1])),
        (pa.array([1.5, np.inf, np.nan, 1e300]), pa.array([1, 2])),
        (pa.array([Decimal("0.10000000000000000001")]), pa.array([0.1])),
        (pa.array([0.100000001]), pa.array([0.1])),
        (pa.array([2.0**24], pa.float32()), pa.array([2.0**24 + 1])),
        (pa.array([2]), pa.array([False, True])),
        (pa.array([b"\xff"]), pa.array(["ÿ"])),
        (pa.array([1001], pa.timestamp("ns")), pa.array([1], pa.timestamp("us"))),
        (pa.array(["1"]), pa.array([1])),
    ],
)
def test_near_values_do_not_match(values, levels):
    assert (codes_in(values, levels) == -1).all()


def test_fractions_match_after_rounding_to_float32():
    levels = np.array([0.1, 1 / 3])
    for values in (levels.astype(np.float32), levels[:1].astype(np.float32).astype(np.float64)):
        assert codes_in(pa.array(values), pa.array(levels)).tolist() == list(range(len(values)))


def test_columns_of_format_1_still_round():
    hashes = pa.array([2**63 + 1, 2**64 - 5], pa.uint64())
    column = Column("id", "numbers", levels=pa.array([2.0**63, 2.0**64]))
    assert column.codes(pa.table({"id": hashes})).tolist() == [0, 1]


def test_single_values_and_texts():
    assert [position_of(key, pa.array([1, 7])) for key in (7.0, Decimal(7), "7", 2**70, object())] == [1, 1, -1, -1, -1]
    assert position_of(np.datetime64("2020-01-02"), pa.array([datetime.datetime(2020, 1, 2)])) == 0
    assert label_texts(pa.array([b"0xff", b"\xff"])) == ["0x30786666", "0xff"]


@pytest.mark.parametrize("empty", [pa.nulls(N_ROWS), pa.nulls(N_ROWS, pa.string()), np.full(N_ROWS, np.nan)])
@pytest.mark.parametrize("later", [TEXT, IDS["nanoseconds"], pa.array([[1, 2]] * N_IDS), pa.array(STEPS)])
@pytest.mark.filterwarnings("ignore::dmlx.errors.UnseenCategoryWarning")
def test_a_column_without_values_may_hold_anything_later(empty, later):
    model = dmlx.LinearRegression().fit(pa.table({"x": X, "note": empty}), EFFECTS[CODES])
    expected = model.predict(pa.table({"x": X, "note": empty}))
    assert_allclose(model.predict(pa.table({"x": X, "note": later.take(CODES)})), expected)


@pytest.mark.parametrize("n_distinct", [40, 9000])
def test_long_columns_of_text_get_the_codes_that_arrow_gives(n_distinct):
    rng = np.random.default_rng(0)
    stems = ["", "a", "a\0", "12345678", "same start {} same ending", "é{}", "{}", "a long beginning, then {}"]
    texts = [None, *dict.fromkeys(stems[number % 8].format(number) for number in range(n_distinct))]
    values = pa.array(texts).take(rng.integers(0, len(texts), 20_000)).slice(3)
    distinct, positions = identity.distinct_values(values)
    expected = values.dictionary_encode()
    assert distinct.equals(expected.dictionary)
    assert np.array_equal(positions, expected.indices.fill_null(len(distinct)))
    for levels in (distinct[::2], distinct[:0], pa.array([None, "a", "a", ""])):
        codes = identity.codes_in(pa.chunked_array([values[:5], values[:0], values[5:]]), levels)
        assert np.array_equal(codes, pc.index_in(values, levels, skip_nulls=True).fill_null(-1))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32])
def test_long_columns_of_small_numbers_get_the_codes_of_short_ones(dtype):
    short = np.array([-100, 0, 1, 100, 3]).astype(dtype)
    levels = pa.array([100.0, 1.0, 0.5, -100.0])
    expected = np.tile(identity.codes_in(pa.array(short), levels), 2000)
    assert np.array_equal(identity.codes_in(pa.array(np.tile(short, 2000)), levels), expected)

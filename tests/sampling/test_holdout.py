import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dmlx
from tests.helpers import write_parts

FRAME = pd.DataFrame({"n": np.arange(140_000), "y": np.repeat(["a", "b", "c"], [100_000, 39_990, 10])})
FRAME["id"] = FRAME["n"] // 10


@pytest.mark.parametrize(
    "options", [{}, {"stratify": "y"}, {"groups": "id"}, {"groups": "id", "stratify": "y"}], ids=str
)
def test_the_sides_part_the_rows_whatever_the_files(options, tmp_path):
    train, test = dmlx.train_test_split(FRAME, test_size=0.2, **options)
    assert len(test) == 28_000
    assert pd.concat([train, test]).sort_index().equals(FRAME)
    assert test["n"].mean() == pytest.approx(70_000, rel=0.03)
    if "stratify" in options:
        assert (test["y"].value_counts() - FRAME["y"].value_counts() / 5).abs().max() <= 10 * ("groups" in options)
    if "groups" in options:
        assert not set(train["id"]) & set(test["id"])
    _, lazy = dmlx.train_test_split(write_parts(pa.table(FRAME), tmp_path / "parts", 7), test_size=0.2, **options)
    assert lazy.columns == ["n", "y", "id"]
    assert lazy.to_pandas()["n"].tolist() == test["n"].tolist()


def test_counts_seeds_and_order():
    X = np.arange(20)[:, None]
    assert dmlx.train_test_split(X, test_size=3, shuffle=False)[1].tolist() == [[17], [18], [19]]
    first, again, other = (dmlx.train_test_split(X, random_state=seed)[1].tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((FRAME["y"][:5],), {}, "140,000 rows together with 5"),
        ((dmlx.as_table(FRAME),), {}, "Keep the target in it"),
        ((0.2,), {}, "Give options by name"),
        ((), {"train_size": 0.5, "test_size": 0.2}, "must add up"),
        ((), {"stratify": ["y", "idd"]}, "Did you mean 'id'"),
        ((), {"test_size": 1.0}, "test_size"),
        ((), {"test_size": 140_000}, "leaves none"),
    ],
)
def test_bad_arguments_are_named(args, options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.train_test_split(FRAME, *args, **options)


@pytest.mark.parametrize("max_strata", [10_000, 0], ids=["listed strata", "shuffled strata"])
def test_every_row_has_the_same_chance_of_being_tested(max_strata, tune):
    tune(max_listed_strata=max_strata)
    labels = np.repeat(np.arange(7), [1, 1, 2, 2, 3, 4, 7])
    times_tested = np.zeros(20)
    for seed in range(200):
        test = dmlx.train_test_split(np.arange(20), test_size=0.3, stratify=labels, random_state=seed)[1]
        assert len(test) == 6
        assert np.abs(np.bincount(labels[test], minlength=7) - 0.3 * np.bincount(labels)).max() < 1
        times_tested[test] += 1
    assert times_tested / 200 == pytest.approx(0.3, abs=0.11)


@pytest.mark.slow
def test_many_strata_of_two_columns_get_their_shares_whatever_the_files(tmp_path, tune, cluster):
    rng = np.random.default_rng(0)
    users = rng.integers(0, 15_000, 140_000).astype(np.uint64) + np.uint64(2**63)
    rows = pa.table(
        {
            "n": np.arange(140_000),
            "user": pa.array(users, mask=rng.random(140_000) < 0.3),
            "kind": rng.choice(["a", "b"], 140_000),
        }
    )
    test = dmlx.train_test_split(rows, test_size=0.2, stratify=["user", "kind"])[1]
    marked = rows.append_column("tested", pa.array(np.isin(rows["n"], test["n"])))
    counts = marked.group_by(["user", "kind"]).aggregate([("tested", "sum"), ("tested", "count")]).to_pandas()
    assert len(test) == 28_000
    assert (counts["tested_sum"] - 0.2 * counts["tested_count"]).abs().max() < 1
    assert np.mean(test["n"]) == pytest.approx(70_000, rel=0.02)

    tune(strata_bucket_rows=20_000)
    lazy = dmlx.train_test_split(write_parts(rows, tmp_path / "parts", 7), test_size=0.2, stratify=["user", "kind"])
    assert lazy[1].to_arrow().equals(test)


def test_a_group_in_two_strata_is_found_among_pooled_groups(tune):
    tune(max_listed_groups=16)
    frame = pd.DataFrame({"id": np.arange(2000) // 2, "y": np.arange(2000) // 2 % 2})
    train, test = dmlx.train_test_split(frame, groups="id", stratify="y")
    assert not set(train["id"]) & set(test["id"])
    frame.loc[0, "y"] = 1
    with pytest.raises(dmlx.DmlxError, match="more than one stratum"):
        dmlx.train_test_split(frame, groups="id", stratify="y")


def test_several_arrays_are_split_alike_and_keep_their_kinds():
    numbers = np.arange(20)
    texts = [f"text {number}" for number in numbers]
    matrix = scipy.sparse.coo_matrix(numbers[:, None])
    parts = dmlx.train_test_split(texts, matrix, pd.Series(numbers), train_size=0.7, stratify=numbers % 2)
    test_texts, test_matrix, test_series = parts[1::2]
    assert np.bincount(test_series % 2).tolist() == [3, 3]
    assert list(test_texts) == [f"text {number}" for number in test_series]
    assert test_matrix.toarray().ravel().tolist() == test_series.index.tolist()
    assert sorted([*parts[4], *test_series]) == numbers.tolist()

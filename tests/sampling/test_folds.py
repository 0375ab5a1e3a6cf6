import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn import model_selection as peer

import dmlx
from tests.helpers import write_parts

LABELS = np.repeat([0, 1, 2], [100_003, 40_001, 7])
ROWS = pa.table({"n": np.arange(len(LABELS)), "y": LABELS})


@pytest.mark.parametrize("splitter", [dmlx.KFold(5), dmlx.StratifiedKFold(5), dmlx.StratifiedKFold(5, shuffle=False)])
def test_folds_part_the_rows_evenly_whatever_the_files(splitter, tmp_path):
    in_memory = list(splitter.split(ROWS, "y"))
    tests = [test for _, test in in_memory]
    assert np.array_equal(np.sort(np.concatenate(tests)), np.arange(len(ROWS)))
    assert np.ptp([len(test) for test in tests]) <= 1
    if isinstance(splitter, dmlx.StratifiedKFold):
        assert np.ptp([np.bincount(LABELS[test]) for test in tests], axis=0).max() <= 1
    for positions, tables in zip(in_memory, splitter.split(write_parts(ROWS, tmp_path / "parts", 7), "y"), strict=True):
        assert all(table.to_arrow().equals(ROWS.take(part)) for part, table in zip(positions, tables, strict=True))


def test_unshuffled_folds_equal_scikit_learns():
    X = np.zeros((23, 1))
    assert [t.tolist() for _, t in dmlx.KFold(4, shuffle=False).split(X)] == [
        t.tolist() for _, t in peer.KFold(4).split(X)
    ]


def test_shuffling_is_the_default_and_follows_the_seed():
    first, again, other = (next(dmlx.KFold(random_state=seed).split(ROWS))[1] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert len(np.intersect1d(first, other)) == pytest.approx(len(ROWS) / 25, rel=0.05)
    assert first.mean() == pytest.approx(len(ROWS) / 2, rel=0.02)


def test_too_few_rows_are_explained():
    with pytest.raises(dmlx.DmlxError, match="Class 2 of 'y' has 7 rows"):
        dmlx.StratifiedKFold(8).split(ROWS, "y")
    with pytest.raises(dmlx.DmlxError, match="5 folds from 3 rows"):
        dmlx.KFold().split(np.zeros((3, 1)))


def test_groups_stay_whole_and_folds_even_whatever_the_files(tmp_path):
    ids = np.random.default_rng(0).integers(0, 3000, len(ROWS)) ** 2 // 5000
    rows = ROWS.append_column("id", pa.array(ids).cast(pa.string()))
    tests = [test for _, test in dmlx.GroupKFold(4).split(rows, groups="id")]
    assert sum(len(set(ids[test])) for test in tests) == len(set(ids))
    assert np.ptp([len(test) for test in tests]) < 100
    lazy = dmlx.GroupKFold(4).split(write_parts(rows, tmp_path / "parts", 7), groups="id")
    assert all(table.to_arrow().equals(rows.take(test)) for test, (_, table) in zip(tests, lazy, strict=True))
    assert not np.array_equal(next(dmlx.GroupKFold(4, random_state=1).split(rows, groups="id"))[1], tests[0])


@pytest.mark.parametrize(
    ("ours", "theirs"), [(dmlx.TimeSeriesSplit(4), peer.TimeSeriesSplit(4)), (dmlx.LeaveOneOut(), peer.LeaveOneOut())]
)
def test_folds_without_chance_equal_scikit_learns(ours, theirs):
    X = np.zeros((23, 1))
    assert [[side.tolist() for side in fold] for fold in ours.split(X)] == [
        [s.tolist() for s in f] for f in theirs.split(X)
    ]
    assert ours.get_n_splits(X) == theirs.get_n_splits(X)


@pytest.mark.parametrize("weights", [np.ones(400), np.r_[1000, np.ones(4)]], ids=["even", "one crowded day"])
def test_every_test_time_is_after_every_training_time(weights):
    days = np.random.default_rng(0).choice(len(weights), 100_000, p=weights / weights.sum())
    folds = list(dmlx.TimeSeriesSplit(4, column="day").split(pa.table({"day": days.astype("datetime64[D]")})))
    assert all(days[train].max() < days[test].min() for train, test in folds)
    assert [len(train) + len(test) for train, test in folds] == [*(len(train) for train, _ in folds[1:]), 100_000]
    if len(weights) > 5:
        assert [len(test) for _, test in folds] == pytest.approx([20_000] * 4, abs=300)


def test_each_repeat_is_another_stratified_partition():
    tests = [test for _, test in dmlx.RepeatedStratifiedKFold(2, 3).split(ROWS, "y")]
    assert len({test.tobytes() for test in tests}) == dmlx.RepeatedStratifiedKFold(2, 3).get_n_splits() == 6
    assert all(len(np.union1d(*tests[at : at + 2])) == len(ROWS) for at in (0, 2, 4))
    assert np.ptp([np.bincount(LABELS[test]) for test in tests], axis=0).max() == 1


@pytest.mark.parametrize(
    ("splitter", "groups", "words"),
    [
        (dmlx.GroupKFold(4), "y", "3 groups, too few for 4 folds"),
        (dmlx.GroupKFold(4), None, "needs groups"),
        (dmlx.LeaveOneOut(), None, "2 to 10,000 rows"),
        (dmlx.TimeSeriesSplit(3, column="y"), None, "3 different values"),
        (dmlx.TimeSeriesSplit(column="gappy"), None, "missing in 1 rows"),
        (dmlx.TimeSeriesSplit(column="text"), None, "is text"),
    ],
)
def test_what_cannot_be_split_is_explained(splitter, groups, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        splitter.split(dmlx.as_table(ROWS).assign(gappy="nullif(n, 5)", text="'x'"), groups=groups)


def test_the_seed_decides_which_folds_get_a_class_s_spare_rows():
    labels = np.repeat([0, 1], [4, 5])
    splitters = (dmlx.StratifiedKFold(3, random_state=seed) for seed in range(150))
    in_first_fold = np.concatenate([next(splitter.split(labels, labels))[1] for splitter in splitters])
    assert np.bincount(labels[in_first_fold]) / 150 == pytest.approx([4 / 3, 5 / 3], abs=0.12)


def test_thousands_of_classes_are_spread_evenly_over_the_folds():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(12_000), rng.integers(3, 12, 12_000)))
    tests = [test for _, test in dmlx.StratifiedKFold(3).split(labels, labels)]
    assert np.array_equal(np.sort(np.concatenate(tests)), np.arange(len(labels)))
    assert np.ptp([len(test) for test in tests]) <= 1
    assert np.ptp([np.bincount(labels[test]) for test in tests], axis=0).max() == 1
    with pytest.raises(dmlx.DmlxError, match="A class of 'y' has 3 rows"):
        dmlx.StratifiedKFold(4).split(labels, labels)


@pytest.mark.parametrize(
    "X",
    [np.zeros(30), np.zeros((30, 2, 2)), pd.Series([{}] * 30), scipy.sparse.eye(30), ["some text"] * 30],
    ids=["vector", "images", "series", "sparse", "texts"],
)
def test_only_the_number_of_rows_matters(X):
    y = np.arange(30) % 2
    for splitter in (dmlx.KFold(3), dmlx.StratifiedKFold(3), dmlx.TimeSeriesSplit(3), dmlx.LeaveOneOut()):
        expected = [test.tolist() for _, test in splitter.split(np.zeros((30, 1)), y)]
        assert [test.tolist() for _, test in splitter.split(X, y)] == expected
        assert splitter.get_n_splits(X, y) == len(expected)


@pytest.mark.parametrize("kind", [dmlx.KFold, dmlx.StratifiedKFold, dmlx.RepeatedKFold])
def test_no_seed_means_the_seed_zero(kind):
    y = np.arange(30) % 2
    assert np.array_equal(next(kind(random_state=None).split(y, y))[1], next(kind(random_state=0).split(y, y))[1])


def test_folds_can_be_stratified_by_several_columns():
    frame = pd.DataFrame({"a": np.arange(60) % 2, "b": np.repeat(["p", "q", None], 20)})
    for _, test in dmlx.StratifiedKFold(5).split(dmlx.as_table(frame), ["a", "b"]):
        assert test.to_pandas().value_counts(dropna=False).tolist() == [2] * 6

import numpy as np
import pyarrow as pa
import pytest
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

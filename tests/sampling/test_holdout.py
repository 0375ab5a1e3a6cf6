import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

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
        ((FRAME["y"],), {}, "one table"),
        ((), {"test_size": 1.0}, "test_size"),
        ((), {"test_size": 140_000}, "leaves none"),
    ],
)
def test_bad_arguments_are_named(args, options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.train_test_split(FRAME, *args, **options)

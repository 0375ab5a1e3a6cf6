import pytest

import dmlx


def test_the_sample_ratings_are_seeded_and_distinct():
    rows = dmlx.datasets.ratings().to_pandas()
    assert rows.equals(dmlx.datasets.make_ratings(3000, 1500, 200_000).to_pandas())
    assert len(rows.drop_duplicates(["user", "item"])) == 200_000
    assert sorted(set(2 * rows["rating"])) == list(range(1, 11))


def test_other_seeds_and_sizes():
    first, second = (dmlx.datasets.make_ratings(20, 10, 20, seed).to_pandas() for seed in (0, 1))
    assert len(first) == 20
    assert not first.equals(second)
    with pytest.raises(dmlx.DmlxError, match="n_ratings must be a whole number from 1 to 20"):
        dmlx.datasets.make_ratings(20, 10, 21)

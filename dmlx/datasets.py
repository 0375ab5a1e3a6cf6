"""Sample tables."""

from dmlx import rules
from dmlx.data.inputs import as_table, read_parquet
from dmlx.data.samples import generate_ratings
from dmlx.data.table import Table

__all__ = ["flights", "make_ratings", "ratings"]

_MOST_IDS = 10_000_000
_MOST_RATINGS = 200_000_000


def flights() -> Table:
    """All 336,776 flights that left New York City in 2013, hive-partitioned by month.

    From Hadley Wickham's nycflights13, which has them from the US Bureau of Transportation Statistics. CC0.
    """
    return read_parquet("sample:flights")


def ratings() -> Table:
    """200,000 generated ratings of 1,500 items by 3,000 users, in half stars. No real person or item is behind them."""
    return read_parquet("sample:ratings")


def make_ratings(n_users: int, n_items: int, n_ratings: int, random_state: int | None = 0) -> Table:
    """Generated ratings like those of `ratings`, made in memory.

    There can be 10 million users and as many items, and 200 million ratings, but no more than a tenth of all pairs.
    """
    rules.whole(1, _MOST_IDS).check("n_users", n_users)
    rules.whole(1, _MOST_IDS).check("n_items", n_items)
    rules.whole(1, min(_MOST_RATINGS, n_users * n_items // 10)).check("n_ratings", n_ratings)
    rules.SEED.check("random_state", random_state)
    return as_table(generate_ratings(n_users, n_items, n_ratings, random_state or 0))

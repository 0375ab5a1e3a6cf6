"""Sample tables."""

from dmlx import rules
from dmlx.data.formats import read_parquet
from dmlx.data.inputs import as_table
from dmlx.data.samples import generate_ratings
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring

__all__ = ["flights", "make_ratings", "ratings"]

_MAX_IDS = 10_000_000
_MAX_RATINGS = 200_000_000


def flights() -> Table:
    """Return all 336,776 flights that left New York City in 2013.

    The files ship with dmlx, and are hive-partitioned by month. They come from Hadley Wickham's nycflights13 (CC0),
    which has them from the US Bureau of Transportation Statistics.

    Returns
    -------
    Table

    Examples
    --------
    >>> import dmlx
    >>> len(dmlx.datasets.flights())
    336776
    """
    return read_parquet("sample:flights")


def ratings() -> Table:
    """Return 200,000 generated ratings of 1,500 items by 3,000 users. No real person or item is behind them.

    Returns
    -------
    Table
        The columns ``user``, ``item`` and ``rating``, which is in half stars from 0.5 to 5.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.datasets.ratings().columns
    ['user', 'item', 'rating']
    """
    return read_parquet("sample:ratings")


@fill_docstring()
def make_ratings(n_users: int, n_items: int, n_ratings: int, random_state: int | None = 0) -> Table:
    """Generate, in memory, ratings like those of `ratings`.

    Parameters
    ----------
    n_users : int
        The number of users, at most 10 million.
    n_items : int
        The number of items, at most 10 million.
    n_ratings : int
        The number of rows: at most 200 million, and at most a tenth of all pairs of a user and an item.
    $random_state

    Returns
    -------
    Table
        The columns ``user``, ``item`` and ``rating``. No pair occurs twice.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.datasets.make_ratings(n_users=50, n_items=20, n_ratings=100)
    Table(100 rows; user: int64, item: int64, rating: double)
    """
    rules.whole(1, _MAX_IDS).check("n_users", n_users)
    rules.whole(1, _MAX_IDS).check("n_items", n_items)
    rules.whole(1, min(_MAX_RATINGS, n_users * n_items // 10)).check("n_ratings", n_ratings)
    rules.SEED.check("random_state", random_state)
    return as_table(generate_ratings(n_users, n_items, n_ratings, random_state or 0))

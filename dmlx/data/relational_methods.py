"""The methods of `Table` that combine rows. Their code is in `dmlx.data.relational`, which loads on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from dmlx.data.table import Table

Columns = str | Sequence[str] | None


class RelationalMethods:
    """The part of `Table` that joins and aggregates."""

    def join(
        self: Any,
        other: Any,
        on: Columns = None,
        *,
        left_on: Columns = None,
        right_on: Columns = None,
        how: str = "left",
        allow_repeats: bool = False,
        suffix: str = "_right",
        indicator: str | None = None,
    ) -> "Table":
        """Add the columns of the row of `other` that has the same key. The rows keep this table's order.

        A missing key matches nothing. `join_summary` gives the share of rows that found no match.

        Parameters
        ----------
        other : Table, or anything that `dmlx.as_table` takes
            The right table. Its keys are not copied into the result.
        on : str or list of str, optional
            The key columns, if both tables give them the same names.
        left_on, right_on : str or list of str, optional
            The key columns of this table and of `other`, in place of `on`.
        how : {"left", "inner", "semi", "anti"}, default "left"
            "left" keeps every row, with missing values where there is no match, and "inner" keeps the rows with a
            match. "semi" and "anti" keep the rows with and without a match, and add no columns.
        allow_repeats : bool, default False
            Repeat a row for each of its matches, in the order of `other`. Otherwise a repeated right key is an error.
        suffix : str, default "_right"
            Is added to the name of a right column if this table has that name too.
        indicator : str, optional
            The name of a further column, which says whether the row found a match.

        Returns
        -------
        Table

        Examples
        --------
        >>> import dmlx
        >>> orders = dmlx.as_table({"customer": [7, 9, 7], "price": [5.0, 2.0, 1.5]})
        >>> orders.join({"customer": [7, 8], "age": [31, 58]}, on="customer").to_pandas()
           customer  price   age
        0         7    5.0    31
        1         9    2.0  <NA>
        2         7    1.5    31
        """
        from dmlx.data.inputs import as_table
        from dmlx.data.relational.join import join
        from dmlx.data.relational.keys import key_names

        return join(self, as_table(other), key_names(on, left_on, right_on), how, allow_repeats, suffix, indicator)

    def aggregate(self: Any, /, by: Columns = None, **aggregates: str) -> "Table":
        """Summarise each group of rows in one row. The groups come in the order of their first rows.

        Parameters
        ----------
        by : str or list of str, optional
            The key columns. Rows with a missing key form a group too. Without keys, the whole table is one group.
        **aggregates : str
            For each new column, a DuckDB SQL expression with aggregate functions, such as ``spend="sum(price)"``.
            Those that depend on an order, such as ``last``, follow the table's.

        Returns
        -------
        Table

        Examples
        --------
        >>> import dmlx
        >>> lines = dmlx.as_table({"basket": ["b", "a", "b"], "price": [5.0, 2.0, 1.5]})
        >>> lines.aggregate(by="basket", lines="count(*)", spend="sum(price)").to_pandas()
          basket  lines  spend
        0      b      2    6.5
        1      a      1    2.0
        """
        from dmlx.data.relational.aggregate import aggregate
        from dmlx.data.relational.keys import as_names

        return aggregate(self, as_names(by, "by"), aggregates)

    def join_history(
        self: Any,
        events: Any,
        /,
        on: Columns = None,
        *,
        time: str,
        event_time: str | None = None,
        window: Any = None,
        left_on: Columns = None,
        right_on: Columns = None,
        **aggregates: str,
    ) -> "Table":
        """Give each row aggregates of the events that have its key and happened strictly before its time.

        Parameters
        ----------
        events : Table, or anything that `dmlx.as_table` takes
            The events, in any order. This may be the table itself.
        on : str or list of str, optional
            The key columns, if both tables give them the same names. Without keys, a row sees all earlier events.
        time : str
            This table's column of timestamps, dates or numbers. If either table has only dates, an event counts from
            the following day.
        event_time : str, optional
            The events' column of times. By default, it has the same name as `time`.
        window : str, timedelta, number or a list of those, optional
            Use only the events that are at most this old, such as "90 days". With a list, each column is made for
            each window, and is named like ``spend_90_days``. By default, all earlier events count.
        left_on, right_on : str or list of str, optional
            The key columns of this table and of `events`, in place of `on`.
        **aggregates : str
            For each new column, a SQL expression such as ``spend="sum(price)"``, or ``"last(price)"`` for the latest
            value. Columns inside an aggregate function are the events', and those outside are this table's. Without
            events, a count is 0 and anything else is missing.

        Returns
        -------
        Table

        Examples
        --------
        >>> import dmlx
        >>> sales = dmlx.as_table({"shop": ["a", "a", "a"], "day": [1, 2, 9], "units": [5, 3, 4]})
        >>> sales.join_history(sales, on="shop", time="day", window=7, n="count(*)", lag="last(units)").to_pandas()
          shop  day  units  n   lag
        0    a    1      5  0  <NA>
        1    a    2      3  1     5
        2    a    9      4  1     3
        """
        from dmlx.data.inputs import as_table
        from dmlx.data.relational.history import join_history
        from dmlx.data.relational.keys import key_names

        keys = key_names(on, left_on, right_on)
        return join_history(self, as_table(events), keys, time, event_time, window, aggregates)

    def join_summary(self: Any) -> pd.DataFrame:
        """Count the rows that found no match, in each `join` and `join_history` that this table comes from.

        Returns
        -------
        pandas.DataFrame
            A row for each join, in order, with its ``step``, its left keys ``on``, the left table's ``rows``, and the
            number and share of those without a match or an event: ``unmatched`` and ``unmatched_share``.

        Examples
        --------
        >>> import dmlx
        >>> orders = dmlx.as_table({"customer": [7, 9, 7, 7]})
        >>> orders.join({"customer": [7], "age": [31]}, on="customer").join_summary()
           step        on  rows  unmatched  unmatched_share
        0  join  customer     4          1             0.25
        """
        columns = ["step", "on", "rows", "unmatched", "unmatched_share"]
        return pd.DataFrame([count() for count in self.plan.joins], columns=columns)

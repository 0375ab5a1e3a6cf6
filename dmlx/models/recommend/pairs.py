"""The tasks that take (user, item) rows to a spread matrix, grouped by user."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from dmlx.data.grouping import Groups
from dmlx.data.plan import Block
from dmlx.models.recommend.ids import UNKNOWN, Ids


def users_of(groups: Groups, users: Ids, column: str) -> np.ndarray:
    return users.codes(Block(0, groups.rows), column, "user")


def coded(rows: pa.Table, ids: tuple[Ids, Ids]) -> list[np.ndarray]:
    """Unknown users get many negative codes, so that they make no single huge group."""
    sides = zip(ids, rows.column_names, ("user", "item"), strict=True)
    users, items = (own.codes(Block(0, rows), name, role) for own, name, role in sides)
    return [np.where(users == UNKNOWN, UNKNOWN - np.arange(len(users), dtype=np.int32), users), items]


def coded_users(groups: Groups) -> np.ndarray:
    return np.maximum(groups.rows["user"].to_numpy(), UNKNOWN)


def scored(paired: tuple[Groups, Callable[..., np.ndarray]]) -> tuple[pa.Table, np.ndarray]:
    groups, predict = paired
    return pa.table({"score": predict(coded_users(groups), groups.rows["item"].to_numpy())}), groups.row_numbers


def only_column(block: Block) -> np.ndarray:
    return block.rows.column(0).to_numpy()

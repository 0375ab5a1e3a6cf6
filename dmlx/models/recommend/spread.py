"""The tasks of a recommender that keeps what its users have seen on the workers, as a `SpreadMatrix`.

Each task works with a copy of the model that has only the rows of that task's users. A user-based model also reads
other users' rows, from parts that may be on the worker's disk.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.groups import Groups, grouped_blocks
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.lists import (
    zip_with_value,
)
from dmlx.models.recommend.seen import StoredRows
from dmlx.models.recommend.sparse import Sparse


def zip_with_models(model: Any, make: Callable, users_of: Callable, blocks: engine.Blocks, *args: Any) -> engine.Blocks:
    """Pair each block with `make` of a copy of the model that has seen only the users ``users_of(block, *args)``."""
    sent_model = engine.broadcast("model", model._with_seen())
    paired = model.seen_.zip_rows(blocks, users_of, *args)
    with_all_rows = model.seen_.zip_all_rows(paired) if model._reads_other_users else zip_with_value(None, paired)
    return with_all_rows.map(_with_local_model, make, sent_model)


def zip_groups(model: Any, make: Callable, groups: engine.Blocks, column: str) -> engine.Blocks:
    """Return `zip_with_models` for rows that are grouped by the users' ids in `column`."""
    groups = groups.persist("recommend-rows")
    return zip_with_models(model, make, _user_codes, groups, engine.broadcast("ids", model.users_), column)


def pair_scores(model: Any, table: Table) -> engine.Blocks:
    """Return the scores of the rows of `table`, grouped by user, with their row numbers."""
    ids = engine.broadcast("ids", (model.users_, model.items_))
    names = ["user", "item"]
    coded = table.derive([(name, pa.int32()) for name in names], _code_pairs, model.input_columns, ids)
    groups = grouped_blocks(coded, "user", names, singly=True).persist("recommend-rows")
    return zip_with_models(model, attrgetter("_predict_codes"), _coded_users, groups).map(_predict_groups)


def _with_local_model(
    paired: tuple[tuple[Any, Sparse], StoredRows | None], make: Callable, model: Any
) -> tuple[Any, Any]:
    (block, seen), all_seen = paired
    local_model = model._with_seen(seen)
    local_model._all_seen = all_seen
    return block, make(local_model)


def _user_codes(groups: Groups, users: Ids, column: str) -> np.ndarray:
    return users.codes(Block(0, groups.rows), column, "user")


def _code_pairs(rows: pa.Table, ids: tuple[Ids, Ids]) -> list[np.ndarray]:
    """Return the user and item codes. Unknown users get many negative codes, so that they make no single huge group."""
    user_column, item_column = rows.column_names
    users = ids[0].codes(Block(0, rows), user_column, "user")
    items = ids[1].codes(Block(0, rows), item_column, "item")
    return [np.where(users == UNKNOWN, UNKNOWN - np.arange(len(users), dtype=np.int32), users), items]


def _coded_users(groups: Groups) -> np.ndarray:
    return np.maximum(groups.rows["user"].to_numpy(), UNKNOWN)


def _predict_groups(paired: tuple[Groups, Callable[..., np.ndarray]]) -> tuple[pa.Table, np.ndarray]:
    groups, predict_codes = paired
    return pa.table({"score": predict_codes(_coded_users(groups), groups.rows["item"].to_numpy())}), groups.row_numbers

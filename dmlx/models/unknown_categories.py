"""Categories that a model meets when it scores, but did not see when it was fitted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.plan import Block
from dmlx.data.table import Table

_EXAMPLES = 5


class _Unseen(NamedTuple):
    n_rows: int
    examples: pa.Array  # the smallest values, which do not depend on the order of the rows


def count_unseen(model: Any, table: Table) -> pd.DataFrame:
    """One pass over the categorical columns of `table`, which must have the model's own names for them."""
    steps = [step for _, step in getattr(model, "steps_", [("", model)])]
    names = model.input_columns
    while len(steps) > 1 and hasattr(steps[0], "expressions"):  # the vocabularies after a Derive are of its results
        table = steps[0].transform_table(table)
        names = [*names, *steps.pop(0).made_columns]
    columns, found = _with_vocabulary(steps, list(dict.fromkeys(names))), list[_Unseen]()
    if columns:
        partials = table.blocks([column.name for column in columns]).map(_count, engine.broadcast("levels", columns))
        found = engine.compute_one(partials.reduce("unseen-count", _merge))
    described = {
        column.name: (own.n_rows, own.n_rows / len(table), _as_written(column, own.examples))
        for column, own in zip(columns, found, strict=True)
        if own.n_rows
    }
    return pd.DataFrame(described.values(), pd.Index(described, name="column"), ["rows", "share", "examples"])


def unseen_sentences(counts: pd.DataFrame) -> list[str]:
    """What `count_unseen` found, for people."""
    return [
        f"Column {name!r} has new categories in {n_rows:,} {'row' if n_rows == 1 else 'rows'} ({100 * share:.3g}%), "
        f"such as {', '.join(map(repr, examples))}. They count as missing, or in a linear model as the typical row."
        for name, n_rows, share, examples in counts.itertuples()
    ]


def _with_vocabulary(steps: Sequence[Any], names: Sequence[str]) -> list[Column]:
    """An input's vocabulary is that of the first step that has one, unless a Derive replaces the input before that."""
    known: dict[str, Column] = {}
    for step in steps[::-1]:
        known = {name: column for name, column in known.items() if name not in getattr(step, "expressions", ())}
        known |= {column.name: column for column in step.columns_ if column.levels is not None}
    return [known[name] for name in names if name in known]


def _count(block: Block, columns: Sequence[Column]) -> list[_Unseen]:
    found = []
    for column in columns:
        is_new = column.codes(block.rows) < 0
        values = column.identities(block.rows) if column.holds in ("numbers", "text") else column.categories(block.rows)
        new = values.filter(is_new).drop_null()
        found.append(_Unseen(len(new), _smallest(new)))
    return found


def _merge(earlier: list[_Unseen], later: list[_Unseen]) -> list[_Unseen]:
    return [
        _Unseen(first.n_rows + second.n_rows, _smallest(pa.concat_arrays([first.examples, second.examples])))
        for first, second in zip(earlier, later, strict=True)
    ]


def _smallest(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    distinct = values.unique()
    return distinct.take(pc.sort_indices(distinct)[:_EXAMPLES])


def _as_written(column: Column, values: pa.Array) -> list[Any]:
    return column.with_levels(values).level_values()

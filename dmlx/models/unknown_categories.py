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

_MAX_EXAMPLES = 5


class _Unseen(NamedTuple):
    n_rows: int
    examples: pa.Array  # the smallest values, which do not depend on the order of the rows


def count_unseen(model: Any, table: Table) -> pd.DataFrame:
    """Return what `dmlx.unseen_categories` does. `table` must have the model's names for its columns."""
    steps = [step for _, step in model.steps_] if hasattr(model, "steps_") else [model]
    names = model.input_columns
    while len(steps) > 1 and hasattr(steps[0], "expressions"):  # the vocabularies after a Derive are of its results
        derive = steps.pop(0)
        table = derive.transform_table(table)
        names = [*names, *derive.made_columns]
    columns = _with_vocabulary(steps, list(dict.fromkeys(names)))
    counts: list[_Unseen] = []
    if columns:
        partials = table.blocks([column.name for column in columns]).map(_count, engine.broadcast("levels", columns))
        counts = engine.compute_one(partials.reduce("unseen-count", _merge))
    summary = {
        column.name: (unseen.n_rows, unseen.n_rows / len(table), column.with_levels(unseen.examples).level_values())
        for column, unseen in zip(columns, counts, strict=True)
        if unseen.n_rows
    }
    return pd.DataFrame(summary.values(), pd.Index(summary, name="column"), ["rows", "share", "examples"])


def unseen_sentences(counts: pd.DataFrame) -> list[str]:
    """Return a warning's text for each column in the result of `count_unseen`."""
    return [
        f"Column {name!r} has new categories in {n_rows:,} {'row' if n_rows == 1 else 'rows'} ({100 * share:.3g}%), "
        f"such as {', '.join(map(repr, examples))}. They count as missing, or in a linear model as the typical row."
        for name, n_rows, share, examples in counts.itertuples()
    ]


def _with_vocabulary(steps: Sequence[Any], names: Sequence[str]) -> list[Column]:
    """Return the categorical columns among `names`, each as the first step that has a vocabulary for it knows it.

    A column that a Derive replaces before that step is left out.
    """
    known: dict[str, Column] = {}
    for step in steps[::-1]:
        known = {name: column for name, column in known.items() if name not in getattr(step, "expressions", ())}
        known |= {column.name: column for column in step.columns_ if column.levels is not None}
    return [known[name] for name in names if name in known]


def _count(block: Block, columns: Sequence[Column]) -> list[_Unseen]:
    counts = []
    for column in columns:
        is_new = column.codes(block.rows) < 0
        values = column.identities(block.rows) if column.holds in ("numbers", "text") else column.categories(block.rows)
        new = values.filter(is_new).drop_null()
        counts.append(_Unseen(len(new), _smallest(new)))
    return counts


def _merge(earlier: list[_Unseen], later: list[_Unseen]) -> list[_Unseen]:
    return [
        _Unseen(first.n_rows + second.n_rows, _smallest(pa.concat_arrays([first.examples, second.examples])))
        for first, second in zip(earlier, later, strict=True)
    ]


def _smallest(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    distinct = values.unique()
    return distinct.take(pc.sort_indices(distinct)[:_MAX_EXAMPLES])

"""Categories that a model meets when it scores, but did not see when it was fitted."""

from collections.abc import Callable, Sequence, Sized
from functools import partial, reduce
from itertools import starmap
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.identity import distinct_values
from dmlx.data.inputs import as_table
from dmlx.data.plain_rows import PlainRows
from dmlx.data.plan import Block
from dmlx.data.table import Table

_MAX_EXAMPLES = 5


class _Unseen(NamedTuple):
    n_rows: int
    examples: pa.Array  # the smallest values, which do not depend on the order of the rows


def count_unseen(model: Any, table: Table) -> pd.DataFrame:
    """Return what `dmlx.unseen_categories` does. `table` must have the model's names for its columns."""
    derives, columns = vocabularies(model)
    counts: list[_Unseen] = []
    for derive in derives:
        table = derive.transform_table(table)
    if columns:
        blocks = table.blocks([column.name for column in columns])
        partials = blocks.map(_count_block, engine.broadcast("levels", columns))
        counts = engine.compute_one(partials.reduce("unseen-count", merge_counts))
    return unseen_frame(columns, counts, table)


def unseen_sentences_for(model: Any, rows: pa.Table, map_pieces: Callable[..., list[Any]]) -> list[str]:
    """Return `unseen_sentences` for rows in memory. ``map_pieces(function, rows)`` may spread the work over threads."""
    derives, columns = vocabularies(model)
    if derives:
        with engine.inline():
            return unseen_sentences(count_unseen(model, as_table(rows)))
    if not columns:
        return []
    counts = reduce(merge_counts, map_pieces(partial(count_in_rows, columns=columns), rows))
    return unseen_sentences(unseen_frame(columns, counts, rows)) if any(unseen.n_rows for unseen in counts) else []


def vocabularies(model: Any) -> tuple[list[Any], list[Column]]:
    """Return the Derive steps that a Pipeline starts with, and the categorical columns of their results."""
    steps = [step for _, step in model.steps_] if hasattr(model, "steps_") else [model]
    names = [column.name for column in model.columns_]
    derives = []
    while len(steps) > 1 and hasattr(steps[0], "expressions"):
        derives.append(steps.pop(0))
        names += derives[-1].made_columns
    return derives, _with_vocabulary(steps, list(dict.fromkeys(names)))


def unseen_frame(columns: list[Column], counts: list[_Unseen], rows: Sized) -> pd.DataFrame:
    """Return the `counts` of all the `rows` as `dmlx.unseen_categories` does."""
    summary = {
        column.name: (unseen.n_rows, unseen.n_rows / len(rows), column.with_levels(unseen.examples).level_values())
        for column, unseen in zip(columns, counts, strict=True)
        if unseen.n_rows
    }
    return pd.DataFrame(summary.values(), pd.Index(summary, name="column"), ["rows", "share", "examples"])


def unseen_sentences(counts: pd.DataFrame) -> list[str]:
    """Return a warning's text for each column in the result of `count_unseen`."""
    return list(starmap(_sentence, counts.itertuples()))


def unseen_sentences_of_plain(rows: PlainRows, columns: Sequence[Column]) -> list[str]:
    """Return `unseen_sentences` for plain rows of these columns."""
    unseen = rows.unseen or {}
    return [
        _sentence(column.name, len(values), len(values) / len(rows), sorted(set(values))[:_MAX_EXAMPLES])
        for column in columns
        if (values := unseen.get(column.name)) and not column.partial
    ]


def _sentence(name: str, n_rows: int, share: float, examples: list[Any]) -> str:
    return (
        f"Column {name!r} has new categories in {n_rows:,} {'row' if n_rows == 1 else 'rows'} ({100 * share:.3g}%), "
        f"such as {', '.join(map(repr, examples))}. They count as missing, or in a linear model as the typical row."
    )


def _with_vocabulary(steps: Sequence[Any], names: Sequence[str]) -> list[Column]:
    """Return the categorical columns among `names`, each as the first step that has a vocabulary for it knows it.

    A column that a Derive replaces before that step is left out.
    """
    known: dict[str, Column] = {}
    for step in steps[::-1]:
        known = {name: column for name, column in known.items() if name not in getattr(step, "expressions", ())}
        known |= {column.name: column for column in step.columns_ if column.levels is not None}
    return [known[name] for name in names if name in known and not known[name].partial]


def _count_block(block: Block, columns: Sequence[Column]) -> list[_Unseen]:
    return count_in_rows(block.rows, columns)


def count_in_rows(rows: pa.Table, columns: Sequence[Column]) -> list[_Unseen]:
    """Count the values of each column that are not among its levels."""
    counts = []
    for column in columns:
        is_new = column.codes(rows) < 0
        values = column.identities(rows) if column.holds in ("numbers", "text") else column.categories(rows)
        new = values.filter(is_new).drop_null()
        counts.append(_Unseen(len(new), _smallest(new)))
    return counts


def merge_counts(earlier: list[_Unseen], later: list[_Unseen]) -> list[_Unseen]:
    """Combine two results of `count_in_rows`."""
    return [
        _Unseen(first.n_rows + second.n_rows, _smallest(pa.concat_arrays([first.examples, second.examples])))
        for first, second in zip(earlier, later, strict=True)
    ]


def _smallest(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    distinct, _ = distinct_values(values)
    return distinct.take(pc.sort_indices(distinct)[:_MAX_EXAMPLES])

"""A model's scores with each of its columns shuffled in turn, which is the work of permutation importance.

Each repeat has one keyed permutation of the rows, which all the columns share. If every core can hold the table, a task
takes some of the pairs of repeat and column, and replaces that one column in its own copy of the rows. Otherwise a
repeat takes one distributed shuffle, which puts a permuted copy of the features beside the originals, and each column
is then swapped for its copy. Both ways give the same scores.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby, product
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.data.groups import row_bytes, with_placed
from dmlx.data.matrices import MatrixReader
from dmlx.data.matrix_source import feature_blocks, is_stored_sparse
from dmlx.data.output import concatenate
from dmlx.data.packed import array_names, matrix_rows
from dmlx.data.pieces import without_dictionaries
from dmlx.data.plan import Block, block_rows
from dmlx.data.table import Table
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.scorer import Assessment, Scorer
from dmlx.models.base import Supervised, score_block
from dmlx.models.group_scores import ScoredByUnit
from dmlx.models.inference import copy_columns
from dmlx.models.jobs import job_input, run_jobs
from dmlx.sampling.streams import permutation

_COPIES_PER_CORE = 4  # of the rows, while they are gathered and made a matrix


def shuffled_scores(model: Any, scorer: Scorer, inputs: Inputs, keys: list[int]) -> np.ndarray:
    """Return the `first_score` for each key of a permutation and each column, as (keys, columns, 1 + resamples)."""
    score = _score_in_tasks if _fits_tasks(model, scorer, inputs.table) else _score_with_shuffles
    return np.reshape(score(model, scorer, inputs, keys), (len(keys), len(model.input_columns), -1))


def first_score(assessment: Assessment) -> np.ndarray:
    """Return the first score of the rows themselves, followed by that of each resample."""
    return np.append(assessment.scores[0].value, assessment.resampled[:, 0])


def _fits_tasks(model: Any, scorer: Scorer, table: Table) -> bool:
    """A model that scores through graphs of its own, such as nearest neighbours, needs a table."""
    if isinstance(model, ScoredByUnit) or type(model).scored_blocks is not Supervised.scored_blocks:
        return False
    table_bytes = max(row_bytes(len(table.columns)), table.plan.row_bytes(table.schema))
    n_bytes = len(table) * (_COPIES_PER_CORE * table_bytes + 3 * scorer.task.bytes_per_row)
    n_at_once = min(engine.cores(), engine.tuning.max_concurrent_jobs)
    is_short = len(table) <= engine.tuning.max_local_score_rows
    return is_short and not is_stored_sparse(table) and engine.copies_per_worker(n_bytes) >= n_at_once


def _score_in_tasks(model: Supervised, scorer: Scorer, inputs: Inputs, keys: list[int]) -> list[np.ndarray]:
    numbered, draws = scorer.with_units(inputs)
    table, roles = model._table_to_score(numbered, scorer.task)
    pairs = list(product(keys, range(len(model.columns_))))
    batches = engine.split_into_partitions(len(pairs), len(pairs), max(2, engine.cores()))
    jobs = [pairs[batch.start : batch.stop] for batch in batches]
    size = engine.JobSize(len(table), len(table.columns), is_serial=True)
    score = partial(_score_pairs, model, scorer, roles, draws)
    return list(chain.from_iterable(engine.run_jobs("importance-score", score, job_input(table), jobs, size)))


def _score_pairs(
    model: Supervised, scorer: Scorer, roles: Any, draws: Draws, table: Table, pairs: list[tuple[int, int]]
) -> list[np.ndarray]:
    """Worker code: return the scores for some pairs of a permutation's key and a column's position."""
    n_rows = len(table)
    size = block_rows(len(table.columns))
    role_columns = [name for name in dict.fromkeys((roles.target, roles.weight, roles.groups)) if name is not None]
    with_shuffled = _shuffler(model, table, role_columns)
    scores = []
    for key, same_key in groupby(pairs, itemgetter(0)):
        sources = np.empty(n_rows, np.int64)  # the row whose value moves to each row
        sources[permutation(key, np.arange(n_rows), n_rows)] = np.arange(n_rows)
        for _, position in same_key:
            with with_shuffled(position, sources) as rows, engine.single_threaded_blas():
                blocks = (Block(start, rows.slice(start, size)) for start in range(0, n_rows, size))
                scored = [score_block(block, model, roles, scorer.task.needs_decisions) for block in blocks]
                scores.append(first_score(scorer.assess_list(scored, draws)))
    return scores


def _shuffler(model: Supervised, table: Table, role_columns: list[str]) -> Callable[[int, np.ndarray], Any]:
    """Return a context manager that gives the rows with one feature shuffled.

    Ordinary numbers are held as one matrix if the model can read that, so that no column is converted twice.
    """
    names = model.input_columns
    are_numbers = all(not (column.is_integer or column.wide) and column.levels is None for column in model.columns_)
    is_matrix = model._reads_matrix and are_numbers and set(names).isdisjoint(role_columns)
    blocks = feature_blocks(table, names, role_columns) if is_matrix else table.blocks()
    rows = pa.concat_tables(engine.compute(blocks.per_partition("table-read", concatenate)))
    if not is_matrix:
        return partial(_with_shuffled_column, rows.combine_chunks(), names)
    matrix = MatrixReader(model.columns_).dense(rows, order="C")
    matrix = matrix if matrix.flags.owndata else matrix.copy()
    packed = matrix_rows(matrix, None if names == array_names(len(names)) else names)  # a view of the matrix
    for name in role_columns:
        packed = packed.append_column(name, rows[name])
    return partial(_shuffled_in_place, packed, matrix)


@contextmanager
def _with_shuffled_column(rows: pa.Table, names: list[str], position: int, sources: np.ndarray) -> Iterator[pa.Table]:
    place = rows.schema.get_field_index(names[position])
    yield rows.set_column(place, rows.field(place), rows.column(place).take(sources))


@contextmanager
def _shuffled_in_place(rows: pa.Table, matrix: np.ndarray, position: int, sources: np.ndarray) -> Iterator[pa.Table]:
    original = matrix[:, position].copy()
    matrix[:, position] = original.take(sources)
    yield rows
    matrix[:, position] = original


def _score_with_shuffles(model: Any, scorer: Scorer, inputs: Inputs, keys: list[int]) -> list[np.ndarray]:
    columns = model.input_columns
    copies = [inputs.table.unused_name(f"shuffled {name}") for name in columns]
    roles = partial(Inputs, target=inputs.target, weight=inputs.weight, groups=inputs.groups)
    score = partial(_score_swapped, model, scorer, roles, inputs.table.columns)
    scores = []
    for key in keys:
        table = _with_shuffled_copies(inputs.table, columns, copies, key)
        scores += run_jobs("importance-score", table, score, list(zip(columns, copies, strict=True)))
    return scores


def _score_swapped(model: Any, scorer: Scorer, roles: Any, kept: list[str], table: Table, job: Any) -> np.ndarray:
    name, copy = job
    return first_score(scorer.assess(model, roles(copy_columns(table, [copy], [name]).select(kept))))


def _with_shuffled_copies(table: Table, columns: list[str], copies: list[str], key: int) -> Table:
    moved = table.blocks(columns, kept_bytes_per_row=row_bytes(len(columns))).map(_with_new_positions, key, len(table))
    return with_placed(table, pa.schema(zip(copies, table.schema_of(columns).types, strict=True)), moved)


def _with_new_positions(block: Block, key: int, n_rows: int) -> tuple[pa.Table, np.ndarray]:
    rows = without_dictionaries(block.rows)
    return rows, permutation(key, np.arange(block.start, block.start + rows.num_rows), n_rows)

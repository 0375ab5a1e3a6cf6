"""The penalty on a linear model's text terms, which are the last of its terms.

A text has thousands of rare terms, so standardising each would let the model learn its rows by heart. Instead all the
terms of a column share one scale. That is chosen on held-out rows, beside the model's other terms, so that C = 1 is the
best penalty for them. It depends on none of the model's penalty parameters, which so keep their effect.
"""

from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset, Inputs
from dmlx.models.features.inner_folds import with_inner_folds
from dmlx.models.features.text_scores import N_FOLDS
from dmlx.models.linear.terms import solver_block_rows
from dmlx.optimize.fold_fits import EXCLUDING_PENALTY, FoldFits, read_folded_rows
from dmlx.optimize.losses import HINGE, SquaredHinge
from dmlx.optimize.problem import Problem
from dmlx.optimize.rows import RowReader


def choose_text_penalties(
    data: Dataset, problem: Problem, reader: RowReader, lengths: list[str], seed: int | None
) -> tuple[np.ndarray, engine.Blocks]:
    """Return the best L2 penalty for each term, as `FoldFits` states it, and the cached `ProblemRows`.

    `lengths` names the feature that holds each text's length, which is excluded together with the text's terms.
    """
    roles = data.roles
    inputs = Inputs(data.table, roles.target, roles.weight, roles.groups, in_time=roles.in_time, time=roles.time)
    table, folds = with_inner_folds(replace(inputs, gap=roles.gap), N_FOLDS, seed)
    data = replace(data, table=table, carried=(*data.carried, folds.column))
    if problem.loss.kind == HINGE:  # L-BFGS needs a smooth loss
        problem = replace(problem, loss=SquaredHinge().compiled(problem.loss.n_scores))
    bounds = np.cumsum([problem.n_terms - problem.n_text_terms, *map(len, reader.texts)])
    ordered = [*reader.dense_encoding.ordered, *reader.encoding.select(reader.sparse_columns).ordered]
    term_of = {column.name: term for term, column in enumerate(ordered, 1)}
    groups = [np.r_[term_of[name], start:stop] for name, (start, stop) in zip(lengths, pairwise(bounds), strict=True)]
    has_other_columns = len(data.features) > len(lengths)
    blocks = data.blocks(rows_per_block=solver_block_rows(data, problem))
    rows = blocks.map(read_folded_rows, engine.broadcast("linear-reader", reader), folds.column)
    arguments = (problem, folds.learns_from, groups, has_other_columns)
    n_bytes = problem.n_rows * problem.row_bytes(8)
    rows = engine.cache(rows, "text-rows", n_bytes)
    penalties = engine.solve("text-penalty", _choose, rows, *arguments, n_bytes=n_bytes, overflow=None)
    return penalties, rows.map(attrgetter("rows"))


def _choose(
    rows: engine.Blocks, problem: Problem, learns_from: np.ndarray, groups: list[np.ndarray], may_exclude: bool
) -> np.ndarray:
    return FoldFits(rows, problem, learns_from).choose_penalties(groups, may_exclude)


def with_text_penalties(problem: Problem, chosen: np.ndarray, is_relative: bool) -> Problem:
    """Return `problem`, whose text terms have the unit 1 so far, with the `chosen` penalties on them.

    If `is_relative`, the model's own penalty multiplies those. Otherwise it may be 0, and is added to them.
    """
    text = slice(problem.n_terms - problem.n_text_terms, None)
    l1 = problem.l1.copy()
    l2 = problem.l2.copy()
    if is_relative:
        mean_weight = problem.total_weight / problem.n_rows
        l1[text] *= mean_weight * np.sqrt(chosen[text])
        l2[text] *= mean_weight * chosen[text]
    else:
        # The model's penalty treats a typical value of a term as it treats the 1 of a category's level.
        typical_square = problem.mean_squares[text].sum() / problem.nonzero_shares[text].sum()
        l1[text] *= np.sqrt(typical_square)
        l2[text] = l2[text] * typical_square + chosen[text] / problem.n_rows
    l2[chosen == EXCLUDING_PENALTY] = EXCLUDING_PENALTY / problem.n_rows
    return replace(problem, l1=l1, l2=l2)


def without_text(problem: Problem) -> Problem:
    """Return the problem of the other terms alone."""
    per_term = ("l1", "l2", "sparse_shares", "sparse_squares")
    return replace(
        problem, n_text_terms=0, **{name: getattr(problem, name)[: -problem.n_text_terms] for name in per_term}
    )

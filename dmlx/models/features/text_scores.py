"""The compact form of a text column for trees: the scores of a linear model of its terms, and its strongest terms.

A training row is scored by a model that was fitted without the row's fold, and a new row by one that was fitted on all
the rows. A term counts as strong only if every fold finds it so without its own rows. The terms are cached once, and
the choice of a penalty and the six fits take about 150 passes over them.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import chdtri, expit, softmax

from dmlx import engine
from dmlx.data.dataset import Inputs, load_roles
from dmlx.data.encoding import fit_encoding
from dmlx.data.identity import label_texts
from dmlx.data.plan import Block, block_rows
from dmlx.data.tfidf import TextVocabulary
from dmlx.data.weighting import effective_rows
from dmlx.models.features.inner_folds import InnerFolds
from dmlx.models.features.request import FeatureRequest
from dmlx.optimize.fold_fits import EXCLUDING_PENALTY, FoldedRows, FoldFits, read_folded_rows
from dmlx.optimize.losses import LOGISTIC, SQUARED, CompiledLoss, Logistic, Softmax, Squared
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import RowReader

N_FOLDS = 5

_MAX_SCORED_CLASSES = 32
MAX_STRONGEST = 16
TERM_SIGNIFICANCE = 0.01  # for all the terms together
_MIN_EXPECTED_ROWS = 5  # of a class among a term's rows, for a chi-squared test to hold
_BLOCK_ROWS = 8192


class ScoreTarget(NamedTuple):
    """What one linear model predicts."""

    names: list[str]  # of its scores
    loss: CompiledLoss
    groups: np.ndarray | None = None  # the model's class for each of the table's, if those differ


class FittedScores(NamedTuple):
    """The models of one column, one above the other as (scores, 1 + terms), and its strongest terms."""

    weights: np.ndarray
    weights_by_fold: dict[int, np.ndarray]
    strongest: np.ndarray


def score_targets(classes: pa.Array | None) -> list[ScoreTarget]:
    """Return the models to fit. Many classes are laid out in a square, and two models predict its row and column."""
    if classes is None or len(classes) <= 2:
        return [ScoreTarget(["score"], (Squared() if classes is None else Logistic()).compiled())]
    if len(classes) <= _MAX_SCORED_CLASSES:
        return [ScoreTarget([f"score of {label}" for label in label_texts(classes)], Softmax().compiled(len(classes)))]
    targets = []
    for letter, groups in zip("AB", np.divmod(np.arange(len(classes)), math.isqrt(len(classes))), strict=True):
        names = [f"score of class group {letter}{group}" for group in range(groups.max() + 1)]
        targets.append(ScoreTarget(names, Softmax().compiled(len(names)), groups))
    return targets


def fit_text_scores(
    inputs: Inputs,
    request: FeatureRequest,
    vocabulary: TextVocabulary,
    targets: list[ScoreTarget],
    folds: InnerFolds,
    may_drop: bool,
) -> FittedScores:
    """Fit a model for each target. With `may_drop`, one that is no better than chance is all 0."""
    profile = load_roles(inputs, request.target_use)
    roles = request.roles(inputs)
    moments = profile.columns[0].moments
    reader = RowReader(fit_encoding([], True), roles, moments.mean, moments.variance**0.5 or 1.0, texts=[vocabulary])
    names = list(dict.fromkeys([vocabulary.column.name, folds.column, *inputs.role_columns]))
    blocks = inputs.table.blocks(names, rows_per_block=min(_BLOCK_ROWS, block_rows(len(names))))
    no_penalty = np.zeros(1 + len(vocabulary))
    results = []
    for target in targets:
        problem = Problem(
            loss=target.loss,
            design=Design(1.0, np.empty(0), np.empty(0), np.empty(0)),
            l1=no_penalty,
            l2=no_penalty,
            total_weight=profile.weights.total,
            n_rows=profile.weights.n_positive,
            sparse_shares=vocabulary.shares,
            sparse_squares=vocabulary.mean_squares,
            n_text_terms=len(vocabulary),
        )
        rows = blocks.map(_read, engine.broadcast("text-reader", reader), folds.column, target.groups)
        arguments = (problem, folds.learns_from, effective_rows(profile.weights), may_drop)
        n_bytes = problem.n_rows * problem.row_bytes(0)
        results.append(engine.solve("text", _fit_folds, rows, *arguments, n_bytes=n_bytes, overflow="recompute"))
    weights, by_fold, strongest = zip(*results, strict=True)
    weights_by_fold = {fold: np.vstack([model[fold] for model in by_fold]) for fold in by_fold[0]}
    return FittedScores(np.vstack(weights), weights_by_fold, np.unique(np.concatenate(strongest)))


def _read(block: Block, reader: RowReader, fold_column: str, groups: np.ndarray | None) -> FoldedRows:
    rows, folds = read_folded_rows(block, reader, fold_column)
    if groups is not None:
        rows = rows._replace(targets=groups[rows.targets.astype(np.intp)].astype(np.float64))
    return FoldedRows(rows, folds)


def _fit_folds(
    rows: engine.Blocks, problem: Problem, learns_from: np.ndarray, n_effective: float, may_drop: bool
) -> FittedScores:
    """Return one target's models, which are all 0 if they would be of no use."""
    fits = FoldFits(rows, problem, learns_from)
    terms = [np.arange(1, problem.n_terms)]
    all_folds = np.ones(len(learns_from), bool)
    constant = fits.fit(all_folds, fits.penalties_without(terms))
    strongest = _strongest_terms(fits, problem, learns_from, constant, n_effective)
    penalties = fits.choose_penalties(terms, may_exclude=may_drop and not len(strongest))
    if penalties[-1] == EXCLUDING_PENALTY or not fits.usable:
        return FittedScores(problem.origin(), dict.fromkeys(fits.usable, problem.origin()), strongest)
    # Each fold starts from 0, since any earlier solution has seen its rows.
    by_fold = {fold: fits.fit(learns_from[fold], penalties) for fold in fits.usable}
    weights = fits.fit(all_folds, penalties, np.mean(list(by_fold.values()), axis=0))
    # A fold's own intercept is low where the fold's targets are high, which trees would learn. So all get one mean.
    means = rows.aggregate(engine.Reduction("text-means", _sum_terms), problem.n_terms) / problem.n_rows
    for point in by_fold.values():
        point[:, 0] = weights[:, 0] + (weights - point) @ means
    return FittedScores(weights, by_fold, strongest)


def _sum_terms(block: FoldedRows, n_terms: int) -> np.ndarray:
    return np.bincount(block.rows.sparse.terms, block.rows.sparse.values, n_terms)


def _strongest_terms(
    fits: FoldFits, problem: Problem, learns_from: np.ndarray, constant: np.ndarray, n_effective: float
) -> np.ndarray:
    """Return the terms that are among the best for every fold, by a score test against the `constant` model."""
    intercepts = constant[:, :1]
    shares = expit(intercepts) if problem.loss.kind == LOGISTIC else softmax(intercepts)
    variances = np.ones_like(shares) if problem.loss.kind == SQUARED else shares * (1 - shares)
    threshold = chdtri(1, TERM_SIGNIFICANCE / constant.size)
    is_strong = np.full(problem.n_sparse, bool(fits.usable))
    for fold in fits.usable:
        n_rows = fits.counts[learns_from[fold]].sum()
        n_counted = n_rows * n_effective / problem.n_rows
        slopes = fits.sums(learns_from[fold], constant)[1][:, 1:] / n_rows
        # A rare term or class counts as varying more, since a few rows could make it look strong.
        floors = _MIN_EXPECTED_ROWS / (n_counted * problem.sparse_shares)
        chi_squared = n_counted * (slopes**2 / (np.maximum(variances, floors) * problem.sparse_squares)).max(0)
        is_strong &= chi_squared > threshold
        is_strong[np.argsort(-chi_squared, stable=True)[MAX_STRONGEST:]] = False
    return np.flatnonzero(is_strong).astype(np.int64)

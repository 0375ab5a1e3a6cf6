"""Free text as features: which columns hold it, and what each family of models gets from them.

A linear model gets the column's TF-IDF terms, which it reads as sparse rows beside its other terms. Trees get the
compact form of `text_scores`. Both also get the text's length.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import log_softmax

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs
from dmlx.data.free_text import free_text_columns
from dmlx.data.records import has_form, stored
from dmlx.data.table import Table
from dmlx.data.tfidf import TextVocabulary, fit_vocabulary
from dmlx.errors import ParameterError
from dmlx.models.features.generated import Generator, arrow_columns
from dmlx.models.features.hidden_effects import ResidualSample
from dmlx.models.features.inner_folds import InnerFolds, with_inner_folds
from dmlx.models.features.request import Addition, FeatureRequest
from dmlx.models.features.text_scores import MAX_STRONGEST, N_FOLDS, TERM_SIGNIFICANCE, fit_text_scores, score_targets

_MAX_TERMS = 2**18
_MIN_TERMS = 2**12
# The coefficients for one column, which limit its terms where there are many classes.
_MAX_LINEAR_COEFFICIENTS = 2**20
_MAX_SCORE_COEFFICIENTS = 2**18
_MAX_SAMPLED_TEXTS = 2**13


@stored
@dataclass(frozen=True)
class TextTerms(Generator):
    """A column's vocabulary. Its one feature is the logarithm of the length, since the terms themselves stay sparse."""

    sources: list[Column]
    names: list[str]
    vocabulary: TextVocabulary

    description = "text terms"
    takes_plain_rows = False

    def from_rows(self, rows: pa.Table) -> np.ndarray:
        lengths = pc.utf8_length(self.vocabulary.column.categories(rows)).fill_null(0).to_numpy()
        return np.log1p(lengths, dtype=np.float64)[:, None]

    def is_sound(self) -> bool:
        return self.sources == [self.vocabulary.column] and len(self.names) == 1 and self.vocabulary.is_sound()


@stored
@dataclass(frozen=True)
class TextScores(TextTerms):
    """The scores of linear models of a column's terms, whether it has each of its strongest terms, and its length."""

    weights: np.ndarray  # float64 (scores, 1 + terms), with the intercepts first
    model_sizes: list[int]  # the number of scores of each model; several are made logarithms of probabilities
    strongest: np.ndarray  # int64: positions in the vocabulary

    description = "text scores"

    def from_rows(self, rows: pa.Table) -> np.ndarray:
        return self.out_of_fold(rows, np.zeros(len(rows), np.int32), {0: self.weights})

    def out_of_fold(self, rows: pa.Table, folds: np.ndarray, weights_by_fold: dict[int, np.ndarray]) -> np.ndarray:
        """Return the features of `rows`, each by the weights for its fold. A fold that has none gets only a length."""
        terms = self.vocabulary.matrix(rows)
        values = np.full((len(rows), len(self.names)), np.nan)
        for fold, weights in weights_by_fold.items():
            is_in_fold = folds == fold
            part = terms if is_in_fold.all() else terms[is_in_fold]
            by_model = np.split(part @ weights[:, 1:].T + weights[:, 0], np.cumsum(self.model_sizes)[:-1], axis=1)
            scores = [log_softmax(scores, axis=1) if scores.shape[1] > 1 else scores for scores in by_model]
            values[is_in_fold, :-1] = np.hstack([*scores, part[:, self.strongest].toarray() > 0])
        values[:, -1:] = super().from_rows(rows)
        return values

    def is_sound(self) -> bool:
        n_scores = sum(self.model_sizes)
        return (
            self.sources == [self.vocabulary.column]
            and self.vocabulary.is_sound()
            and min(self.model_sizes, default=0) > 0
            and has_form(self.weights, np.float64, n_scores, 1 + len(self.vocabulary))
            and has_form(self.strongest, np.int64, len(self.names) - n_scores - 1)
            and bool(((self.strongest >= 0) & (self.strongest < len(self.vocabulary))).all())
        )


def add_text_features(inputs: Inputs, fields: list[pa.Field], request: FeatureRequest) -> Addition:
    """Replace the free text among `fields`. For trees, a column that says nothing of the target gives no feature."""
    columns = _text_columns(inputs.table, fields, request)
    if not columns:
        return Addition([], inputs.table, {})
    add = _with_terms if request.family == "linear" else _with_scores
    may_drop = len(inputs.feature_names) > len(columns)
    inputs = replace(inputs, carried=(*inputs.carried, *(column.name for column in columns)))
    generators: list[Generator] = []
    for column in columns:
        generator, table = add(inputs, column, request, may_drop)
        generators += [] if generator is None else [generator]
        inputs = replace(inputs, table=table)
    return Addition(generators, inputs.table, {column.name: "text" for column in columns})


def _text_columns(table: Table, fields: list[pa.Field], request: FeatureRequest) -> list[Column]:
    if request.text is None:
        undeclared = [field for field in fields if field.name not in request.categorical]
        return [Column(name, "text") for name in free_text_columns(table.plan, table.source_batch_offsets, undeclared)]
    declared = [field for field in fields if field.name in request.text]
    for field in declared:
        if holds(field.type) != "text" and not pa.types.is_null(field.type):
            message = f"text_features names {field.name!r}, which is {field.type} and not text."
            raise ParameterError(message, "text_features")
    return [Column(field.name, "text") for field in declared]


def _vocabulary(inputs: Inputs, column: Column, max_terms: int) -> TextVocabulary:
    return fit_vocabulary(inputs.table, column, inputs.weight, min(max(max_terms, _MIN_TERMS), _MAX_TERMS))


def _with_terms(inputs: Inputs, column: Column, request: FeatureRequest, may_drop: bool) -> tuple[TextTerms, Table]:
    """The model itself finds out whether the terms are of use, beside its other terms."""
    n_classes = len(request.roles(inputs).classes or [None])
    vocabulary = _vocabulary(inputs, column, _MAX_LINEAR_COEFFICIENTS // n_classes)
    generator = TextTerms([column], [inputs.table.unused_name(f"{column.name} (log length)")], vocabulary)
    return generator, generator.add_to_table(inputs.table)


def _with_scores(
    inputs: Inputs, column: Column, request: FeatureRequest, may_drop: bool
) -> tuple[TextScores | None, Table]:
    roles = request.roles(inputs)
    targets = score_targets(roles.classes)
    model_sizes = [len(target.names) for target in targets]
    vocabulary = _vocabulary(inputs, column, _MAX_SCORE_COEFFICIENTS // max(model_sizes))
    table, folds = with_inner_folds(inputs, N_FOLDS, request.seed)
    fitted = fit_text_scores(replace(inputs, table=table), request, vocabulary, targets, folds, may_drop)
    if may_drop and not len(fitted.strongest):
        fitted = fitted._replace(strongest=_hidden_terms(inputs, request, vocabulary))
    if may_drop and not len(fitted.strongest) and not fitted.weights[:, 1:].any():
        return None, inputs.table
    parts = [name for target in targets for name in target.names]
    parts += [f'has "{term}"' for term in vocabulary.terms.take(fitted.strongest).to_pylist()]
    names = [table.unused_name(f"{column.name} ({part})") for part in [*parts, "log length"]]
    generator = TextScores([column], names, vocabulary, fitted.weights, model_sizes, fitted.strongest)
    shared = engine.broadcast("features", (generator, fitted.weights_by_fold))
    table = table.derive(generator.fields, _out_of_fold, [column.name, folds.column], shared, folds)
    return generator, table.drop(folds.column)


def _hidden_terms(inputs: Inputs, request: FeatureRequest, vocabulary: TextVocabulary) -> np.ndarray:
    """Return the terms whose effect shows only beside the other columns."""
    sample = ResidualSample.draw(inputs, request, [vocabulary.column.name], _MAX_SAMPLED_TEXTS)
    p_values = np.empty(0) if sample is None else sample.term_p_values(vocabulary.matrix(sample.rows))
    best = np.argsort(p_values, stable=True)[:MAX_STRONGEST]
    return np.sort(best[p_values[best] < TERM_SIGNIFICANCE]).astype(np.int64)


def _out_of_fold(rows: pa.Table, shared: tuple[TextScores, dict[int, np.ndarray]], folds: InnerFolds) -> list[pa.Array]:
    generator, weights_by_fold = shared
    return arrow_columns(generator.out_of_fold(rows, folds.of(rows), weights_by_fold))

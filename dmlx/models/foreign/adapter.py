"""Another library's classifier or regressor as a dmlx model.

It needs its rows in one piece. So one task gathers the rows that have weight, and fits it there on one thread. Rows
that would not fit a worker are refused before any is moved. Predictions are made block by block, as any model's are.

An estimator that can read the columns gets a DataFrame, which `frames` describes, or else the sparse matrix that the
user gave. Any other gets a dense matrix, in which categories are one-hot.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from dmlx import engine, rules
from dmlx.data.column_profile import ColumnProfile
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Dataset, Inputs, Roles, load_roles
from dmlx.data.inputs import as_table
from dmlx.data.matrices import MatrixReader
from dmlx.data.matrix_source import is_stored_sparse, sparse_width
from dmlx.data.pieces import without_dictionaries
from dmlx.data.plan import Block
from dmlx.data.profile import Weights
from dmlx.data.schemas import categorical_names
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.foreign import libraries, validation
from dmlx.models.foreign.frames import FrameFormat

_COPIES = 3  # the gathered rows, the array, and the estimator's own copy
_MAX_CELLS_PER_CALL = 2**24  # in one call of the estimator's predict


def adapted(estimator: Any, *, is_member: bool = False) -> "ForeignModel":
    """Return an unfitted dmlx model for another library's classifier or regressor."""
    kind = type(estimator)
    if isinstance(estimator, type):
        raise DmlxError(f"Expected an estimator, not the class {estimator.__name__}. Write {estimator.__name__}().")
    if all(hasattr(estimator, name) for name in ("fit", "predict", "get_params", "__sklearn_tags__")):
        if is_classifier(estimator):
            return ForeignClassifier(estimator, is_member)
        if is_regressor(estimator):
            return ForeignRegressor(estimator, is_member)
    raise DmlxError(
        "Expected a dmlx estimator, or a classifier or regressor with scikit-learn's interface, not a "
        f"{kind.__module__}.{kind.__name__}."
    )


class ForeignModel(Supervised):
    """Another library's estimator behind dmlx's interface.

    One that `is_member` of an ensemble is fitted on resamples, so dmlx chooses any rows that it holds out.

    `model_` is the fitted copy of `estimator`, or None for a classifier whose resample has a single class. If it reads
    DataFrames, `format_` says how they are made. Otherwise that is None, and `fillers_` holds the value that replaces a
    missing number in each column.
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "estimator": rules.Rule("an estimator", lambda value: hasattr(value, "fit")),
        "is_member": rules.BOOLEAN,
    }
    _encodes_rows = False

    model_: Any
    format_: FrameFormat | None

    def __init__(self, estimator: Any, is_member: bool = False) -> None:
        self.estimator = estimator
        self.is_member = is_member

    def __sklearn_clone__(self) -> Self:
        return type(self)(libraries.unfitted_copy(self.estimator), self.is_member)

    def as_given(self) -> Any:
        """Return the library's own fitted model if that can read the user's columns, and otherwise this one."""
        if not hasattr(self, "model_"):
            return self.estimator
        return self.model_ if self.format_ and not self.format_.is_changed and not self._gets_codes else self

    def bound_to(self, inputs: Inputs) -> Self:
        """Return a fitted model whose `estimator`, which the user has fitted, reads the features of `inputs`."""
        check_is_fitted(self.estimator)
        names = inputs.feature_names
        known = list(getattr(self.estimator, "feature_names_in_", getattr(self.estimator, "feature_names_", [])))
        is_from_array = known in ([], *([f"{stem}{n}" for n in range(len(known))] for stem in ("", "Column_")))
        if not is_from_array and inputs.has_names:
            spellings = {name.replace(" ", "_"): name for name in names} | {name: name for name in names}  # LightGBM's
            names = inputs.table.schema_of([spellings.get(name, name) for name in known]).names
        if (n_features := getattr(self.estimator, "n_features_in_", len(names))) not in (0, len(names)):
            raise DmlxError(f"X has {len(names)} features, but {self._name} is expecting {n_features} as input.")
        schema = inputs.table.schema_of(names)
        bound = type(self)(self.estimator)
        bound.model_ = self.estimator
        bound.columns_ = list(map(_raw_column, schema))
        bound._choose_sparse(inputs.table, schema)
        bound.has_names_ = inputs.has_names and not is_from_array
        bound.format_ = FrameFormat()
        if not bound._stays_sparse:
            bound.format_ = FrameFormat.of(self.estimator, _marked(schema), schema.empty_table(), is_fitted=True)
        return bound

    @property
    def _name(self) -> str:
        return type(self.estimator).__name__

    @property
    def _gets_codes(self) -> bool:
        """Whether the estimator knows its classes by their positions, and not by their labels."""
        return False

    def _choose_sparse(self, table: Table, schema: pa.Schema) -> None:
        """Keep a sparse matrix sparse if the estimator takes one. XGBoost, for one, reads its zeros differently."""
        is_sparse = is_stored_sparse(table) and all(holds(kind) == "numbers" for kind in set(schema.types))
        stays_sparse = is_sparse and get_tags(self.estimator).input_tags.sparse
        self.__dict__.update(_reads_matrix=stays_sparse, _stays_sparse=stays_sparse)

    def _takes_frame(self, schema: pa.Schema) -> bool:
        estimator = self.estimator
        if libraries.prepares_columns(estimator, trusts_other_code=not self.is_member):
            return True
        if self.is_member:
            return libraries.library_of(libraries.first_reader(estimator)) in libraries.BOOSTING_LIBRARIES
        return libraries.reads_categories(estimator) or all(holds(kind) == "numbers" for kind in schema.types)

    def _load(self, inputs: Inputs) -> Dataset:
        """Refuse too many rows before the features are read. Those of a DataFrame need no profile, and so no limits."""
        if inputs.shared_features is not None or not inputs.feature_names:
            return super()._load(inputs)
        schema = inputs.table.schema_of(inputs.feature_names)
        self._choose_sparse(inputs.table, schema)
        row_bytes = max(inputs.table.plan.row_bytes(schema), 8 * len(schema))
        row_bytes = 8 * sparse_width(len(schema)) if self._stays_sparse else row_bytes
        self._check_size(load_roles(inputs, self._target_use).weights, len(schema), row_bytes)
        if self._stays_sparse or self._takes_frame(schema):
            inputs = replace(inputs, shared_features=[ColumnProfile(_raw_column(entry), "ordered") for entry in schema])
        return super()._load(inputs)

    def _seconds_to_predict(self, n_rows: int) -> float:
        return math.inf

    def _fit(self, data: Dataset) -> None:
        schema = data.table.schema_of(self.input_columns)
        self.format_ = FrameFormat() if self._stays_sparse or self._takes_frame(schema) else None
        if self.format_ is None:
            allows_nan = libraries.takes_missing_values(self.estimator)
            self.fillers_ = np.array([np.nan if allows_nan else feature.moments.mean for feature in data.features])
        self.model_ = None
        if data.roles.classes is None or len(data.roles.classes) > 1:
            self._check_size(data.weights, sum(self._widths), 8 * self._cells_per_row)
            if self._must_choose_validation_rows(data.roles):
                validation.find_validating_step(self.estimator, self._count_rows(data.weights))
            time = [] if data.roles.time is None else [data.roles.time]
            names = list(dict.fromkeys([*data.column_names, *time]))
            blocks = data.blocks() if self._stays_sparse else data.table.blocks(names)
            parts = blocks.per_partition("foreign-gather", _rows_with_weight, data.roles)
            fit = engine.stage("foreign-fit")(
                _fit_in_task, engine.broadcast("model", self), parts, data.roles, _marked(schema)
            )
            self.model_, self.format_ = engine.compute_one(fit)

    @property
    def _weight_parameter(self) -> str | None:
        """The argument of the estimator's `fit` that takes weights, or None if it must get repeated rows instead.

        A Pipeline's weights go to its last step. As a member it gets repeated rows, unless that step would then stop
        early on copies of its training rows.
        """
        if has_fit_parameter(self.estimator, "sample_weight"):
            return "sample_weight"
        final = libraries.final_step(self.estimator)
        prefers_weights = not self.is_member or validation.stops_early(final, math.inf)
        is_weighted = prefers_weights and has_fit_parameter(final, "sample_weight")
        return f"{self.estimator.steps[-1][0]}__sample_weight" if is_weighted else None

    def _must_choose_validation_rows(self, roles: Roles) -> bool:
        """Return whether rows that a member held out at random would be too like its training rows."""
        has_copies = roles.weight is not None and self._weight_parameter is None
        return self.is_member and (roles.groups is not None or roles.in_time or has_copies)

    @property
    def _widths(self) -> list[int]:
        """How many of the estimator's features each column becomes."""
        return [1 if column.levels is None or self.format_ else len(column.levels) for column in self.columns_]

    @property
    def _cells_per_row(self) -> int:
        return sparse_width(len(self.columns_)) if self._stays_sparse else sum(self._widths)

    def _count_rows(self, weights: Weights) -> int:
        if self._weight_parameter is not None:
            return weights.n_positive
        if weights.n_fractional:
            raise DmlxError(
                f"{self._name} takes no sample_weight, so it cannot be fitted on weights that are not whole numbers. "
                "Leave out the sample and class weights or, in AdaBoost, set resample=True."
            )
        return round(weights.total)

    def _check_size(self, weights: Weights, width: int, row_bytes: float) -> None:
        n_rows = self._count_rows(weights)
        engine.require_on_worker(
            _COPIES * n_rows * row_bytes / engine.tuning.scikit_learn_memory_share,
            f"A {self._name} is fitted in one task, and {n_rows:,} rows of {width:,} columns are too many",
            f"{'Bag it with a lower max_samples' if self.is_member else 'Use fewer rows'}, or use a dmlx model.",
        )

    def _features(self, rows: pa.Table, frame_format: FrameFormat | None) -> Any:
        """Return the estimator's input: a DataFrame, or else one-hot categories and numbers with `fillers_`."""
        if self._stays_sparse:
            matrix = MatrixReader(self.columns_).sparse(rows)
            return csr_matrix((matrix.data, matrix.indices, matrix.indptr), matrix.shape, copy=True)  # int32 if it can
        if frame_format is not None:
            frame = frame_format.frame(rows.select(self.input_columns))
            if len(frame.columns) == 1 and libraries.reads_texts(self.estimator):
                return frame.iloc[:, 0].fillna("")
            return frame if self.has_names_ or frame_format.categories else frame.to_numpy()
        starts = np.cumsum([0, *self._widths])
        matrix = np.zeros((rows.num_rows, starts[-1]))
        for column, start, filler in zip(self.columns_, starts, self.fillers_, strict=False):
            if column.levels is None:
                values = column.numbers(rows)
                matrix[:, start] = np.where(np.isnan(values), filler, values)
            else:
                codes = column.codes(rows)
                matrix[codes >= 0, start + codes[codes >= 0]] = 1
        return matrix

    def _estimator_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def _call(self, method: str, rows: pa.Table) -> np.ndarray:
        size = max(1, _MAX_CELLS_PER_CALL // max(1, self._cells_per_row))
        parts = (self._features(rows.slice(start, size), self.format_) for start in range(0, rows.num_rows, size))
        options = {"thread_count": 1} if libraries.library_of(self.model_) == "catboost" else {}
        with libraries.one_openmp_thread(self.model_):
            return np.concatenate([getattr(self.model_, method)(part, **options) for part in parts])


def _raw_column(entry: pa.Field) -> Column:
    return Column(entry.name, holds(entry.type) or "nested values")


def _marked(schema: pa.Schema) -> list[str]:
    """Return the columns that had pandas' ``category`` type."""
    categorical = categorical_names(schema)
    return [name for name in schema.names if name in categorical]


def _rows_with_weight(blocks: Iterable[Block], roles: Roles) -> pa.Table:
    pairs = ((without_dictionaries(block.rows), roles.weights(block)) for block in blocks)
    return pa.concat_tables(rows if weights is None else rows.filter(weights > 0) for rows, weights in pairs)


def _fit_in_task(
    adapter: ForeignModel, parts: list[pa.Table], roles: Roles, marked: list[str]
) -> tuple[Any, FrameFormat | None]:
    """Worker code: return the fitted estimator, and the format of its DataFrames."""
    gathered = rows = pa.concat_tables(parts)
    weights = roles.weights(Block(0, rows))
    origins = np.arange(rows.num_rows)  # for each row that the estimator gets, its position in `gathered`
    if weights is not None and adapter._weight_parameter is None:
        origins = np.repeat(origins, weights.astype(np.int64))
        rows = rows.take(origins)
        weights = None
    model = libraries.copy_for_task(adapter.estimator)
    frame_format = adapter.format_
    if frame_format and not adapter._stays_sparse:
        frame_format = FrameFormat.of(model, marked, rows.select(adapter.input_columns))
    libraries.declare_categories(model, list(frame_format.categories) if frame_format else [])
    X = adapter._features(rows, frame_format)
    y = adapter._estimator_targets(roles.targets(Block(0, rows)))
    options = {} if weights is None else {str(adapter._weight_parameter): weights}
    is_told = adapter._must_choose_validation_rows(roles)
    with libraries.one_openmp_thread(model):
        if not is_told or (step := validation.find_validating_step(model, len(y))) is None:
            model.fit(X, y, **options)
            return model, frame_format
        time = {"in_time": roles.in_time, "time": roles.time, "gap": roles.gap}
        inputs = Inputs(as_table(gathered), roles.target, groups=roles.groups, **time)  # type: ignore[arg-type]
        if validation.stops_early(step, len(y)):
            return validation.fit_stopping_early(model, inputs, X, y, weights), frame_format
        given_cv = step.cv
        step.set_params(cv=validation.folds_for(step, inputs, origins))
        model.fit(X, y, **options)
        step.set_params(cv=given_cv)  # so that the member does not keep the rows' positions
        return model, frame_format


class ForeignClassifier(Classifier, ForeignModel):
    """Another library's classifier. Its classes come from its own `predict`, which may apply a threshold."""

    def bound_to(self, inputs: Inputs) -> Self:
        bound = super().bound_to(inputs)
        bound.labels_ = pa.array(self.estimator.classes_)
        return bound

    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    @property
    def _gets_codes(self) -> bool:
        """scikit-learn takes no decimals, bytes or fractions as classes, and XGBoost nothing but 0, 1, and so on."""
        kind = self.labels_.type
        if libraries.library_of(libraries.final_step(self.estimator)) == "xgboost":
            return self.labels_.to_pylist() != list(range(len(self.labels_)))
        has_fractions = pa.types.is_floating(kind) and (self.classes_ % 1).any()
        return has_fractions or not (pa.types.is_primitive(kind) or pa.types.is_string(kind))

    def _estimator_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets if self._gets_codes else self.classes_[targets]

    def _predicted_positions(self, rows: pa.Table) -> np.ndarray:
        if self.model_ is None or not rows.num_rows:
            return np.zeros(rows.num_rows, np.intp)
        classes = self._estimator_targets(np.arange(len(self.labels_)))
        return np.searchsorted(classes, self._call("predict", rows).reshape(rows.num_rows))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        n_classes = len(self.labels_)
        if self.model_ is None or not rows.num_rows:
            return np.ones((rows.num_rows, n_classes))
        if self.has_probabilities:
            return self._call("predict_proba", rows).astype(np.float64)
        if n_classes == 2 and hasattr(self.model_, "decision_function"):
            return np.outer(self._call("decision_function", rows), [-1.0, 1.0])
        has_pairwise_scores = getattr(libraries.final_step(self.model_), "decision_function_shape", None) == "ovo"
        if hasattr(self.model_, "decision_function") and not (self.is_member or has_pairwise_scores):
            return self._call("decision_function", rows).astype(np.float64)
        return np.eye(n_classes)[self._predicted_positions(rows)]

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Return scores that still rank the rows where the probabilities have been rounded to 0 or 1."""
        return self._decisions_if_any(rows) if len(self.labels_) == 2 else None

    def _decisions_if_any(self, rows: pa.Table) -> np.ndarray | None:
        if not hasattr(self.model_, "decision_function"):
            return None
        return self._call("decision_function", rows).astype(np.float64) if rows.num_rows else np.empty(0)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.classes_[self._predicted_positions(rows)]

    def _scored(self, block: Block, roles: Roles) -> Scored:
        predicted = self._positions_in(roles.classes).take(self._predicted_positions(block.rows))
        return super()._scored(block, roles)._replace(predicted=predicted)

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        return [self.labels_.take(self._predicted_positions(rows)), *super()._outputs(rows, classes)[1:]]


class ForeignRegressor(Regressor, ForeignModel):
    """Another library's regressor."""

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._call("predict", rows).astype(np.float64).reshape(rows.num_rows) if rows.num_rows else np.empty(0)

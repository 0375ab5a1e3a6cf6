"""scikit-learn's `Pipeline` of dmlx transformers and a dmlx model, as one dmlx estimator of that model's kind.

Transforms are lazy steps of the table, so the transformed rows are never stored: each pass makes them as it reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs, load_dataset
from dmlx.data.embeddings import embeddings_among, with_elements_for
from dmlx.data.inputs import as_table
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.measure import ScoringTask
from dmlx.models.base import Classifier, Estimator, Regressor, Supervised
from dmlx.models.foreign.adapter import ForeignModel, adapted
from dmlx.models.group_scores import ScoredByUnit, UnitScores
from dmlx.models.inference import copy_columns, feature_table, per_row, prediction_table
from dmlx.models.nesting import offset_columns, profile_needs
from dmlx.models.preprocessing.base import Fields, Transformer
from dmlx.models.preprocessing.derive import Derive
from dmlx.plots.specs import ChartSpec

Steps = list[tuple[str, Any]]


def as_estimator(model: Any, *, is_member: bool = False) -> Estimator:
    """Return a dmlx estimator as it is, and a Pipeline of dmlx steps as an estimator of its final model's kind.

    Another library's estimator or Pipeline gets an unfitted adapter, which is told if it `is_member` of an ensemble.
    """
    if is_foreign(model):
        return adapted(model, is_member=is_member)
    return _chain_of(model) if isinstance(model, Pipeline) else model


def is_foreign(model: Any) -> bool:
    """Return whether `model` is anything but a dmlx estimator or a Pipeline of them."""
    if isinstance(model, Pipeline):
        return not all(isinstance(step, Estimator) for _, step in _without_skipped(model.steps))
    return not isinstance(model, Estimator)


def as_fitted(model: Any, inputs: Inputs) -> Estimator:
    """Return `as_estimator` of a fitted model. Another library's is told that it reads the features of `inputs`."""
    estimator = adapted(model).bound_to(inputs) if is_foreign(model) else as_estimator(model)
    check_is_fitted(estimator)
    return estimator


def as_own(model: Any, action: str) -> Estimator:
    """Return `as_estimator`, or refuse an `action`, such as "save", that another library's estimator does not allow."""
    if not is_foreign(model):
        estimator = as_estimator(model)
        if not isinstance(model := estimator.delegate(), ForeignModel):
            return estimator
        model = model.estimator
    steps = [step for _, step in _without_skipped(model.steps)] if isinstance(model, Pipeline) else [model]
    kind = next(type(step) for step in steps if not isinstance(step, Estimator))
    raise DmlxError(f"Cannot {action} a {kind.__module__}.{kind.__name__}: that takes only dmlx's own types.")


def as_given(model: Any) -> Any:
    """Return `model` as a user should get it. This is the inverse of `as_estimator`."""
    if isinstance(model, ForeignModel):
        return model.as_given()
    return model.to_pipeline() if isinstance(model, Chain) else model


def _chain_of(pipeline: Pipeline) -> "Chain":
    """Return `pipeline` as a `Chain` of its final model's kind. It is fitted if the pipeline is."""
    steps = _without_skipped(pipeline.steps)
    _check_steps(steps)
    kinds = ((Classifier, ClassifierChain), (Regressor, RegressorChain), (ScoredByUnit, UnitChain), (Estimator, Chain))
    chain_class = next(chain_class for kind, chain_class in kinds if isinstance(steps[-1][1], kind))
    chain = chain_class(list(pipeline.steps))
    if all(hasattr(step, "columns_") for _, step in steps):
        chain._set_fitted_steps(steps)
    return chain


def _without_skipped(steps: Steps) -> Steps:
    def is_skipped(step: Any) -> bool:
        return step is None or (isinstance(step, str) and step == "passthrough")

    return [(name, step) for name, step in steps if not is_skipped(step)]


def _check_steps(steps: Steps) -> None:
    if not steps:
        raise DmlxError("The Pipeline has no steps.")
    for number, (name, step) in enumerate(steps, 1):
        is_last = number == len(steps)
        if not isinstance(step, Estimator if is_last else Transformer):
            raise DmlxError(
                f"The Pipeline's step {name!r} is a {type(step).__module__}.{type(step).__name__}. It must be a dmlx "
                + ("estimator." if is_last else "transformer, such as Derive, OneHotEncoder or SimpleImputer.")
            )


class Chain(Estimator):
    """A Pipeline as a dmlx estimator.

    Its parameters are those of the Pipeline, such as ``model__C``. `steps_` holds the fitted copies of `steps`.
    """

    steps_: Steps

    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        names = {"steps", *(name for name, _ in self.steps)}
        params = Pipeline(self.steps).get_params(deep)
        return {key: value for key, value in params.items() if key.partition("__")[0] in names}

    def set_params(self, **params: Any) -> Self:
        self.steps = Pipeline(list(self.steps)).set_params(**params).steps
        return self

    def check_params(self) -> None:
        _check_steps(self._active)
        for _, step in self._active:
            step.check_params()

    @property
    def _active(self) -> Steps:
        """The fitted steps or, before a fit, those that are not skipped."""
        return getattr(self, "steps_", None) or _without_skipped(self.steps)

    @property
    def final(self) -> Any:
        """The model at the end, fitted if the chain is."""
        return self._active[-1][1]

    def delegate(self) -> Estimator:
        *transformers, (name, final) = self._active
        return self if final.delegate() is final else _chain_of(Pipeline([*transformers, (name, final.delegate())]))

    def to_pipeline(self) -> Pipeline:
        """Return a scikit-learn Pipeline of the same steps, which are fitted if the chain is."""
        return Pipeline(list(getattr(self, "steps_", self.steps)))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        return self.fit_inputs(Inputs.of(X, y, sample_weight, groups))

    def fit_inputs(self, inputs: Inputs) -> Self:
        self.check_params()
        steps = [(name, clone(step)) for name, step in _without_skipped(self.steps)]
        *transformers, (_, model) = steps
        roles = [name for name in (inputs.weight, inputs.groups) if name is not None]
        is_member = inputs.shared_features is not None  # of an ensemble
        if is_member:
            inputs = replace(inputs, table=inputs.table.select([*inputs.feature_names, *inputs.role_columns]))
        inputs = replace(inputs, shared_features=None)
        encoded: set[str] = set()
        for _, step in transformers:
            offsets = [] if isinstance(step, Derive) else offset_columns(model, inputs.table.columns)
            passthrough = (
                list(dict.fromkeys([*(step.passthrough or ()), *roles, *_id_columns(model), *offsets])) or None
            )
            _without_categorical(step, encoded).set_params(passthrough=passthrough)
            table = step.fit_transform_inputs(inputs)
            encoded.update(set(inputs.table.columns) - set(table.columns), step.encoded_columns)
            inputs = replace(inputs, table=table, has_names=True)
        _without_categorical(model, encoded)
        if is_member:  # only a model with shared features may be fitted on a single class
            inputs = replace(inputs, shared_features=load_dataset(inputs, None, **profile_needs(model)).features)
        model.fit_inputs(inputs)
        self._set_fitted_steps(steps)
        return self

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        return sum(step._seconds_to_fit(n_rows, n_columns) for _, step in _without_skipped(self.steps))

    def _seconds_to_predict(self, n_rows: int) -> float:
        return sum(step._seconds_to_predict(n_rows) for _, step in self._active)

    def _set_fitted_steps(self, steps: Steps) -> None:
        """Keep the steps, and find the chain's input: each column that a step reads and no earlier step made."""
        needed: dict[str, Column] = {}
        made: set[str] = set()
        for number, (_, step) in enumerate(steps):
            if step.has_names_ or number == 0:
                for column in step.columns_:
                    if made.isdisjoint((column.name, _list_of(column))):
                        needed.setdefault(column.name, column)
            made.update(getattr(step, "made_columns", ()))
        # If a list's elements are needed too, they take its position, and Derive joins them again.
        positions = {name: position for position, name in enumerate(needed)}
        lists = embeddings_among(needed)
        columns = [column for column in needed.values() if column.name not in lists or column.holds != "nested values"]
        columns.sort(key=lambda column: positions.get(_list_of(column), positions[column.name]))
        self.steps_ = steps
        self.columns_ = columns
        self.has_names_ = steps[0][1].has_names_

    def _transformed(self, table: Table, has_names: bool = True, carried: Sequence[str] = ()) -> Table:
        """Return a table of the final model's columns, and of the `carried` ones."""
        columns = list(dict.fromkeys([*self.input_columns, *carried]))
        table = feature_table(self, table, has_names, carried).select(columns)
        for number, (_, step) in enumerate(self.steps_):
            if number > 0 and not step.has_names_:  # it was fitted on the array that the step before gave
                table = feature_table(step, table, False, carried).select([*step.input_columns, *carried])
            if number < len(self.steps_) - 1:
                table = step.transform_table(table, ignore=carried)
        return with_elements_for(table, self.final.input_columns, carried)

    def _final_inputs(self, inputs: Inputs) -> Inputs:
        return replace(
            inputs, table=self._transformed(inputs.table, inputs.has_names, inputs.role_columns), has_names=True
        )

    def _final_rows(self, rows: pa.Table) -> pa.Table:
        with engine.inline():
            return self._transformed(as_table(rows.select(self.input_columns))).to_arrow()

    def predict(self, X: Any) -> Any:
        return per_row(self, "_predict", X)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.final._predict(self._final_rows(rows))

    def _output_fields(self, classes: pa.Array | None = None) -> Fields:
        if not hasattr(self.final, "_output_fields"):
            raise DmlxError(f"The Pipeline ends in a {type(self.final).__name__}, which does not predict.")
        return self.final._output_fields(classes)

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        return self.final._outputs(self._final_rows(rows), classes)

    def _predicted_table(self, table: Table, kept: list[str], fields: Fields) -> Table:
        """Return the `kept` columns and the predictions. Kept ones travel under other names, to stay raw."""
        aliases = [table.unused_name(f"kept {number}") for number in range(len(kept))]
        scored = prediction_table(
            self.final, self._transformed(copy_columns(table, kept, aliases), True, aliases), aliases
        )
        return copy_columns(scored, aliases, kept).select([*kept, *(name for name, _ in fields)])

    def report_items(self) -> list[ChartSpec]:
        return [item for _, step in reversed(self.steps_) for item in step.report_items()]


def _list_of(column: Column) -> str:
    """Return ``e`` for the element ``e[3]``, and otherwise the column's own name."""
    return next(iter(embeddings_among([column.name])), column.name)


def _id_columns(model: Estimator) -> list[str]:
    """Return the columns that a recommender's parameters name as its users and items."""
    params = model.get_params(deep=False)
    return [params[role] for role in ("user", "item") if role in params]


def _without_categorical(step: Estimator, encoded: set[str]) -> Any:
    """Remove the `encoded` columns from every `categorical_features` and `text_features` of `step`, and return it.

    A pipeline file names its categorical columns to every step, but an earlier encoder has replaced these.
    """
    for key, named in step.get_params().items():
        names_columns = key.rpartition("__")[2] in ("categorical_features", "text_features")
        if names_columns and named is not None and encoded & set(named):
            step.set_params(**{key: [entry for entry in named if entry not in encoded] or None})
    return step


class _SupervisedChain(Chain, Supervised):
    def check_roles(self, inputs: Inputs) -> Any:
        return self.final.check_roles(inputs)

    def scored_blocks(self, inputs: Inputs, task: ScoringTask) -> engine.Blocks:
        return self.final.scored_blocks(self._final_inputs(inputs), task)


class RegressorChain(_SupervisedChain, Regressor):
    """A chain that ends in a regressor."""

    @property
    def has_intervals(self) -> bool:
        return getattr(self.final, "has_intervals", False)


class ClassifierChain(_SupervisedChain, Classifier):
    """A chain that ends in a classifier."""

    def _set_fitted_steps(self, steps: Steps) -> None:
        super()._set_fitted_steps(steps)
        self.labels_ = self.final.labels_

    @property
    def has_probabilities(self) -> bool:
        return self.final.has_probabilities

    @available_if(lambda self: hasattr(self.final, "decision_function"))
    def decision_function(self, X: Any) -> Any:
        return per_row(self, "_decisions", X)

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        with engine.inline():
            return self.final.decision_function(self._final_rows(rows))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self.final._class_scores(self._final_rows(rows))

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        return self.final._logits(self._final_rows(rows))

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        return self.final._choose(scores)


def _of_final(name: str) -> Any:
    return property(lambda chain: getattr(chain.final, name))


class UnitChain(Chain, ScoredByUnit):
    """A chain that ends in a model which is scored by query, user or row."""

    default_metrics = _of_final("default_metrics")
    unit = _of_final("unit")
    takes_target = _of_final("takes_target")
    needs_groups = _of_final("needs_groups")

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        self.final.check_metrics(metrics)

    def check_roles(self, inputs: Inputs) -> None:
        self.final.check_roles(inputs)

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        return self.final.unit_scores(self._final_inputs(inputs), metrics)

"""What all estimators share.

A new model declares `_rules` for its parameters, and implements `_fit` over a `Dataset` and one or two methods that map
Arrow rows to an array. Attributes whose names end in an underscore are its state: they, and nothing else, are saved.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset, Inputs, Roles, TargetUse, load_dataset, load_roles
from dmlx.data.identity import label_texts
from dmlx.data.matrix_source import feature_blocks
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.engine import dry_run
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.measure import ScoringTask, classes_of, measure
from dmlx.metrics.saturation import ranking_scores
from dmlx.models.inference import feature_table, per_row
from dmlx.plots.specs import ChartSpec
from dmlx.rules import Rule

_fill_docstring = fill_docstring(
    X_to_predict="""
        X : table
            Anything that `dmlx.as_table` takes. Columns are matched by name, and those that the model does not need
            are ignored. If `X` or the training data is an array, they are matched by position.
        """
)


class Estimator(BaseEstimator):
    """The base class of every dmlx model and transformer."""

    _rules: ClassVar[dict[str, Rule]] = {}
    _target_use: ClassVar[TargetUse | None] = None
    _encodes_rows: ClassVar[bool] = True  # whether a fit reads all the features again after it has profiled them
    # Whether the model reads features only through `MatrixReader`, `Binner` or `Column`, so that they can stay packed.
    _reads_matrix: ClassVar[bool] = False
    _stays_sparse: ClassVar[bool] = False  # whether, besides, it never densifies all the columns of a sparse matrix
    _reads_any_layout: ClassVar[bool] = False  # whether it takes `PlainRows` whose numbers are not C-ordered

    columns_: list[Column]
    has_names_: bool

    def _set_arguments(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's ``locals()`` unchanged, as scikit-learn's protocol asks."""
        self.__dict__.update({name: value for name, value in arguments.items() if name not in ("self", "__class__")})

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """Remember scikit-learn's answer, which it would work out from the signature in every `get_params`."""
        return super()._get_param_names()

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter. No data is needed."""
        for name, value in self.get_params(deep=False).items():
            self._rules[name].check(name, value)

    def fit_inputs(self, inputs: Inputs) -> Self:
        """Fit on `inputs`, which bundle the arguments of `fit`. A fit that fails leaves the estimator as it was."""
        self.check_params()
        self._require_target(inputs)
        fitted = type(self)(**self.get_params(deep=False))
        with (
            engine.span(type(self).__name__),
            inputs.in_driver_if_short(self._seconds_to_fit, has_classes=self._target_use == "classes"),
            engine.resumable(fitted, inputs),
            engine.limited_threads(getattr(self, "n_jobs", None)),
            engine.single_threaded_blas(),
        ):
            fitted._fit_inputs(inputs)
        self._take_state(fitted.__dict__)
        return self

    def _fit_inputs(self, inputs: Inputs) -> None:
        """Profile the table and train on it. A model that only fits other models replaces this."""
        with inputs.decoded_once() if self._encodes_rows else nullcontext():
            data = self._load(inputs)
            engine.report_rows(len(data.table))
            self._keep_columns(data)
            self.has_names_ = inputs.has_names
            with dry_run.training(self):
                self._fit(data)

    def _take_state(self, attributes: dict[str, Any]) -> None:
        """Replace the results of any earlier fit with those of one that has succeeded."""
        for stale in [name for name in vars(self) if is_state(name) or name == "_per_row"]:
            delattr(self, stale)
        self.__dict__.update(attributes)

    def _require_target(self, inputs: Inputs) -> None:
        if self._target_use and inputs.target is None:
            raise DmlxError(f"{type(self).__name__} requires y to be passed, but the target y is None.")

    def _load(self, inputs: Inputs) -> Dataset:
        """Profile the table. The parameters `max_bins`, `categorical_features` and `class_weight` take effect here."""
        params = self.get_params(deep=False)
        inputs, categorical = self._feature_inputs(inputs)
        data = load_dataset(
            inputs,
            self._target_use,
            bins=params.get("max_bins", 0),
            categorical=categorical,
            class_weight=params.get("class_weight"),
            stays_sparse=self._stays_sparse,
        )
        return replace(data, reads_matrix=self._reads_matrix, carried=inputs.carried)

    def _feature_inputs(self, inputs: Inputs) -> tuple[Inputs, Any]:
        """Return the table of the model's features, and those of them that are declared categorical."""
        return inputs, getattr(self, "categorical_features", None)

    def _keep_columns(self, data: Dataset) -> None:
        self.columns_ = data.columns

    @property
    def _feature_columns(self) -> list[Column]:
        """The columns that the model's arithmetic refers to. They are the user's, unless it generates some."""
        return self.columns_

    def _fit(self, data: Dataset) -> None:
        """Train on `data`, and set the attributes whose names end in an underscore."""
        raise NotImplementedError

    def _check_state(self) -> None:
        """Raise a `ValueError` if state that was read from a file could make a kernel leave its arrays."""

    def _upgrade_state(self, format_version: int) -> None:
        """Convert state from a model file of an earlier format version, so that the model predicts as it did then.

        This runs before the state is checked. Any exception marks the file as damaged.
        """

    def _takes_plain_rows(self) -> bool:
        """Return whether the methods that predict from Arrow rows also take `PlainRows`, with the same results."""
        return False

    def _nanoseconds_per_row(self) -> float:
        """Return roughly how long a row takes to predict. That decides how many rows are worth a second thread."""
        return 1000.0

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        """Return roughly how long a fit takes on one core, from valid parameters alone, or infinity if that is unknown.

        Only a short fit stays in the driver when there is a cluster.
        """
        return math.inf

    def _seconds_to_predict(self, n_rows: int) -> float:
        """Return the same for scoring rows with the fitted model. It is infinite if the workers hold any state."""
        return 1e-9 * n_rows * self._nanoseconds_per_row()

    def _path_position(self) -> tuple[str, float] | None:
        """Return a name for the model's other parameters and a position, if its fit can continue from a similar one.

        A search fits the models of one name in the order of their positions, with one `SolutionPath` in their inputs.
        """
        return None

    def fitted_state(self) -> dict[str, Any]:
        """Return the attributes that are saved. A model that computes some only on demand does so now."""
        return {name: value for name, value in sorted(vars(self).items()) if is_state(name)}

    def frozen_copy(self) -> Self:
        """Return a copy that a later `fit` or `set_params` on this estimator cannot change. It shares the arrays.

        `engine.broadcast` puts this copy in a graph, since a lazy result may be computed long after it was made.
        """
        frozen = type(self).__new__(type(self))
        frozen.__dict__.update({name: _frozen(value) for name, value in vars(self).items() if name != "_per_row"})
        return frozen

    def delegate(self) -> "Estimator":
        """Return the model that predicts, is scored and is saved. It is `self`, except in a search."""
        return self

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows for the fitted model."""
        return []

    @property
    def input_columns(self) -> list[str]:
        """The columns that prediction needs."""
        check_is_fitted(self)
        return [column.name for column in self.columns_]

    @property
    def n_features_in_(self) -> int:
        """The number of features."""
        return len(self.input_columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features. A model that was fitted on an array lacks this attribute."""
        if not self.has_names_:
            raise AttributeError("The model was fitted on an array, which has no feature names.")
        return np.array(self.input_columns, object)

    @property
    def feature_kinds_(self) -> pd.Series:
        """Whether each feature was used as "ordered" or as "categorical"."""
        return pd.Series([column.kind for column in self.columns_], self.input_columns, name="kind")

    def _keep_per_row(self, name: str, result: np.ndarray | Callable[[], Any]) -> None:
        """Keep a result for each training row, or a function that makes a lazy one. It is never saved or pickled."""
        self.__dict__.setdefault("_per_row", {})[name] = result

    def _get_per_row(self, name: str, attribute: str, needs: str) -> Any:
        """Return what `_keep_per_row` kept as `name`. The error names the public `attribute`, and what it `needs`."""
        check_is_fitted(self)
        result = vars(self).get("_per_row", {}).get(name)
        if result is None:
            raise AttributeError(f"{attribute} needs {needs}, and is not kept when a model is saved or copied.")
        return result() if callable(result) else result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_per_row"}

    def __sizeof__(self) -> int:
        """Dask spills and places results by their size, and cannot see into an object."""
        return sum(engine.sizeof(value) for name, value in vars(self).items() if is_state(name))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags


def _frozen(value: Any) -> Any:
    if isinstance(value, Estimator):
        return value.frozen_copy()
    return type(value)(map(_frozen, value)) if type(value) in (list, tuple) else value


def is_state(attribute: str) -> bool:
    """Return whether an attribute of this name is part of a fitted model, and so is saved."""
    return attribute.endswith("_") and not attribute.startswith("_")


class Supervised(Estimator):
    """A model that predicts a target, and is scored by comparing its predictions with that."""

    _default_score: ClassVar[str]
    _packs_floats: ClassVar[bool] = False  # whether `fit` is quicker with a short DataFrame's floats as one matrix

    @fill_docstring()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model on all the rows of `X`.

        Parameters
        ----------
        $X
        y : str or array-like
            The target: the name of a column of `X`, or an array beside in-memory `X`. If it is a Series that is
            named as a column of `X` and computed from it alone, that column is no feature.
        $sample_weight
        groups : str or array-like, optional
            Says which rows belong together. Early stopping holds out whole groups.

        Returns
        -------
        self
        """
        return self.fit_inputs(Inputs.of(X, y, sample_weight, groups, packs_floats=self._packs_floats))

    @_fill_docstring
    def predict(self, X: Any) -> Any:
        """Predict the target of each row of `X`.

        Parameters
        ----------
        $X_to_predict

        Returns
        -------
        array of shape (n_rows,)
            A NumPy array for in-memory `X`, and otherwise a lazy Dask array.
        """
        return per_row(self, "_predict", X)

    @_fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor. `dmlx.evaluate` gives more, with intervals.

        Parameters
        ----------
        $X_to_predict
        $y
        $sample_weight

        Returns
        -------
        float
        """
        check_is_fitted(self)
        inputs = Inputs.to_score(X, y, sample_weight)
        with inputs.table.in_driver_if_short(lambda n_rows, _: self._seconds_to_predict(n_rows)):
            classes = getattr(self, "labels_", None)
            task = ScoringTask.of(inputs.table, inputs.target, [self._default_score], classes=classes)
            return engine.compute_one(measure(self.scored_blocks(inputs, task), task)).scores[0].value

    def check_roles(self, inputs: Inputs) -> pa.Array | None:
        """Raise what `fit` would for a bad target or weight, without reading features. Return any classes."""
        self._require_target(inputs)
        load_roles(inputs, self._target_use)
        return None

    def scored_blocks(self, inputs: Inputs, task: ScoringTask) -> engine.Blocks:
        """Return the predictions for `inputs`, beside the truth. The groups, if any, become `Scored.units`."""
        table, roles = self._table_to_score(inputs, task)
        features = self.input_columns if self._reads_matrix else []
        packable = set(features).difference(inputs.role_columns)
        blocks = feature_blocks(
            table,
            features,
            [name for name in table.columns if name not in packable],
            stays_sparse=self._stays_sparse,
            kept_bytes_per_row=task.bytes_per_row,
        )
        return blocks.map(score_block, engine.broadcast("model", self), roles, task.needs_decisions)

    def _table_to_score(self, inputs: Inputs, task: ScoringTask) -> tuple[Table, Roles]:
        roles = Roles(inputs.target, task.classes, inputs.weight, inputs.weight, inputs.groups)
        role_columns = [name for name in (inputs.target, inputs.weight, inputs.groups) if name is not None]
        table = feature_table(self, inputs.table, inputs.has_names, ignore=role_columns)
        return table.select(list(dict.fromkeys([*self.input_columns, *role_columns]))), roles

    def _predict(self, rows: pa.Table) -> np.ndarray:
        raise NotImplementedError

    def _scored(self, block: Block, roles: Roles) -> Scored:
        """Return what the metrics need of one block."""
        return Scored(roles.targets(block), self._predict(block.rows), None, roles.weights(block))

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        """Return the columns that `dmlx.predict` adds, for `classes` or else the model's. `_outputs` fills them."""
        return [("prediction", pa.float64())]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        return [self._predict(rows)]


def score_block(block: Block, model: Supervised, roles: Roles, with_decisions: bool = False) -> Scored:
    """Return what the metrics need of one block, with its groups as the units to resample."""
    scored = model._scored(block, roles)
    if with_decisions and isinstance(model, Classifier) and len(model.labels_) == len(roles.classes or ()):
        scored = scored._replace(decisions=model._decisions_if_any(block.rows))
    return scored if roles.groups is None else scored._replace(units=block.rows[roles.groups].to_numpy())


class Regressor(RegressorMixin, Supervised):
    """A model of a numeric target. A subclass implements `_fit` and `_predict`, which gives float64 (rows,)."""

    _target_use = "response"
    _default_score = "r2"
    score = Supervised.score


class Classifier(ClassifierMixin, Supervised):
    """A model of classes. A subclass implements `_fit` and `_class_scores`."""

    _target_use = "classes"
    _default_score = "accuracy"
    score = Supervised.score

    labels_: pa.Array  # the sorted classes, in the target's own type

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in ascending order."""
        return self.labels_.to_numpy(zero_copy_only=False)

    @property
    def has_probabilities(self) -> bool:
        """Whether the class scores are probabilities, so that the model has `predict_proba`."""
        return True

    @available_if(lambda self: self.has_probabilities)
    @_fill_docstring
    def predict_proba(self, X: Any) -> Any:
        """Predict the probability of each class for each row of `X`.

        Parameters
        ----------
        $X_to_predict

        Returns
        -------
        array of shape (n_rows, n_classes)
            The columns follow `classes_`. It is a NumPy array for in-memory `X`, and otherwise a lazy Dask array.
        """
        return per_row(self, "_class_scores", X)

    def _load(self, inputs: Inputs) -> Dataset:
        data = super()._load(inputs)
        assert data.roles.classes is not None
        self.labels_ = data.roles.classes
        # An ensemble's member may draw a single class, and must cope with that.
        if inputs.shared_features is None:
            _require_two_classes(self.labels_, inputs.target)
        return data

    def check_roles(self, inputs: Inputs) -> pa.Array:
        """Raise what `fit` would for a bad target or weight, without reading features. Return the classes."""
        super().check_roles(inputs)
        classes = classes_of(inputs.table, str(inputs.target))
        _require_two_classes(classes, inputs.target)
        return classes

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        """Return float64 (rows, classes): probabilities or, without `has_probabilities`, any other scores."""
        raise NotImplementedError

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        """Return each row's class, as a position in `classes_`. Ties go to the first."""
        return scores.argmax(axis=1)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.classes_[self._choose(self._class_scores(rows))]

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Return scores whose softmax is the probabilities, or for two classes the log odds of the second.

        They rank the rows whose probabilities have rounded to 0 or 1. None means that the model has no such scores.
        """
        return self._decisions(rows) if hasattr(self, "_decisions") else None

    def _decisions_if_any(self, rows: pa.Table) -> np.ndarray | None:
        """Return what `decision_function` does, or None if the model lacks it."""
        return self._decisions(rows) if hasattr(self, "decision_function") and hasattr(self, "_decisions") else None

    def _scored(self, block: Block, roles: Roles) -> Scored:
        scores = self._class_scores(block.rows)
        predicted = self._positions_in(roles.classes).take(self._choose(scores))
        scored = Scored(roles.targets(block), predicted, self._for_classes(scores, roles.classes), roles.weights(block))
        unsaturated = ranking_scores(scores, block.rows, self._logits) if self.has_probabilities else None
        return (
            scored
            if unsaturated is None
            else scored._replace(unsaturated=self._for_classes(unsaturated, roles.classes))
        )

    def _positions_in(self, classes: pa.Array) -> np.ndarray:
        """Return the positions of this model's classes among `classes`, which may hold some that it never saw."""
        if classes.equals(self.labels_):
            return np.arange(len(classes), dtype=np.int32)
        return Roles("label", classes, None, None, None).targets(Block(0, pa.table({"label": self.labels_})))

    def _for_classes(self, scores: np.ndarray, classes: pa.Array) -> np.ndarray:
        """Return `scores` with a column for each of `classes`. One that the model never saw gets 0 or −∞."""
        if len(classes) == len(self.labels_):
            return scores
        padded = np.full((len(scores), len(classes)), 0.0 if self.has_probabilities else -np.inf)
        padded[:, self._positions_in(classes)] = scores
        return padded

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        labels = label_texts(self.labels_ if classes is None else classes) if self.has_probabilities else []
        return [("prediction", self.labels_.type), *((f"proba_{label}", pa.float64()) for label in labels)]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        scores = self._class_scores(rows)
        padded = scores if classes is None else self._for_classes(scores, classes)
        probability_columns = padded.T if self.has_probabilities else ()
        return [self.labels_.take(self._choose(scores)), *probability_columns]


def _require_two_classes(classes: pa.Array, target: str | None) -> None:
    if len(classes) < 2:
        raise DmlxError(
            f"The target column {target!r} has only one class, {classes[0].as_py()!r}, and needs two or more."
        )

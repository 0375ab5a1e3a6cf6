"""What the boosted models share: parameters, the held-out rows, the fit and its staged scores."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs, load_dataset
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.inference import feature_table, per_row
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.models.trees.boosting.fixed_point import scale_for
from dmlx.models.trees.boosting.levels import Limits
from dmlx.models.trees.boosting.messages import Recipe
from dmlx.models.trees.boosting.plans import boost
from dmlx.models.trees.boosting.shards import bin_part
from dmlx.models.trees.estimator import BinnedModel, shares
from dmlx.models.trees.predictor import add_trees
from dmlx.models.validation_rows import split_for_early_stopping
from dmlx.optimize.losses import Loss
from dmlx.plots.specs import Bars, ChartSpec, Lines
from dmlx.sampling.streams import stream_key

MAX_ROUNDS = 1_000_000
_MOST_TREES = 10_000_000  # rounds times classes
_WEIGHT_BITS = 52  # of the table's total weight, which float64 then holds exactly


@dataclass(frozen=True)
class _WithValidation(Inputs):
    validation: Inputs | None = None


class BoostedModel(BinnedModel):
    _rules: ClassVar[dict[str, rules.Rule]] = BinnedModel._rules | {
        "n_estimators": rules.whole(1, MAX_ROUNDS),
        "learning_rate": rules.number(0, strict=True),
        "l2_regularization": rules.number(0),
        "subsample": rules.FRACTION | rules.whole(1, 1),
        "n_iter_no_change": rules.whole(1, MAX_ROUNDS) | rules.NONE,
        "validation_fraction": rules.number(0, 1, strict=True),
        "tol": rules.number(0, 1),
    }

    n_estimators: int
    learning_rate: float
    l2_regularization: float
    subsample: float
    n_iter_no_change: int | None
    validation_fraction: float
    tol: float

    baseline_: np.ndarray  # float64 (outputs,)
    history_: np.ndarray  # the mean training loss after each round that was run
    validation_history_: np.ndarray  # empty without validation rows
    check_roles: Callable[..., Any]
    _validation: Inputs | None  # from `_load` until `_fit`

    @property
    def _loss(self) -> Loss:
        raise NotImplementedError

    def _fit_with_validation(self, inputs: Inputs, X_val: Any, *roles: Any) -> Self:
        """`roles` are the validation target, weights and groups. Any that is None is the column that `inputs` use."""
        if X_val is None:
            if any(role is not None for role in roles):
                raise DmlxError("A target, weights or groups for validation need X_val, the validation table.")
            return self.fit_inputs(inputs)
        columns, own = as_table(X_val).columns, (inputs.target, inputs.weight, inputs.groups)
        named = [name if role is None and name in columns else role for role, name in zip(roles, own, strict=False)]
        if (validation := Inputs.to_score(X_val, *named)).target is None:
            raise DmlxError(f"X_val has no column {inputs.target!r}. Give its target as y_val.")
        return self.fit_inputs(_WithValidation(**vars(inputs), validation=validation))

    def _load(self, inputs: Inputs) -> Dataset:
        """Rows are held out before anything is learned, bins and vocabularies included."""
        self._validation = getattr(inputs, "validation", None)
        if self._validation is None and self.n_iter_no_change is not None:
            self.check_roles(inputs)  # so that an error names its row in the whole table
            key = stream_key(self.random_state, "validation")
            by_class = self._target_use == "classes"
            inputs, self._validation = split_for_early_stopping(
                inputs, self.validation_fraction, key, by_class=by_class
            )
        return super()._load(inputs)

    def _fit(self, data: Dataset) -> None:
        binner, validation = fit_binner(data.features, self.max_bins), self.__dict__.pop("_validation")
        if (n_trees := self.n_estimators * self._expected_outputs()) > _MOST_TREES:
            raise ParameterError(
                f"{self.n_estimators:,} rounds of a tree for each class make {n_trees:,} trees, and the limit is "
                f"{_MOST_TREES:,}. Lower n_estimators.",
                "n_estimators",
            )
        n_tried = self._n_tried(len(data.features))
        limits = Limits(*self._size_limits(), self._min_leaf(data), n_tried, self._min_split(data))
        self.edges_, self.baseline_ = binner.edges, self._loss.baseline(data)
        tables = [data] if validation is None else [data, self._load_validation(validation, data)]
        shipped = engine.broadcast("tree-edges", binner)
        binned = [self._binned(table, shipped, is_held_out=table is not data) for table in tables]
        loss = self._loss.suited_to(data)
        outcome = boost(binned, sum(len(table.table) for table in tables), loss, self._recipe(data, binner, limits))
        self.trees_, self.history_ = [fitted.tree for fitted in outcome.trees], outcome.history[:, 0]
        self.validation_history_ = np.empty(0) if validation is None else outcome.history[:, 1]
        self.feature_importances_ = shares(sum(fitted.gains for fitted in outcome.trees))

    def _load_validation(self, inputs: Inputs, data: Dataset) -> Dataset:
        try:
            table = feature_table(self, inputs.table, inputs.has_names, inputs.role_columns)
            inputs = replace(inputs, table=table, shared_features=data.features)
            self._check_validation(inputs)
            found = load_dataset(inputs, self._target_use, class_weight=getattr(self, "class_weight", None))
        except DmlxError as error:
            raise DmlxError(f"In the validation rows: {error}") from error
        return replace(found, roles=found.roles._replace(classes=data.roles.classes))

    def _check_validation(self, inputs: Inputs) -> None:
        self.check_roles(inputs)

    def _binned(self, data: Dataset, binner: engine.Task, is_held_out: bool) -> engine.Blocks:
        return data.blocks().map(bin_part, binner, data.roles, is_held_out)

    def _recipe(self, data: Dataset, binner: Binner, limits: Limits) -> Recipe:
        return Recipe(
            layout=binner.layout,
            limits=limits,
            baseline=self.baseline_,
            n_rounds=int(self.n_estimators),
            learning_rate=float(self.learning_rate),
            l2=float(self.l2_regularization),
            subsample=float(self.subsample),
            patience=self.n_iter_no_change,
            tol=float(self.tol),
            seed=self.random_state,
            weight_scale=scale_for(data.weights.total, _WEIGHT_BITS),
        )

    @property
    def _n_outputs(self) -> int:
        return len(self.baseline_)

    @property
    def n_estimators_(self) -> int:
        """The rounds that the model keeps: with early stopping, up to the best."""
        return len(self.trees_) // self._n_outputs

    def _raw_scores(self, rows: pa.Table) -> np.ndarray:
        binner, scores = self._binner, np.tile(self.baseline_, (len(rows), 1))
        add_trees(self.trees_, binner.layout, binner(rows), False, scores)
        return scores

    def _staged(self, method: str, from_scores: Callable[[np.ndarray], np.ndarray], X: Any) -> Iterator[Any]:
        """What `method` gives for `X` after each round, which `from_scores` gives from the raw scores.

        In memory a round costs its own trees, and lazily all so far.
        """
        check_is_fitted(self)
        if is_lazy(X):
            return (per_row(self._first_rounds(n + 1), method, X) for n in range(self.n_estimators_))
        with engine.inline():
            rows = feature_table(self, as_table(X), has_column_names(X)).select(self.input_columns).to_arrow()
        return map(from_scores, self._staged_scores(rows))

    def _first_rounds(self, n_rounds: int) -> Self:
        model = copy(self)
        model.trees_ = self.trees_[: n_rounds * self._n_outputs]
        return model

    def _staged_scores(self, rows: pa.Table) -> Iterator[np.ndarray]:
        binner = self._binner
        bins, scores = binner(rows), np.tile(self.baseline_, (len(rows), 1))
        for first in range(0, len(self.trees_), self._n_outputs):
            add_trees(self.trees_[first : first + self._n_outputs], binner.layout, bins, False, scores)
            yield scores.copy()

    def _check_state(self) -> None:
        is_flat = self.baseline_.dtype == np.float64 and self.baseline_.shape == (self._expected_outputs(),)
        if not is_flat or not np.isfinite(self.baseline_).all():
            raise ValueError("its baseline is malformed")
        super()._check_state()

    def _expected_outputs(self) -> int:
        return 1

    def report_items(self) -> list[ChartSpec]:
        histories = {"training": self.history_, "validation": self.validation_history_}
        curves = {name: (np.arange(len(losses)) + 1, losses) for name, losses in histories.items() if len(losses)}
        return [
            Bars("Feature importance", "share of the gain", self.input_columns, self.feature_importances_),
            Lines("Loss by round", "rounds", self._loss.name, curves),
        ]

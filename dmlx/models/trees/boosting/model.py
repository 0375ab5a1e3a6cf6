"""What the boosted models share: held-out rows, the fit and staged predictions."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.costs import seconds_to_read
from dmlx.data.dataset import Dataset, Inputs, load_dataset
from dmlx.data.inputs import as_table, is_lazy
from dmlx.data.packed import MAX_SPARSE_COLUMNS
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.features.offset import with_offset
from dmlx.models.inference import feature_rows, feature_table, per_row
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.models.trees.boosting.bins import SPARSE, ColumnBinner, FeatureTable, describe_features
from dmlx.models.trees.boosting.constraints import NO_CONSTRAINTS, Constraints
from dmlx.models.trees.boosting.defaults import (
    FOR_GIVEN_ROUNDS,
    TableDefaults,
    affordable_depth,
    for_many_classes,
    patience_for,
    usual_max_rounds,
)
from dmlx.models.trees.boosting.frontier import count_slots
from dmlx.models.trees.boosting.params import BoostingParams, TreeLimits
from dmlx.models.trees.boosting.rounds import BinnedTables, BoostingRound, run_rounds
from dmlx.models.trees.boosting.shards import bin_with_targets
from dmlx.models.trees.boosting.trials import choose_rounds, with_trial_folds
from dmlx.models.trees.estimator import BinnedModel, shares
from dmlx.models.trees.fixed_point import TOTAL_BITS, scale_for
from dmlx.models.trees.layout import MAX_FEATURES
from dmlx.models.trees.tree import fields_of, renumbered
from dmlx.models.validation_rows import split_for_early_stopping
from dmlx.optimize.losses import Loss
from dmlx.plots.specs import Bars, ChartSpec, Facts, Lines
from dmlx.sampling.streams import stream_key

MAX_ROUNDS = 1_000_000
_MAX_TREES = 10_000_000  # rounds times classes
AUTO = rules.one_of("auto")
_HISTOGRAM_HEADROOM = 5  # a worker must have this many times the size of a level's histograms


def _check_histogram_size(params: BoostingParams) -> None:
    n_nodes = count_slots(params.limits)
    n_bytes = n_nodes * params.max_cells * 8 * (1 + params.n_gradients)
    engine.require_on_worker(
        _HISTOGRAM_HEADROOM * n_bytes,
        f"A level of up to {n_nodes:,} nodes needs {n_bytes / 1e9:.1f} GB of histograms, and memory to sum them",
        "Lower max_depth, max_leaf_nodes or max_bins, or raise min_samples_leaf.",
    )


@dataclass(frozen=True)
class WithValidation(Inputs):
    """Inputs that bring their own validation rows, so that a fit holds out none."""

    validation: Inputs | None = None

    def _seconds_in_driver(self, seconds_of: Callable[[int, int], float]) -> float:
        """The driver must be able to read the validation table too, and each round scores it."""
        assert self.validation is not None
        plan = self.validation.table.plan

        def with_validation(n_rows: int, n_columns: int) -> float:
            return seconds_to_read(plan, n_columns) + seconds_of(n_rows + plan.source.n_rows, n_columns)

        return self.table.seconds_in_driver(with_validation)


class BoostedModel(BinnedModel):
    """The base of the boosted models. A subclass gives the loss, and may bin its blocks in its own way."""

    _rules: ClassVar[dict[str, rules.Rule]] = BinnedModel._rules | {
        "n_estimators": rules.whole(1, MAX_ROUNDS) | rules.NONE,
        "learning_rate": rules.number(0, strict=True) | AUTO,
        "max_depth": BinnedModel._rules["max_depth"] | AUTO,
        "min_samples_leaf": BinnedModel._rules["min_samples_leaf"] | AUTO,
        "l2_regularization": rules.number(0) | AUTO,
        "subsample": rules.FRACTION | rules.whole(1, 1) | AUTO,
        "max_features": BinnedModel._rules["max_features"] | AUTO,
        "vary_trees": rules.BOOLEAN | AUTO,
        "max_features_per_tree": BinnedModel._rules["max_features"],
        "n_iter_no_change": rules.whole(1, MAX_ROUNDS) | rules.NONE,
        "validation_fraction": rules.number(0, 1, strict=True) | AUTO,
        "tol": rules.number(0, 1),
    }

    n_estimators: Any
    learning_rate: Any
    l2_regularization: Any
    subsample: Any
    vary_trees: Any
    max_features_per_tree: Any
    n_iter_no_change: int | None
    validation_fraction: Any
    tol: float

    _stays_sparse = True
    _family = "boosting"

    baseline_: np.ndarray  # float64 (outputs,)
    history_: np.ndarray  # the mean training loss after each round that was run
    validation_history_: np.ndarray  # empty without validation rows
    chosen_params_: dict[str, Any]  # only without n_estimators
    check_roles: Callable[..., Any]
    _validation: Inputs | None  # from `_load` until `_fit`

    @property
    def _loss(self) -> Loss:
        raise NotImplementedError

    @property
    def _chooses_rounds(self) -> bool:
        return self.n_estimators is None

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        n_leaves = 2 ** self._settled(self._for_given_rounds)._expected_depth(n_rows // 20)
        nanoseconds_per_tree = 100_000 + n_rows * (20 + 2 * n_columns) + 300 * n_leaves * n_columns
        n_rounds = usual_max_rounds(n_rows) if self._chooses_rounds else self.n_estimators
        return 1e-9 * (30 * n_rows * n_columns + float(n_rounds) * nanoseconds_per_tree)

    def _fit_with_validation(self, inputs: Inputs, X_val: Any, *roles: Any) -> Self:
        """Fit with the validation table `X_val`, if there is one.

        `roles` are its target, weights and groups. For any that is None, it has the column that `inputs` use.
        """
        if X_val is None:
            if any(role is not None for role in roles):
                raise DmlxError("A target, weights or groups for validation need X_val, the validation table.")
            return self.fit_inputs(inputs)
        columns = as_table(X_val).columns
        defaults = (inputs.target, inputs.weight, inputs.groups)
        named = [
            name if role is None and name in columns else role for role, name in zip(roles, defaults, strict=False)
        ]
        validation = Inputs.to_score(X_val, *named)
        if validation.target is None:
            raise DmlxError(f"X_val has no column {inputs.target!r}. Give its target as y_val.")
        return self.fit_inputs(WithValidation(**vars(inputs), validation=validation))

    def _load(self, inputs: Inputs) -> Dataset:
        """Load the training rows. `n_iter_no_change` holds rows out before anything is learned, bins included."""
        self._validation = getattr(inputs, "validation", None)
        if self._validation is None and self.n_iter_no_change is not None:
            self.check_roles(inputs)  # so that an error names its row in the whole table
            key = stream_key(self.random_state, "validation")
            by_class = self._target_use == "classes"
            share = self._settled(self._for_given_rounds).validation_fraction
            inputs, self._validation = split_for_early_stopping(inputs, share, key, by_class=by_class)
        return super()._load(inputs)

    def _fit(self, data: Dataset) -> None:
        validation = self.__dict__.pop("_validation")
        defaults = self._table_defaults(data) if self._chooses_rounds else None
        many_classes = for_many_classes(data, self._expected_outputs())
        settled = self._settled(self._for_given_rounds | many_classes if defaults is None else defaults.params)
        binner = fit_binner(data.features, self.max_bins, max_features=MAX_SPARSE_COLUMNS)
        binner, features = describe_features(data, binner, settled._min_leaf(data))
        if defaults is not None:
            settled.n_estimators = defaults.max_rounds(settled.learning_rate)
            if self._is_auto("max_depth"):
                settled.max_depth = affordable_depth(settled.max_depth, features, self._expected_outputs())
            if validation is not None:
                patience = patience_for(settled.learning_rate, settled.n_estimators)
                settled.n_iter_no_change = self.n_iter_no_change or patience
        params = settled._boosting_params(data, features)
        _check_histogram_size(params)

        if defaults is not None and validation is None:
            data, folds = with_trial_folds(data, settled.validation_fraction, self.random_state)
            rows = self._binned_rows([data], binner, features).cached(features)
            may_lower_rate = self._is_auto("learning_rate")
            params, self.validation_history_ = choose_rounds(rows, folds, params, defaults, may_lower_rate)
            rounds = run_rounds(rows, params)
        else:
            tables = [data] if validation is None else [data, self._load_validation(validation, data)]
            rounds = run_rounds(self._binned_rows(tables, binner, features), params)
            self.validation_history_ = np.array([r.validation_loss for r in rounds] if validation is not None else [])

        self.edges_ = binner.edges
        self.baseline_ = params.baseline
        self._keep_rounds(rounds, len(data.features))
        if defaults is not None:
            settled.learning_rate = params.learning_rate
            names = [name for name in defaults.params if self._is_auto(name) and name != "validation_fraction"]
            self.chosen_params_ = {"n_estimators": self.n_estimators_} | {name: vars(settled)[name] for name in names}

    def _binned_rows(self, tables: list[Dataset], binner: Binner, features: FeatureTable) -> BinnedTables:
        """Bin the training table and any validation table after it."""
        training = tables[0]
        shared_binner = engine.broadcast("tree-edges", ColumnBinner(binner, features))
        blocks = [self._binned(table, shared_binner, is_held_out=table is not training) for table in tables]
        sparse_per_row = sum(training.features[feature].nonzero_share for feature in features.stored_as(SPARSE))
        return BinnedTables(blocks, sum(len(table.table) for table in tables), sparse_per_row, binner.layout)

    @property
    def _for_given_rounds(self) -> dict[str, Any]:
        """What "auto" stands for if `n_estimators` is given."""
        return FOR_GIVEN_ROUNDS

    def _table_defaults(self, data: Dataset) -> TableDefaults:
        return TableDefaults.of(data, self._loss, self._expected_outputs())

    def _is_auto(self, name: str) -> bool:
        return vars(self).get(name) == "auto"

    def _settled(self, defaults: dict[str, Any]) -> Any:
        """Return a copy in which the parameters that are "auto" have their values in `defaults`."""
        model = copy(self)
        model.__dict__.update({name: value for name, value in defaults.items() if self._is_auto(name)})
        return model

    def _keep_rounds(self, rounds: list[BoostingRound], n_features: int) -> None:
        """Keep the trees up to the best round, and their importances."""
        kept = [fitted for result in rounds[: rounds[-1].stopping.best_round] for fitted in result.trees]
        self.trees_ = [fitted.tree for fitted in kept]
        self.history_ = np.array([result.training_loss for result in rounds])
        split_features = np.concatenate([fitted.features for fitted in kept])
        gains = np.concatenate([fitted.gains for fitted in kept])
        self.feature_importances_ = shares(self._by_column(np.bincount(split_features, gains, n_features)))
        if n_features > MAX_FEATURES:
            self.tree_features_ = np.unique(split_features).astype(np.int64)
            if len(self.tree_features_) > MAX_FEATURES:
                raise DmlxError(f"The trees split on more than {MAX_FEATURES:,} features. Fit fewer or smaller trees.")
            self.trees_ = [renumbered(fitted.tree, fitted.features, self.tree_features_) for fitted in kept]

    def _load_validation(self, inputs: Inputs, data: Dataset) -> Dataset:
        try:
            table = self._feature_table(feature_table(self, inputs.table, inputs.has_names, inputs.role_columns))
            inputs = replace(inputs, table=table, shared_features=data.features)
            if (position := self._offset_position) is not None:
                inputs = with_offset(inputs, self.columns_[position].name, self._has_identity_link)
            self._check_validation(inputs)
            validation = load_dataset(inputs, self._target_use, class_weight=getattr(self, "class_weight", None))
        except DmlxError as error:
            raise DmlxError(f"In the validation rows: {error}") from error
        roles = validation.roles._replace(classes=data.roles.classes)
        return replace(validation, roles=roles, stays_sparse=data.stays_sparse)

    def _check_validation(self, inputs: Inputs) -> None:
        self.check_roles(inputs)

    def _binned(self, data: Dataset, binner: engine.Task, is_held_out: bool) -> engine.Blocks:
        return data.blocks().map(bin_with_targets, binner, data.roles, is_held_out)

    def _boosting_params(self, data: Dataset, features: FeatureTable) -> BoostingParams:
        trees_per_round = self._planned_trees_per_round()
        n_trees = self.n_estimators * trees_per_round
        if n_trees > _MAX_TREES:
            raise ParameterError(
                f"{self.n_estimators:,} rounds of a tree for each class make {n_trees:,} trees, and the limit is "
                f"{_MAX_TREES:,}. Lower n_estimators.",
                "n_estimators",
            )
        n_features = len(data.features)
        features_per_tree = self._n_tried(n_features, "max_features_per_tree")
        return BoostingParams(
            baseline=self._loss.baseline(data),
            loss=self._loss.suited_to(data),
            features=features,
            limits=self._tree_limits(data),
            n_rounds=int(self.n_estimators),
            trees_per_round=trees_per_round,
            features_per_tree=features_per_tree,
            features_per_node=self._n_tried(features_per_tree),
            learning_rate=float(self.learning_rate),
            l2=float(self.l2_regularization),
            subsample=float(self.subsample),
            varies_trees=bool(self.vary_trees),
            patience=self.n_iter_no_change,
            tol=float(self.tol),
            seed=self.random_state,
            weight_scale=scale_for(data.weights.total, TOTAL_BITS),
            team=engine.thread_team(),
            constraints=self._constraints(),
        )

    def _constraints(self) -> Constraints:
        return NO_CONSTRAINTS

    def _tree_limits(self, data: Dataset) -> TreeLimits:
        max_depth, max_leaves = self._size_limits()
        min_leaf = self._min_leaf(data)
        possible = max(1, min(2 ** min(max_depth, 62), int(data.weights.n_positive) // min_leaf))
        return TreeLimits(max_depth, min(max_leaves, possible), min_leaf, self._min_split(data), max_leaves < possible)

    def _planned_trees_per_round(self) -> int:
        return 1

    @property
    def _trees_per_round(self) -> int:
        """One if each leaf has a value for every output. A tree's last node is a leaf."""
        _, _, n_entries, _ = fields_of(self.trees_[0].nodes[-1])
        return self._n_outputs if n_entries == 1 else 1

    @property
    def _n_outputs(self) -> int:
        return len(self.baseline_)

    @property
    def n_estimators_(self) -> int:
        """The number of rounds that the model keeps: with early stopping, those up to the best."""
        return len(self.trees_) // self._trees_per_round

    def _raw_scores(self, rows: pa.Table) -> np.ndarray:
        return self._plus_offsets(self._sum_trees(rows, baseline=self.baseline_), rows)

    def _staged(self, method: str, from_scores: Callable[[np.ndarray], np.ndarray], X: Any) -> Iterator[Any]:
        """Yield what `method` gives for `X` after each round. `from_scores` computes that from the raw scores.

        In memory, a round walks only its own trees. For lazy `X`, it walks all the trees so far.
        """
        check_is_fitted(self)
        if is_lazy(X):
            return (per_row(self._first_rounds(n + 1), method, X) for n in range(self.n_estimators_))
        return map(from_scores, self._staged_scores(feature_rows(self, X)))

    def _first_rounds(self, n_rounds: int) -> Self:
        model = copy(self)
        model.trees_ = self.trees_[: n_rounds * self._trees_per_round]
        return model

    def _staged_scores(self, rows: pa.Table) -> Iterator[np.ndarray]:
        scores = np.tile(self.baseline_, (len(rows), 1))
        trees_per_round = self._trees_per_round
        for n_added, _ in enumerate(self._compiled.add_one_by_one(self._feature_rows(rows), scores), 1):
            if n_added % trees_per_round == 0:
                yield self._plus_offsets(scores.copy(), rows)

    def _check_state(self) -> None:
        is_flat = self.baseline_.dtype == np.float64 and self.baseline_.shape == (self._expected_outputs(),)
        if not is_flat or not np.isfinite(self.baseline_).all():
            raise ValueError("its baseline is malformed")
        chosen = vars(self).get("chosen_params_", {})
        if not all(isinstance(value, str | float | int | None) for value in chosen.values()):
            raise ValueError("its chosen parameters are malformed")
        super()._check_state()

    def _expected_outputs(self) -> int:
        return 1

    def report_items(self) -> list[ChartSpec]:
        """Return the charts for the report: the features' importances, the loss by round and any chosen settings."""
        histories = {"training": self.history_, "validation": self.validation_history_}
        curves = {name: (np.arange(len(losses)) + 1, losses) for name, losses in histories.items() if len(losses)}
        return [
            Bars("Feature importance", "share of the gain", self.input_columns, self.feature_importances_),
            Lines("Loss by round", "rounds", self._loss.name, curves),
            *([Facts("Chosen settings", self.chosen_params_)] if "chosen_params_" in vars(self) else []),
        ]

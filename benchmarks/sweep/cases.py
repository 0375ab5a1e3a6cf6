"""Drawing cases: a task, a table's shape, the model's settings and the interface that dmlx is called through.

Sizes are log-uniform. Either the rows or the columns are drawn first, over their whole range, and the other sizes are
drawn again until a rough estimate of the fastest peer's time fits the budget.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

ROWS = (1_000, 10_000_000)
COLUMNS = (3, 3_000)
INTERFACES = {"threads": 0.62, "cluster": 0.28, "command": 0.1}  # with their chances
NUMBERS_A_FAMILY = 100  # case 203 is the fourth of the third family
COMMAND_FOLDS = 2  # `dmlx run` always cross-validates, and this is the least that it takes
_BUDGET_SECONDS = 1.5
_BUDGET_CELLS = 40_000_000
_TRIES = 300
_NANOSECOND = 1e-9


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    dtype: str = "float32"
    classes: int = 0  # 0 for a numeric target
    density: float = 1.0  # the share of numbers that are not zero
    levels: int = 0  # of each text column, if there are any
    missing: float = 0.0  # the share of numbers that are null

    @property
    def text_columns(self) -> int:
        return min(math.ceil(self.columns / 5), 8) if self.levels else 0

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def outputs(self) -> int:
        return self.classes if self.classes > 2 else 1


@dataclass(frozen=True)
class Case:
    seed: int
    number: int
    family: str
    task: str
    model: str  # the estimator's kind, which is the task itself if that is a plain fit
    shape: Shape
    settings: dict[str, Any] = field(default_factory=dict)
    interface: str = "threads"
    source: str = "parquet"  # or "array", "frame" or "sparse", in memory

    def __str__(self) -> str:
        shape = self.shape
        optional = {"classes": shape.classes, "levels": shape.levels, "missing": shape.missing}
        optional["density"] = shape.density if shape.density < 1 else 0
        details = ", ".join(f"{name}={value}" for name, value in (optional | self.settings).items() if value)
        title = self.task if self.model == self.task else f"{self.task} of {self.model}"
        size = f"{shape.rows:,} × {shape.columns:,} {shape.dtype}"
        return f"{title}, {size}{f' ({details})' if details else ''}, {self.source}, {self.interface}"


class Dice:
    def __init__(self, *seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def choice(self, options: Sequence[Any]) -> Any:
        return options[self.random.integers(len(options))]

    def real(self, low: float, high: float) -> float:
        """Return a log-uniform number of two digits. The range is overdrawn a little, so that its ends come up."""
        position = np.clip(self.random.uniform(-0.03, 1.03), 0, 1)
        return float(f"{low * (high / low) ** position:.2g}")

    def whole(self, low: int, high: int) -> int:
        return min(max(round(self.real(low, max(low, high))), low), max(low, high))


class Draw(NamedTuple):
    shape: Shape
    settings: dict[str, Any]
    nanoseconds: float  # a rough estimate for the fastest peer


def _with_target(dice: Dice, shape: Shape, numeric: float = 0.3, most_classes: int = 100) -> Shape:
    if dice.chance(numeric):
        return shape
    return replace(shape, classes=2 if dice.chance(0.55) else dice.whole(3, min(most_classes, shape.rows // 50)))


def _with_odd_columns(dice: Dice, shape: Shape) -> Shape:
    """Make some tables mostly zeros, and give some text columns."""
    if shape.columns >= 30 and dice.chance(0.35):
        return replace(shape, density=dice.real(max(0.003, 2 / shape.columns), 0.2))
    if dice.chance(0.25):
        return replace(shape, levels=dice.whole(3, min(5000, shape.rows // 10)))
    return shape


def _depth(dice: Dice, shape: Shape) -> tuple[int | None, float]:
    """Return a tree's limit on its depth, and the depth that it will reach."""
    limit = None if dice.chance(0.5) else dice.whole(3, 20)
    return limit, min(limit or math.inf, 1.3 * math.log2(shape.rows))


def _forest(dice: Dice, shape: Shape) -> Draw:
    shape = _with_odd_columns(dice, _with_target(dice, shape))
    limit, depth = _depth(dice, shape)
    trees = dice.whole(4, 300)
    share = dice.choice(["sqrt", "sqrt", 0.33])
    tried = math.sqrt(shape.columns) if share == "sqrt" else share * shape.columns
    settings = {"n_estimators": trees, "max_depth": limit, "max_features": share}
    settings["min_samples_leaf"] = dice.choice([1, 1, 5, 20])
    return Draw(shape, settings, 20 * shape.cells + shape.rows * trees * depth * (4 * tried + shape.outputs / 2))


def _tree(dice: Dice, shape: Shape) -> Draw:
    shape = _with_odd_columns(dice, _with_target(dice, shape))
    limit, depth = _depth(dice, shape)
    return Draw(shape, {"max_depth": limit, "min_samples_leaf": dice.choice([1, 5, 20])}, 15 * shape.cells * depth)


def _boosted_trees(dice: Dice, shape: Shape, gradient_nanoseconds: float) -> Draw:
    rounds = dice.whole(10, 500)
    if dice.chance(0.6):
        growth = {"max_depth": dice.whole(3, 10), "max_leaf_nodes": None}
    else:
        growth = {"max_depth": None, "max_leaf_nodes": dice.whole(8, 255)}
    leaves = min(growth["max_leaf_nodes"] or 2 ** growth["max_depth"], shape.rows / 30)
    share = dice.real(max(0.1, 1 / shape.columns), 0.8) if dice.chance(0.3) else None
    settings = {"n_estimators": rounds, **growth, "max_features": share}
    settings["subsample"] = dice.choice([0.5, 0.8]) if dice.chance(0.2) else None
    histograms = shape.cells * shape.density * math.log2(leaves) / 6
    splits = leaves * shape.columns * 600
    a_tree = (histograms + splits) * (share or 1) + shape.rows * gradient_nanoseconds
    return Draw(shape, settings, 20 * shape.cells + rounds * shape.outputs * a_tree)


def _boosting(dice: Dice, shape: Shape) -> Draw:
    shape = _with_odd_columns(dice, _with_target(dice, shape, most_classes=50))
    if shape.density == 1 and dice.chance(0.2):
        shape = replace(shape, missing=0.1)
    return _boosted_trees(dice, shape, 10)


def _lambdamart(dice: Dice, shape: Shape) -> Draw:
    draw = _boosted_trees(dice, shape, 200)
    return draw._replace(settings=draw.settings | {"query_rows": dice.whole(10, min(300, shape.rows // 40))})


def _linear_classifier(dice: Dice, shape: Shape, nanoseconds_a_cell: float) -> Draw:
    shape = _with_odd_columns(dice, shape)
    a_row = shape.columns * nanoseconds_a_cell * math.sqrt(shape.outputs) + 100 * shape.outputs
    return Draw(shape, {"C": dice.real(0.01, 10)}, shape.rows * a_row)


def _logistic(dice: Dice, shape: Shape) -> Draw:
    return _linear_classifier(dice, replace(shape, classes=2), 15)


def _softmax(dice: Dice, shape: Shape) -> Draw:
    return _linear_classifier(dice, replace(shape, classes=dice.whole(3, min(100, shape.rows // 50))), 40)


def _svm(dice: Dice, shape: Shape) -> Draw:
    shape = _with_target(dice, shape, numeric=0, most_classes=10)
    return _linear_classifier(dice, shape, 100 * math.sqrt(shape.outputs))


def _sgd(dice: Dice, shape: Shape) -> Draw:
    epochs = dice.whole(3, 20)
    return Draw(replace(shape, classes=2), {"max_iter": epochs}, epochs * (4 * shape.cells + 100 * shape.rows))


def _least_squares(dice: Dice, shape: Shape) -> Draw:
    shape = replace(shape, rows=max(shape.rows, 2 * shape.columns))
    return Draw(shape, {}, shape.cells * (5 + shape.columns / 50) + shape.columns**3 / 30)


def _penalised(dice: Dice, shape: Shape) -> Draw:
    shape = _with_odd_columns(dice, shape)
    return Draw(shape, {"alpha": dice.real(0.001, 0.1)}, shape.cells * (10 + shape.columns / 50))


def _kernel_svm(dice: Dice, shape: Shape) -> Draw:
    shape = _with_target(dice, shape, numeric=0, most_classes=10)
    landmarks = dice.whole(50, 1000)
    a_pair = 100 * shape.outputs + (shape.columns + landmarks) / 30
    return Draw(shape, {"n_components": landmarks}, shape.rows * landmarks * a_pair)


def _kmeans(dice: Dice, shape: Shape) -> Draw:
    clusters = dice.whole(2, min(2000, shape.rows // 20))
    rounds = dice.whole(10, 100)
    a_row = 5 + shape.columns / 2 + clusters * (0.4 + shape.columns / 60)
    return Draw(shape, {"n_clusters": clusters, "max_iter": rounds}, shape.rows * (rounds + 20) * a_row)


def _neighbors(dice: Dice, shape: Shape) -> Draw:
    settings = {"n_neighbors": dice.whole(1, 100), "queries": dice.whole(1000, 100_000)}
    compared = min(shape.rows * (1 + shape.columns / 50), 50 * settings["n_neighbors"] * 2 ** min(shape.columns, 30))
    nanoseconds = 300 * shape.rows + settings["queries"] * (compared + 100 * shape.columns)
    return Draw(_with_target(dice, shape, most_classes=20), settings, nanoseconds)


def _adaboost(dice: Dice, shape: Shape) -> Draw:
    settings = {"n_estimators": dice.whole(5, 200), "max_depth": dice.whole(1, 4)}
    a_level = settings["n_estimators"] * settings["max_depth"]
    return Draw(_with_target(dice, shape, most_classes=10), settings, 80 * shape.cells * a_level)


def _bagging(dice: Dice, shape: Shape) -> Draw:
    limit, depth = _depth(dice, shape)
    members = dice.whole(4, 100)
    settings = {"n_estimators": members, "max_depth": limit}
    return Draw(_with_target(dice, shape), settings, 20 * shape.cells * depth * members)


def _ratings(dice: Dice, shape: Shape) -> tuple[Shape, dict[str, Any]]:
    users = max(100, shape.rows // dice.whole(10, 100))
    # A tenth more ratings are made for the test, and `make_ratings` fills at most a tenth of all pairs.
    fewest_items = math.ceil(11 * shape.rows / users)
    items = max(200, fewest_items, shape.rows // dice.whole(20, 1000))
    return Shape(shape.rows, 2), {"users": users, "items": items}


def _als(dice: Dice, shape: Shape) -> Draw:
    shape, settings = _ratings(dice, shape)
    settings |= {"n_factors": dice.whole(8, 128), "max_iter": dice.whole(3, 15)}
    return Draw(shape, settings, shape.rows * (300 + settings["max_iter"] * (60 + 2 * settings["n_factors"])))


def _item_based(dice: Dice, shape: Shape) -> Draw:
    shape, settings = _ratings(dice, shape)
    settings["n_neighbors"] = dice.whole(10, 150)
    return Draw(shape, settings, shape.rows * (300 + 8 * shape.rows / settings["users"]))


def _scaler(dice: Dice, shape: Shape) -> Draw:
    return Draw(shape, {}, 15 * shape.cells)


def _imputer(dice: Dice, shape: Shape) -> Draw:
    return Draw(replace(shape, missing=0.1), {"strategy": dice.choice(["mean", "median"])}, 60 * shape.cells)


def _one_hot(dice: Dice, shape: Shape) -> Draw:
    shape = replace(shape, levels=dice.whole(3, min(500, shape.rows // 10)))
    return Draw(shape, {}, shape.rows * shape.text_columns * (200 + 8 * shape.levels))


def _binary_metric(dice: Dice, shape: Shape) -> Draw:
    return Draw(Shape(shape.rows, 2, shape.dtype, classes=2), {}, 140 * shape.rows)


def _label_metric(dice: Dice, shape: Shape) -> Draw:
    classes = dice.whole(2, min(1000, shape.rows // 50))
    return Draw(Shape(shape.rows, 2, shape.dtype, classes), {}, 100 * shape.rows)


def _numeric_metric(dice: Dice, shape: Shape) -> Draw:
    return Draw(Shape(shape.rows, 2, shape.dtype), {}, 10 * shape.rows)


def _bootstrap(nanoseconds_a_draw: float, classes: int = 0) -> Callable[[Dice, Shape], Draw]:
    def draw(dice: Dice, shape: Shape) -> Draw:
        resamples = dice.whole(100, 10_000)
        nanoseconds = nanoseconds_a_draw * (shape.rows + 5000 * classes) * resamples
        return Draw(Shape(shape.rows, 2, shape.dtype, classes), {"n_resamples": resamples}, nanoseconds)

    return draw


MODELS: dict[str, Callable[[Dice, Shape], Draw]] = {
    "forest": _forest,
    "extra-trees": _forest,
    "tree": _tree,
    "boosting": _boosting,
    "lambdamart": _lambdamart,
    "logistic": _logistic,
    "softmax": _softmax,
    "ridge": _penalised,
    "lasso": _penalised,
    "least-squares": _least_squares,
    "svm": _svm,
    "sgd": _sgd,
    "kernel-svm": _kernel_svm,
    "kmeans": _kmeans,
    "neighbors": _neighbors,
    "adaboost": _adaboost,
    "bagging": _bagging,
    "als": _als,
    "item-based": _item_based,
    "scaler": _scaler,
    "imputer": _imputer,
    "one-hot": _one_hot,
    "roc_auc_score": _binary_metric,
    "average_precision_score": _binary_metric,
    "log_loss": _binary_metric,
    "f1_score": _label_metric,
    "accuracy_score": _label_metric,
    "r2_score": _numeric_metric,
    "mean_absolute_error": _numeric_metric,
    "mean": _bootstrap(4),
    "std": _bootstrap(6),
    "median": _bootstrap(15),
    "auc": _bootstrap(120, classes=2),
}


class Family(NamedTuple):
    tasks: tuple[str, ...]
    default_cases: int
    target: float = 2.0  # for the geometric mean of the ratios
    has_command: bool = True
    is_scored: bool = True  # if not, the libraries compute the same figure, and should agree on it


_METRICS = tuple(name for name, draw in MODELS.items() if draw in (_binary_metric, _label_metric, _numeric_metric))
FAMILIES = {
    "forest": Family(("forest", "extra-trees", "forest"), 4, target=3.0),
    "tree": Family(("tree",), 2),
    "boosting": Family(("boosting",), 6),
    "ranking": Family(("lambdamart",), 2, has_command=False),
    "linear": Family(("logistic", "softmax", "ridge", "lasso", "least-squares", "svm", "sgd"), 7),
    "kernel-svm": Family(("kernel-svm",), 2),
    "kmeans": Family(("kmeans",), 3),
    "neighbors": Family(("neighbors",), 3, has_command=False),
    "ensemble": Family(("adaboost", "bagging"), 2),
    "recommend": Family(("als", "item-based"), 2, has_command=False),
    "transform": Family(("scaler", "imputer", "one-hot"), 3, has_command=False, is_scored=False),
    "predict": Family(("batch", "batch", "batch", "array-row", "frame-row", "dict-row"), 6),
    "metrics": Family(_METRICS, 4, has_command=False, is_scored=False),
    "bootstrap": Family(("mean", "std", "median", "auc"), 2, has_command=False, is_scored=False),
    "selection": Family(("cross-validation", "search", "importance"), 3, has_command=False),
}


def _prediction(dice: Dice, shape: Shape, task: str, model: str) -> Draw:
    """The shape's rows are the ones to predict. The model is fitted beforehand, on a table of its own size."""
    training = MODELS[model](dice, replace(shape, rows=dice.whole(2000, 50_000)))
    rows = shape.rows if task == "batch" else ROWS[0]
    shape = replace(training.shape, rows=rows, levels=0 if task == "array-row" else training.shape.levels)
    a_row = shape.columns + 15 * training.settings.get("n_estimators", 1) * shape.outputs
    settings = training.settings | {"training_rows": training.shape.rows}
    return Draw(shape, settings, 2 * training.nanoseconds + rows * a_row)


def _selection(dice: Dice, shape: Shape, task: str, model: str) -> Draw:
    fit = MODELS[model](dice, shape)
    if task == "importance":
        repeats = dice.whole(2, 10)
        a_row = 50 + shape.columns + 15 * fit.settings.get("n_estimators", 1) * fit.shape.outputs
        nanoseconds = fit.nanoseconds + repeats * shape.columns * (2e6 + shape.rows * a_row)
        levels = 0 if model == "logistic" else fit.shape.levels  # scikit-learn cannot permute a sparse matrix
        return Draw(replace(fit.shape, density=1.0, levels=levels), fit.settings | {"n_repeats": repeats}, nanoseconds)
    settings = {"folds": dice.whole(3, 10), "candidates": dice.whole(2, 12) if task == "search" else 0}
    fits = settings["folds"] * max(settings["candidates"], 1)
    return Draw(fit.shape, fit.settings | settings, fits * (fit.nanoseconds + 1e7))


def _within_budget(dice: Dice, draw_sizes: Callable[[Dice, Shape], Draw], seconds: float, cells: float) -> Draw:
    while True:
        first = {"rows": dice.whole(*ROWS)} if dice.chance(0.6) else {"columns": dice.whole(*COLUMNS)}
        dtype = dice.choice(["float32", "float64"])
        for _ in range(_TRIES):
            sizes = {"rows": dice.whole(*ROWS), "columns": dice.whole(*COLUMNS)} | first
            draw = draw_sizes(dice, Shape(dtype=dtype, **sizes))
            n_cells = draw.shape.cells + draw.shape.rows * min(draw.shape.outputs, 100) / 4
            if draw.nanoseconds * _NANOSECOND <= seconds and n_cells <= cells:
                return draw
        seconds *= 1.05  # so that the search ends, however small the budget is
        cells *= 1.05


def _source(dice: Dice, family: str, task: str, shape: Shape) -> str:
    if task.endswith("-row"):
        return "array" if task == "array-row" else "frame"
    if dice.chance(0.25 if family == "predict" else 0.5):
        return "parquet"
    if shape.levels or family in ("ranking", "recommend", "metrics", "bootstrap"):
        return "frame"
    return dice.choice(["sparse", "sparse", "array"] if shape.density < 1 else ["array", "array", "frame"])


def draw_case(seed: int, number: int, size: float = 1.0) -> Case:
    """Return the case that these three arguments decide, whichever others are drawn."""
    family_number, position = divmod(number, NUMBERS_A_FAMILY)
    name, family = list(FAMILIES.items())[family_number]
    order = np.random.default_rng([seed, family_number]).permutation(len(family.tasks))
    task = family.tasks[order[position % len(order)]]
    dice = Dice(seed, family_number, position + 1)
    interface = str(dice.random.choice(list(INTERFACES), p=list(INTERFACES.values())))
    if task.endswith("-row") or (interface == "command" and not family.has_command):
        interface = "threads"
    uses_model = {"predict": _prediction, "selection": _selection}.get(name)
    model = dice.choice(["boosting", "boosting", "forest", "logistic"]) if uses_model else task

    def draw_sizes(dice: Dice, shape: Shape) -> Draw:
        return uses_model(dice, shape, task, model) if uses_model else MODELS[model](dice, shape)

    shape, settings, _ = _within_budget(dice, draw_sizes, size * _BUDGET_SECONDS, size * _BUDGET_CELLS)
    source = _source(dice, name, task, shape) if interface == "threads" else "parquet"
    return Case(seed, number, name, task, model, shape, settings, interface, source)


def case_numbers(families: Sequence[str], per_family: int | None = None) -> list[int]:
    return [
        family_number * NUMBERS_A_FAMILY + position
        for family_number, (name, family) in enumerate(FAMILIES.items())
        if name in families
        for position in range(per_family or family.default_cases)
    ]

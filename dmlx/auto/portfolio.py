"""The candidates of the automatic models, in the order in which they are tried.

The list depends only on the effort and on the table's shape. It starts with default boosting, and goes on with the
models that add most to a blend for their time. They were chosen on the tuning half of the accuracy benchmark, for
erring differently from each other more than for being good alone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dmlx import names


class Effort(NamedTuple):
    """The work that a value of `effort` stands for."""

    level: int  # a candidate is tried if its own level is no higher
    n_blend_rows: int  # folds are fitted until their test rows are this many
    max_slowed_rows: int  # up to this size, boosting's final fit takes twice the rounds at half the rate


EFFORTS = {"fast": Effort(0, 1000, 0), "default": Effort(1, 5000, 100_000), "best": Effort(2, 100_000, 10_000_000)}
_FAST, _DEFAULT, _BEST = (effort.level for effort in EFFORTS.values())

SHARED_PARAMETERS = ("categorical_features", "text_features", "generate_features", "random_state")

_SMALL_ROWS = 20_000
_ROWS_PER_LEAF_ROW = 20_000  # a forest's leaves grow with the table, which bounds its size
_MAX_KERNEL_FEATURES = 1000
_MAX_FOREST_FEATURES = 5000
_MAX_TREES_PER_ROUND = 10


class TableShape(NamedTuple):
    """All that the portfolio knows of a table."""

    n_rows: int
    n_features: int
    n_classes: int  # 0 for a regression
    has_negative_target: bool = False


class Candidate(NamedTuple):
    """An unfitted model, or the reason why it does not suit the table."""

    name: str
    model: Any
    refusal: str | None = None


def candidates_for(shape: TableShape, effort: str, shared: Mapping[str, Any]) -> list[Candidate]:
    """Return the candidates in their order. Each gets those of the `shared` parameters that it has."""
    candidates = []
    for level, name, kind, params in _settings(shape):
        if level <= EFFORTS[effort].level:
            model_class = names.resolve(kind)
            model = model_class(**{key: value for key, value in shared.items() if key in model_class._rules} | params)
            candidates.append(Candidate(name, model, _refusal(kind, params, shape)))
    return candidates


def _settings(shape: TableShape) -> list[tuple[int, str, str, dict[str, Any]]]:
    """Return each candidate's level of effort, name, class and parameters."""
    n_rows, n_features, n_classes, _ = shape
    suffix = "Classifier" if n_classes else "Regressor"
    boosting = f"GradientBoosting{suffix}"
    linear = "LogisticRegression" if n_classes else "LinearRegression"
    kernel = "KernelSVC" if n_classes else "KernelRidge"
    is_small = n_rows <= _SMALL_ROWS
    # With several classes each further boosting takes long and adds little, and the kernel models add more.
    is_multiclass = n_classes > 2
    of_boosting = _BEST if is_multiclass else _DEFAULT
    of_others = _DEFAULT if is_multiclass else _BEST

    def forest(feature_share: float, min_leaf: int) -> dict[str, Any]:
        share = min(feature_share, _rounded(3 / n_features**0.5))
        leaf = max(min_leaf, n_rows // _ROWS_PER_LEAF_ROW)
        return {"max_features": share, "min_samples_leaf": leaf, "oob_score": False}

    def penalised(C: float, alpha: float) -> dict[str, Any]:
        return {"C": C, "tol": 1e-5} if n_classes else {"alpha": _rounded(alpha / n_rows)}

    def nystroem(C: float, alpha: float, n_components: int, **params: Any) -> dict[str, Any]:
        strength = {"C": C, "loss": "log_loss", "tol": 1e-3} if n_classes else {"alpha": alpha}
        return strength | {"n_components": n_components} | params

    shallow = {"max_depth": 3, "max_features": 0.7, "vary_trees": False}
    regularised = {"max_depth": 6, "min_samples_leaf": 10, "max_features": 0.25, "vary_trees": False}
    poisson = [(_DEFAULT, "poisson boosting", boosting, {"loss": "poisson", "max_depth": 5})]
    per_class = [(_BEST, "boosting by class", boosting, {"multi_strategy": "one_output_per_tree", "max_depth": 4})]
    return [
        (_FAST, "boosting", boosting, {}),
        (_FAST, "linear", linear, penalised(1.0, 3.0)),
        *(poisson if not n_classes else []),
        (_FAST, "extra trees", f"ExtraTrees{suffix}", forest(0.5, 1 if n_classes else 2)),
        (_DEFAULT, "smooth kernel", kernel, nystroem(300.0, 0.02, 500, gamma=_rounded(0.25 / n_features))),
        (of_boosting, "shallow boosting", boosting, shallow),
        (_DEFAULT if is_small else _BEST, "random forest", f"RandomForest{suffix}", forest(0.33, 3)),
        (of_others, "kernel", kernel, nystroem(30.0, 0.3, 1000 if is_small else 500)),
        (of_others, "flexible linear", linear, penalised(30.0, 0.1)),
        (_BEST, "regularised boosting", boosting, regularised),
        (_BEST, "coarse boosting", boosting, {"max_bins": 32, "max_features": 0.25, "subsample": 0.6}),
        *(per_class if is_multiclass else []),
        (_BEST, "deep boosting", boosting, {"max_depth": 12, "max_features": 0.3, "subsample": 0.7}),
        (_BEST, "restrained linear", linear, penalised(0.03, 100.0)),
        (_BEST, "large kernel", kernel, nystroem(100.0, 0.1, 2000 if is_small else 1000)),
    ]


def _refusal(kind: str, params: Mapping[str, Any], shape: TableShape) -> str | None:
    """Return why a model would fail or take far too long on such a table. Its fit finds any other reason."""
    if kind.startswith("Kernel") and shape.n_features > _MAX_KERNEL_FEATURES:
        return f"a kernel suits at most {_MAX_KERNEL_FEATURES:,} features."
    if kind.startswith(("RandomForest", "ExtraTrees")) and shape.n_features > _MAX_FOREST_FEATURES:
        return f"a forest takes too long on more than {_MAX_FOREST_FEATURES:,} features."
    if params.get("loss") == "poisson" and shape.has_negative_target:
        return "the Poisson loss needs targets of at least 0."
    if params.get("multi_strategy") and shape.n_classes > _MAX_TREES_PER_ROUND:
        return f"a tree for each class takes too long with more than {_MAX_TREES_PER_ROUND} classes."
    return None


def _rounded(value: float) -> float:
    """Keep two significant digits, which read better in a pipeline file."""
    return float(f"{value:.2g}")

"""The one table of public names. It serves ``dmlx.NAME``, pipeline files and the model loader, and imports lazily."""

from importlib import import_module
from typing import Any


def _at(module: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, f"dmlx.{module}")


# The only classes that a pipeline file or a model file can name.
ESTIMATORS = {
    **_at("models.trees.decision_tree", "DecisionTreeClassifier", "DecisionTreeRegressor"),
    **_at("models.trees.forest", "RandomForestClassifier", "RandomForestRegressor"),
    **_at("models.trees.forest", "ExtraTreesClassifier", "ExtraTreesRegressor"),
}

SUBMODULES = {name: f"dmlx.{name}" for name in ("datasets", "metrics")}

PUBLIC = {
    **ESTIMATORS,
    **SUBMODULES,
    **_at("errors", "DmlxError"),
    **_at("data.table", "Table"),
    **_at("data.inputs", "as_table", "read_parquet"),
    **_at("sampling.folds", "KFold", "StratifiedKFold"),
    **_at("models.file", "load", "save"),
    **_at("models.prediction", "predict"),
    **_at("evaluation.cross_validation", "cross_validate"),
}


def resolve(name: str) -> Any:
    """Import and return the public object called `name`."""
    module = import_module(PUBLIC[name])
    return module if name in SUBMODULES else getattr(module, name)

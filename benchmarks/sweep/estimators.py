"""Each library's spelling of a case's model. They are descriptions, so that only the library in use is imported."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from benchmarks.sweep.cases import Case

OURS = "dmlx"
ALS_PENALTY = 20.0
ALS_ALPHA = 3.0
_SKLEARN = {"oneDAL": "sklearnex", "scikit-learn": "sklearn"}  # the one that is usually faster comes first


class Model(NamedTuple):
    path: str  # of a class
    parameters: dict[str, Any]  # which may hold other models
    form: str = "native"  # how it takes its features: see `tables.converted`

    def build(self) -> Any:
        module, _, name = self.path.rpartition(".")
        return getattr(import_module(module), name)(**_built(self.parameters))

    def as_pipeline_entry(self) -> dict[str, Any]:
        entry = {name: v.as_pipeline_entry() if isinstance(v, Model) else v for name, v in self.parameters.items()}
        return {"type": self.path.rpartition(".")[2], **entry}


def _built(value: Any) -> Any:
    if isinstance(value, Model):
        return value.build()
    if isinstance(value, dict):
        return {name: _built(entry) for name, entry in value.items()}
    return type(value)(map(_built, value)) if isinstance(value, list | tuple) else value


def _role(case: Case) -> str:
    return "Classifier" if case.shape.classes else "Regressor"


def _given(case: Case, *names: str) -> dict[str, Any]:
    return {name: case.settings[name] for name in names}


def _both_sklearns(name: str, parameters: dict[str, Any], form: str = "dense") -> dict[str, Model]:
    return {peer: Model(f"{package}.{name}", parameters, form) for peer, package in _SKLEARN.items()}


def _forest(case: Case, threads: int) -> dict[str, Model]:
    name = ("RandomForest" if case.model == "forest" else "ExtraTrees") + _role(case)
    shared = _given(case, "n_estimators", "max_depth", "max_features", "min_samples_leaf")
    shared |= {"bootstrap": case.model == "forest", "oob_score": False, "random_state": 0}
    return {OURS: Model(f"dmlx.{name}", shared)} | _both_sklearns(f"ensemble.{name}", shared | {"n_jobs": threads})


def _tree(case: Case, threads: int) -> dict[str, Model]:
    shared = _given(case, "max_depth", "min_samples_leaf") | {"random_state": 0}
    one_tree = {"n_estimators": 1, "bootstrap": False, "max_features": None, "n_jobs": threads}
    return {
        OURS: Model(f"dmlx.DecisionTree{_role(case)}", shared),
        "oneDAL": Model(f"sklearnex.ensemble.RandomForest{_role(case)}", shared | one_tree, "dense"),
        "scikit-learn": Model(f"sklearn.tree.DecisionTree{_role(case)}", shared, "dense"),
    }


def _boosting(case: Case, threads: int) -> dict[str, Model]:
    """dmlx draws columns for each node. The peers try that, and also their faster way: once for each tree."""
    shape = case.shape
    rounds, depth, leaves = (case.settings[name] for name in ("n_estimators", "max_depth", "max_leaf_nodes"))
    column_share = case.settings["max_features"] or 1.0
    row_share = case.settings["subsample"] or 1.0
    is_ranker = case.model == "lambdamart"
    role = "Ranker" if is_ranker else _role(case)
    ours = _given(case, "n_estimators", "max_depth", "max_leaf_nodes", "max_features")
    ours |= {"subsample": row_share, "l2_regularization": 1.0}
    shared = {"n_estimators": rounds, "learning_rate": 0.1, "reg_lambda": 1.0, "n_jobs": threads}
    shared |= {"colsample_bytree": column_share, "subsample": row_share}
    lightgbm = {"max_depth": depth or -1, "num_leaves": leaves or 2**depth, "subsample_freq": int(row_share < 1)}
    xgboost = {"max_depth": depth or 0, "max_leaves": leaves or 0, "max_bin": 255, "enable_categorical": True}
    xgboost["grow_policy"] = "lossguide" if leaves else "depthwise"
    xgboost["min_child_weight"] = 20 if role == "Regressor" else 1  # a regressor's weight is its count of rows
    if shape.classes > 2:  # they scale up the Hessian, so these rates take the steps that 0.1 does in dmlx
        lightgbm["learning_rate"] = 0.1 * shape.classes / (shape.classes - 1)
        xgboost["learning_rate"] = 0.2
    models = {
        OURS: Model("dmlx.LambdaMART" if is_ranker else f"dmlx.GradientBoosting{role}", ours),
        "LightGBM": Model(f"lightgbm.LGBM{role}", shared | lightgbm | {"verbose": -1}),
        "XGBoost": Model(f"xgboost.XGB{role}", shared | xgboost),
    }
    if column_share < 1 and case.family != "predict":
        for peer, option in {"LightGBM": "feature_fraction_bynode", "XGBoost": "colsample_bynode"}.items():
            parameters = models[peer].parameters | {"colsample_bytree": 1.0, option: column_share}
            models[f"{peer} by node"] = models[peer]._replace(parameters=parameters)
    if not is_ranker and row_share == 1 and shape.levels <= 255 and shape.density == 1:
        parameters = {"max_iter": rounds, "max_depth": depth, "max_leaf_nodes": leaves, "max_features": column_share}
        parameters |= {"l2_regularization": 1.0, "early_stopping": False}
        models["scikit-learn"] = Model(f"sklearn.ensemble.HistGradientBoosting{role}", parameters)
    if case.family == "predict" and case.interface != "command" and not shape.levels:
        models["oneDAL"] = models["XGBoost"]._replace(form="dense")  # which `jobs` converts once it is fitted
    return models


def _linear_form(case: Case) -> str:
    return "sparse" if case.shape.levels else "dense"


def _logistic(case: Case, threads: int) -> dict[str, Model]:
    shape = case.shape
    penalty = _given(case, "C")
    name = "linear_model.LogisticRegression"
    models = {OURS: Model("dmlx.LogisticRegression", penalty | {"standardize": False})}
    models |= _both_sklearns(name, penalty | {"max_iter": 1000}, _linear_form(case))
    if (shape.columns + shape.text_columns * shape.levels) * shape.outputs <= 300 and case.family != "predict":
        newton = penalty | {"solver": "newton-cholesky"}
        models["scikit-learn Newton"] = Model(f"sklearn.{name}", newton, _linear_form(case))
    return models


def _regression(case: Case, threads: int) -> dict[str, Model]:
    shape = case.shape
    alpha = case.settings.get("alpha", 0.0)
    form = _linear_form(case)
    ours = {"alpha": alpha, "penalty": "l1" if case.model == "lasso" else "l2", "standardize": False}
    if case.model == "lasso":
        uses_gram = shape.rows > shape.columns and shape.density == 1 and not shape.levels
        peers = _both_sklearns("linear_model.Lasso", {"alpha": alpha}, form)
        peers["oneDAL"] = Model("daal4py.sklearn.linear_model.Lasso", {"alpha": alpha}, form)
        if uses_gram:
            peers["scikit-learn Gram"] = Model("sklearn.linear_model.Lasso", {"alpha": alpha, "precompute": True}, form)
    else:
        peers = _both_sklearns("linear_model.Ridge", {"alpha": alpha * shape.rows}, form)  # by Cholesky, also for 0
    if case.model == "least-squares":
        peers["oneDAL"] = Model("sklearnex.linear_model.LinearRegression", {}, form)
    return {OURS: Model("dmlx.LinearRegression", ours)} | peers


def _svm(case: Case, threads: int) -> dict[str, Model]:
    return {
        OURS: Model("dmlx.LinearSVC", _given(case, "C") | {"standardize": False}),
        "scikit-learn": Model("sklearn.svm.LinearSVC", _given(case, "C"), _linear_form(case)),
    }


def _sgd(case: Case, threads: int) -> dict[str, Model]:
    epochs = _given(case, "max_iter")
    steps = {"loss": "log_loss", "alpha": 1 / case.shape.rows, "learning_rate": "invscaling", "eta0": 0.1, "tol": None}
    return {
        OURS: Model("dmlx.LogisticRegression", epochs | {"solver": "parallel_sgd", "tol": 0}),
        "scikit-learn": Model("sklearn.linear_model.SGDClassifier", epochs | steps | {"random_state": 0}, "dense"),
    }


def _kernel_svm(case: Case, threads: int) -> dict[str, Model]:
    gamma = {"gamma": 0.5 / case.shape.columns}
    shared = _given(case, "n_components") | gamma | {"random_state": 0}
    steps = [
        ("map", Model("sklearn.kernel_approximation.Nystroem", shared)),
        ("svm", Model("sklearn.svm.LinearSVC", {})),
    ]
    return {
        OURS: Model("dmlx.KernelSVC", shared | {"standardize": False}),
        "scikit-learn": Model("sklearn.pipeline.Pipeline", {"steps": steps}, "dense"),
        "oneDAL": Model("sklearnex.svm.SVC", gamma, "dense"),
    }


def _kmeans(case: Case, threads: int) -> dict[str, Model]:
    shared = _given(case, "n_clusters", "max_iter") | {"n_init": 1, "random_state": 0}
    return {OURS: Model("dmlx.KMeans", shared)} | _both_sklearns("cluster.KMeans", shared)


def _neighbors(case: Case, threads: int) -> dict[str, Model]:
    name = f"KNeighbors{_role(case)}"
    shared = _given(case, "n_neighbors")
    return {OURS: Model(f"dmlx.{name}", shared)} | _both_sklearns(f"neighbors.{name}", shared | {"n_jobs": threads})


def _ensemble(case: Case, threads: int) -> dict[str, Model]:
    is_bagging = case.model == "bagging"
    name = ("Bagging" if is_bagging else "AdaBoost") + _role(case)
    shared = _given(case, "n_estimators") | {"random_state": 0} | ({"oob_score": False} if is_bagging else {})
    depth = _given(case, "max_depth")
    ours = shared | {"estimator": Model(f"dmlx.DecisionTree{_role(case)}", depth)}
    models = {OURS: Model(f"dmlx.{name}", ours)}
    if is_bagging:  # bagged trees are a forest that tries every column, and the peers' forests are faster
        forest = shared | depth | {"max_features": None, "n_jobs": threads}
        return models | _both_sklearns(f"ensemble.RandomForest{_role(case)}", forest)
    theirs = shared | {"estimator": Model(f"sklearn.tree.DecisionTree{_role(case)}", depth)}
    return models | {"scikit-learn": Model(f"sklearn.ensemble.{name}", theirs, "dense")}


def _als(case: Case, threads: int) -> dict[str, Model]:
    """implicit's confidence is alpha × amount, where ours is 1 + alpha × amount."""
    ours = _given(case, "n_factors", "max_iter") | {"regularization": ALS_PENALTY, "alpha": ALS_ALPHA}
    theirs = {"factors": ours["n_factors"], "iterations": ours["max_iter"], "regularization": ALS_PENALTY}
    theirs |= {"alpha": 1 + ALS_ALPHA, "num_threads": threads, "random_state": 0}
    return {
        OURS: Model("dmlx.ALSRecommender", ours),
        "implicit": Model("implicit.cpu.als.AlternatingLeastSquares", theirs),
    }


def _item_based(case: Case, threads: int) -> dict[str, Model]:
    theirs = {"K": case.settings["n_neighbors"] + 1, "num_threads": threads}  # it counts an item as its own neighbour
    return {
        OURS: Model("dmlx.ItemBasedRecommender", _given(case, "n_neighbors") | {"shrinkage": 0}),
        "implicit": Model("implicit.nearest_neighbours.CosineRecommender", theirs),
    }


def _transformer(case: Case, threads: int) -> dict[str, Model]:
    if case.model == "one-hot":
        encoder = Model("sklearn.preprocessing.OneHotEncoder", {"sparse_output": False, "dtype": "int8"})
        text = [f"c{number}" for number in range(case.shape.text_columns)]
        parameters = {"transformers": [("text", encoder, text)], "remainder": "passthrough"}
        theirs = Model("sklearn.compose.ColumnTransformer", parameters)
        return {OURS: Model("dmlx.OneHotEncoder", {}), "scikit-learn": theirs}
    module, name = ("impute", "SimpleImputer") if case.model == "imputer" else ("preprocessing", "StandardScaler")
    theirs = Model(f"sklearn.{module}.{name}", case.settings, "dense")
    return {OURS: Model(f"dmlx.{name}", case.settings), "scikit-learn": theirs}


_MODELS: dict[str, Callable[[Case, int], dict[str, Model]]] = {
    **dict.fromkeys(["forest", "extra-trees"], _forest),
    **dict.fromkeys(["boosting", "lambdamart"], _boosting),
    **dict.fromkeys(["logistic", "softmax"], _logistic),
    **dict.fromkeys(["ridge", "lasso", "least-squares"], _regression),
    **dict.fromkeys(["adaboost", "bagging"], _ensemble),
    **dict.fromkeys(["scaler", "imputer", "one-hot"], _transformer),
    "tree": _tree,
    "svm": _svm,
    "sgd": _sgd,
    "kernel-svm": _kernel_svm,
    "kmeans": _kmeans,
    "neighbors": _neighbors,
    "als": _als,
    "item-based": _item_based,
}


def models_of(case: Case, threads: int) -> dict[str, Model]:
    """Return the models by contender. Where most numbers are zero, some peers also try a sparse matrix."""
    models = _MODELS[case.model](case, threads)
    if case.shape.density == 1 or case.task.endswith("-row"):
        return models
    names = [name for name in ("scikit-learn", "XGBoost") if name in models]
    if case.source == "sparse":  # which a peer in the native form is given already
        names = [name for name in names if models[name].form != "native"]
    return models | {f"{name} sparse": models[name]._replace(form="sparse") for name in names}


def peers_of(case: Case) -> list[str]:
    if case.family in ("metrics", "bootstrap"):
        return ["scikit-learn" if case.family == "metrics" else "SciPy"]
    return [name for name in models_of(case, 1) if name != OURS]

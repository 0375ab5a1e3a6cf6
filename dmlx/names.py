"""The one table of public names. It serves ``dmlx.NAME``, pipeline files and the model loader, and imports lazily."""

from importlib import import_module
from typing import Any

from dmlx.garbage import collection_paused


def _at(module: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, f"dmlx.{module}")


# With the splitters, the only classes that a pipeline file or a model file can name.
ESTIMATORS = {
    **_at("models.trees.decision_tree", "DecisionTreeClassifier", "DecisionTreeRegressor"),
    **_at("models.trees.forest", "RandomForestClassifier", "RandomForestRegressor"),
    **_at("models.trees.forest", "ExtraTreesClassifier", "ExtraTreesRegressor"),
    **_at("models.trees.boosting", "GradientBoostingClassifier", "GradientBoostingRegressor"),
    **_at("models.ensemble.bagging", "BaggingClassifier", "BaggingRegressor"),
    **_at("models.ensemble.adaboost", "AdaBoostClassifier", "AdaBoostRegressor"),
    **_at("models.ensemble.one_vs_rest", "OneVsRestClassifier"),
    **_at("models.transformed_target", "TransformedTargetRegressor"),
    **_at("models.ensemble.voting", "VotingClassifier", "VotingRegressor"),
    **_at("models.ensemble.stacking", "StackingClassifier", "StackingRegressor"),
    **_at("models.linear.regression", "LinearRegression"),
    **_at("models.linear.glm", "GammaRegressor", "PoissonRegressor", "TweedieRegressor"),
    **_at("models.linear.logistic", "LogisticRegression"),
    **_at("models.linear.svm", "LinearSVC"),
    **_at("models.linear.kernel_svm", "KernelSVC"),
    **_at("models.linear.kernel_ridge", "KernelRidge"),
    **_at("models.preprocessing.target_encoder", "TargetEncoder"),
    **_at("models.preprocessing.transformers", "OneHotEncoder", "SimpleImputer", "StandardScaler"),
    **_at("models.preprocessing.derive", "Derive"),
    **_at("models.cluster.kmeans", "KMeans"),
    **_at("models.neighbors.estimators", "KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"),
    **_at("models.recommend.neighborhood", "ItemBasedRecommender", "UserBasedRecommender"),
    **_at("models.recommend.als", "ALSRecommender"),
    **_at("models.rank.pointwise", "PointwiseRanker"),
    **_at("models.rank.networks", "LambdaRank", "ListNet", "RankNet"),
    **_at("models.rank.lambdamart", "LambdaMART"),
    **_at("evaluation.search", "GridSearchCV", "RandomizedSearchCV"),
    **_at("evaluation.halving", "HalvingGridSearchCV", "HalvingRandomSearchCV"),
    **_at("decisions.thresholds", "FixedThresholdClassifier", "TunedThresholdClassifierCV"),
    **_at("decisions.calibration", "CalibratedClassifierCV"),
    **_at("decisions.conformal", "ConformalRegressor"),
    **_at("auto.estimators", "AutoClassifier", "AutoRegressor"),
}

SPLITTERS = {
    **_at("sampling.folds", "GroupKFold", "KFold", "LeaveOneOut", "StratifiedKFold"),
    **_at("sampling.time_folds", "TimeSeriesSplit"),
    **_at("sampling.folds", "RepeatedKFold", "RepeatedStratifiedKFold"),
}

SUBMODULES = {name: f"dmlx.{name}" for name in ("datasets", "metrics", "stats")}

PUBLIC = {
    **ESTIMATORS,
    **SUBMODULES,
    **_at("errors", "DmlxError", "UnseenCategoryWarning"),
    **_at("data.table", "Table"),
    **_at("data.publication", "recover"),
    **_at("data.inputs", "as_table"),
    **_at("data.formats", "read_csv", "read_delta", "read_iceberg", "read_parquet"),
    **SPLITTERS,
    **_at("sampling.holdout", "train_test_split"),
    **_at("models.trees.display", "export_text", "plot_tree"),
    **_at("persistence.model_file", "load", "save"),
    **_at("models.predict", "predict", "unseen_categories"),
    **_at("explanations.api", "explain"),
    **_at("explanations.dependence", "partial_dependence"),
    **_at("monitoring.api", "drift"),
    **_at("export.api", "onnx_inputs", "to_onnx"),
    **_at("evaluation.cross_validation", "cross_validate"),
    **_at("pipeline.api", "run"),
    **_at("evaluation.scoring", "evaluate"),
    **_at("evaluation.comparison", "compare"),
    **_at("evaluation.curves", "learning_curve", "validation_curve"),
    **_at("evaluation.diagnostics", "bias_variance"),
    **_at("evaluation.diagnostics", "permutation_importance"),
    **_at("evaluation.bootstrap.api", "bootstrap"),
}


def resolve(name: str) -> Any:
    """Import and return the public object called `name`."""
    with collection_paused():
        module = import_module(PUBLIC[name])
    return module if name in SUBMODULES else getattr(module, name)

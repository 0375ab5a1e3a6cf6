"""Each model's default search space, for a search that is given none.

A space lists values for a few parameters, those that matter most first. A random search draws from all of them, and a
grid takes as many of the first as keep it small.
"""

import math
from inspect import signature
from itertools import chain, zip_longest
from typing import Any

from sklearn.pipeline import Pipeline

from dmlx.errors import ParameterError
from dmlx.models.base import Estimator

Space = dict[str, list[Any]]

_MAX_GRID = 30

_TREE: Space = {"min_samples_leaf": [1, 3, 10, 30, 100, 300], "max_depth": [3, 6, 12, None]}
_FOREST: Space = {"max_features": ["sqrt", 0.33, 0.6, 1.0], "min_samples_leaf": [1, 2, 5, 15, 50]}
_BOOSTING: Space = {
    "max_depth": [3, 4, 6, 8, 10],
    "min_samples_leaf": [2, 10, 30, 100],
    "max_features": [0.2, 0.4, 0.7, 1.0],
    "l2_regularization": [0.3, 1.0, 3.0, 10.0, 30.0],
    "learning_rate": [0.02, 0.05, 0.1],
    "subsample": [0.6, 0.8, 1.0],
}
_BAGGING: Space = {"max_samples": [0.3, 0.6, 1.0], "max_features": [0.5, 0.75, 1.0]}
_ADABOOST: Space = {"learning_rate": [0.03, 0.1, 0.3, 1.0], "n_estimators": [50, 150, 400]}
_LINEAR_CLASSIFIER: Space = {"C": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0]}
_GLM: Space = {"alpha": [0.0, 1e-6, 1e-5, 1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 1.0]}
_GAMMAS = ["scale", 0.003, 0.03, 0.3, 1.0]
_NEIGHBORS: Space = {
    "n_neighbors": [1, 3, 5, 10, 20, 50, 100],
    "weights": ["uniform", "distance"],
    "standardize": [False, True],
    "p": [1, 2],
}
_NEIGHBORHOOD: Space = {"n_neighbors": [20, 50, 100, 300], "shrinkage": [5.0, 20.0, 100.0]}
_RANKING_NETWORK: Space = {"alpha": [0.01, 0.1, 1.0, 10.0, 100.0], "hidden_units": [0, 8, 32]}

_SPACES: dict[str, Space] = {
    **dict.fromkeys(["DecisionTreeClassifier", "DecisionTreeRegressor"], _TREE),
    **dict.fromkeys(["RandomForestClassifier", "RandomForestRegressor"], _FOREST),
    **dict.fromkeys(["ExtraTreesClassifier", "ExtraTreesRegressor"], _FOREST),
    **dict.fromkeys(["GradientBoostingClassifier", "GradientBoostingRegressor", "LambdaMART"], _BOOSTING),
    **dict.fromkeys(["BaggingClassifier", "BaggingRegressor"], _BAGGING),
    **dict.fromkeys(["AdaBoostClassifier", "AdaBoostRegressor"], _ADABOOST),
    **dict.fromkeys(["LogisticRegression", "LinearSVC"], _LINEAR_CLASSIFIER),
    **dict.fromkeys(["KNeighborsClassifier", "KNeighborsRegressor"], _NEIGHBORS),
    **dict.fromkeys(["ItemBasedRecommender", "UserBasedRecommender"], _NEIGHBORHOOD),
    **dict.fromkeys(["LambdaRank", "ListNet", "RankNet"], _RANKING_NETWORK),
    **dict.fromkeys(["GammaRegressor", "PoissonRegressor", "TweedieRegressor"], _GLM),
    "LinearRegression": {"alpha": [1e-6, 1e-5, 1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]},
    "KernelSVC": {"C": [0.1, 1.0, 10.0, 100.0], "gamma": _GAMMAS},
    "KernelRidge": {"alpha": [0.01, 0.1, 1.0, 10.0], "gamma": _GAMMAS},
    "ALSRecommender": {"n_factors": [8, 32, 96], "regularization": [None, 1.0, 10.0, 100.0]},
    "KMeans": {"n_clusters": [2, 3, 4, 5, 6, 8, 10, 12, 16, 20]},
}


def default_space(estimator: Any) -> Space:
    """Return the values to try for `estimator`. A parameter that it sets itself stays, unless that leaves none."""
    if not (space := _space_of(estimator, keeps_given=True) or _space_of(estimator, keeps_given=False)):
        message = f"A {type(estimator).__name__} has no default search space. Give the parameters to search."
        raise ParameterError(message, "estimator")
    return space


def default_grid(estimator: Any) -> Space:
    """Return the first parameters of the default space, as many as make a small grid."""
    grid: Space = {}
    for name, values in default_space(estimator).items():
        if math.prod(map(len, [*grid.values(), values])) > _MAX_GRID:
            break
        grid[name] = values
    return grid


def _space_of(estimator: Any, keeps_given: bool) -> Space:
    """Return the model's own space or, if it has none, those of the models inside it, taking from each in turn."""
    if not isinstance(estimator, Estimator | Pipeline):
        return {}
    params = estimator.get_params()
    if (space := _SPACES.get(type(estimator).__name__)) is not None:
        defaults = signature(type(estimator)).parameters
        return {
            name: values for name, values in space.items() if not keeps_given or params[name] == defaults[name].default
        }
    inner_spaces = (
        [(f"{name}__{key}", values) for key, values in _space_of(inner, keeps_given).items()]
        for name, inner in params.items()
        if "__" not in name
    )
    return dict(filter(None, chain.from_iterable(zip_longest(*inner_spaces))))

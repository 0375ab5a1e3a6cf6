import dmlx
from tests.contract.cases import Case

TREE = dmlx.DecisionTreeClassifier(max_depth=6)
# scikit-learn's checks fit on tables too small for stratified folds, and folds depend on the rows of weight 0.
OPTIONS = {"sklearn_checks": False, "takes_weights": False}

CASES = [
    Case(dmlx.GridSearchCV(TREE, {"max_depth": [1, 6]}, cv=2, n_resamples=10), **OPTIONS),
    Case(
        dmlx.RandomizedSearchCV(
            dmlx.DecisionTreeRegressor(), {"max_depth": {"randint": [4, 6]}}, n_iter=2, cv=2, n_resamples=0
        ),
        **OPTIONS,
    ),
    Case(dmlx.HalvingGridSearchCV(TREE, {"max_depth": [1, 2, 6]}, cv=2, n_resamples=0), **OPTIONS),
    Case(dmlx.HalvingRandomSearchCV(dmlx.LinearRegression(), n_candidates=3, cv=2, n_resamples=0), **OPTIONS),
]

import dmlx
from tests.contract.cases import RESAMPLES_ROWS, Case
from tests.contract.families.trees import FITS_EVERY_ROW

CLASSIFIER, REGRESSOR = dmlx.DecisionTreeClassifier(max_depth=5), dmlx.DecisionTreeRegressor(max_depth=5)
FOREST = dmlx.RandomForestRegressor(2, max_depth=5, oob_score=False)
CLASSIFIERS = [("tree", CLASSIFIER), ("linear", dmlx.LogisticRegression())]
REGRESSORS = [("tree", REGRESSOR), ("linear", dmlx.LinearRegression(alpha=0.01))]
NEEDS_FOLDS = {"check_fit2d_1sample": "the message says that one row is too few for the folds"}

CASES = [
    Case(dmlx.BaggingClassifier(CLASSIFIER, 3), sklearn_failures=RESAMPLES_ROWS),
    Case(dmlx.BaggingRegressor(REGRESSOR, 3, max_samples=0.8, max_features=0.95), sklearn_failures=RESAMPLES_ROWS),
    Case(
        dmlx.AdaBoostClassifier(dmlx.DecisionTreeClassifier(max_depth=3), n_estimators=4),
        sklearn_failures=FITS_EVERY_ROW,
    ),
    # A single tree's rounds run inside a task, and a forest's as graphs.
    Case(dmlx.AdaBoostRegressor(FOREST, n_estimators=3), sklearn_failures=RESAMPLES_ROWS),
    Case(dmlx.OneVsRestClassifier(dmlx.LinearSVC()), weights_repeat_rows=True),
    Case(dmlx.VotingClassifier(CLASSIFIERS, voting="soft", weights=[1, 2])),
    Case(dmlx.VotingRegressor(REGRESSORS)),
    # Stratified folds depend on the classes of the rows of weight 0.
    Case(dmlx.StackingClassifier(CLASSIFIERS, cv=dmlx.KFold(2))),
    Case(dmlx.StackingRegressor(REGRESSORS, cv=2, passthrough=True), sklearn_failures=NEEDS_FOLDS),
]

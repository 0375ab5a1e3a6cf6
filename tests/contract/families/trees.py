import dmlx
from tests.contract.cases import RESAMPLES_ROWS, Case
from tests.contract.families.boosting import spread_fit

FITS_EVERY_ROW = {
    "check_class_weight_classifiers": "a deep tree fits every row whatever its weight; scikit-learn's own trees pass "
    "only because the check sets min_weight_fraction_leaf",
}

CASES = [
    Case(dmlx.DecisionTreeClassifier(max_depth=12), weights_repeat_rows=True, sklearn_failures=FITS_EVERY_ROW),
    Case(dmlx.DecisionTreeRegressor(max_leaf_nodes=300), weights_repeat_rows=True),
    Case(dmlx.RandomForestClassifier(7, min_samples_leaf=2, oob_importance=True), sklearn_failures=RESAMPLES_ROWS),
    Case(dmlx.RandomForestRegressor(7, max_features=0.5, max_samples=0.8), sklearn_failures=RESAMPLES_ROWS),
    Case(dmlx.ExtraTreesClassifier(7, criterion="entropy", voting="hard"), sklearn_failures=RESAMPLES_ROWS),
    Case(dmlx.ExtraTreesRegressor(7, bootstrap=False, max_depth=12), weights_repeat_rows=True),
    Case(dmlx.RandomForestClassifier(2, max_depth=10), "spread", fit=spread_fit("label"), sklearn_checks=False),
]

import dmlx
from tests.contract.cases import Case

TREE = dmlx.DecisionTreeClassifier(max_depth=6)
FOLDS = dmlx.KFold(2)  # stratified folds depend on the classes of the rows of weight 0


def intervals(model, data):
    return model.predict_interval(data)


# scikit-learn's checks fit on tables too small for folds.
CASES = [
    Case(dmlx.FixedThresholdClassifier(TREE), target="flag"),
    Case(dmlx.TunedThresholdClassifierCV(TREE, cv=FOLDS), target="flag", sklearn_checks=False),
    Case(dmlx.CalibratedClassifierCV(TREE, cv=FOLDS), sklearn_checks=False),
    Case(dmlx.CalibratedClassifierCV(TREE, method="isotonic", cv=FOLDS), "isotonic", sklearn_checks=False),
    Case(dmlx.ConformalRegressor(dmlx.LinearRegression(), cv=2), n_rows=70_000, apply=intervals, sklearn_checks=False),
]

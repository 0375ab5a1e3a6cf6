import dmlx
from tests.contract.cases import RESAMPLES_ROWS, Case

VISITS_ROWS = {
    "check_sample_weight_equivalence_on_dense_data": "a row of weight 2 is one long step, and two rows are two steps",
}

GLMS = [dmlx.PoissonRegressor, dmlx.GammaRegressor, dmlx.TweedieRegressor]

CASES = [
    Case(dmlx.LinearRegression(), weights_repeat_rows=True),
    # scikit-learn's check of weights has more columns than rows, so only a penalty makes the solution unique.
    *(Case(model(), sklearn_model=model(alpha=1.0, tol=1e-14), weights_repeat_rows=True) for model in GLMS),
    Case(dmlx.LogisticRegression(), weights_repeat_rows=True),
    Case(dmlx.LogisticRegression(solver="parallel_sgd", tol=0.01), "parallel-sgd", sklearn_failures=VISITS_ROWS),
    Case(dmlx.LinearSVC(solver="lbfgs", tol=1e-6), sklearn_model=dmlx.LinearSVC(), weights_repeat_rows=True),
    Case(dmlx.KernelSVC(n_components=30), sklearn_model=dmlx.KernelSVC(), sklearn_failures=RESAMPLES_ROWS),
    Case(dmlx.KernelRidge(n_components=30), sklearn_model=dmlx.KernelRidge()),
]

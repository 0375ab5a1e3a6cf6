import dmlx
from tests.contract.cases import Case

# scikit-learn's checks make hundreds of fits, on tables too small to choose on.
OPTIONS = {"sklearn_checks": False, "n_rows": 20_000}

CASES = [
    Case(dmlx.AutoClassifier(max_candidates=2, cv=2, n_resamples=10), **OPTIONS),
    Case(dmlx.AutoRegressor(max_candidates=2, n_resamples=10), **OPTIONS),
]

import dask

import dmlx
from tests.contract.cases import Case


def spread_fit(target, **roles):
    """Tables of the suite's size would otherwise be boosted by one task."""

    def fit(model, data, **options):
        with dask.config.set({"dmlx.plan": "spread"}):
            return model.fit(data, target, **roles, **options)

    return fit


SMALL = {"learning_rate": 0.4, "max_depth": 3}

CASES = [
    Case(
        dmlx.GradientBoostingClassifier(8, min_samples_leaf=1, **SMALL),
        weights_repeat_rows=True,
        # At a high rate, eight rounds memorise the 50 rows of the check of class weights, and ties then decide it.
        sklearn_model=dmlx.GradientBoostingClassifier(8, min_samples_leaf=1, max_depth=3),
    ),
    Case(dmlx.GradientBoostingRegressor(8, min_samples_leaf=1, **SMALL), weights_repeat_rows=True),
    Case(
        dmlx.GradientBoostingClassifier(4, subsample=0.8, max_features=0.6, n_iter_no_change=2, **SMALL),
        variant="spread",
        fit=spread_fit("label"),
        sklearn_checks=False,
    ),
    Case(
        dmlx.GradientBoostingClassifier(8, multi_strategy="multi_output_tree", max_features_per_tree=0.8, **SMALL),
        variant="one-tree",
        sklearn_checks=False,
    ),
    Case(
        dmlx.GradientBoostingRegressor(
            8, loss="tweedie", offset="member", monotonic_cst={"size": 1}, interaction_cst="pairwise", **SMALL
        ),
        variant="constrained",
        fit=spread_fit("amount"),
        sklearn_checks=False,
    ),
    # It chooses its own rounds, which the high rate keeps few.
    Case(
        dmlx.GradientBoostingRegressor(learning_rate=1.0, max_depth=3, tol=0.05),
        variant="trials",
        sklearn_model=dmlx.GradientBoostingRegressor(learning_rate=0.5),
        sklearn_failures=dict.fromkeys(
            ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
            "The defaults follow the number of rows, and a row is held out or sampled with all its weight.",
        ),
    ),
]

import dask
import numpy as np

import dmlx
from tests.contract.cases import Case
from tests.helpers import FEATURES, mixed_table

DRAWS_ROWS = {
    "check_sample_weight_equivalence_on_dense_data": "starts are drawn by row, so a weight of 2 is not two rows",
}
WEIGHS_VOTES = {
    "check_sample_weight_equivalence_on_dense_data": "a weight of 2 doubles a vote, but takes one place among the k",
}


def features(n_rows, seed):
    return mixed_table(n_rows, seed).select(FEATURES)


def fit_alone(model, data, **options):
    return model.fit(data, **options)


def fit_leaving_rows_on_workers(model, data):
    with dask.config.set({"dmlx.rows-kept-in-model": 0}):
        return model.fit(data)


CASES = [
    Case(
        dmlx.KMeans(5, n_init=2, max_iter=6, standardize=True, elbow=[2], silhouette_size=200),
        make_rows=features,
        fit=fit_alone,
        apply=lambda model, data: model.predict(data),
        sklearn_model=dmlx.KMeans(2, max_iter=20),
        sklearn_failures=DRAWS_ROWS,
    ),
    Case(
        dmlx.NearestNeighbors(3, metric="manhattan"),
        make_rows=features,
        fit=fit_leaving_rows_on_workers,
        apply=lambda model, data: np.hstack(model.kneighbors(data)),
    ),
    Case(
        dmlx.KNeighborsClassifier(9, standardize=True),
        sklearn_model=dmlx.KNeighborsClassifier(3),
        sklearn_failures=WEIGHS_VOTES,
    ),
    Case(
        dmlx.KNeighborsRegressor(9, weights="distance", metric="cosine", standardize=True),
        sklearn_model=dmlx.KNeighborsRegressor(3),
        sklearn_failures=WEIGHS_VOTES,
    ),
]

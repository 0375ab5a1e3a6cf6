"""The work of ``dmlx compile``: every algorithm runs once on generated rows, which puts all kernels in the cache."""

import pickle
import warnings
from itertools import product
from typing import Any

import dask
import numpy as np
import pandas as pd
from scipy import sparse

import dmlx
from dmlx import engine
from dmlx.models.trees.boosting.packing import Packing
from dmlx.models.trees.boosting.transport import NodeHistograms

_ROWS = 400
_RESAMPLES = 20
_ROWS_IN_SHARDS = 140_000  # enough for several shards
_ROWS_IN_RANGES = 2_200_000  # enough for a sort by ranges


def compile_all_kernels() -> None:
    """Call every kernel with each of its signatures, in this process."""
    with engine.in_this_process(), warnings.catch_warnings(action="ignore"):
        for precision in (np.float32, np.float64):  # some kernels are compiled for each
            features, amount = _generated(precision)
            _classify_and_regress(features, amount)
            _cluster_and_rank(features, amount)
            _read_matrices(precision)
            _predict_arrays(features[["size"]].to_numpy(), amount)
            _solve_linear_models(precision)
        _resample(features.assign(amount=amount))
        _recommend()
        _join_tables(amount)
        _choose_automatically(features, amount)
        _read_text(amount)
        _handle_extremes(features, amount)
        _boost_in_other_ways(features, amount)
        _handle_large_tables()
        dmlx.as_table(features).describe()


def _generated(precision: type) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    size, noise = rng.standard_normal((2, _ROWS))
    features = pd.DataFrame({"size": size.astype(precision), "kind": rng.choice(list("abcde"), _ROWS)})
    return features, size + noise


def _choose_automatically(features: pd.DataFrame, amount: np.ndarray) -> None:
    dmlx.AutoRegressor(cv=2, n_resamples=10).fit(features, np.abs(amount))
    for target in (amount > 0, np.digitize(amount, [-1, 1])):
        dmlx.AutoClassifier(cv=2, n_resamples=10).fit(features, target)


def _read_text(amount: np.ndarray) -> None:
    texts = pd.DataFrame({"text": [f"row {row} is {'very ' * 20}{value:.0f}" for row, value in enumerate(amount)]})
    for target in (amount > 0, np.digitize(amount, [-1, 1])):
        dmlx.LogisticRegression().fit(texts, target)


def _classify_and_regress(features: pd.DataFrame, amount: np.ndarray) -> None:
    classifiers = [
        dmlx.RandomForestClassifier(2, oob_importance=True),
        dmlx.GradientBoostingClassifier(2, subsample=0.8, n_iter_no_change=1),
        dmlx.BaggingClassifier(n_estimators=2),
        dmlx.LogisticRegression(),
        dmlx.LogisticRegression("l1"),
        dmlx.LogisticRegression("l1", solver="minibatch", max_iter=2),
        dmlx.LogisticRegression(solver="parallel_sgd", max_iter=2),
        dmlx.KernelSVC(n_components=10),
        dmlx.KNeighborsClassifier(metric="manhattan"),
    ]
    regressors = [
        dmlx.RandomForestRegressor(2),
        dmlx.GradientBoostingRegressor(2, loss="huber"),
        dmlx.AdaBoostRegressor(n_estimators=2),
        dmlx.LinearRegression(),
    ]
    jobs = [*product(classifiers, [amount > 0, np.digitize(amount, [-1, 1])]), *product(regressors, [amount])]
    for (model, target), weights in product(jobs, [None, np.abs(amount)]):
        model.fit(features, target, weights).predict(features)
        if hasattr(model, "trees_"):
            dmlx.explain(model, features).to_arrow()
            with dask.config.set({"dmlx.plan": "spread"}):
                model.fit(features, target, weights)
    dmlx.DecisionTreeRegressor().fit(features, amount).get_depth()
    dmlx.explain(dmlx.KernelRidge(n_components=10).fit(features, amount), features).to_arrow()
    ids = pd.DataFrame({"id": np.round(20 * amount).astype(str)})
    dmlx.DecisionTreeRegressor().fit(ids, amount).predict(ids)


def _predict_arrays(array: np.ndarray, amount: np.ndarray) -> None:
    """Reach the kernels that take an array as it is, a single row, or one round at a time."""
    model = dmlx.GradientBoostingRegressor(2).fit(array, amount)
    model.predict(array[:1])
    list(model.staged_predict(array))
    dmlx.StandardScaler().fit_transform(array)


def _cluster_and_rank(features: pd.DataFrame, amount: np.ndarray) -> None:
    dmlx.KMeans(2).fit(features).transform(features)
    for n_columns in (2, 20):  # by a k-d tree, and by brute force
        dmlx.NearestNeighbors().fit(np.outer(amount, range(n_columns))).kneighbors()
    relevance = np.digitize(amount, [0, 1])
    query = np.arange(_ROWS) // 20
    for ranker in (dmlx.RankNet(max_iter=2), dmlx.LambdaMART(2)):
        ranker.fit(features, relevance, groups=query)
        dmlx.evaluate(ranker, features, relevance, groups=query, scoring=["ndcg@10", "map", "inverted_share"])


def _read_matrices(precision: type) -> None:
    """Reach the kernels for arrays, sparse matrices, and long columns of text or times."""
    rng = np.random.default_rng(0)
    matrix: Any = (rng.standard_normal((_ROWS, 20)) * (rng.random((_ROWS, 20)) < 0.05)).astype(precision)
    for rows, model in product(
        [matrix, sparse.csr_array(matrix)], [dmlx.GradientBoostingRegressor(2), dmlx.LinearRegression()]
    ):
        model.fit(rows, matrix.sum(axis=1)).predict(rows)
    numbers = np.arange(_ROWS_IN_SHARDS)
    dmlx.DecisionTreeRegressor(max_depth=1).fit(
        {"kind": ["a", "b"] * (len(numbers) // 2), "time": numbers.astype("M8[s]")}, numbers
    )


def _solve_linear_models(precision: type) -> None:
    """Reach the kernels for several dense columns beside levels, and for the diagonal of a Hessian."""
    features, amount = _generated(precision)
    features = features.assign(**{f"copy {number}": np.roll(features["size"], number) for number in range(1, 9)})
    dmlx.LinearSVC(loss="hinge", solver="lbfgs", max_iter=2).fit(features, amount > 0).predict(features)
    numbers = features.select_dtypes(precision)
    dmlx.LinearRegression().fit(numbers, amount).predict(np.ascontiguousarray(numbers))
    dmlx.LinearRegression(solver="newton").fit(features, amount)
    dmlx.LogisticRegression().fit(features, np.digitize(amount, [-1, 1])).predict_proba(features)


def _resample(rows: pd.DataFrame) -> None:
    for statistic, by in product([dmlx.stats.mean("amount"), dmlx.stats.median("amount")], [(), "kind"]):
        dmlx.bootstrap(rows, statistic, by=by, method="BCa", n_resamples=_RESAMPLES)
    features = rows.drop(columns="amount")
    is_high = rows["amount"] > 0
    scoring = ["accuracy", "roc_auc"]
    dmlx.cross_validate(dmlx.LogisticRegression(), features, is_high, cv=2, scoring=scoring, n_resamples=_RESAMPLES)
    dmlx.cross_validate(dmlx.LogisticRegression(), features, np.arange(_ROWS) % 4, cv=2, n_resamples=_RESAMPLES)
    for precision in (np.float32, np.float64):
        amounts = rows["amount"].to_numpy(precision)
        dmlx.metrics.r2_score(amounts, amounts)


def _recommend() -> None:
    ratings = dmlx.datasets.make_ratings(100, 50, _ROWS)
    for model, target in product([dmlx.ItemBasedRecommender(), dmlx.ALSRecommender(max_iter=1)], ["rating", None]):
        model.fit(ratings, target).predict(ratings.to_pandas())
        model.similar_items()
        dmlx.evaluate(model, ratings, target, n_resamples=_RESAMPLES)


def _join_tables(amount: np.ndarray) -> None:
    """Reach the kernels for keys of one number, of text and of two columns, and for whole and fractional times."""
    numbers = np.arange(_ROWS)
    rows = dmlx.as_table({"id": numbers, "kind": (numbers % 5).astype(str), "amount": amount})
    for keys in (["id"], ["id", "kind"]):
        rows.join(rows, on=keys).to_arrow()
    for time in ("id", "amount"):
        rows.join_history(rows, on="kind", time=time, window=9, mean="avg(amount)", most="max(amount)").to_arrow()


def _handle_extremes(features: pd.DataFrame, amount: np.ndarray) -> None:
    """Reach the kernels for a huge target and for very many strata."""
    with dask.config.set({"dmlx.plan": "spread"}):
        dmlx.DecisionTreeRegressor(max_leaf_nodes=3).fit(features, np.append(amount[1:], 1e30))
    dmlx.train_test_split(pd.DataFrame({"stratum": np.arange(_ROWS_IN_SHARDS) // 4}), stratify="stratum")


def _boost_in_other_ways(features: pd.DataFrame, amount: np.ndarray) -> None:
    """Reach the kernels for two-byte bins, one tree of many classes, constraints, and histograms in transit."""
    model = dmlx.GradientBoostingClassifier(1, max_bins=_ROWS, multi_strategy="multi_output_tree")
    model.fit(features, np.digitize(amount, [-1, 1]))
    dmlx.GradientBoostingRegressor(1, monotonic_cst={"size": 1}).fit(features, amount)
    histograms = NodeHistograms(1, 1, Packing.narrow(1))
    histograms.sums.fill(0)
    pickle.loads(pickle.dumps(histograms)).expanded()


def _handle_large_tables() -> None:
    """Reach the kernels that merge histograms, that boost a level at a time, and that sort range by range."""
    rows = pd.DataFrame({"size": np.random.default_rng(0).random(_ROWS_IN_RANGES)})
    dmlx.bootstrap(rows, dmlx.stats.median("size"), n_resamples=2)
    dmlx.GradientBoostingRegressor(1, max_depth=2).fit(rows, np.arange(len(rows)))
    with dask.config.set({"dmlx.plan": "spread"}):
        dmlx.DecisionTreeRegressor(max_leaf_nodes=2).fit(rows[:_ROWS_IN_SHARDS], np.arange(_ROWS_IN_SHARDS))

"""What is timed for a case and a contender, and how its result is scored. A higher score is better."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from benchmarks.harness import Job
from benchmarks.sweep import tables
from benchmarks.sweep.cases import Case
from benchmarks.sweep.estimators import OURS, Model, models_of

SINGLE_ROWS = 50  # a job that predicts single rows makes this many calls
_TOP = 10  # rankings and recommendations are scored on their first entries
_SCORED_USERS = 2000
_BOOTSTRAP_BATCH_CELLS = 1_000_000  # SciPy is fastest when a batch of resamples stays in the processor's cache


class Entry:
    """One contender in one case: its model, and the data in the form that it takes."""

    def __init__(self, case: Case, name: str, folder: Path, threads: int) -> None:
        self.case = case
        self.name = name
        self.folder = folder
        self.threads = threads
        self.is_ours = name == OURS

    @cached_property
    def model(self) -> Model:
        return models_of(self.case, self.threads)[self.name]

    def loader(self, part: str) -> Callable[[], tuple[Any, Any, Any]]:
        """Return a function that gives (X, y, queries). It does the reading and converting that count as work."""
        path = self.folder / part
        if self.case.source != "parquet":
            features, *others = self._split(tables.read(path), partial(tables.in_memory, case=self.case))
            return lambda: (tables.converted(features, self.model.form), *others)
        if not self.is_ours:
            return lambda: self._split(tables.read(path), self._peer_features)
        import dmlx

        return lambda: (dmlx.read_parquet(path), "y", "query" if self.case.model == "lambdamart" else None)

    def _peer_features(self, rows: pa.Table) -> Any:
        return tables.converted(tables.features_of(rows, self.case.shape), self.model.form)

    @staticmethod
    def _split(rows: pa.Table, features: Callable[[pa.Table], Any]) -> tuple[Any, Any, Any]:
        queries = rows["query"].to_numpy() if "query" in rows.column_names else None
        return features(rows), rows["y"].to_numpy(), queries

    def column_loader(self, names: list[str]) -> Callable[[], Any]:
        """Return a function that gives some training columns as a DataFrame, or their path if dmlx reads them."""
        path = self.folder / "train"
        if self.case.source != "parquet":
            frame = tables.read(path, names).to_pandas()
            return lambda: frame
        return lambda: path if self.is_ours else tables.read(path, names).to_pandas(split_blocks=True)

    def fit(self, features: Any, target: Any, queries: Any = None) -> Any:
        if queries is None:
            return self.model.build().fit(features, target)
        groups = {"groups": queries} if self.is_ours else {"group": np.bincount(queries)}
        return self.model.build().fit(features, target, **groups)

    def held_out(self, column: str = "y") -> np.ndarray:
        return tables.read(self.folder / "test", [column])[column].to_numpy()

    def score(self, model: Any) -> float:
        if self.case.model == "kmeans":
            from sklearn.metrics import pairwise_distances_argmin_min

            features = tables.features_of(tables.read(self.folder / "test"), self.case.shape)
            distances = pairwise_distances_argmin_min(features, np.asarray(model.cluster_centers_, features.dtype))[1]
            return -np.log(np.mean(distances**2))
        return self.score_predictions(np.asarray(model.predict(self.loader("test")()[0])))

    def score_predictions(self, predictions: np.ndarray) -> float:
        """Return the accuracy, R² or NDCG on the test rows."""
        from sklearn import metrics

        truth = self.held_out()
        if query_rows := self.case.settings.get("query_rows"):
            n_whole = len(truth) // query_rows * query_rows
            gains = 2.0 ** truth[:n_whole] - 1
            by_query = (values.reshape(-1, query_rows) for values in (gains, predictions[:n_whole]))
            return metrics.ndcg_score(*by_query, k=_TOP)
        return np.mean(predictions == truth) if self.case.shape.classes else metrics.r2_score(truth, predictions)


def _fitting(entry: Entry) -> Job:
    load = entry.loader("train")
    return Job(lambda: entry.fit(*load()), entry.score)


def _neighbors(entry: Entry) -> Job:
    load = entry.loader("train")
    load_queries = entry.loader("test")
    return Job(lambda: np.asarray(entry.fit(*load()).predict(load_queries()[0])), entry.score_predictions)


def _transforming(entry: Entry) -> Job:
    load = entry.loader("train")
    is_lazy = entry.is_ours and entry.case.source == "parquet"

    def run() -> Any:
        transformer = entry.model.build()
        features = load()[0]
        if is_lazy:
            return transformer.fit_transform(features, "y").to_arrow().drop_columns("y")
        return transformer.fit_transform(features)

    return Job(run, lambda rows: np.abs(np.asarray(rows[:1000], np.float64)).mean())


def predictor(entry: Entry, model: Any) -> Callable[[Any], Any]:
    """Return the library's fastest call for a model's probabilities or, if it is a regressor, its values."""
    if entry.name == "LightGBM":
        return partial(model.booster_.predict, num_threads=entry.threads if entry.case.task == "batch" else 1)
    if entry.name.startswith("XGBoost"):
        return model.get_booster().inplace_predict
    if entry.name == "oneDAL" and entry.case.model == "boosting":
        from daal4py.mb import convert_model

        model = convert_model(model.get_booster())
    elif entry.case.task != "batch" and entry.case.model == "forest" and not entry.is_ours:
        model.set_params(n_jobs=1)  # starting threads takes longer than one row does
    return model.predict_proba if entry.case.shape.classes else model.predict


def _predicting(entry: Entry) -> Job:
    model = entry.fit(*entry.loader("train")())
    predict = predictor(entry, model)
    if entry.case.task == "batch":
        load = entry.loader("batch")
        return Job(lambda: np.asarray(predict(load()[0])), lambda _: entry.score(model))
    features = tables.in_memory(tables.read(entry.folder / "batch").slice(0, SINGLE_ROWS), entry.case)
    if entry.case.task == "dict-row":
        rows = features.to_dict("records")
        encode = _dict_encoder(entry)
    else:
        rows = [features[row : row + 1] for row in range(SINGLE_ROWS)]
        encode = partial(tables.converted, form=entry.model.form)
    return Job(lambda: [predict(encode(row)) for row in rows], lambda _: entry.score(model))


def _dict_encoder(entry: Entry) -> Callable[[dict[str, Any]], Any]:
    """Return what a service would put before its model. dmlx takes the dict, and the peers an array with codes."""
    shape = entry.case.shape
    codes = {name: code for code, name in enumerate(tables.level_names(shape))}
    n_numeric = shape.columns - shape.text_columns

    def encode(row: dict[str, Any]) -> np.ndarray:
        values = list(row.values())
        text = [codes[level] for level in values[n_numeric:]]
        if entry.model.form != "sparse":
            return np.array([values[:n_numeric] + text], shape.dtype)
        one_hot = np.zeros((len(text), shape.levels))
        one_hot[range(len(text)), text] = 1
        return np.concatenate([values[:n_numeric], one_hot.ravel()])[None]

    def as_frame(row: dict[str, Any]) -> pd.DataFrame:
        return pd.DataFrame([row])

    if entry.is_ours:
        return lambda row: row
    finds_text_by_name = shape.levels and entry.name == "scikit-learn" and entry.case.model == "boosting"
    return as_frame if finds_text_by_name else encode


def _grid(entry: Entry) -> dict[str, list[Any]]:
    count = entry.case.settings["candidates"]
    if entry.case.model == "forest":
        return {"min_samples_leaf": list(range(1, 2 * count, 2))}
    if entry.case.model == "boosting":
        return {"learning_rate": np.geomspace(0.03, 0.3, count).tolist()}
    return {"C": np.geomspace(0.001, 10, count).tolist()}


def _selecting(entry: Entry) -> Job:
    """dmlx's intervals are turned off, since the peers have none."""
    from sklearn import inspection, model_selection

    case = entry.case
    load = entry.loader("train")
    metric = "accuracy" if case.shape.classes else "r2"
    options: dict[str, Any] = {"scoring": metric}
    if entry.is_ours:
        import dmlx

        inspection = model_selection = dmlx
        options["n_resamples"] = 0
    if case.task == "importance":
        model = entry.fit(*load())
        options |= {"n_repeats": case.settings["n_repeats"], "random_state": 0}

        def permute() -> Any:
            features, target, _ = load()
            return inspection.permutation_importance(model, features, target, **options)

        return Job(permute, lambda _: entry.score(model))
    options["cv"] = case.settings["folds"]
    if case.task == "search":
        search = partial(model_selection.GridSearchCV, entry.model.build(), _grid(entry), **options)
        return Job(lambda: search().fit(*load()[:2]), entry.score)

    def cross_validate() -> list[Any]:
        result = model_selection.cross_validate(entry.model.build(), *load()[:2], return_estimator=True, **options)
        return result.estimators if entry.is_ours else result["estimator"]

    return Job(cross_validate, lambda models: np.mean([entry.score(model) for model in models[:3]]))


def _recommending(entry: Entry) -> Job:
    load = entry.column_loader(["user", "item"])

    def fit_peer() -> tuple[Any, sparse.csr_matrix]:
        """The ids are small integers already, so the peer is spared the coding of them."""
        from threadpoolctl import threadpool_limits

        events = load()
        amounts = np.ones(len(events), np.float32 if entry.case.model == "als" else np.float64)
        matrix = sparse.csr_matrix((amounts, (events["user"], events["item"])))
        with threadpool_limits(1, "blas"):  # as it asks
            model = entry.model.build()
            model.fit(matrix, show_progress=False)
        return model, matrix

    def precision(result: Any) -> float:
        users = np.unique(tables.read(entry.folder / "train", ["user"])["user"])[:_SCORED_USERS]
        if entry.is_ours:
            lists = result.recommend(users, _TOP).to_pandas()[["user", "item"]]
        else:
            model, matrix = result
            items = model.recommend(users, matrix[users], _TOP)[0]
            lists = pd.DataFrame({"user": users.repeat(_TOP), "item": items.ravel()})
        return len(lists.merge(tables.read(entry.folder / "test").to_pandas())) / (_TOP * len(users))

    return Job((lambda: entry.model.build().fit(load())) if entry.is_ours else fit_peer, precision)


def _metric(entry: Entry) -> Job:
    if entry.is_ours:
        from dmlx import metrics
    else:
        from sklearn import metrics

    task = entry.case.task
    names = ["y", "label" if task in ("f1_score", "accuracy_score") else "score"]
    metric = partial(getattr(metrics, task), **({"average": "macro"} if task == "f1_score" else {}))
    load = entry.column_loader(names)

    def run() -> float:
        data = load()
        return metric(*names, data=data) if isinstance(data, Path) else metric(*(data[n].to_numpy() for n in names))

    return Job(run, float)


def _bootstrap(entry: Entry) -> Job:
    """The figure to agree on is the middle of the interval."""
    task = entry.case.task
    names = ["y", "score"] if task == "auc" else ["score"]
    load = entry.column_loader(names)
    options = entry.case.settings | {"method": "percentile"}
    if entry.is_ours:
        import dmlx

        statistic = dmlx.stats.metric("roc_auc", *names) if task == "auc" else getattr(dmlx.stats, task)(*names)
        return Job(lambda: dmlx.bootstrap(load(), statistic, **options), _middle)
    from scipy import stats
    from sklearn.metrics import roc_auc_score

    statistic = roc_auc_score if task == "auc" else getattr(np, task)
    options |= {"paired": task == "auc", "batch": max(1, _BOOTSTRAP_BATCH_CELLS // entry.case.shape.rows), "rng": 0}
    return Job(lambda: stats.bootstrap(tuple(c.to_numpy() for _, c in load().items()), statistic, **options), _middle)


def _middle(result: Any) -> float:
    return np.mean(result.confidence_interval)


_JOBS = {
    "neighbors": _neighbors,
    "transform": _transforming,
    "predict": _predicting,
    "selection": _selecting,
    "recommend": _recommending,
    "metrics": _metric,
    "bootstrap": _bootstrap,
}


def python_job(entry: Entry) -> Job:
    return _JOBS.get(entry.case.family, _fitting)(entry)

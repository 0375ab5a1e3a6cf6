"""Recommenders on generated ratings taken as events, which is all that `implicit` fits: from Parquet to a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
from scipy import sparse
from threadpoolctl import threadpool_limits

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split

FACTORS, ROUNDS, PENALTY, ALPHA, NEIGHBOURS = 64, 15, 60.0, 3.0, 100
_SCORED_USERS = 2000


def generated(n_ratings: int) -> Split:
    """50 training ratings a user and 250 an item, and a tenth as many held out."""

    @cache
    def rows() -> Any:
        return dmlx.datasets.make_ratings(n_ratings // 50, n_ratings // 250, n_ratings * 11 // 10).to_arrow()

    size, name = n_ratings // 10, f"ratings-{n_ratings}"
    train = workloads.cached(name, lambda: (rows().slice(start, size) for start in range(0, n_ratings, size)))
    return Split(train, workloads.cached(f"{name}-test", lambda: [rows().slice(n_ratings)]))


def precision(data: Split, lists: dict[int, Any]) -> float:
    """At 10, over the users that have lists."""
    held_out = pq.read_table(data.test, filters=[("user", "<", _SCORED_USERS)]).to_pandas()
    hits = [np.isin(lists[user], items).mean() for user, items in held_out.groupby("user")["item"] if user in lists]
    return float(np.mean(hits))


def worker_peak() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024) / 1e9


@contextmanager
def dmlx_fit(kind: str, data: Split, scores_memory: bool = False) -> Iterator[Job]:
    als = dmlx.ALSRecommender(FACTORS, max_iter=ROUNDS, regularization=PENALTY, alpha=ALPHA)
    model = als if kind == "als" else dmlx.ItemBasedRecommender(NEIGHBOURS, shrinkage=0)

    def score(fitted: Any) -> float:
        if scores_memory:
            return max(client.run(worker_peak).values())
        lists = fitted.recommend(fitted.user_ids_[fitted.user_ids_ < _SCORED_USERS]).to_pandas()
        return precision(data, {user: items.to_numpy() for user, items in lists.groupby("user")["item"]})

    with warm_cluster(lambda: model.fit(data.test)) as client:
        yield Job(lambda: model.fit(data.train), score)


@contextmanager
def implicit_fit(kind: str, data: Split) -> Iterator[Job]:
    from implicit.cpu.als import AlternatingLeastSquares
    from implicit.nearest_neighbours import CosineRecommender

    def fit(path: Path) -> tuple[Any, Any]:
        """The ids are small integers already, so the peer is spared the coding of them."""
        users, items = (column.to_numpy() for column in pq.read_table(path, columns=["user", "item"]).columns)
        matrix = sparse.csr_matrix((np.ones(len(users), np.float32 if kind == "als" else np.float64), (users, items)))
        if kind == "als":
            # Its confidence is alpha × amount, where ours is 1 + alpha × amount.
            options = {"iterations": ROUNDS, "num_threads": CORES, "random_state": 0}
            model = AlternatingLeastSquares(FACTORS, PENALTY, 1 + ALPHA, **options)
        else:
            model = CosineRecommender(NEIGHBOURS + 1, num_threads=CORES)  # it counts an item as its own neighbour
        model.fit(matrix, show_progress=False)
        return model, matrix

    def score(result: tuple[Any, Any]) -> float:
        model, matrix = result
        users = np.flatnonzero(np.diff(matrix.indptr)[:_SCORED_USERS])
        return precision(data, dict(zip(users, model.recommend(users, matrix[users])[0], strict=True)))

    with threadpool_limits(1, "blas"):  # as it asks
        fit(data.test)
        yield Job(lambda: fit(data.train), score)


def fitting(kind: str, title: str, data: Split) -> Benchmark:
    contenders = {"dmlx": partial(dmlx_fit, kind, data), "implicit": partial(implicit_fit, kind, data)}
    return Benchmark(
        title, "Precision@10", contenders, [faster_than("implicit", 1 / 1.5), as_good_as("implicit", 0.002)]
    )


def memory(data: Split) -> Benchmark:
    contenders = {f"dmlx {kind}": partial(dmlx_fit, kind, data, True) for kind in ("als", "item-based")}
    largest = Target("GB in the largest worker", lambda found: max(result.score for result in found.values()), most=2)
    return Benchmark("memory on 5M generated ratings", "Worker's peak GB", contenders, [largest])


BENCHMARKS = {
    "recommend-als": lambda: fitting(
        "als", f"{FACTORS} factors, {ROUNDS} rounds on 5M generated ratings", generated(5_000_000)
    ),
    "recommend-item-based": lambda: fitting(
        "item-based", f"{NEIGHBOURS} neighbours by cosine on 5M generated ratings", generated(5_000_000)
    ),
    "recommend-memory": lambda: memory(generated(5_000_000)),
}

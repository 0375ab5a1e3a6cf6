"""Joins, aggregates and histories of orders and customers: against Dask DataFrame, on 1 GB, and through a kill."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Contender, Job, Result, Target, faster_than, warm_cluster
from dmlx import engine

N_ORDERS = 20_000_000
ORDERS_PER_CUSTOMER = 10
SMALL = "1GB"
_FILE_ROWS = 1_000_000
_WARM_UP_ORDERS = 400_000
_HOT_SHARE = 0.5  # of the orders, which belong to one customer in the skewed table

Folders = tuple[Path, Path]


def tables(n_orders: int, hot_share: float = 0) -> Folders:
    """Orders in random order, and customers with scattered 64-bit ids. One order in a hundred has no customer."""
    n_customers = n_orders // ORDERS_PER_CUSTOMER

    def ids(numbers: np.ndarray) -> np.ndarray:
        return numbers * 2_654_435_761 % 1_000_000_000_039

    def orders() -> Iterator[pa.Table]:
        for start in range(0, n_orders, _FILE_ROWS):
            random = np.random.default_rng(start)
            n_rows = min(_FILE_ROWS, n_orders - start)
            numbers = random.integers(int(1.01 * n_customers), size=n_rows) * (random.random(n_rows) >= hot_share)
            times = pa.array(random.integers(365 * 86_400 * 10**6, size=n_rows), pa.timestamp("us"))
            yield pa.table({"customer": ids(numbers), "time": times, "price": random.lognormal(3, 1, n_rows).round(2)})

    def customers() -> Iterator[pa.Table]:
        for start in range(0, n_customers, _FILE_ROWS):
            random = np.random.default_rng(start + 1)
            numbers = np.arange(start, min(n_customers, start + _FILE_ROWS))
            regions = random.integers(1000, size=len(numbers))
            yield pa.table({"customer": ids(numbers), "region": regions, "discount": random.random(len(numbers)) / 5})

    return (
        workloads.cached(f"orders-{n_orders}-{hot_share}", orders),
        workloads.cached(f"customers-{n_customers}", customers),
    )


def with_dmlx(by: str, folders: Folders, how: str = "left") -> pd.DataFrame:
    orders, customers = map(dmlx.read_parquet, folders)
    joined = orders.join(customers, on="customer", how=how)
    return joined.aggregate(by=by, orders="count(*)", spend="sum(price * (1 - discount))").to_pandas()


def with_dask(by: str, folders: Folders, how: str = "left") -> pd.DataFrame:
    orders, customers = map(dd.read_parquet, folders)
    joined = orders.merge(customers, on="customer", how=how)
    groups = joined.assign(paid=joined["price"] * (1 - joined["discount"])).groupby(by)["paid"]
    return groups.agg(["count", "sum"]).compute().rename(columns={"count": "orders", "sum": "spend"})


def with_history(folders: Folders) -> pd.DataFrame:
    orders, customers = map(dmlx.read_parquet, folders)
    rows = orders.join_history(orders, on="customer", time="time", window="90 days", n="count(*)", past="sum(price)")
    return rows.join(customers, on="customer").aggregate(by="region", orders="sum(n)", spend="sum(past)").to_pandas()


def _total_spend(result: pd.DataFrame) -> float:
    return result["spend"].sum()


def _digest(result: pd.DataFrame) -> float:
    """The first 48 bits of a hash of all the values in order, which a float holds exactly."""
    return int(hashlib.sha256(pd.util.hash_pandas_object(result).to_numpy()).hexdigest()[:12], 16)


@contextmanager
def job(
    compute: Callable[[Folders], pd.DataFrame],
    folders: Folders,
    score: Callable[[pd.DataFrame], float],
    memory_limit: str = "auto",
    kills: bool = False,
) -> Iterator[Job]:
    """The score is NaN if a worker was lost without a kill, or if none was lost with one."""
    with warm_cluster(partial(compute, tables(_WARM_UP_ORDERS)), memory_limit=memory_limit) as client:
        before = set(client.nthreads())
        is_killed = threading.Event()

        def kill_halfway(event: Any) -> None:
            is_halfway = getattr(event, "stage", "") == "aggregate-count"  # the shuffles are under way
            if kills and is_halfway and not is_killed.is_set():
                is_killed.set()
                worker = psutil.Process(next(iter(client.cluster.workers.values())).pid)
                threading.Timer(0.3, worker.kill).start()

        def run() -> pd.DataFrame:
            with engine.listening(kill_halfway):
                return compute(folders)

        yield Job(run, lambda result: score(result) if bool(before - set(client.nthreads())) == kills else np.nan)


def _score_range(found: dict[str, Result]) -> float:
    scores = [result.score for result in found.values()]
    return np.ptp(scores) / np.max(scores)


def against_dask(by: str, n_orders: int = N_ORDERS) -> Benchmark:
    folders = tables(n_orders)
    tables(_WARM_UP_ORDERS)
    contenders: dict[str, Contender] = {}
    targets = [Target("relative difference of the totals", _score_range, most=1e-9)]
    for how in ("left", "inner"):
        contenders[f"dmlx, {how}"] = partial(job, partial(with_dmlx, by, how=how), folders, _total_spend)
        contenders[f"Dask DataFrame, {how}"] = partial(job, partial(with_dask, by, how=how), folders, _total_spend)
        targets.append(faster_than(f"Dask DataFrame, {how}", 2, f"dmlx, {how}"))
    title = f"join {n_orders:,} orders with {n_orders // ORDERS_PER_CUSTOMER:,} customers and aggregate by {by}"
    return Benchmark(f"{title}, on two workers", "Total spend", contenders, targets)


def under_strain(compute: Callable[[Folders], pd.DataFrame], title: str, hot_share: float = 0) -> Benchmark:
    folders = tables(N_ORDERS, hot_share)
    tables(_WARM_UP_ORDERS)
    contenders = {
        "ample memory": partial(job, compute, folders, _digest),
        f"workers of {SMALL}": partial(job, compute, folders, _digest, SMALL),
    }
    if not hot_share:
        contenders["a killed worker"] = partial(job, compute, folders, _digest, SMALL, kills=True)
    targets = [Target("difference of the results' hashes, with no other worker lost", _score_range, most=0)]
    return Benchmark(f"{title}, for {N_ORDERS:,} orders on two workers", "Hash", contenders, targets)


BENCHMARKS = {
    "relational-few-groups": partial(against_dask, "region"),
    "relational-many-groups": partial(against_dask, "customer"),
    "relational-faults": partial(
        under_strain, partial(with_dmlx, "customer", how="inner"), "join and aggregate by customer"
    ),
    "relational-hot-key": partial(under_strain, with_history, "histories, half of them one customer's", _HOT_SHARE),
}

"""The data layer: planning many files, reading one huge row group, and wide tables and long texts on small workers."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Result, Target, warm_cluster
from dmlx import engine
from dmlx.data.dataset import Inputs, load_dataset
from dmlx.data.plan import Block
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.pipeline.advice.survey import survey

SMALL_WORKER_BYTES = 2 * 10**9


def dmlx_rows(folder: Path) -> int:
    return len(dmlx.read_parquet(folder))


def pyarrow_rows(folder: Path) -> int:
    """It reads every footer too, but takes the first file's schema."""
    return pyarrow.dataset.dataset(folder).count_rows()


@contextmanager
def planning(count_rows: Callable[[Path], int], folder: Path) -> Iterator[Job]:
    count_rows(folder / "part-0.parquet")
    yield Job(partial(count_rows, folder), float)


def many_files(n_files: int = 10_000) -> Benchmark:
    folder = workloads.cached(f"files-{n_files}", lambda: (workloads.dense_rows(20, seed) for seed in range(n_files)))
    contenders = {"dmlx": partial(planning, dmlx_rows, folder), "pyarrow": partial(planning, pyarrow_rows, folder)}
    seconds = Target("seconds", lambda found: found["dmlx"].seconds, most=10)
    return Benchmark(f"plan {n_files:,} files of 29 columns", "Rows", contenders, [seconds])


@contextmanager
def describing(path: Path, small: Path) -> Iterator[Job]:
    with warm_cluster(lambda: dmlx.read_parquet(small).describe()):
        yield Job(lambda: dmlx.read_parquet(path).describe(), lambda found: found.loc["y", "mean"])


def one_row_group(n_rows: int = 10_000_000) -> Benchmark:
    data, path = workloads.dense(n_rows), workloads.ROOT / f"one-group-{n_rows}.parquet"
    if not path.exists():
        rows = pa.concat_tables(map(pq.read_table, data.train.glob("*.parquet")))
        pq.write_table(rows, unfinished := path.with_suffix(".unfinished"), row_group_size=n_rows)
        unfinished.rename(path)
    layouts = {"one row group": path, "small files": data.train}
    contenders = {name: partial(describing, source, data.test) for name, source in layouts.items()}
    share = Target("time against small files", lambda r: r["one row group"].seconds / r["small files"].seconds, most=2)
    return Benchmark(f"describe {n_rows:,} dense rows", "Mean label", contenders, [share])


@contextmanager
def on_a_small_worker(run: Callable[[Path], float], folder: Path) -> Iterator[Job]:
    with warm_cluster(lambda: dmlx.read_parquet(folder).head(0), 1, str(SMALL_WORKER_BYTES)):
        yield Job(partial(run, folder), float)


def small_worker_benchmark(title: str, folder: Path, runs: dict[str, Callable[[Path], float]]) -> Benchmark:
    """The worker's peak is taken as that of all processes less the driver's, so it counts the nanny's helpers too."""

    def worker_gigabytes(name: str, results: dict[str, Result]) -> float:
        return (results[name].peak_bytes - results[name].own_bytes) / 1e9

    contenders = {name: partial(on_a_small_worker, run, folder) for name, run in runs.items()}
    targets = [Target(f"GB of the worker in {name}", partial(worker_gigabytes, name), most=1.6) for name in runs]
    return Benchmark(f"{title}, on one worker of 2 GB", "Count", contenders, targets)


def tree_leaves(folder: Path) -> int:
    return dmlx.DecisionTreeClassifier(max_depth=2).fit(folder, "y").get_n_leaves()


def surveyed_rows(folder: Path) -> int:
    """The passes of ``dmlx init``."""
    table = dmlx.read_parquet(folder)
    return survey(table, table.drop("y").columns).n_rows


def scored_rows(folder: Path) -> int:
    model = dmlx.LinearRegression().fit(dmlx.read_parquet(folder).drop("body"), "y")
    with tempfile.TemporaryDirectory() as output:
        dmlx.predict(model, folder, keep="body").to_parquet(output)
        return len(dmlx.read_parquet(output))


def wide_table(n_rows: int = 10_000, n_columns: int = 10_000) -> Benchmark:
    def rows() -> list[pa.Table]:
        columns = np.random.default_rng(0).standard_normal((n_columns, n_rows), np.float32)
        return [pa.table({f"x{number}": column for number, column in enumerate(columns)} | {"y": columns[0] > 0})]

    folder = workloads.cached(f"wide-{n_rows}-{n_columns}", rows)
    runs = {"a fit": tree_leaves, "the survey": surveyed_rows}
    return small_worker_benchmark(f"{n_rows:,} rows of {n_columns:,} columns", folder, runs)


def long_texts(n_files: int = 14, rows_per_file: int = 10_000) -> Benchmark:
    def rows(seed: int) -> pa.Table:
        x, y = np.random.default_rng(seed).random((2, rows_per_file))
        bodies = [f"{seed}-{row} " + "lorem ipsum " * 1000 for row in range(rows_per_file)]
        return pa.table({"x": x, "y": y, "body": bodies})

    folder = workloads.cached(f"texts-{n_files}-{rows_per_file}", lambda: map(rows, range(n_files)))
    runs = {"prediction": scored_rows, "the survey": surveyed_rows}
    return small_worker_benchmark(f"{n_files * rows_per_file:,} texts of 12 kB", folder, runs)


def dmlx_bins(X: np.ndarray, y: np.ndarray) -> int:
    data = load_dataset(Inputs.of(X, y), "classes", bins=255)
    binned = data.blocks().map(count_binned, fit_binner(data.features, 255))
    return engine.compute_one(binned.reduce("bin-count", engine.add))


def count_binned(block: Block, binner: Binner) -> int:
    return len(binner(block.rows))


def lightgbm_bins(X: np.ndarray, y: np.ndarray) -> int:
    """It takes its edges from a sample of 200,000 rows, and dmlx from all."""
    import lightgbm

    return lightgbm.Dataset(X, y, params={"verbose": -1}).construct().num_data()


@contextmanager
def binning(bin_rows: Callable[[np.ndarray, np.ndarray], int], n_rows: int, n_columns: int) -> Iterator[Job]:
    X = np.random.default_rng(0).standard_normal((n_rows, n_columns), np.float32)
    y = X[:, 0] > 0
    bin_rows(X[:100_000, :20].copy(), y[:100_000])
    yield Job(partial(bin_rows, X, y), float)


def profile_and_bin(n_rows: int = 1_000_000, n_columns: int = 28) -> Benchmark:
    ways = {"dmlx": dmlx_bins, "LightGBM": lightgbm_bins}
    contenders = {name: partial(binning, bin_rows, n_rows, n_columns) for name, bin_rows in ways.items()}
    speed = Target("speed against LightGBM", lambda found: found["LightGBM"].seconds / found["dmlx"].seconds, least=2)
    return Benchmark(f"profile and bin {n_rows:,} rows of {n_columns:,} columns", "Rows", contenders, [speed])


BENCHMARKS = {
    "bin-long-array": profile_and_bin,
    "bin-wide-array": partial(profile_and_bin, 10_000, 3000),
    "plan-many-files": many_files,
    "read-one-row-group": one_row_group,
    "read-wide-table": wide_table,
    "read-long-texts": long_texts,
}

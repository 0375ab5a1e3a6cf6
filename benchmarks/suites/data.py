"""The data layer: planning many files, and reading a file that is one huge row group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Target, warm_cluster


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


BENCHMARKS = {"plan-many-files": many_files, "read-one-row-group": one_row_group}

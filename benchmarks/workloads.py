"""The benchmarks' data, written once as Parquet below ``benchmarks/data`` (or ``DMLX_BENCHMARK_DATA``)."""

import gzip
import io
import os
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(os.environ.get("DMLX_BENCHMARK_DATA", Path(__file__).with_name("data")))
FASHION = Path("/usr/share/datasets/fashion-mnist")
ROWS_A_FILE = 125_000
_TEST_SEED = 1_000_000


class UnavailableError(Exception):
    """A benchmark's data or peer is not on this machine."""


class Split(NamedTuple):
    """Two folders whose target is the column ``y``."""

    train: Path
    test: Path


def cached(name: str, make_files: Callable[[], Iterable[pa.Table]]) -> Path:
    folder, unfinished = ROOT / name, ROOT / f"{name}.unfinished"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        for number, rows in enumerate(make_files()):
            pq.write_table(rows, unfinished / f"part-{number}.parquet")
        unfinished.rename(folder)
    return folder


def source_at(commit: str) -> Path:
    """Return a folder that holds the package dmlx as it was at `commit`."""
    folder = (ROOT / f"source-{commit}").resolve()
    if not folder.exists():
        archive = subprocess.run(["git", "archive", commit, "dmlx"], cwd=Path(__file__).parents[1], capture_output=True)
        if archive.returncode:
            raise UnavailableError(f"git cannot export commit {commit}: {archive.stderr.decode().strip()}")
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(unfinished, filter="data")
        unfinished.rename(folder)
    return folder


def dense_rows(n_rows: int, seed: int) -> pa.Table:
    """20 normal, 4 log-normal and 4 rounded float32 features, and a noisy label that is not linear in them."""
    random = np.random.default_rng(seed)
    normal = random.standard_normal((n_rows, 28), dtype=np.float32).T
    x = [*normal[:20], *np.exp(normal[20:24]), *np.round(normal[24:])]
    curved = x[0] * x[1] + np.sin(2 * x[2]) - 0.6 * np.abs(x[4]) + 0.5 * (x[24] > 0)
    straight = 0.3 + 0.8 * x[3] + 0.25 * normal[5:12].sum(axis=0) + 0.4 * normal[20]
    chance = 1 / (1 + np.exp(-1.5 * (curved + straight)))
    label = (random.random(n_rows) < chance).astype(np.int8)
    return pa.table([*x, label], [*(f"x{number}" for number in range(28)), "y"])


def dense(n_rows: int) -> Split:
    sizes = [min(ROWS_A_FILE, n_rows - start) for start in range(0, n_rows, ROWS_A_FILE)]
    train = cached(f"dense-{n_rows}", lambda: map(dense_rows, sizes, range(len(sizes))))
    return Split(train, cached("dense-test", lambda: (dense_rows(ROWS_A_FILE, _TEST_SEED + n) for n in range(4))))


def reference(name: str) -> Path:
    if not (folder := os.environ.get("DMLX_REFERENCE_DATA")):
        raise UnavailableError("DMLX_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder, name)


def covertype() -> Split:
    """Every fifth row is a test row."""
    rows = pq.read_table(reference("covertype")).rename_columns({"Cover_Type": "y"})
    is_test = np.arange(len(rows)) % 5 == 0
    train = cached("covertype-train", lambda: [rows.filter(~is_test)])
    return Split(train, cached("covertype-test", lambda: [rows.filter(is_test)]))


def fashion_mnist() -> Split:
    if not FASHION.is_dir():
        raise UnavailableError("Debian's dataset-fashion-mnist is not installed")

    def read(name: str, header_bytes: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes()), np.uint8)[header_bytes:]

    def table(part: str) -> pa.Table:
        pixels = read(f"{part}-images-idx3", 16).reshape(-1, 784).T
        return pa.table([*pixels, read(f"{part}-labels-idx1", 8)], [*(f"p{n}" for n in range(784)), "y"])

    return Split(cached("fashion-train", lambda: [table("train")]), cached("fashion-test", lambda: [table("t10k")]))


def as_arrays(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """(float32 features, target), the way a peer gets them: with no copy kept beside them."""
    files = sorted(folder.glob("*.parquet"), key=lambda path: int(path.stem.split("-")[1]))
    names = [name for name in pq.read_schema(files[0]).names if name != "y"]
    features, start = np.empty((sum(pq.read_metadata(f).num_rows for f in files), len(names)), np.float32), 0
    for file in files:
        rows = pq.read_table(file, columns=names)
        features[start : start + len(rows)], start = np.array(rows.columns, np.float32).T, start + len(rows)
    return features, pq.read_table(files, columns=["y"])["y"].to_numpy()

"""Tables and small tools that many tests use."""

import uuid

import dask
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn
from packaging.version import Version

import dmlx
from dmlx import engine
from dmlx.pipeline.checkpoints import Checkpoints

needs_new_scikit_learn = pytest.mark.skipif(
    Version(sklearn.__version__) < Version("1.9"), reason="the expected behaviour is that of scikit-learn 1.9"
)


def mixed_table(n_rows, seed=0):
    """Features of every kind, with gaps; the targets `label` (text), `flag` and `amount`; and a `group` id."""
    rng = np.random.default_rng(seed)
    size, age = rng.standard_normal(n_rows), rng.integers(18, 90, n_rows)
    colour, is_member = rng.integers(0, 5, n_rows), rng.random(n_rows) < 0.3
    signal = size + 0.03 * (age - 54) + 1.5 * (colour % 2) + is_member - 0.9
    noisy = signal + 0.5 * rng.standard_normal(n_rows)
    columns = {
        "size": pa.array(size, mask=rng.random(n_rows) < 0.05),
        "age": age,
        "colour": pa.array(np.array(["red", "green", "blue", "grün", ""])[colour], mask=rng.random(n_rows) < 0.05),
        "member": is_member,
        "day": (np.datetime64("2020-01-01") + rng.integers(0, 1000, n_rows)).astype("datetime64[D]"),
        "label": np.array(["low", "mid", "high"])[np.digitize(noisy, [-0.7, 0.7])],
        "flag": noisy > 0,
        "amount": 100 + 10 * noisy,
        "group": rng.integers(0, max(2, n_rows // 20), n_rows),
    }
    return pa.table(columns)


FEATURES = ["size", "age", "colour", "member", "day"]


def write_parts(rows, folder, n_files, seed=0):
    """Write `rows` as files of uneven sizes and row groups. From seven files on, some are empty."""
    rng = np.random.default_rng(seed)
    ends = np.sort(rng.integers(0, len(rows) + 1, n_files - 1))
    ends[3::5] = ends[2::5][: len(ends[3::5])]
    folder.mkdir(parents=True)
    for part, (start, stop) in enumerate(zip([0, *ends], [*ends, len(rows)], strict=True)):
        row_group_size = int(rng.integers(1000, 100_000))
        pq.write_table(rows.slice(start, stop - start), folder / f"part.{part}.parquet", row_group_size=row_group_size)
    return folder


def model_bytes(model):
    path = f"memory://models/{uuid.uuid4().hex}.dmlx"
    dmlx.save(model, path)
    filesystem, name = fsspec.url_to_fs(path)
    content = filesystem.cat_file(name)
    filesystem.rm_file(name)
    return content


class _Killed(BaseException):
    pass


def interrupted(fit, after, again=None):
    """Stop `fit()` after so many checkpoint entries. Gives what `again()`, or else `fit()`, makes of them."""
    filesystem, root = fsspec.url_to_fs(f"memory://checkpoints/{uuid.uuid4().hex}")
    found = []

    class Dying(Checkpoints):
        written = 0

        def write(self, *args):
            is_kept = self.written < after and super().write(*args)
            self.written += is_kept
            if self.written >= after:
                raise _Killed
            return is_kept

    class Watched(Checkpoints):
        def read(self, place):
            found.extend(entries := super().read(place))
            return entries

    with dask.config.set({"dmlx.checkpoint-interval": 0}):
        with pytest.raises(_Killed), engine.checkpointing(Dying(filesystem, root, lambda: None)):
            fit()
        with engine.checkpointing(Watched(filesystem, root, lambda: None)):
            result = (again or fit)()
    assert found, "the second run read nothing that the first wrote"
    filesystem.rm(root, recursive=True)
    return result


def every_fifth(frame):
    """(train, test), where rows 0, 5, 10, ... are the test set."""
    is_test = np.arange(len(frame)) % 5 == 0
    return frame[~is_test], frame[is_test]

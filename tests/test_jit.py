"""A kernel's cache only saves time: whatever is wrong with it, the kernel still runs."""

import errno

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from dmlx import jit


def double(value):
    return 2 * value


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DMLX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_cache_folder", jit._cache_folder.__wrapped__)
    monkeypatch.setattr(jit, "cache_failures", {})


def fail_as_a_full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(IndexDataCacheFile, "_save_index"), (IndexDataCacheFile, "_save_data"), (jit, "FileLock")],
)
def test_a_full_folder(tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, fail_as_a_full_disk)
    kernel = jit.kernel()(double)
    assert (kernel(2), kernel(0.25)) == (4, 0.5)
    assert "No space left" in jit.cache_failures[tmp_path]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_file_that_was_cut_short_is_made_again(tmp_path, monkeypatch, pattern):
    jit.kernel()(double)(1)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(file.read_bytes()[:40])
    compiled = []
    monkeypatch.setattr(jit, "compile_listeners", [compiled.append])
    assert [jit.kernel()(double)(3) for _ in range(3)] == [6, 6, 6]
    assert compiled == ["double", "double"]


def test_a_helper_gives_the_same_bits_whichever_caller_is_compiled_first():
    @jit.helper
    def total(values):
        result = 0.0
        for position in range(len(values)):
            result += values[position]
        return result

    values = np.random.default_rng(0).standard_normal(10_000)
    numba.njit(fastmath=True)(lambda values: total(values))(values)
    assert numba.njit(lambda values: total(values))(values) == np.cumsum(values)[-1]

"""A kernel's cache only saves time: whatever is wrong with it, the kernel still runs."""

import errno
import sys
from collections import namedtuple
from enum import Enum
from importlib import import_module
from types import ModuleType

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from dmlx import jit


@pytest.fixture
def double(tmp_path, monkeypatch):
    """A function in a new file, so that no cache folder has been chosen for it yet."""
    (tmp_path / "doubling.py").write_text("def double(value):\n    return 2 * value\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("doubling").double
    del sys.modules["doubling"]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DMLX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "cache_failures", {})


def fail_as_a_full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(IndexDataCacheFile, "_save_index"), (IndexDataCacheFile, "_save_data"), (jit, "FileLock")],
)
def test_a_full_folder(tmp_path, monkeypatch, double, owner, name):
    monkeypatch.setattr(owner, name, fail_as_a_full_disk)
    kernel = jit.kernel()(double)
    assert (kernel(2), kernel(0.25)) == (4, 0.5)
    assert "No space left" in jit.cache_failures[tmp_path]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_file_that_was_cut_short_is_made_again(tmp_path, monkeypatch, double, pattern):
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


SCALING = """
from dmlx import jit

FACTOR = 2
UNUSED = 7

@jit.helper
def scaled(value):
    return FACTOR * value

@jit.kernel()
def compute(value):
    return scaled(value) + 1
"""


@pytest.mark.parametrize(
    ("old", "new", "result", "n_compiled"),
    [
        ("FACTOR = 2", "FACTOR = 3", 31, 2),
        ("FACTOR * value", "FACTOR + value", 13, 2),
        ("@jit.helper", "@jit.reordering_helper", 21, 2),
        ("UNUSED = 7", "\n\nUNUSED = 8", 21, 1),
    ],
)
def test_only_a_change_that_a_kernel_reaches_compiles_it_again(tmp_path, monkeypatch, old, new, result, n_compiled):
    compiled = []
    monkeypatch.setattr(jit, "compile_listeners", [compiled.append])
    results = []
    for source in (SCALING, SCALING.replace(old, new)):
        module = ModuleType("scaling")
        monkeypatch.setitem(sys.modules, "scaling", module)
        exec(compile(source, tmp_path / "scaling.py", "exec"), vars(module))
        results.append(module.compute(10))
    assert results == [21, result]
    assert len(compiled) == n_compiled


def test_a_helper_is_compiled_once_for_all_constants_and_gets_no_machine_code_of_its_own():
    @jit.helper
    def larger(value, other):
        return max(value, other)

    @jit.helper
    def item(pair, position):
        return pair[position]  # the types differ, so this needs the constant

    @jit.kernel()
    def compute(value):
        return larger(value, 1) + larger(value, 5) + item((value, 0.5), 1)

    assert compute(3) == 8.5
    (compiled,) = larger.overloads.values()
    assert compiled.library.get_pointer_to_function(compiled.fndesc.mangled_name) == 0
    # A user's own function is compiled as usual, and can call what was compiled for a kernel.
    assert numba.njit(lambda value, other: larger(value, other) + max(value, other))(3, 4) == 8


DIFFERENCE = """
from typing import NamedTuple
from dmlx import jit

class Pair(NamedTuple):
    {first}: int
    {second}: int

@jit.kernel()
def difference(pairs):
    return pairs[0].high - pairs[0].low
"""


def test_a_named_tuple_may_reorder_its_fields(tmp_path, monkeypatch):
    for first, second in [("low", "high"), ("high", "low")]:
        module = ModuleType("pairs")
        monkeypatch.setitem(sys.modules, "pairs", module)
        exec(compile(DIFFERENCE.format(first=first, second=second), tmp_path / "pairs.py", "exec"), vars(module))
        assert module.difference((module.Pair(low=1, high=5),)) == 4
    assert not jit.cache_failures


@pytest.mark.parametrize(
    ("constant", "expression", "old", "new"),
    [
        ("{}", "settings.VALUE", "2", "3"),
        ("{}", "settings.VALUE", "0.1", "np.float32(0.1)"),
        ("namedtuple('Pair', {})(1, 2)", "VALUE.low", "'low high'", "'high low'"),
        ("Enum('Kind', dict(first={}))", "VALUE.first.value", "1", "2"),
    ],
)
def test_a_users_kernel_sees_a_changed_constant(tmp_path, monkeypatch, constant, expression, old, new):
    for text in (old, new):
        value = eval(constant.format(text), {"np": np, "namedtuple": namedtuple, "Enum": Enum})
        module = ModuleType("reading")
        module.settings = ModuleType("settings")
        module.settings.VALUE = value
        if expression.startswith("VALUE"):
            module.VALUE = value
        monkeypatch.setitem(sys.modules, "reading", module)
        exec(compile(f"def read():\n    return {expression}", tmp_path / "reading.py", "exec"), vars(module))
        assert float(jit.kernel()(module.read)()) == float(module.read())


def test_code_from_other_settings_of_numba_is_not_used(monkeypatch, double):
    compiled = []
    monkeypatch.setattr(jit, "compile_listeners", [compiled.append])
    jit.kernel()(double)(1)
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "0")
    jit.kernel()(double)(1)
    assert compiled == ["double", "double"]


@jit.kernel()
def _first_of_second_row(pair):
    return pair[0][1, 0] + pair[1]


def test_a_kernel_is_compiled_once_for_every_layout_and_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("DMLX_CACHE_DIR", str(tmp_path))
    matrix = np.arange(12.0).reshape(3, 4)
    layouts = [matrix, jit.read_only(matrix), np.asfortranarray(matrix), matrix[::2], matrix.T]
    compiled = []
    with jit.notifying(compiled.append):
        for values in layouts * 2:
            assert _first_of_second_row((values, 1)) == values[1, 0] + 1
    assert len(compiled) == 1

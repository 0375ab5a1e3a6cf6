import os
import subprocess
import sys

import numpy as np
import pytest

import dmlx
from dmlx import jit


def python(script, **environment):
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_every_public_name_resolves():
    assert all(getattr(dmlx, name).__name__.endswith(name) for name in dmlx.__all__)


def test_importing_and_help_load_nothing_heavy():
    script = "import sys, dmlx.cli.main; print(sorted({'numpy', 'dask', 'sklearn', 'numba'} & set(sys.modules)))"
    assert python(script) == "[]"


KERNEL = """
from dmlx import jit
from dmlx.sampling.streams import uniforms
jit.compile_listeners.append(print)
assert 0 < uniforms(1, 0, 1)[0] < 1
"""


def test_a_kernel_is_compiled_once_and_then_loaded_without_the_rest_of_the_compiler(tmp_path):
    script = f"{KERNEL}import sys; print('numba.np.linalg' in sys.modules)"
    assert [python(script, DMLX_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["_fill_uniforms\nTrue", "False"]


def test_kernels_work_without_a_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    assert python(KERNEL, DMLX_CACHE_DIR=str(tmp_path / "file" / "cache")) == "_fill_uniforms"


def test_layout_and_flags_make_no_new_signature(monkeypatch):
    from dmlx.data.sketch import to_keys

    values, compiled = np.arange(8.0), []
    expected = to_keys(values[::2].copy())
    monkeypatch.setattr(jit, "compile_listeners", [compiled.append])
    values.flags.writeable = False
    assert to_keys(values[::2]).tolist() == expected.tolist()
    assert compiled == []


@pytest.mark.slow
def test_a_fit_without_a_cluster_imports_nothing_for_one_nor_for_charts():
    fit = "import sys, dmlx; dmlx.LinearRegression().fit([[0], [1], [2]], [0, 1, 3]).predict([[1]])"
    assert python(f"{fit}; print(sorted({{'distributed', 'matplotlib'}} & set(sys.modules)))") == "[]"

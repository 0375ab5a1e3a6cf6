import re
import subprocess
import sys
from pathlib import Path

import pytest

import dmlx

# A kernel's source is passed to Numba when it is first called, whether or not the cache has it.
SCRIPT = """
import numba
from dmlx.cli.main import app

def noting_kernels(njit):
    def decorator(*args, **options):
        if not options.get("nogil"):
            return njit(*args, **options)
        return lambda function: print(function.__module__, function.__name__) or njit(**options)(function)
    return decorator

numba.njit = noting_kernels(numba.njit)
app(["compile"])
"""


@pytest.mark.slow
def test_dmlx_compile_calls_every_kernel():
    """A new kernel needs a model or a call in dmlx/pipeline/warmup.py that reaches it."""
    root = Path(dmlx.__file__).parent.parent
    kernels = {
        f"{'.'.join(path.relative_to(root).with_suffix('').parts)} {name}"
        for path in root.glob("dmlx/**/*.py")
        for name in re.findall(r"^@kernel\(.*\)\ndef (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.splitlines()) == {*kernels, "The kernels are compiled."}

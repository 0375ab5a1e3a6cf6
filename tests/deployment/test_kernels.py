import re
import subprocess
import sys
from pathlib import Path

import dmlx

# A kernel gets its dispatcher when it is first called, whether or not the cache has it.
SCRIPT = """
from dmlx import jit
from dmlx.cli.main import app
dispatcher = jit._dispatcher
jit._dispatcher = lambda function, *rest: print(function.__module__, function.__name__) or dispatcher(function, *rest)
app(["compile"])
"""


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

"""A signal ends a command after its clean-up, with one line and the shell's status, whatever the command is doing."""

import signal
import subprocess
import sys

import pytest

COMMAND = """
import os, signal, sys, time
from dmlx.cli.options import plain_errors
from dmlx.cli.signals import exit_on_signals

def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    time.sleep(0.01)

class Finalized:
    def __del__(self):
        send()

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
{before}
exit_on_signals()
with plain_errors():
    try:
        {body}
        time.sleep(30)
    finally:
        send()  # a second signal must not cut the clean-up short
        print("cleaned up")
"""
MODULES = {
    "swallowing": "import __main__\ntry:\n    __main__.send()\nexcept BaseException:\n    pass",
    "converting": "def run(send):\n    try:\n        send()\n    except KeyboardInterrupt:\n        raise RuntimeError",
}


@pytest.mark.parametrize(
    ("before", "body", "status", "printed"),
    [
        ("", "send(signal.SIGINT)", 130, "cleaned up\n"),
        ("", "send(signal.SIGTERM)", 143, "cleaned up\n"),
        ("", "send(signal.SIGHUP)", 129, "cleaned up\n"),
        ("signal.signal(signal.SIGHUP, signal.SIG_IGN)", "send(signal.SIGHUP); send()", 143, "cleaned up\n"),
        ("", "Finalized()", 143, "cleaned up\n"),
        ("", "import swallowing", 143, "cleaned up\n"),
        ("import converting", "converting.run(send)", 143, "cleaned up\n"),
        ("exit_on_signals(); send(signal.SIGINT)", "pass", 130, ""),
    ],
)
@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="these are POSIX signals")
def test_a_signal_ends_the_command_plainly(tmp_path, before, body, status, printed):
    for name, source in (MODULES | {"command": COMMAND.format(before=before, body=body)}).items():
        (tmp_path / f"{name}.py").write_text(source)
    done = subprocess.run([sys.executable, tmp_path / "command.py"], capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stdout, done.stderr) == (status, printed, "Interrupted.\n")

"""Background processes end with the command that started them."""

import subprocess
import sys

import psutil
import pytest

from tests.waiting import eventually

COMMAND = """
import multiprocessing, time
from dmlx.cluster.processes import BackgroundProcesses

BackgroundProcesses().start(time.sleep, 600)
while not multiprocessing.active_children():
    time.sleep(0.05)
print(multiprocessing.active_children()[0].pid, flush=True)
time.sleep(600)
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_background_process_does_not_outlive_a_command_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", COMMAND], stdout=subprocess.PIPE, text=True) as command:
        try:
            background = psutil.Process(int(command.stdout.readline()))
        finally:
            command.kill()
    assert eventually(lambda: has_ended(background))

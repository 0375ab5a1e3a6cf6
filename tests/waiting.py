"""Watching what another process or thread does."""

import time
from urllib.request import ProxyHandler, build_opener

_PATIENCE_SECONDS = 300


def eventually(condition):
    """The first true value of ``condition()``."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


def fetch(url):
    """A page of a server on this machine, so past any proxy."""
    with build_opener(ProxyHandler({})).open(url) as response:
        return response.read().decode()

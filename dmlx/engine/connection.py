"""Connecting to a scheduler, asking it questions with a timeout, and checking that its cluster can take a run.

A cluster can take a run if it has the same dmlx and libraries everywhere, and its workers can read the data.
"""

import asyncio
import json
import logging
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import distributed
from dask.utils import key_split, parse_timedelta
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError

from dmlx.engine import _dask_compat
from dmlx.engine.versions import dmlx_build, installation, require_same
from dmlx.errors import DmlxError, RunError, without_credentials

PAGE = "dmlx"  # the path of dmlx's page on the dashboard
_SCHEDULER_TIMEOUT = "5 minutes"  # a scheduler answers nothing while it takes in a large graph
_FILE_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 10
_NO_DMLX = "no dmlx (or an older one)"


class SchedulerLostError(RunError):
    """Nothing more can be asked of the scheduler."""


@contextmanager
def connected(scheduler: str) -> Iterator[distributed.Client]:
    """Connect to a scheduler's address or file, and make that client the current one. Dask's TLS settings apply."""
    is_file = "://" not in scheduler and (scheduler.endswith(".json") or "/" in scheduler or Path(scheduler).is_file())
    address = _address_in(Path(scheduler).expanduser()) if is_file else scheduler
    with _dask_compat.silenced_logs(logging.CRITICAL):  # Dask would log each failure's traceback beside its explanation
        client = _connect(address)
        try:
            with client.as_current(), while_connected(client):
                yield client
        finally:
            with suppress(TimeoutError):
                client.close(timeout=_CLOSING_SECONDS)


def _connect(address: str) -> distributed.Client:
    try:
        return _new_client(address)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        advice = (
            "Check the address, and Dask's settings distributed.comm.tls.ca-file, .client.cert and .client.key."
            if address.startswith("tls://")
            else "Check the address, and that the scheduler is running. One that requires TLS has a tls:// address."
        )
        cause = (str(error) or type(error).__name__).partition("\n")[0].rstrip(".")
        raise RunError(f"Cannot reach a Dask scheduler at {address}: {cause}. {advice}") from error


def _new_client(address: str) -> distributed.Client:
    """Return a new client. One that fails to connect is closed now, since garbage collection could deadlock on it."""
    client = distributed.Client.__new__(distributed.Client)
    try:
        client.__init__(address, set_as_default=False)  # or one that fails to connect would stay the default
    except BaseException:
        with suppress(Exception):
            client.close(timeout=_CLOSING_SECONDS)
        raise
    return client


def _address_in(file: Path) -> str:
    """Return the address in a scheduler file. Wait for it, since a batch job starts everything at the same time."""
    deadline = time.monotonic() + parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    while True:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads(file.read_bytes())["address"])
        if time.monotonic() > deadline:
            problem = "holds no scheduler's address" if file.exists() else "does not exist"
            raise DmlxError(f"The scheduler file {file} {problem}. `dask scheduler --scheduler-file` writes one.")
        time.sleep(_FILE_POLL_SECONDS)


def ask(client: distributed.Client, operation: str, **arguments: Any) -> Any:
    """Return the answer of one of the scheduler's handlers."""
    timeout = parse_timedelta(dask.config.get("dmlx.scheduler-timeout", _SCHEDULER_TIMEOUT))
    with while_connected(client):
        raise_if_lost(client)
        try:
            return client.sync(_dask_compat.call_scheduler, client, operation, **arguments, callback_timeout=timeout)
        except TimeoutError as error:
            raise SchedulerLostError(f"The Dask scheduler has not answered for {timeout:.0f} s.") from error
        except OSError as error:
            raise _lost() from error


def page_link(client: distributed.Client) -> str:
    """Return the URL of the dashboard's page of dmlx runs."""
    return f"{client.dashboard_link.removesuffix('/status').rstrip('/')}/{PAGE}"


def raise_if_lost(client: distributed.Client) -> None:
    """Raise `SchedulerLostError` if the client is no longer connected."""
    if client.status != "running":
        raise _lost()


def _lost() -> SchedulerLostError:
    return SchedulerLostError("The connection to the Dask scheduler was lost or closed.")


@contextmanager
def while_connected(client: distributed.Client) -> Iterator[None]:
    """Turn the cluster's failures in the block into plain errors. A task's own exception passes unchanged."""
    try:
        yield
    except DmlxError:
        raise
    except distributed.KilledWorker as error:
        raise RunError(
            f"The task {key_split(error.task)!r} ended every worker that tried it, most likely for lack of memory. "
            "Use fewer, larger workers."
        ) from error
    except Exception as error:
        if client.status != "running" or isinstance(error, CommClosedError):
            raise _lost() from error
        if isinstance(error, FutureCancelledError):
            raise RunError(f"The Dask scheduler dropped the tasks, giving the reason {error.reason!r}.") from error
        raise


def check_scheduler(client: distributed.Client) -> None:
    """Require the same dmlx on the scheduler, which unpickles graphs. Its libraries may differ: it computes nothing."""
    try:
        build = client.run_on_scheduler(dmlx_build)
    except ImportError:
        build = _NO_DMLX
    require_same(dmlx_build(), {"the scheduler": build})


def check_workers(client: distributed.Client, workers: Sequence[str] | None = None, libraries: bool = True) -> None:
    """Require this process's versions on `workers`, or on all of them. Workers that have left are skipped."""
    describe = installation if libraries else dmlx_build
    answers = client.run(describe, workers=workers, on_error="return")
    installations = {
        f"the worker {address}": answer if isinstance(answer, str) else _NO_DMLX
        for address, answer in answers.items()
        if isinstance(answer, str | ImportError)
    }
    require_same(describe(), installations)


def check_reading(client: distributed.Client, probe: Callable[[], object]) -> None:
    """Require that every worker can call `probe`, which raises unless it finds the same data as this process."""
    # The probe is pickled separately, so that a worker without the storage's package can say so.
    problems = client.run(_problem_with, pickle.dumps(probe), on_error="ignore")
    failed = [(worker, problem) for worker, problem in problems.items() if problem]
    if failed:
        worker, problem = failed[0]
        raise RunError(
            f"{len(failed)} of {len(problems)} workers cannot read the data. On {worker}: {problem.rstrip('.')}. "
            "Put the data where every worker can read it: at the same path on a shared disk, or in object storage, "
            "with its package and credentials on every worker."
        )


async def _problem_with(probe: bytes) -> str | None:
    try:
        await asyncio.to_thread(lambda: pickle.loads(probe)())
    except Exception as error:  # Dask would log it, with the arguments
        return without_credentials(str(error) or type(error).__name__)
    return None

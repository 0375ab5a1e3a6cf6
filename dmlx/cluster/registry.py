"""The board of runs, which lives on the scheduler. It lists them, passes on cancellations and starts submitted ones.

Every run's driver posts its status here, and learns from the answer whether to stop. A submitted run's driver is a
child process of the scheduler, so it depends on no client and on no worker.

dmlx's commands add the board to any scheduler. ``dask scheduler --preload dmlx.engine.board`` has it from the start.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import dask
import distributed

from dmlx.cluster.dashboard import serve_page
from dmlx.cluster.status import ACTIVE, State, Status, fit_to_show
from dmlx.engine import _dask_compat
from dmlx.errors import DmlxError, unknown

HANDLER = "dmlx_board"
MOST_ENDED = 50
MOST_SUBMITTED = 16  # under way at once: each is a process beside the scheduler
GRACE_SECONDS = 30  # for a cancelled driver to stop by itself


@dataclass
class _Run:
    status: Status
    started: float = field(default_factory=time.monotonic)
    client: str | None = None
    process: subprocess.Popen | None = None
    is_cancelled: bool = False

    @property
    def is_active(self) -> bool:
        return self.status["state"] in ACTIVE

    def current(self) -> Status:
        if self.is_active:
            self.status["seconds"] = round(time.monotonic() - self.started, 1)
        return self.status


class JobRegistry(distributed.SchedulerPlugin):
    """All its methods run on the scheduler's event loop."""

    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[str, _Run] = {}

    def handle(self, request: str) -> str:
        """Call a method. JSON both ways, since Dask's messages turn lists into tuples and give some keys a meaning."""
        action, arguments = json.loads(request)
        try:
            return json.dumps({"answer": getattr(self, action)(**arguments)})
        except DmlxError as error:
            return json.dumps({"refusal": str(error)})

    def enter(self, name: str, out: str | None, host: str) -> str:
        """List a new run, and give its id."""
        status = Status(
            id=uuid.uuid4().hex[:8],
            name=name,
            state="starting",
            submitted=False,
            host=host,
            out=out,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=0.0,
            steps=[],
            curves=[],
            notes=[],
            scores=[],
            error=None,
        )
        self._runs[status["id"]] = _Run(status)
        return status["id"]

    def submit(self, name: str, out: str, job: str, settings: dict[str, Any]) -> str:
        """Start a driver for `job`, which only passes through: it may hold credentials."""
        if self._scheduler.address.startswith("inproc://"):
            raise DmlxError("This scheduler has no network address, so it cannot take a submitted run.")
        if sum(run.is_active and run.status["submitted"] for run in self._runs.values()) >= MOST_SUBMITTED:
            raise DmlxError(f"The scheduler has {MOST_SUBMITTED} submitted runs under way. Wait for one to end.")
        run = self._runs[self.enter(name, out, socket.gethostname())]
        run.status["submitted"] = True
        order = {
            "id": run.status["id"],
            "scheduler": self._scheduler.address,
            "job": job,
            "settings": dask.config.merge(self._driver_settings(), {"dmlx": settings}),
        }
        try:
            run.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dmlx.cluster.driver"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        except OSError as error:
            self._end(run, "failed", f"The scheduler cannot start the run's driver: {error}")
        else:
            threading.Thread(target=self._follow, args=(run, run.process, order), daemon=True).start()
        return run.status["id"]

    def _driver_settings(self) -> dict[str, Any]:
        """The driver connects as the scheduler does to its workers, so no client's key ever travels."""
        security = self._scheduler.security
        tls = {"ca-file": security.tls_ca_file, "ciphers": security.tls_ciphers}
        tls["client"] = {"cert": security.tls_scheduler_cert, "key": security.tls_scheduler_key}
        comm = {"require-encryption": security.require_encryption, "tls": tls}
        return {"distributed": {"comm": comm}, "dmlx": dask.config.get("dmlx", {})}

    def _follow(self, run: _Run, process: subprocess.Popen, order: dict[str, Any]) -> None:
        """In a thread of its own."""
        process.communicate(json.dumps(order).encode())
        code = process.returncode
        how = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"ended with status {code}"
        error = f"The run's driver {how}. The scheduler's log may say more. Continue with --resume."
        self._scheduler.loop.add_callback(self._lose, run, error)

    def attach(self, run_id: str, client: str) -> None:
        self._run(run_id).client = client

    def post(self, run_id: str, summary: dict[str, Any]) -> dict[str, Any]:
        """Take a driver's news, and give it the scheduler's."""
        run = self._run(run_id)
        if run.is_active:
            state, error = summary.pop("state"), summary.pop("error", None)
            run.status.update(summary)  # type: ignore[typeddict-item]
            if state in ACTIVE:
                run.status["state"] = state
            else:
                self._end(run, state, error)
        return {"is_cancelled": run.is_cancelled, "workers": list(self._scheduler.workers)}

    def statuses(self) -> list[Status]:
        """The newest first."""
        return [run.current() for run in reversed(self._runs.values())]

    def status(self, run_id: str) -> Status:
        return self._run(run_id).current()

    def cancel(self, run_id: str) -> None:
        run = self._run(run_id)
        run.is_cancelled = True
        if run.is_active and run.process is not None:
            self._scheduler.loop.call_later(GRACE_SECONDS, run.process.kill)

    def _run(self, run_id: str) -> _Run:
        if run_id not in self._runs:
            if not self._runs:
                raise DmlxError(f"Unknown run {run_id!r}. This scheduler has had no runs since it started.")
            raise unknown("run", run_id, reversed(self._runs))
        return self._runs[run_id]

    def _lose(self, run: _Run, error: str) -> None:
        if run.is_active and run.is_cancelled:
            self._end(run, "cancelled", None)
        elif run.is_active:
            self._end(run, "lost", error)

    def _end(self, run: _Run, state: State, error: str | None) -> None:
        run.current().update({"state": state, "error": error and fit_to_show(error)})
        for step in run.status["steps"]:
            if step["state"] == "running":
                step["state"] = "done" if state == "done" else "stopped"
        ended = [other for other in self._runs.values() if not other.is_active]
        for old in sorted(ended, key=lambda other: other.started + other.status["seconds"])[:-MOST_ENDED]:
            del self._runs[old.status["id"]]

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        for run in list(self._runs.values()):
            if run.client == client and run.process is None:
                self._lose(run, "The client went away before the run ended. Continue with --resume.")

    async def before_close(self) -> None:
        for run in self._runs.values():
            if run.process is not None:
                run.process.kill()


def dask_setup(dask_scheduler: distributed.Scheduler) -> None:
    if not _dask_compat.has_handler(dask_scheduler, HANDLER):
        board = JobRegistry(dask_scheduler)
        dask_scheduler.add_plugin(board, name=HANDLER)
        _dask_compat.add_handler(dask_scheduler, HANDLER, board.handle)
        serve_page(dask_scheduler, board.statuses)

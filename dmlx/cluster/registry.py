"""The run registry: a scheduler plugin that lists runs, starts the submitted ones and passes on cancellations.

A run's driver is the process that builds its graphs. Every driver posts its status here, and learns from the answer
whether to stop. A submitted run's driver is a child process of the scheduler, so it depends on no client or worker.

dmlx's commands add the registry to any scheduler. With ``--preload dmlx.engine.board``, it is there from the start.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import dask
import distributed

from dmlx.cluster.dashboard import serve_page
from dmlx.cluster.status import ACTIVE, RunStatus, State, safe_text
from dmlx.engine import _dask_compat
from dmlx.errors import DmlxError, unknown

HANDLER = "dmlx_registry"
MAX_ENDED = 50  # of commands, and as many of calls from Python
_MAX_STAGES = 2000  # the latest of a run, whose tasks count towards its workers' shares
MAX_SUBMITTED = 16  # under way at once: each is a process beside the scheduler
GRACE_SECONDS = 30  # for a cancelled driver to stop by itself


@dataclass
class _RegisteredRun:
    status: RunStatus
    started: float = field(default_factory=time.monotonic)
    client: str | None = None
    process: subprocess.Popen | None = None
    is_cancelled: bool = False
    is_call: bool = False  # a call from Python, and no command
    stages: dict[str, None] = field(default_factory=dict)  # the groups of its tasks, the oldest first
    task_seconds: Counter[str] = field(default_factory=Counter)  # by worker

    @property
    def is_active(self) -> bool:
        return self.status["state"] in ACTIVE

    def current(self) -> RunStatus:
        if self.is_active:
            self.status["seconds"] = round(time.monotonic() - self.started, 1)
            total = self.task_seconds.total()
            self.status["shares"] = {worker: round(seconds / total, 4) for worker, seconds in self.task_seconds.items()}
        return self.status


class RunRegistry(distributed.SchedulerPlugin):
    """The runs of one scheduler. Its methods run on the scheduler's event loop, so they need no lock."""

    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[str, _RegisteredRun] = {}

    def handle(self, request: str) -> str:
        """Call the method that a `RegistryClient` asks for.

        Both directions use JSON, since Dask's own messages turn lists into tuples and give some keys a meaning.
        """
        action, arguments = json.loads(request)
        try:
            return json.dumps({"answer": getattr(self, action)(**arguments)})
        except DmlxError as error:
            return json.dumps({"refusal": str(error)})

    def enter(self, name: str, out: str | None, host: str, call_seconds: float | None = None) -> str:
        """List a new run, and return its id. A call from Python is listed when it has run for `call_seconds`."""
        status = RunStatus(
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
            plans=[],
            scores=[],
            shares={},
            error=None,
        )
        started = time.monotonic() - (call_seconds or 0)
        self._runs[status["id"]] = _RegisteredRun(status, started, is_call=call_seconds is not None)
        return status["id"]

    def submit(self, name: str, out: str, job: str, settings: dict[str, Any]) -> str:
        """Start a driver for `job`, and return the run's id. The job is not kept, since it may hold credentials."""
        if self._scheduler.address.startswith("inproc://"):
            raise DmlxError("This scheduler has no network address, so it cannot take a submitted run.")
        if sum(run.is_active and run.status["submitted"] for run in self._runs.values()) >= MAX_SUBMITTED:
            raise DmlxError(f"The scheduler has {MAX_SUBMITTED} submitted runs under way. Wait for one to end.")
        run = self._runs[self.enter(name, out, socket.gethostname())]
        run.status["submitted"] = True
        instructions = {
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
            threading.Thread(target=self._supervise, args=(run, run.process, instructions), daemon=True).start()
        return run.status["id"]

    def _driver_settings(self) -> dict[str, Any]:
        """Return a driver's Dask settings. It uses the scheduler's certificate, so no client's key is ever sent."""
        security = self._scheduler.security
        tls = {"ca-file": security.tls_ca_file, "ciphers": security.tls_ciphers}
        tls["client"] = {"cert": security.tls_scheduler_cert, "key": security.tls_scheduler_key}
        comm = {"require-encryption": security.require_encryption, "tls": tls}
        return {"distributed": {"comm": comm}, "dmlx": dask.config.get("dmlx", {})}

    def _supervise(self, run: _RegisteredRun, process: subprocess.Popen, instructions: dict[str, Any]) -> None:
        """Send a driver its instructions and wait for it to end. This runs in a thread of its own."""
        process.communicate(json.dumps(instructions).encode())
        code = process.returncode
        how = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"ended with status {code}"
        error = f"The run's driver {how}. The scheduler's log may say more. Continue with --resume."
        self._scheduler.loop.add_callback(self._mark_lost, run, error)

    def attach(self, run_id: str, client: str) -> None:
        """Note which Dask client drives a run, so that the run counts as lost if that client leaves."""
        self._run(run_id).client = client

    def post(self, run_id: str, summary: dict[str, Any]) -> dict[str, Any]:
        """Update a run's status, and return whether it is cancelled, which workers there are and their shares."""
        run = self._run(run_id)
        if run.is_active:
            state = summary.pop("state")
            error = summary.pop("error", None)
            run.status.update(summary)  # type: ignore[typeddict-item]
            if state in ACTIVE:
                run.status["state"] = state
            else:
                self._end(run, state, error)
        return {
            "is_cancelled": run.is_cancelled,
            "workers": list(self._scheduler.workers),
            "shares": run.current()["shares"],
        }

    def statuses(self) -> list[RunStatus]:
        """Return the status of every run, the newest first."""
        return [run.current() for run in reversed(self._runs.values())]

    def status(self, run_id: str) -> RunStatus:
        """Return the status of one run."""
        return self._run(run_id).current()

    def cancel(self, run_id: str) -> None:
        """Ask a run's driver to stop. That of a submitted run is killed if it has not stopped in time."""
        run = self._run(run_id)
        run.is_cancelled = True
        if run.is_active and run.process is not None:
            self._scheduler.loop.call_later(GRACE_SECONDS, run.process.kill)

    def _run(self, run_id: str) -> _RegisteredRun:
        if run_id not in self._runs:
            if not self._runs:
                raise DmlxError(f"Unknown run {run_id!r}. This scheduler has had no runs since it started.")
            raise unknown("run", run_id, reversed(self._runs))
        return self._runs[run_id]

    def _mark_lost(self, run: _RegisteredRun, error: str) -> None:
        if run.is_active and run.is_cancelled:
            self._end(run, "cancelled", None)
        elif run.is_active:
            self._end(run, "lost", error)

    def _end(self, run: _RegisteredRun, state: State, error: str | None) -> None:
        run.current().update({"state": state, "error": error and safe_text(error)})
        for step in run.status["steps"]:
            if step["state"] == "running":
                step["state"] = "done" if state == "done" else "stopped"
        ended = [other for other in self._runs.values() if not other.is_active and other.is_call == run.is_call]
        run.stages.clear()
        for old in sorted(ended, key=lambda other: other.started + other.status["seconds"])[:-MAX_ENDED]:
            del self._runs[old.status["id"]]

    def update_graph(self, scheduler: distributed.Scheduler, *, client: str, tasks: Iterable[Any], **_: Any) -> None:
        """Note which run the tasks of a new graph belong to."""
        for run in self._runs.values():
            if run.client == client and run.is_active:
                run.stages.update(dict.fromkeys(key[0] for key in tasks if isinstance(key, tuple)))
                while len(run.stages) > _MAX_STAGES:
                    del run.stages[next(iter(run.stages))]

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        """Add the time of a task that has finished to its worker's share of its run."""
        if (start, finish) != ("processing", "memory") or not isinstance(key, tuple):
            return
        spells = details.get("startstops") or ()
        seconds = sum(spell["stop"] - spell["start"] for spell in spells if spell["action"] == "compute")
        for run in self._runs.values():
            if seconds > 0 and key[0] in run.stages:
                run.task_seconds[details["worker"]] += seconds

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        for run in list(self._runs.values()):
            if run.client == client and run.process is None:
                self._mark_lost(run, "The client went away before the run ended. Continue with --resume.")

    async def before_close(self) -> None:
        for run in self._runs.values():
            if run.process is not None:
                run.process.kill()


def dask_setup(dask_scheduler: distributed.Scheduler) -> None:
    """Add the run registry and its dashboard page to a scheduler, unless it has them."""
    if not _dask_compat.has_handler(dask_scheduler, HANDLER):
        registry = RunRegistry(dask_scheduler)
        dask_scheduler.add_plugin(registry, name=HANDLER)
        _dask_compat.add_handler(dask_scheduler, HANDLER, registry.handle)
        serve_page(dask_scheduler, registry.statuses)

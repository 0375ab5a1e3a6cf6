"""The clients' side of the board: showing a run on it, and submitting, following and cancelling runs."""

import base64
import json
import pickle
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import dask
import distributed

from dmlx.cluster import registry as board
from dmlx.cluster.status import ACTIVE, State, Status, Tracker, fit_to_show
from dmlx.engine import context
from dmlx.engine.backends import cores
from dmlx.engine.connection import SchedulerLostError, ask, check_reading, check_workers, while_connected
from dmlx.errors import DmlxError, RunError

_POST_SECONDS = 0.5

# What a submitted run does, given the driver's client and its tracker. It must be picklable.
Job = Callable[[distributed.Client, Tracker], None]


class RunCancelledError(RunError):
    """Somebody asked the scheduler to end the run."""


class Runs:
    """The runs of a client's scheduler."""

    def __init__(self, client: distributed.Client) -> None:
        self.client = client
        try:
            client.run_on_scheduler(board.dask_setup)
        except ImportError as error:
            raise DmlxError("There is no dmlx on the scheduler, so it has no runs.") from error

    def call(self, action: str, **arguments: Any) -> Any:
        """The answer of one of the board's methods."""
        reply = ask(self.client, board.HANDLER, request=json.dumps([action, arguments]))
        if reply is None:
            raise SchedulerLostError("The Dask scheduler was lost, and the one that replaced it has no runs.")
        if "refusal" in (reply := json.loads(reply)):
            raise DmlxError(reply["refusal"])
        return reply["answer"]

    def enter(self, name: str, out: str | None) -> str:
        """The id of a new run, driven from this process."""
        return self.call("enter", name=fit_to_show(name), out=out and fit_to_show(out), host=socket.gethostname())

    def submit(self, name: str, out: str, job: Job) -> str:
        """The id of a new run, driven from beside the scheduler. This process's ``dmlx.*`` settings go with it."""
        pickled, settings = base64.b64encode(pickle.dumps(job)).decode(), dask.config.get("dmlx", {})
        return self.call("submit", name=fit_to_show(name), out=fit_to_show(out), job=pickled, settings=settings)

    def statuses(self) -> list[Status]:
        return self.call("statuses")

    def status(self, run_id: str) -> Status:
        return self.call("status", run_id=run_id)

    def follow(self, run_id: str) -> Iterator[Status]:
        """The run's status every now and then, the last being that of its end."""
        while (status := self.status(run_id))["state"] in ACTIVE:
            yield status
            time.sleep(_POST_SECONDS)
        yield status

    def cancel(self, run_id: str) -> Status:
        """The run's status once it has ended, which for one that ended earlier stays what it was."""
        self.call("cancel", run_id=run_id)
        deadline = time.monotonic() + 2 * board.GRACE_SECONDS
        for status in self.follow(run_id):
            if time.monotonic() > deadline:
                raise DmlxError(f"The run {run_id} has not stopped yet. End its process on {status['host']}.")
        return status

    @contextmanager
    def driving(self, run_id: str) -> Iterator[Tracker]:
        """Post the block's progress, warnings and end as the run's, and stop the block if the run is cancelled."""
        self.call("attach", run_id=run_id, client=self.client.id)
        poster = _Poster(self, run_id)
        with (
            context.stop_signals.set_to((*context.stop_signals.get(), poster.stop)),
            context.listening(poster.tracker.update),
            _noting_warnings(poster.tracker),
        ):
            poster.start()
            try:
                yield poster.tracker
            except BaseException as error:
                cause = poster.cause if poster.cause and isinstance(error, CancelledError) else error
                poster.finish(cause)
                if cause is error:
                    raise
                raise cause from None
            poster.finish(None)


def _ending_of(error: BaseException | None) -> tuple[State, str | None]:
    if error is None:
        return "done", None
    if isinstance(error, RunCancelledError | KeyboardInterrupt):
        return "cancelled", None
    return "failed", str(error) if isinstance(error, DmlxError | OSError) else f"{type(error).__name__}: {error}"


class _Poster(threading.Thread):
    """Keeps the board up to date. It sets `stop` if the run is cancelled, or if a worker joins with another dmlx."""

    def __init__(self, runs: Runs, run_id: str) -> None:
        super().__init__(name="dmlx-poster", daemon=True)
        self.tracker, self.stop = Tracker(), threading.Event()
        self.cause: DmlxError | None = None
        self._runs, self._run_id, self._finished = runs, run_id, threading.Event()

    def run(self) -> None:
        checked = set[str]()
        try:
            while not self._finished.wait(_POST_SECONDS):
                news = self._runs.call("post", run_id=self._run_id, summary=self.tracker.summary())
                if news["is_cancelled"]:
                    raise RunCancelledError("The run was cancelled.")
                if joined := set(news["workers"]) - checked:
                    with while_connected(self._runs.client):
                        check_workers(self._runs.client, list(joined))
                checked = set(news["workers"])
        except DmlxError as error:
            self.cause = error
            self.stop.set()

    def finish(self, error: BaseException | None) -> None:
        """The run's own result stands, also if the scheduler never hears of it."""
        self._finished.set()
        if not any(isinstance(cause, SchedulerLostError) for cause in (error, self.cause)):
            state, message = _ending_of(error)
            summary = self.tracker.summary() | {"state": state, "error": message and fit_to_show(message)}
            with suppress(DmlxError):
                self._runs.call("post", run_id=self._run_id, summary=summary)


@contextmanager
def _noting_warnings(tracker: Tracker) -> Iterator[None]:
    show = warnings.showwarning

    def show_and_note(message: Warning | str, *details: Any) -> None:
        tracker.update(context.Note(context.scope.get(), f"Warning: {message}"))
        show(message, *details)

    with warnings.catch_warnings():
        warnings.showwarning = show_and_note  # type: ignore[assignment]
        yield


def begin(client: distributed.Client, tracker: Tracker, probe: Callable[[], object] | None) -> None:
    """Count the run as running, once there are workers and they can read the data."""
    if not ask(client, "ncores"):
        tracker.state = "waiting"
        cores()  # which waits for the first
        check_workers(client)
    if probe is not None:
        check_reading(client, probe)
    tracker.state = "running"

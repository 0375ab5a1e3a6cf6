"""The client's side of the run registry: reporting a run to it, and submitting, following and cancelling runs."""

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

from dmlx.cluster import registry
from dmlx.cluster.status import ACTIVE, RunStatus, State, Tracker, safe_text
from dmlx.engine import context
from dmlx.engine.backends import cores
from dmlx.engine.connection import SchedulerLostError, ask, check_reading, check_workers, while_connected
from dmlx.engine.thresholds import tuning
from dmlx.errors import DmlxError, RunCancelledError

# What a submitted run does, given the driver's client and its tracker. It must be picklable.
Job = Callable[[distributed.Client, Tracker], None]


class RegistryClient:
    """Talks to the run registry of a client's scheduler, and installs it there if need be."""

    def __init__(self, client: distributed.Client) -> None:
        self.client = client
        try:
            client.run_on_scheduler(registry.dask_setup)
        except ImportError as error:
            raise DmlxError("There is no dmlx on the scheduler, so it has no runs.") from error

    def call(self, action: str, **arguments: Any) -> Any:
        """Return the answer of one of the methods of `RunRegistry`."""
        reply = ask(self.client, registry.HANDLER, request=json.dumps([action, arguments]))
        if reply is None:
            raise SchedulerLostError("The Dask scheduler was lost, and the one that replaced it has no runs.")
        reply = json.loads(reply)
        if "refusal" in reply:
            raise DmlxError(reply["refusal"])
        return reply["answer"]

    def enter(self, name: str, out: str | None, call_seconds: float | None = None) -> str:
        """List a new run that this process drives, and return its id."""
        out = out and safe_text(out)
        return self.call("enter", name=safe_text(name), out=out, host=socket.gethostname(), call_seconds=call_seconds)

    def submit(self, name: str, out: str, job: Job) -> str:
        """Start a run beside the scheduler, and return its id. This process's ``dmlx.*`` settings go with it."""
        pickled = base64.b64encode(pickle.dumps(job)).decode()
        settings = dask.config.get("dmlx", {})
        return self.call("submit", name=safe_text(name), out=safe_text(out), job=pickled, settings=settings)

    def statuses(self) -> list[RunStatus]:
        """Return the status of every run, the newest first."""
        return self.call("statuses")

    def status(self, run_id: str) -> RunStatus:
        """Return the status of one run."""
        return self.call("status", run_id=run_id)

    def follow(self, run_id: str) -> Iterator[RunStatus]:
        """Yield the run's status at intervals, up to and including that of its end."""
        while (status := self.status(run_id))["state"] in ACTIVE:
            yield status
            time.sleep(tuning.post_seconds)
        yield status

    def cancel(self, run_id: str) -> RunStatus:
        """Stop a run, and return its status once it has ended. A run that ended earlier keeps its status."""
        self.call("cancel", run_id=run_id)
        deadline = time.monotonic() + 2 * registry.GRACE_SECONDS
        for status in self.follow(run_id):
            if time.monotonic() > deadline:
                raise DmlxError(f"The run {run_id} has not stopped yet. End its process on {status['host']}.")
        return status

    @contextmanager
    def driving(self, run_id: str) -> Iterator[Tracker]:
        """Report the block's progress, warnings and outcome as the run's. Cancelling the run stops the block."""
        self.call("attach", run_id=run_id, client=self.client.id)
        poster = _StatusPoster(lambda: (self, run_id))
        poster.connect()
        with context.listening(poster.tracker.update), _noting_warnings(poster.tracker), poster.posting():
            yield poster.tracker


@contextmanager
def listing_if_slow(client: distributed.Client, name: str, outer_spans: tuple[str, ...]) -> Iterator[None]:
    """List a call from Python, such as a fit, as the run `name`. A call that ends before its first post sends nothing.

    The block's spans are shown as models or, within `outer_spans`, as folds.
    """
    started = time.monotonic()

    def enter() -> tuple[RegistryClient, str]:
        runs = RegistryClient(client)
        run_id = runs.enter(name, None, time.monotonic() - started)
        runs.call("attach", run_id=run_id, client=client.id)
        return runs, run_id

    poster = _StatusPoster(enter, is_essential=False)
    poster.tracker.state = "running"
    with (
        context.listening(lambda event: poster.tracker.update(context.nested(event, (name, *outer_spans)))),
        poster.posting(),
    ):
        yield


def _final_state(error: BaseException | None) -> tuple[State, str | None]:
    if error is None:
        return "done", None
    if isinstance(error, RunCancelledError | KeyboardInterrupt):
        return "cancelled", None
    return "failed", str(error) if isinstance(error, DmlxError | OSError) else f"{type(error).__name__}: {error}"


class _StatusPoster(threading.Thread):
    """Keeps the registry up to date, and stops the run if it is cancelled.

    `enter` gives the registry and the run's id. If the posts are essential, the run also stops when one fails, or when
    a worker joins with other versions.
    """

    def __init__(self, enter: Callable[[], tuple[RegistryClient, str]], is_essential: bool = True) -> None:
        super().__init__(name="dmlx-poster", daemon=True)
        self.tracker = Tracker()
        self._enter = enter
        self._is_essential = is_essential
        self._entry: tuple[RegistryClient, str] | None = None
        self._entering = threading.Lock()
        self._cause: DmlxError | None = None
        self._stop_run = threading.Event()
        self._finished = threading.Event()

    def connect(self) -> None:
        """Enter the run in the registry, unless it is there or has already ended."""
        with self._entering:
            if self._entry is None and not self._finished.is_set():
                self._entry = self._enter()

    @contextmanager
    def posting(self) -> Iterator[None]:
        """Post the status while the block runs, and then its outcome."""
        self.start()
        try:
            with context.stop_signals.set_to((*context.stop_signals.get(), self._stop_run)):
                yield
        except BaseException as error:
            cause = self._cause if self._cause and isinstance(error, CancelledError) else error
            self._finish(cause)
            if cause is error:
                raise
            raise cause from None
        self._finish(None)

    def run(self) -> None:
        checked = set[str]()
        try:
            while not self._finished.wait(tuning.post_seconds):
                self.connect()
                checked = self._post_and_check(checked)
        except Exception as error:
            if isinstance(error, RunCancelledError) or (self._is_essential and isinstance(error, DmlxError)):
                self._cause = error
                self._stop_run.set()
            elif self._is_essential:
                raise

    def _post_and_check(self, checked: set[str]) -> set[str]:
        """Post the status, check the workers that are not among the `checked`, and return all that there are."""
        if self._entry is None:
            return checked
        runs, run_id = self._entry
        answer = runs.call("post", run_id=run_id, summary=self.tracker.summary())
        self.tracker.task_shares = answer["shares"]
        if answer["is_cancelled"]:
            raise RunCancelledError("The run was cancelled.")
        if self._is_essential and (joined := set(answer["workers"]) - checked):
            with while_connected(runs.client):
                check_workers(runs.client, list(joined))
        return set(answer["workers"])

    def _finish(self, error: BaseException | None) -> None:
        """Post the run's outcome. A failure to post it does not change the outcome."""
        self._finished.set()
        if any(isinstance(cause, SchedulerLostError) for cause in (error, self._cause)):
            return
        with self._entering:
            if self._entry is None:
                return
        runs, run_id = self._entry
        state, message = _final_state(error)
        summary = self.tracker.summary() | {"state": state, "error": message and safe_text(message)}
        with suppress(DmlxError):
            runs.call("post", run_id=run_id, summary=summary)


@contextmanager
def _noting_warnings(tracker: Tracker) -> Iterator[None]:
    show = warnings.showwarning

    def show_and_note(message: Warning | str, *details: Any) -> None:
        tracker.update(context.Note(context.scope.get(), f"Warning: {message}"))
        show(message, *details)

    with warnings.catch_warnings():
        warnings.showwarning = show_and_note  # type: ignore[assignment]
        yield


def wait_until_ready(client: distributed.Client, tracker: Tracker, probe: Callable[[], object] | None) -> None:
    """Wait for a worker, check that the workers can read the data, and mark the run as running."""
    if not ask(client, "ncores"):
        tracker.state = "waiting"
        cores()  # which waits for the first
        check_workers(client)
    if probe is not None:
        check_reading(client, probe)
    tracker.state = "running"

"""The progress of one model or fold: its stage, its speed, the time left and its score."""

import time
from collections import deque
from typing import Literal, TypedDict

from dmlx.engine.context import Point, Progress, event_age

_SAMPLE_SECONDS = 0.5
_N_SAMPLES = 20  # so the speed is that of about the last ten seconds
_SUFFIXES = (("G", 1e9), ("M", 1e6), ("k", 1e3))


class StepStatus(TypedDict):
    """The progress of one model or fold. docs/clusters.md describes the keys."""

    path: list[str]  # the model, and then its fold. Empty for the run's own work
    state: Literal["running", "done", "stopped"]
    stage: str  # empty while the work is that of the steps within
    done: int  # of the stage's tasks, trees or rounds
    total: int  # 0 if that is not known, as for a solver's passes
    seconds: float
    seconds_left: float | None  # of the stage
    rows_per_second: float | None
    shares: dict[str, float]  # of the cached rows, by worker
    scores: dict[str, float]  # of a finished fold, by metric


def event_time() -> float:
    """Return when the event that is being reported happened. That is now, unless it was relayed from a task."""
    return time.monotonic() - event_age.get()


class TrackedStep:
    """Sums up the events of one step."""

    def __init__(self, path: list[str]) -> None:
        self.path = path
        self.started = event_time()
        self.ended: float | None = None
        self.n_rows = 0
        self.shares: dict[str, float] = {}
        self.scores: dict[str, float] = {}
        self._progress: Progress | None = None
        self._samples = deque[tuple[float, int]](maxlen=_N_SAMPLES)  # earlier times, and what was done by then
        self._advanced = self.started

    def leave_stage(self) -> None:
        """Note that no stage is under way."""
        self._progress = None

    def advance(self, event: Progress) -> None:
        """Note how far a stage is."""
        now = event_time()
        before = self._progress
        self._progress = event
        if before is None or (before.stage, before.total) != (event.stage, event.total) or event.done < before.done:
            self._samples.clear()
        elif event.done == before.done:
            return
        self._advanced = now
        if not self._samples or now - self._samples[-1][0] >= _SAMPLE_SECONDS:
            self._samples.append((now, event.done))

    def add_point(self, point: Point) -> None:
        """Count the step of a curve's point. A solver, or a loop inside a task, tells of its steps only so."""
        loop = self._progress
        if loop and loop.is_loop and loop.scope == point.scope and point.step > loop.done:
            self.advance(loop._replace(done=min(point.step, loop.total or point.step)))

    def status(self) -> StepStatus:
        """Return the step as plain values."""
        progress = self._progress or Progress((), "", 0, 0)
        speed = self._speed(progress.done) if self._progress else 0.0
        return StepStatus(
            path=self.path,
            state="running" if self.ended is None else "done",
            stage=progress.stage,
            done=progress.done,
            total=progress.total,
            seconds=round((self.ended or event_time()) - self.started, 1),
            seconds_left=round((progress.total - progress.done) / speed, 1) if speed and progress.total else None,
            rows_per_second=round(speed * self.n_rows) if speed and self.n_rows and progress.is_loop else None,
            shares=self.shares,
            scores=dict(self.scores),
        )

    def _speed(self, done: int) -> float:
        """Return the tasks, trees or rounds a second, or 0 if it is too early to say."""
        earlier, done_earlier = self._samples[0]
        return (done - done_earlier) / (self._advanced - earlier) if len(self._samples) > 1 else 0.0


def stage_text(step: StepStatus) -> str:
    """Return a text such as "boost rounds 40/100"."""
    # A whole reduction is reported as its last task, so "score-merge 0/1" is shown as "score".
    name = step["stage"].removesuffix("-merge").replace("-", " ")
    if not name or step["total"] == 1:
        return name
    return f"{name} {step['done']}/{step['total']}" if step["total"] else f"{name} {step['done']}"


def speed_text(step: StepStatus) -> str:
    """Return a text such as "12M rows/s", which counts a row once for each tree, round or pass."""
    speed = step.get("rows_per_second")  # an older scheduler has only some of the keys
    if not speed:
        return ""
    suffix, unit = next(((suffix, unit) for suffix, unit in _SUFFIXES if speed >= 0.9995 * unit), ("", 1))
    return f"{speed / unit:.3g}{suffix} rows/s"


def time_left_text(step: StepStatus) -> str:
    """Return a text such as "40 s left" or "12 min left"."""
    seconds = step.get("seconds_left")
    if not seconds:
        return ""
    if seconds < 100:
        return f"{max(1, round(seconds))} s left"
    return f"{seconds / 60:.0f} min left" if seconds < 6000 else f"{seconds / 3600:.1f} h left"


def score_text(step: StepStatus) -> str:
    """Return a fold's first score, such as "roc_auc 0.7494"."""
    return next((f"{metric} {value:.4g}" for metric, value in step.get("scores", {}).items()), "")


def shares_text(shares: dict[str, float], max_listed: int = 8) -> str:
    """Return the workers' shares, such as "48% 52%". For many workers, return their range."""
    if len(shares) > max_listed:
        return f"{min(shares.values()):.1%} to {max(shares.values()):.1%} on {len(shares):,} workers"
    return " ".join(f"{shares[worker]:.0%}" for worker in sorted(shares))

"""A run's status, as the dashboard and ``dmlx status`` show it.

A `Tracker` makes it from the engine's events. It holds only plain values, and its size is bounded.
"""

import math
import threading
from collections import deque
from typing import Any, Literal, TypedDict

from dmlx.cluster.steps import StepStatus, TrackedStep, event_time
from dmlx.engine.context import Event, Note, Point, Progress, Rows, Score, Shares, reporting_thread
from dmlx.errors import without_credentials

State = Literal["starting", "waiting", "running", "done", "failed", "cancelled", "lost"]
ACTIVE = ("starting", "waiting", "running")

MAX_STEPS = 200
MAX_CURVES = 36
MAX_POINTS = 100
MAX_NOTES = 30
MAX_SCORES = 200
MAX_CHARACTERS = 2000
_NAME_CHARACTERS = 120
MODEL_DEPTH = 2  # a model is named by this many nested spans: pipeline and model
_STEP_DEPTH = 3  # a step is named by this many nested spans: pipeline, model and fold


class CurveStatus(TypedDict):
    """A loss or a score over the trees, rounds or epochs of one fit."""

    path: list[str]
    name: str
    points: list[tuple[int, float]]


class ScoreStatus(TypedDict):
    """A cross-validated score with its interval."""

    model: str
    metric: str
    mean: float | None
    low: float | None
    high: float | None


class RunStatus(TypedDict):
    """All that the run registry knows of a run. docs/clusters.md describes the keys."""

    id: str
    name: str
    state: State
    submitted: bool  # the driver runs beside the scheduler
    host: str  # the driver's
    out: str | None
    started: str
    seconds: float
    steps: list[StepStatus]
    curves: list[CurveStatus]
    notes: list[str]
    plans: list[str]  # those of the notes that only say how the work is laid out
    scores: list[ScoreStatus]
    shares: dict[str, float]  # of the time that the run's tasks have taken, by worker
    error: str | None


def safe_text(text: str, max_length: int = MAX_CHARACTERS) -> str:
    """Return `text` without credentials, cut to `max_length`, and as valid Unicode, which a file name may not be."""
    text = without_credentials(text).encode(errors="backslashreplace").decode()
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _path(scope: tuple[str, ...]) -> list[str]:
    return [safe_text(name, _NAME_CHARACTERS) for name in scope[1:_STEP_DEPTH]]


def _fold_order(path: list[str]) -> float:
    """Put a model first, then its folds by number, since they can start in any order, and then its other steps."""
    if len(path) < MODEL_DEPTH:
        return 0
    number = path[-1].removeprefix("fold ")
    return int(number) if number.isdecimal() else math.inf


def _finite(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(value)


class _ThinnedCurve:
    """The last point of a curve, and every `stride`-th before it. The stride doubles as they grow too many."""

    def __init__(self, first: tuple[int, float]) -> None:
        self.kept: list[tuple[int, float]] = []
        self.last = first
        self.stride = 1
        self.count = 0

    def add(self, point: tuple[int, float]) -> None:
        if self.count % self.stride == 0:
            self.kept.append(self.last)
        self.last = point
        self.count += 1
        if len(self.kept) >= MAX_POINTS:
            self.kept = self.kept[::2]
            self.stride *= 2


class Tracker:
    """A listener that sums up a run's events. Any thread may use it."""

    def __init__(self) -> None:
        self.state: State = "starting"
        self.task_shares: dict[str, float] = {}  # which only the scheduler knows
        self._steps: dict[tuple[str, ...], TrackedStep] = {}
        self._curves: dict[tuple[tuple[str, ...], str, int], _ThinnedCurve] = {}
        self._notes = deque[Note](maxlen=MAX_NOTES)
        self._scores = deque[ScoreStatus](maxlen=MAX_SCORES)
        self._lock = threading.Lock()

    def update(self, event: Event) -> None:
        """Take one of the engine's events into account."""
        with self._lock:
            if isinstance(event, Progress):
                self._advance(event)
            elif isinstance(event, Point):
                self._add_point(event)
            elif isinstance(event, Note):
                self._add_note(event)
            elif isinstance(event, Score) and len(event.scope) == MODEL_DEPTH:
                self._add_score(event.scope[-1], event.metric, event.value, event.low, event.high)
            elif step := self._steps.get(event.scope[:_STEP_DEPTH]):
                self._describe(step, event)

    def _describe(self, step: TrackedStep, event: Rows | Shares | Score) -> None:
        if isinstance(event, Rows):
            step.n_rows = event.n_rows
        elif isinstance(event, Shares):
            step.shares = event.by_worker
        elif len(event.scope) == _STEP_DEPTH and math.isfinite(event.value):  # and so not of a search's inner fold
            step.scores[safe_text(event.metric, _NAME_CHARACTERS)] = event.value

    def step(self, scope: tuple[str, ...]) -> StepStatus | None:
        """Return the step that `scope` names, or None if it is no model or fold."""
        with self._lock:
            return self._steps[scope].status() if scope in self._steps else None

    def add_score(self, model: str, metric: str, *figures: float | None) -> None:
        """Record a score. `figures` are its mean and the two ends of its interval."""
        with self._lock:
            self._add_score(model, metric, *figures)

    def _add_score(self, model: str, metric: str, *figures: float | None) -> None:
        mean, low, high = map(_finite, figures)
        model, metric = (safe_text(name, _NAME_CHARACTERS) for name in (model, metric))
        self._scores.append(ScoreStatus(model=model, metric=metric, mean=mean, low=low, high=high))

    def order_scores(self, models: list[str]) -> None:
        """Put the scores, which came as their models ended, in the order of `models`."""
        places = {safe_text(model, _NAME_CHARACTERS): place for place, model in enumerate(models)}
        with self._lock:
            self._scores = deque(sorted(self._scores, key=lambda score: places.get(score["model"], 0)), MAX_SCORES)

    def _advance(self, event: Progress) -> None:
        key = event.scope[:_STEP_DEPTH]
        is_inner = key != event.scope if event.is_span else event.is_covered(_STEP_DEPTH)
        if is_inner:
            return
        if key not in self._steps:
            self._steps[key] = TrackedStep(_path(key))
            if len(self._steps) > MAX_STEPS:
                first_ended = min(self._steps, key=lambda other: self._steps[other].ended or math.inf)
                del self._steps[first_ended]
        if step := self._steps.get(key):
            step.ended = event_time() if event.is_span and event.done else None
            if event.is_span:
                step.leave_stage()
                step.shares = {}
            else:
                step.advance(event)
        outer = self._steps.get(key[:-1])
        if outer and outer is not step:
            outer.leave_stage()

    def _add_point(self, event: Point) -> None:
        if step := self._steps.get(event.scope[:_STEP_DEPTH]):
            step.add_point(event)
        if not math.isfinite(event.value):
            return
        # A search's candidates share a scope. They have a thread each, or follow one another.
        key = (event.scope, event.curve, reporting_thread.get() or threading.get_ident())
        point = (event.step, event.value)
        if key in self._curves and event.step > self._curves[key].last[0]:
            self._curves[key].add(point)
        else:
            self._curves[key] = _ThinnedCurve(point)
        self._curves[key] = self._curves.pop(key)  # the dict is ordered by last use
        if len(self._curves) > MAX_CURVES:
            del self._curves[next(iter(self._curves))]

    def _add_note(self, event: Note) -> None:
        """Keep a note under its model's name. A model's folds mostly say the same, so the fold is left out."""
        note = Note(tuple(_path(event.scope)[:1]), safe_text(event.text))
        if note not in self._notes:
            self._notes.append(note)

    def summary(self) -> dict[str, Any]:
        """Return the part of a `RunStatus` that the driver knows."""
        with self._lock:
            steps = [step.status() for key, step in self._steps.items() if key]
            curves = [
                CurveStatus(path=_path(scope), name=name, points=[*curve.kept, curve.last])
                for (scope, name, _), curve in self._curves.items()
            ]
            notes = {safe_text(": ".join([*note.scope, note.text])): note for note in self._notes}
            scores = list(self._scores)
        models = list(dict.fromkeys(tuple(step["path"][:1]) for step in steps))
        steps.sort(key=lambda step: (models.index(tuple(step["path"][:1])), _fold_order(step["path"])))
        curves.sort(key=lambda curve: curve["path"])
        plans = [line for line, note in notes.items() if note.is_plan]
        return {
            "state": self.state,
            "steps": steps,
            "curves": curves,
            "notes": list(notes),
            "plans": plans,
            "scores": scores,
        }

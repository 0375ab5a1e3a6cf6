"""A run's status: plain values of bounded size, made from its events, which the dashboard and ``dmlx status`` show."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from dmlx.engine.context import Event, Note, Point, Progress
from dmlx.errors import without_credentials

State = Literal["starting", "waiting", "running", "done", "failed", "cancelled", "lost"]
ACTIVE = ("starting", "waiting", "running")

MOST_STEPS, MOST_CURVES, MOST_POINTS, MOST_NOTES, MOST_SCORES = 200, 36, 100, 30, 200
MOST_CHARACTERS, _NAME_CHARACTERS = 2000, 120
_STEP_DEPTH = 3  # of spans: pipeline, model, fold
_NO_STAGE = ("", 0, 0)


class Step(TypedDict):
    path: list[str]  # the model, and then its fold. Empty for the run's own work
    state: Literal["running", "done", "stopped"]
    stage: str  # empty while the work is that of the steps within
    done: int  # of the stage's tasks
    total: int
    seconds: float


class Curve(TypedDict):
    path: list[str]
    name: str
    points: list[tuple[int, float]]


class Score(TypedDict):
    model: str
    metric: str
    mean: float | None
    low: float | None
    high: float | None


class Status(TypedDict):
    id: str
    name: str
    state: State
    submitted: bool  # the driver runs beside the scheduler
    host: str  # the driver's
    out: str | None
    started: str
    seconds: float
    steps: list[Step]
    curves: list[Curve]
    notes: list[str]
    scores: list[Score]
    error: str | None


def fit_to_show(text: str, most: int = MOST_CHARACTERS) -> str:
    """Without credentials, not too long, and valid Unicode although a file's name may not be."""
    text = without_credentials(text).encode(errors="backslashreplace").decode()
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _path(scope: tuple[str, ...]) -> list[str]:
    return [fit_to_show(name, _NAME_CHARACTERS) for name in scope[1:_STEP_DEPTH]]


@dataclass
class _OpenStep:
    path: list[str]
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    progress: tuple[str, int, int] = _NO_STAGE

    def as_step(self) -> Step:
        stage, done, total = self.progress
        return Step(
            path=self.path,
            state="running" if self.ended is None else "done",
            stage=stage,
            done=done,
            total=total,
            seconds=round((self.ended or time.monotonic()) - self.started, 1),
        )


class _Thinned:
    """The last point of a curve, and every `stride`-th before it. The stride doubles as they grow too many."""

    def __init__(self, first: tuple[int, float]) -> None:
        self.kept, self.last, self.stride, self.count = list[tuple[int, float]](), first, 1, 0

    def add(self, point: tuple[int, float]) -> None:
        if self.count % self.stride == 0:
            self.kept.append(self.last)
        self.last, self.count = point, self.count + 1
        if len(self.kept) >= MOST_POINTS:
            self.kept, self.stride = self.kept[::2], 2 * self.stride


class Tracker:
    """A listener that sums up a run's events. Any thread may use it."""

    def __init__(self) -> None:
        self.state: State = "starting"
        self._steps: dict[tuple[str, ...], _OpenStep] = {}
        self._curves: dict[tuple[tuple[str, ...], str, int], _Thinned] = {}
        self._notes = deque[str](maxlen=MOST_NOTES)
        self._scores = deque[Score](maxlen=MOST_SCORES)
        self._lock = threading.Lock()

    def update(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Progress):
                self._advance(event)
            elif isinstance(event, Point):
                self._draw(event)
            else:
                self._note(event)

    def add_score(self, model: str, metric: str, *figures: float | None) -> None:
        """`figures` are the mean, and the ends of its interval."""
        mean, low, high = (None if value is None or not math.isfinite(value) else float(value) for value in figures)
        model, metric = (fit_to_show(name, _NAME_CHARACTERS) for name in (model, metric))
        with self._lock:
            self._scores.append(Score(model=model, metric=metric, mean=mean, low=low, high=high))

    def _advance(self, event: Progress) -> None:
        key = event.scope[:_STEP_DEPTH]
        if event.is_span and key != event.scope:
            return
        if key not in self._steps:
            self._steps[key] = _OpenStep(_path(key))
            if len(self._steps) > MOST_STEPS:
                del self._steps[min(self._steps, key=lambda other: self._steps[other].ended or math.inf)]
        if step := self._steps.get(key):
            step.ended = time.monotonic() if event.is_span and event.done else None
            step.progress = _NO_STAGE if event.is_span else (event.stage, event.done, event.total)
        if (outer := self._steps.get(key[:-1])) and outer is not step:
            outer.progress = _NO_STAGE

    def _draw(self, event: Point) -> None:
        if not math.isfinite(event.value):
            return
        # A search's candidates share a scope. They have a thread each, or follow one another.
        key, point = (event.scope, event.curve, threading.get_ident()), (event.step, event.value)
        if key in self._curves and event.step > self._curves[key].last[0]:
            self._curves[key].add(point)
        else:
            self._curves[key] = _Thinned(point)
        self._curves[key] = self._curves.pop(key)
        if len(self._curves) > MOST_CURVES:
            del self._curves[next(iter(self._curves))]

    def _note(self, event: Note) -> None:
        """A model's folds mostly say the same, so a note names only the model."""
        text = fit_to_show(": ".join([*_path(event.scope)[:1], event.text]))
        if text not in self._notes:
            self._notes.append(text)

    def summary(self) -> dict[str, Any]:
        """The part of a `Status` that the driver knows."""
        with self._lock:
            steps = [step.as_step() for key, step in self._steps.items() if key]
            curves = [
                Curve(path=_path(scope), name=name, points=[*curve.kept, curve.last])
                for (scope, name, _), curve in self._curves.items()
            ]
            notes, scores = list(self._notes), list(self._scores)
        models = list(dict.fromkeys(tuple(step["path"][:1]) for step in steps))
        steps.sort(key=lambda step: models.index(tuple(step["path"][:1])))
        curves.sort(key=lambda curve: curve["path"])
        return {"state": self.state, "steps": steps, "curves": curves, "notes": notes, "scores": scores}

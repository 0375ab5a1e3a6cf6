"""Dry runs: the real code of a fit, stopped where it would start to train.

A fit profiles its table, checks its parameters against that profile, and only then computes anything else. So a dry run
lets `Estimator._fit` go on until its first `compute` or `persist`, and has by then met every refusal that the profile
alone can give. Nested fits run in the calling thread, since a task would not know that it is part of a dry run.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, TypeVar

from dmlx.engine import context
from dmlx.errors import DmlxError

T = TypeVar("T")


class TrainingReachedError(CancelledError):
    """A fit in a dry run has passed its checks. This is a cancellation, so no caller takes it for a failure."""


class _DryRun(NamedTuple):
    fitted_in_full: tuple[type, ...]
    n_jobs_tried: int
    is_training: bool = False


_current = context.Setting[_DryRun | None]("dry_run", None)


@contextmanager
def stopping_before_training(fitted_in_full: tuple[type, ...], n_jobs_tried: int) -> Iterator[None]:
    """Run the block without progress events, and leave it quietly when a model would start to train.

    Models of the types `fitted_in_full` are not stopped, so that the models after them or inside them are reached. Of
    similar jobs, such as folds, only the first `n_jobs_tried` run. Of a series inside those, only the first job runs.
    """
    with (
        _current.set_to(_DryRun(fitted_in_full, n_jobs_tried)),
        context.listeners.set_to(()),
        suppress(TrainingReachedError),
    ):
        yield


def is_on() -> bool:
    """Return whether this code is part of a dry run."""
    return _current.get() is not None


def training(model: object) -> AbstractContextManager[None]:
    """Mark the block as the training of `model`. Outside a dry run this has no effect."""
    state = _current.get()
    return _current.set_to(state and state._replace(is_training=not isinstance(model, state.fitted_in_full)))


def stop_if_training() -> None:
    """End a dry run's fit here. The engine calls this before it computes anything."""
    state = _current.get()
    if state and state.is_training:
        raise TrainingReachedError


def try_each(jobs: Iterable[Callable[[], T]], n_tried: int | None = None) -> list[T]:
    """Run jobs in turn, until `n_tried` of them, or all, have reached training. Return their results if none has."""
    results = []
    n_stopped = 0
    for job in jobs:
        try:
            results.append(job())
        except TrainingReachedError:
            n_stopped += 1
            if n_stopped == n_tried:
                break
    if n_stopped:
        raise TrainingReachedError
    return results


def try_first(jobs: Iterable[Callable[[], T]]) -> list[T]:
    """Call `try_each` on similar jobs, such as folds or an ensemble's members, of which the first few are enough."""
    state = _current.get()
    assert state
    with _current.set_to(state._replace(n_jobs_tried=1)):
        return try_each(jobs, state.n_jobs_tried)


def require_any(fits: Iterable[Callable[[], object]]) -> None:
    """In a dry run, raise the first fit's refusal if every one of `fits` is refused. Otherwise do nothing.

    This is for a fit that only training can choose among several, such as the last one of a search.
    """
    refusals = []
    for fit in fits if is_on() else ():
        try:
            with suppress(TrainingReachedError):
                fit()
            return
        except DmlxError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]

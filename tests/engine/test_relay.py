"""Progress from inside tasks, and the order in which folds end."""

import time
from functools import partial

import pytest

from dmlx import engine
from tests.waiting import eventually


def wait_to_be_heard(signal):
    """Report points until the driver has heard one, which it must therefore do while the task runs."""
    step = 0
    with engine.tuning.override(relay_seconds=0):
        while not signal.exists():
            step += 1
            assert step < 3000
            engine.report_point("loss", step, 1 / step)
            time.sleep(0.01)
    engine.report_point("loss", step + 1, 0)
    return step + 1


def solver(rows, signal):
    return wait_to_be_heard(signal)


def steps(rows, finished, signal):
    yield wait_to_be_heard(signal)


def fold(rows, signal):
    if signal is None:
        return 0
    with engine.span("fold 1"):
        return wait_to_be_heard(signal)


def run_in_task(kind, signal):
    blocks = engine.Blocks([engine.Partition(0, iter, ([1],))])
    if kind == "solver":
        return engine.solve("solver", solver, blocks, signal, n_bytes=1, overflow=None)
    if kind == "loop":
        return engine.iterate("loop", steps, blocks, signal, total=5000)[0]
    data = engine.JobInput(1, partial(engine.broadcast, "rows"), abs)
    return engine.run_jobs("fold-fit", fold, data, [signal, None], engine.JobSize(1, 1))[0]


@pytest.mark.parametrize("kind", ["solver", "loop", "fold"])
@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_task_is_heard_while_it_runs(kind, on_cluster, request, tmp_path):
    if on_cluster:
        request.getfixturevalue("cluster")
    events = []

    def listen(event):
        events.append(event)
        if isinstance(event, engine.Point):
            (tmp_path / "heard").touch()

    with engine.listening(listen), engine.span("model"):
        n_points = run_in_task(kind, tmp_path / "heard")
    points = [event for event in events if isinstance(event, engine.Point)]
    spans = [(event.scope, event.done) for event in events if isinstance(event, engine.Progress) and event.is_span]
    if kind == "fold":
        assert {point.scope for point in points} == {("model", "fold 1")}
        assert spans[1:-1] == [(("model", "fold 1"), 0), (("model", "fold 1"), 1)]
    else:
        assert [(point.scope, point.step) for point in points] == [(("model",), n + 1) for n in range(n_points)]


def test_few_large_jobs_run_at_once_and_the_tasks_of_an_earlier_one_go_first(cluster):
    priorities = {}
    running = set()
    most_running = []

    def job(rows, number):
        running.add(number)
        most_running.append(len(running))
        if number < 2:
            eventually(lambda: number == 0 or 0 in running)
            (task,) = engine.persist([engine.stage("some-work")(abs, number)])
            engine.compute_one(task)
            priorities[number] = cluster.run_on_scheduler(
                lambda dask_scheduler, key=task.key: dask_scheduler.tasks[key].priority[0]
            )
            eventually(lambda: len(priorities) == 2)
        running.remove(number)
        return number

    data = engine.JobInput(None, None, None)
    assert engine.run_jobs("fold-fit", job, data, range(5), engine.JobSize(10**7, 10)) == [0, 1, 2, 3, 4]
    assert max(most_running) == 2
    assert priorities[0] < priorities[1]


def test_a_loop_whose_one_step_is_many_tasks_advances_with_each():
    def batches(rows, finished):
        yield from engine.compute_in_batches([engine.stage("some-work")(abs, number) for number in range(4)])

    events = []
    with engine.listening(events.append):
        engine.iterate("trees", batches, None, total=100, count=lambda finished: 25 * len(finished[0]))
    assert list(dict.fromkeys(event.done for event in events if event.is_loop)) == [0, 25, 50, 75, 100]

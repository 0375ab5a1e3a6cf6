"""The iterative example of docs/extending.md gets recovery, resuming and out-of-core fits from the engine alone."""

import os
import signal
import sys
from types import ModuleType

import dask
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dmlx
from dmlx import engine
from dmlx.cluster.clients import local_cluster
from tests.helpers import interrupted
from tests.test_docs import ROOT, blocks_of

(SOURCE,) = [code for _, code in blocks_of(ROOT / "docs" / "extending.md") if "class LeastAbsolute" in code]
N_STEPS = 40


@pytest.fixture
def example():
    """The example as a module that nothing can import, so that its code travels to the workers."""
    module = ModuleType("example")
    exec(SOURCE, vars(module))
    return module


@pytest.fixture
def fit(example):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(200_000)
    rows = pa.table({"x": x, "y": 2 + 3 * x + rng.standard_cauchy(len(x))})
    return lambda: example.LeastAbsoluteDeviations(max_iter=N_STEPS).fit(dmlx.as_table(rows), "y").coef_


def test_the_example_is_short_and_finds_the_line_among_outliers(fit):
    assert len(SOURCE.strip().splitlines()) < 80
    assert_allclose(fit(), [2, 3], atol=0.05)


def test_it_resumes_without_repeating_its_steps(example, fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", example)  # a checkpoint's place names the estimator's class
    solved = []
    solve = np.linalg.lstsq
    monkeypatch.setattr(np.linalg, "lstsq", lambda *args: solved.append(1) or solve(*args))
    with dask.config.set(num_workers=2):
        resumed = interrupted(fit, after=5)
    assert len(solved) == N_STEPS
    assert_array_equal(resumed, fit())


def test_it_runs_out_of_core(fit):
    events = []
    with dask.config.set({"dmlx.memory-for-rows": 0}), engine.listening(events.append):
        coef = fit()
    assert any("the rest on local disk" in event.text for event in events if isinstance(event, engine.Note))
    assert_array_equal(coef, fit())


@pytest.mark.slow
@pytest.mark.parametrize("direct_calls", [True, False], ids=["direct calls", "task graphs"])
def test_it_survives_a_killed_worker(fit, tune, direct_calls):
    expected = fit()
    tune(direct_calls=direct_calls)
    with local_cluster(workers=2, threads=1) as client:
        victims = [min(client.run(os.getpid).values())]

        def kill_at_step_four(event):
            if isinstance(event, engine.Point) and event.step == 4:
                os.kill(victims.pop(), signal.SIGKILL)

        with engine.listening(kill_at_step_four):
            assert_array_equal(fit(), expected)
    assert not victims

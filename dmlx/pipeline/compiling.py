"""Compiling a run's kernels on several cores.

A process compiles one kernel at a time, and only when a fit first calls it. So once a run turns out to need compiling,
other processes fit its models on the first rows. That puts the kernels that the run is about to need, and few others,
in the machine's cache.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.cluster.processes import BackgroundProcesses
from dmlx.data.inputs import as_table
from dmlx.engine._dask_compat import process_memory_limit
from dmlx.evaluation.scorer import is_scorable
from dmlx.evaluation.scoring import evaluate
from dmlx.explanations.drivers import drivers_of
from dmlx.models.pipeline import as_estimator
from dmlx.monitoring.summaries import summarise
from dmlx.pipeline.estimators import ModelSetup
from dmlx.pipeline.preparation import Run
from dmlx.pipeline.schema import PipelineSpec

_MAX_PROCESSES = 4
_MACHINE_BYTES_PER_PROCESS = 1.5e9  # a process takes a third of this, beside the workers and outside their limits
_MIN_ROWS = 100
_FEW_CELLS = 20_000
_ENSEMBLE_CELLS = 2**22  # a small table has kernels of its own, and two trees are quick even on this many cells
_N_RESAMPLES = 20
_N_STEPS = 2
_STEP_PARAMETERS = ("n_estimators", "max_iter")


@contextmanager
def compiling_ahead(run: Run, is_local: bool) -> Iterator[Callable[[], None]]:
    """Yield a function that starts the processes when it is first called. They end with the block at the latest.

    Unless the cluster `is_local`, there are none, since its workers have caches of their own.
    """
    processes = BackgroundProcesses()
    first_call = threading.Lock()
    # The workers start with the first model. A process that did so too would mostly wait for them, or they for it.
    setups = list(reversed(run.models.values()))
    n_affordable = int(process_memory_limit() / _MACHINE_BYTES_PER_PROCESS)
    with engine.in_this_process():
        n_processes = min(engine.cores() - 1, len(setups), n_affordable, _MAX_PROCESSES) if is_local else 0

    def start() -> None:
        if first_call.acquire(blocking=False):
            for number in range(n_processes):
                processes.start(_fit_briefly, setups[number::n_processes], run.file.spec)

    try:
        yield start
    finally:
        processes.close()


def _fit_briefly(setups: list[ModelSetup], spec: PipelineSpec) -> None:
    """Fit and score each model on the first rows. This says nothing, since the run reports what is really wrong."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with engine.inline(), warnings.catch_warnings(action="ignore"):
        for setup in setups:
            with suppress(Exception):
                fit_on_first_rows(setup, spec)


def fit_on_first_rows(setup: ModelSetup, spec: PipelineSpec) -> None:
    """Fit, score and explain a model of two trees or rounds on the first rows of its table."""
    table = setup.inputs.table
    model = _with_few_steps(setup.given)
    is_ensemble = any(name.rpartition("__")[2] == "n_estimators" for name in model.get_params())
    rows = table.first_rows(max(_MIN_ROWS, (_ENSEMBLE_CELLS if is_ensemble else _FEW_CELLS) // len(table.columns)))
    brief = setup.with_table(as_table(pa.Table.from_arrays(rows.columns, schema=table.schema)))._replace(given=model)
    fitted = clone(brief.model).fit_inputs(brief.training)
    if is_scorable(fitted):
        arguments = brief.arguments(spec) | {"n_resamples": min(spec.evaluate.n_resamples, _N_RESAMPLES)}
        evaluate(
            fitted, brief.inputs.table, scoring=spec.evaluate.metrics, pos_label=brief.pos_label(spec), **arguments
        )
    summarise(fitted, brief.inputs.table)
    drivers_of(fitted, brief.inputs.table)  # this comes last, since some models have none


def _with_few_steps(model: Any) -> Any:
    """Return a quick copy of the model or, for a search, of the model that it searches."""
    is_search = "refit" in as_estimator(model).get_params(deep=False)
    model = clone(model.estimator if is_search else model)
    names = (name for name in model.get_params() if name.rpartition("__")[2] in _STEP_PARAMETERS)
    return model.set_params(**dict.fromkeys(names, _N_STEPS))

"""The refusals that a run's steps would give before they train, met by dry runs of those very steps.

No refusal is listed here. `engine.dry_run` runs a step's own code, and stops each fit where it would start to train.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from sklearn.base import clone

import dmlx
from dmlx import engine
from dmlx.data.inputs import as_table
from dmlx.data.table import Table
from dmlx.engine import dry_run
from dmlx.evaluation.scorer import is_scorable
from dmlx.models.ensemble.base import Ensemble
from dmlx.models.jobs import is_small
from dmlx.models.preprocessing.base import Transformer
from dmlx.pipeline.analyses import run_bootstrap, run_diagnostic
from dmlx.pipeline.preparing import Run
from dmlx.pipeline.setup import Setup

# In a small table one fold may lack a class, or have too few rows. In a large one, the first fold stands for all.
_FOLDS_OF_A_SMALL_TABLE = 10


def check_models(run: Run) -> None:
    """Raise what any model's fit, cross-validation or diagnostics would raise before it trains.

    The run must have passed `check_rows`. A table remembers its profile, so a later fit on the same table object does
    not make that pass again.
    """
    with engine.span("check models"):
        collected: dict[Table, Table] = {}
        for name, setup in run.models.items():
            table = setup.inputs.table
            if is_small(table):
                # Here the round trips to a cluster would cost more than the work.
                if table not in collected:
                    collected[table] = as_table(pa.Table.from_arrays(table.to_arrow().columns, schema=table.schema))
                setup = setup._replace(inputs=replace(setup.inputs, table=collected[table]))
            with engine.inline() if table in collected else nullcontext(), run.file.blaming("models", name):
                for step in _steps(run, name, setup):
                    _dry_run(step, _FOLDS_OF_A_SMALL_TABLE if table in collected else 1)


def _steps(run: Run, name: str, setup: Setup) -> list[Callable[[], Any]]:
    spec = run.file.spec
    steps: list[Callable[[], Any]] = [partial(clone(setup.model).fit_inputs, setup.training)]
    if is_scorable(setup.model):
        options = {"scoring": spec.evaluate.metrics, "pos_label": setup.pos_label(spec), **setup.arguments(spec)}
        steps.append(partial(dmlx.cross_validate, setup.model, setup.inputs.table, cv=setup.cv, **options))
    kinds = spec.diagnostics[name].by_kind if name in spec.diagnostics else {}
    return steps + [partial(run_diagnostic, run.file, name, setup, kind) for kind in kinds]


def check_bootstraps(run: Run) -> None:
    """Raise what the bootstraps would. A run needs no such check, since it does them before it trains any model.

    Most of their refusals come from the rows, so they are computed: on a large table with only two resamples.
    """
    file = run.file
    if not is_small(run.table):
        brief = {name: entry.model_copy(update={"n_resamples": 2}) for name, entry in file.spec.bootstrap.items()}
        file = replace(file, spec=file.spec.model_copy(update={"bootstrap": brief}))
    for name, statistic in run.statistics.items():
        with engine.span(f"check {name}"):
            _dry_run(partial(run_bootstrap, file, name, statistic, run.table), 1)


def _dry_run(step: Callable[[], Any], n_folds: int) -> None:
    """Transformers are fitted, since the next step needs their output, and ensembles go on to their members."""
    with engine.without_checkpoints(), dry_run.stopping_before_training((Transformer, Ensemble), n_folds):
        step()

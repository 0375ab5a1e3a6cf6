"""Fitting a model on replicates. A replicate is a column of weights over the same table, so no row is copied."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx.data.dataset import Inputs
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.evaluation.bootstrap.draws import Draws, replicate_counts
from dmlx.models.jobs import run_jobs


def fit_replicates(
    inputs: Inputs, unit: str, draws: Draws, replicates: range, fit: Callable[[Inputs, int], Any]
) -> list[list[Any]]:
    """``fit(weighted inputs, replicate)`` for each replicate and cell. The column `unit` is hidden from it."""
    roles = partial(
        Inputs,
        target=inputs.target,
        groups=inputs.groups,
        has_names=inputs.has_names,
        in_time=inputs.in_time,
        time=inputs.time,
    )
    jobs = [(replicate, cell) for replicate in replicates for cell in range(draws.n_cells)]
    found = run_jobs("bootstrap-fit", inputs.table, partial(_fit, fit, roles, unit, inputs.weight, draws), jobs)
    return [found[start : start + draws.n_cells] for start in range(0, len(found), draws.n_cells)]


def _fit(fit: Callable, roles: Callable, unit: str, weight: str | None, draws: Draws, table: Table, job: Any) -> Any:
    replicate, cell = job
    if draws.n_cells > 1:
        table = table.keep_rows(_in_cell, [unit], draws, cell)
    given = [] if weight is None else [weight]
    table = table.derive([(unit, pa.float64())], _weights, [unit, *given], weight, draws, replicate).drop(given)
    return fit(roles(table, weight=unit), replicate)


def _in_cell(rows: pa.Table, draws: Draws, cell: int) -> np.ndarray:
    return draws.cells_of(rows.column(0).to_numpy()) == cell


def _weights(rows: pa.Table, weight: str | None, draws: Draws, replicate: int) -> list[np.ndarray]:
    counts, own = replicate_counts(rows.column(0).to_numpy(), draws, replicate), weights_of(Block(0, rows), weight)
    return [counts * (1.0 if own is None else own)]

"""Rough times for reading a table on one core, from which the engine decides whether a job is short."""

import math
from itertools import chain

import pyarrow as pa

from dmlx import engine
from dmlx.data.pieces import variable_columns
from dmlx.data.plan import Plan
from dmlx.data.python_step import PythonStep
from dmlx.data.sources import MemorySource

_SECONDS_PER_BYTE = 1e-9  # decoded; sending a byte from a worker to the driver costs at least as much
_SECONDS_PER_STEP_CELL = 2e-9
_SECONDS_PER_LOCAL_FILE = 5e-4
_SECONDS_PER_REMOTE_FILE = 0.03
_MAX_BYTES = 2**30  # no more are read in the driver, even if they must come there anyway
_GUESSED_VALUE_BYTES = 8
_MAX_LABEL_BYTES = 20  # longer values may be free text
_COLUMNS_PER_TEXT_BYTE = 2
_MAX_TEXT_COLUMNS = 1000  # some estimates grow with the cube of the columns, which a text's work does not


def equivalent_columns(plan: Plan, schema: pa.Schema) -> int:
    """Return how many numeric columns are as much work as those of `schema`. Free text counts by its length."""
    names = {schema.field(position).name for position in variable_columns(schema)}
    source = plan.source
    if isinstance(source, MemorySource):
        sizes = [source.rows[name].nbytes / max(1, source.n_rows) for name in names.intersection(source.schema.names)]
    else:
        sizes = [] if plan.stored is None else [plan.stored.value_bytes.get(name, 0) for name in names]
    text_bytes = sum(max(0, size - _MAX_LABEL_BYTES) for size in sizes)
    return len(schema) + min(int(_COLUMNS_PER_TEXT_BYTE * text_bytes), _MAX_TEXT_COLUMNS)


def seconds_to_read(plan: Plan, n_columns: int, *, is_collected: bool = False) -> float:
    """Return how long this process takes to compute so many columns, or infinity if that needs the workers.

    If all the rows are collected in the driver, decoding them costs nothing extra, since it spares sending them.
    """
    if plan.is_deferred:
        return math.inf  # the tables that are joined or aggregated may be of any size
    n_rows = plan.source.n_rows
    stored = plan.stored
    long_value_bytes = 0 if stored is None else sum(stored.value_bytes.values())
    n_bytes = n_rows * (n_columns * _GUESSED_VALUE_BYTES + long_value_bytes)
    if n_bytes > _MAX_BYTES or (constants := _constants_if_here(plan)) is None:
        return math.inf
    if any(isinstance(value, PythonStep) for value in chain(constants, *(step.args for step in plan.steps))):
        return math.inf  # a user's function may take any time
    seconds = 0.0 if is_collected and not plan.is_filtered else n_bytes * _SECONDS_PER_BYTE
    if stored is not None:
        seconds += sum(_SECONDS_PER_LOCAL_FILE if file.is_local else _SECONDS_PER_REMOTE_FILE for file in stored.files)
    n_step_columns = sum(max(len(step.needs), len(step.makes or ())) for step in plan.steps)
    models = (value for value in constants if hasattr(value, "_seconds_to_predict"))
    seconds += sum(model._seconds_to_predict(n_rows) for model in models)
    return seconds + n_rows * n_step_columns * _SECONDS_PER_STEP_CELL


def _constants_if_here(plan: Plan) -> list[object] | None:
    """Return the values that the plan's tasks get, such as models, or None if the workers hold any of their inputs."""
    source = plan.source
    # Any one column shows where the rows are, but one whose files disagree on its type cannot be read.
    field = next((field for field in source.schema if field.name not in getattr(plan.stored, "conflicts", ())), None)
    stream = None if field is None else source.stream(0, source.n_rows, pa.schema([field]))
    return engine.constants_if_here([stream, *((step.args, step.per_source_batch) for step in plan.steps)])

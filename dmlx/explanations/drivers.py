"""A model's drivers: the columns that move its predictions most, and which of their values raise and lower them.

A column's strength is its mean absolute SHAP value on a small sample. Its direction comes from the mean SHAP value of
each category, or of each fifth of the ordered values. The sample's size follows from the model alone, so the result is
the same on any cluster. It reads at most 16 blocks, and explaining it takes a fraction of a second in the driver.
"""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import comparable
from dmlx.data.plan import block_rows, read_blocks
from dmlx.data.table import Table
from dmlx.explanations.dependence import is_categorical
from dmlx.explanations.outputs import Explained, explained_class
from dmlx.explanations.tree_shap import TILE_ROWS
from dmlx.models.base import Estimator, is_state
from dmlx.models.inference import prediction_table
from dmlx.models.trees.estimator import TreeModel
from dmlx.sampling.streams import stream_key, uniforms

_MAX_DRIVERS = 8
_MIN_ROWS = 128
_MAX_ROWS = 1024
_USUAL_SECONDS = 0.15
_MAX_SECONDS = 0.6
_MAX_STRETCHES = 16
_FOREST_NODES = 400_000  # of a larger forest only the first trees are explained, which are a random sample of them
_MIN_TREES = 5
_MIN_GROUP_ROWS = 5  # a rarer value is not named: its effect is uncertain, and it could identify a row
_N_RANGES = 5
_MAX_NAMED_VALUES = 2
_MIN_WORDS_OF_TEXT = 4
_MAX_VALUE_LENGTH = 40
_MIN_SHARE_OF_VARIATION = 0.35  # that ranges of values must account for, or there is no clear pattern
_MIN_STEADINESS = 0.75  # the net change from the first range to the last, over the sum of the changes between them
_MISSING = "missing"

Direction = Literal["up", "down", "varies"]


class Driver(NamedTuple):
    """One column's influence."""

    column: str
    share: float  # of the sum of all the columns' mean absolute SHAP values
    direction: Direction | None = None  # of an ordered column: what its higher values do to the prediction
    raised_by: str | None = None
    lowered_by: str | None = None


class Drivers(NamedTuple):
    """The strongest columns, in order, and the size of the sample that they were found on."""

    columns: list[Driver]
    n_rows: int


def drivers_of(model: Estimator, table: Table, pos_label: Any = None, random_state: int | None = 0) -> Drivers | None:
    """Return a fitted model's drivers in `table`, or None if that would take long.

    A model without SHAP values raises a `DmlxError`. Several classes have no direction unless `pos_label` names one.
    """
    model = model.delegate().frozen_copy()
    # Each predicted class of several is explained separately, and costs at least a whole tile of rows.
    n_classes = len(model.labels_) if explained_class(model, pos_label) is None else 1
    fewest_rows = max(_MIN_ROWS, n_classes * TILE_ROWS)
    _drop_trees_of_large_forests(model, _FOREST_NODES * _MIN_ROWS // fewest_rows)
    explained = Explained(model, pos_label)
    seconds_per_row = max(explained.seconds_per_row, 1e-9)
    if seconds_per_row * fewest_rows > _MAX_SECONDS:
        return None
    n_rows = int(np.clip(_USUAL_SECONDS / seconds_per_row, _MIN_ROWS, _MAX_ROWS))
    rows = _sample(table.select(model.input_columns), n_rows, random_state)
    with engine.in_this_process(), engine.single_threaded_blas():
        values = prediction_table(explained, rows).to_arrow()
    effects = {name.removeprefix("shap_"): values[name] for name in values.column_names if name.startswith("shap_")}
    strengths = pd.Series({name: np.abs(effect.to_numpy()).mean() for name, effect in effects.items()})
    strongest = (strengths[strengths > 0] / strengths.sum()).nlargest(_MAX_DRIVERS)
    has_one_score = "explained_class" not in values.column_names
    drivers = []
    for name, share in strongest.items():
        directions: tuple[Any, ...] = ()
        if has_one_score and name in rows.column_names:  # an embedding is there only as its elements
            directions = _directions(model, rows, str(name), pd.Series(effects[name].to_numpy()))
        drivers.append(Driver(str(name), float(share), *directions))
    return Drivers(drivers, len(rows))


def _drop_trees_of_large_forests(model: Any, max_nodes: int) -> None:
    """Shorten each large forest within `model`, which must be a frozen copy."""
    if isinstance(model, TreeModel):
        model.trees_ = model.trees_[: max(_MIN_TREES, max_nodes // len(model.trees_[0].nodes))]
    elif isinstance(model, list | tuple):
        for part in model:
            _drop_trees_of_large_forests(part, max_nodes)
    elif isinstance(model, Estimator):
        _drop_trees_of_large_forests([value for name, value in vars(model).items() if is_state(name)], max_nodes)


def _sample(table: Table, n_rows: int, random_state: int | None) -> pa.Table:
    """Return about `n_rows` random rows. A long table gives them from evenly spaced stretches."""
    length = block_rows(len(table.columns))
    n_stretches = min(_MAX_STRETCHES, math.ceil(len(table) / length))
    bounds = [len(table) * number // n_stretches for number in range(n_stretches + 1)]
    offsets = table.source_batch_offsets()
    key = stream_key(random_state, "drivers")
    make = engine.stage("table-sample")
    tasks = []
    for start, stop in pairwise(bounds):
        stretch = range(start, min(stop, start + length))
        read_args, skip = table.plan.read_rows(stretch, offsets, table.columns)
        tasks.append(make(_draw, read_args, skip, stretch, key, n_rows // n_stretches))
    return pa.concat_tables(engine.compute(tasks))


def _draw(read_args: tuple, skip: int, stretch: range, key: int, n_rows: int) -> pa.Table:
    """Worker code: return the `n_rows` of a stretch that have the lowest random numbers."""
    (block,) = read_blocks(read_args, skip, stretch, len(stretch), None, math.inf)
    return block.rows.take(np.sort(np.argsort(uniforms(key, stretch.start, stretch.stop), stable=True)[:n_rows]))


def _directions(model: Any, rows: pa.Table, name: str, effects: pd.Series) -> tuple[Any, ...]:
    """Return the `direction`, `raised_by` and `lowered_by` of a column, whose SHAP values are `effects`."""
    column = rows[name]
    values = comparable(column.cast(getattr(column.type, "value_type", column.type))).to_pandas()
    effects = effects - effects.mean()
    if pa.types.is_string(column.type) and values.nunique() > len(values) / 2:
        words = values.str.lower().str.findall(r"\w+").explode().dropna()
        if len(words) >= _MIN_WORDS_OF_TEXT * values.count():
            return None, *_strongest_words(words, effects)
    if is_categorical(model, rows.field(name)) or values.nunique() <= 2:
        means = _group_means(effects, values.map(_value_text, na_action="ignore").fillna(_MISSING))
        return None, *(" or ".join(_strongest(sign * means)) or None for sign in (1, -1))
    fifths = np.floor((values.rank() - 0.5) / values.count() * _N_RANGES).fillna(-1)  # missing values get -1
    means = _group_means(effects, fifths)
    if fifths.map(means).abs().sum() <= _MIN_SHARE_OF_VARIATION * effects.abs().sum():
        return "varies", None, None
    steps = np.diff(means[means.index >= 0])
    is_steady = abs(steps.sum()) > _MIN_STEADINESS * np.abs(steps).sum()
    direction = ("up" if steps.sum() > 0 else "down") if is_steady else "varies"
    ends = ["earlier", "later"] if pa.types.is_temporal(column.type) else ["lower", "higher"]
    ends = ["shorter", "longer"] if pa.types.is_duration(column.type) else ends

    def values_that_move(sign: int) -> str:
        extreme = (sign * means).idxmax()
        if is_steady:
            end = f"{ends[int(sign * steps.sum() > 0)]} values"
            return f"{_MISSING} or {end}" if extreme < 0 else end
        within = values[fifths == extreme]
        return _MISSING if extreme < 0 else " to ".join(dict.fromkeys(map(_value_text, (within.min(), within.max()))))

    return direction, values_that_move(1), values_that_move(-1)


def _strongest_words(words: pd.Series, effects: pd.Series) -> list[str | None]:
    """Return the words of the texts with the highest and the lowest effects. `words` is indexed by row."""
    pairs = words.rename("word").reset_index().drop_duplicates()
    means = _group_means(pairs["index"].map(effects), pairs["word"])
    evidence = means * np.sqrt(pairs["word"].value_counts()[means.index])  # a rare word's mean is noisy
    ends = [" or ".join(f'"{_value_text(word)}"' for word in _strongest(sign * evidence)) for sign in (1, -1)]
    return [f"text with {named}" if named else None for named in ends]


def _group_means(effects: pd.Series, groups: pd.Series) -> pd.Series:
    by_group = effects.groupby(groups)
    return by_group.mean()[by_group.size() >= _MIN_GROUP_ROWS]


def _strongest(means: pd.Series) -> list[str]:
    """Return the groups with the highest means, if those are positive and at least half of the highest."""
    return list(means[(means > 0) & (means >= means.max() / 2)].nlargest(_MAX_NAMED_VALUES).index)


def _value_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value if value % 1 == 0 else float(f'{value:.4g}'):.15g}"
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = text.removesuffix(" 00:00:00") if isinstance(value, pd.Timestamp) else text
    return f"{text[: _MAX_VALUE_LENGTH - 1]}…" if len(text) > _MAX_VALUE_LENGTH else text or "empty"

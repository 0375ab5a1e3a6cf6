"""Permutation importance: how much worse a fitted model scores when one column is shuffled.

The shuffle is over the whole table, so sorted files hide nothing. One shuffle a repeat serves every column: it puts a
second, permuted copy of the features beside the first, and each column in turn is swapped for its copy.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.data.grouping import row_bytes, with_placed
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.evaluation.bootstrap.intervals import percentile
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import Assessment, Resampling, Scorer, metrics_for, with_own_groups
from dmlx.models.inference import copy_columns, feature_table
from dmlx.models.jobs import run_jobs
from dmlx.models.pipeline import as_estimator
from dmlx.plots.specs import Bars, ChartSpec
from dmlx.sampling.streams import permutation, stream_key

MOST_REPEATS = 1000


def permutation_importance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: str | None = None,
    n_repeats: int = 5,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
    n_jobs: int | None = None,
) -> "Importances":
    """For each of the model's columns, the loss in one score when it is shuffled. `X` should be held-out rows."""
    rules.whole(1, MOST_REPEATS).check("n_repeats", n_repeats)
    rules.N_JOBS.check("n_jobs", n_jobs)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    check_is_fitted(model := as_estimator(model))
    metrics = metrics_for(model, scoring)
    resampling.check_size(int(n_repeats) * len(model.input_columns))
    model, inputs = model.delegate(), _needed(model, Inputs.to_score(X, y, sample_weight, groups))
    with engine.span("permutation importance"), engine.limited_threads(n_jobs):
        scorer = Scorer.after_fitting(model, inputs, metrics[:1], pos_label, resampling)
        if (scoring is not None and len(metrics) > 1) or (
            len(scorer.task.classes or ()) and len(scorer.task.outputs) > 1
        ):
            raise DmlxError(
                f"permutation_importance needs one score, and {scoring!r} gives several. "
                "Name one metric, and its class with pos_label."
            )
        inputs = replace(inputs, table=inputs.table.held_if_small())
        intact, columns = scorer.assess(model, inputs), model.input_columns
        copies = [inputs.table.unused_name(f"shuffled {name}") for name in columns]
        roles = partial(Inputs, target=inputs.target, weight=inputs.weight, groups=inputs.groups)
        score = partial(_score_swapped, model, scorer, roles, inputs.table.columns)
        repeats = []
        for repeat in range(n_repeats):
            table = _beside_shuffled(inputs.table, columns, copies, stream_key(random_state, "permutations", repeat))
            repeats.append(run_jobs("importance-score", table, score, list(zip(columns, copies, strict=True))))
    sign = 1 if intact.greater_is_better[0] else -1
    losses = sign * (_first_score(intact) - np.array([list(map(_first_score, found)) for found in repeats]))
    return Importances(
        intact.scores[0].metric, columns, losses[..., 0].T, losses[..., 1:].mean(axis=0), confidence_level
    )


def _needed(model: Any, inputs: Inputs) -> Inputs:
    inputs = with_own_groups(model, inputs)
    roles = [name for name in (inputs.target, inputs.weight, inputs.groups) if name is not None]
    table = feature_table(model, inputs.table, inputs.has_names, ignore=roles)
    return replace(inputs, table=table.select(list(dict.fromkeys([*model.input_columns, *roles]))), has_names=True)


def _first_score(found: Assessment) -> np.ndarray:
    """On the rows themselves, and then on each resample."""
    return np.append(found.scores[0].value, found.resampled[:, 0])


def _score_swapped(model: Any, scorer: Scorer, roles: Any, kept: list[str], table: Table, job: Any) -> Assessment:
    name, copy = job
    return scorer.assess(model, roles(copy_columns(table, [copy], [name]).select(kept)))


def _beside_shuffled(table: Table, columns: list[str], copies: list[str], key: int) -> Table:
    moved = table.blocks(columns, kept_a_row=row_bytes(len(columns))).map(_with_new_places, key, len(table))
    return with_placed(table, pa.schema(zip(copies, table.schema_of(columns).types, strict=True)), moved)


def _with_new_places(block: Block, key: int, n_rows: int) -> tuple[pa.Table, np.ndarray]:
    return block.rows, permutation(key, np.arange(block.start, block.start + block.rows.num_rows), n_rows)


@dataclass(frozen=True, repr=False, eq=False)
class Importances(Result):
    """A positive importance means a worse score, whichever way the metric runs."""

    metric: str
    columns: list[str]
    importances: np.ndarray  # (columns, repeats)
    _resampled: np.ndarray  # (columns, resamples)
    _level: float

    @property
    def importances_mean(self) -> np.ndarray:
        return self.importances.mean(axis=1)

    @property
    def importances_std(self) -> np.ndarray:
        return self.importances.std(axis=1)

    @property
    def title(self) -> str:
        return f"Permutation importance by {self.metric}"

    @property
    def summary(self) -> pd.DataFrame:
        """The most important column first. Its interval is from resampling rows, and `std` is between shuffles."""
        summary = pd.DataFrame({"importance": self.importances_mean}, pd.Index(self.columns, name="column"))
        if self._resampled.size:
            summary[["low", "high"]] = [percentile(values, self._level) for values in self._resampled]
        summary["std"] = self.importances_std
        if (undefined := (~np.isfinite(self._resampled)).sum(axis=1)).any():
            summary["undefined"] = undefined
        return summary.sort_values("importance", ascending=False, kind="stable")

    def report_items(self) -> list[ChartSpec]:
        summary = self.summary
        ends = (summary["low"].to_numpy(), summary["high"].to_numpy()) if "low" in summary else None
        label = f"loss in {self.metric} when shuffled"
        return [Bars(self.title, label, list(summary.index), summary["importance"].to_numpy(), ends)]

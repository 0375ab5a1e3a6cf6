"""Whether a run is long enough to be worth starting a local cluster, which takes a second or two."""

import math

from dmlx import engine
from dmlx.data.costs import equivalent_columns, seconds_to_read
from dmlx.evaluation.trials import seconds_to_validate
from dmlx.pipeline.preparation import Run

_FITS_PER_DIAGNOSTIC = 20


def needs_cluster(run: Run) -> bool:
    """Return whether a rough estimate of the run's work on one core exceeds a few seconds, or there is none."""
    if engine.requested_plan() == "spread":
        return True
    spec = run.file.spec
    plan = run.table.plan
    seconds = seconds_to_read(plan, len(run.table.schema))
    if math.isinf(seconds):
        return True
    n_rows = plan.source.n_rows
    for name, statistic in run.statistics.items():
        seconds += n_rows * spec.bootstrap[name].n_resamples * statistic.seconds_per_draw
    for name, setup in run.models.items():
        shape = (n_rows, equivalent_columns(plan, setup.inputs.table.schema))
        n_further_fits = 1 + _FITS_PER_DIAGNOSTIC * len(spec.diagnostics_of(name))
        seconds += n_further_fits * setup.model._seconds_to_fit(*shape)
        seconds += seconds_to_validate([setup.model], setup.cv, spec.evaluate.n_resamples, *shape)
    return seconds > engine.tuning.max_seconds_without_cluster

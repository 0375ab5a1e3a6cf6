"""Which plan grows the trees."""

import dask

from dmlx import rules


def asked_plan() -> str:
    """The Dask setting ``dmlx.plan``, for forests and boosting alike."""
    plan = dask.config.get("dmlx.plan", "auto")
    rules.one_of("auto", "replicated", "spread").check("The Dask setting dmlx.plan", plan)
    return plan

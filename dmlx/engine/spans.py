"""Dask's spans for dmlx's graphs, with a history that stays bounded over any number of them."""

import uuid
from contextlib import AbstractContextManager, nullcontext

import dask
import distributed

_PREFIX = "dmlx-"
MOST_GROUPS = 2000


def within(scope: tuple[str, ...], client: distributed.Client) -> AbstractContextManager[object]:
    """Put new tasks in the nested spans of `scope`.

    `distributed.span` would open new spans for every graph, and the scheduler keeps them all. Here a client's graphs
    of one scope share theirs.
    """
    if not scope:
        return nullcontext()
    outer = dask.get_annotations().get("span") or {"name": (), "ids": ()}
    paths = (repr((client.id, outer["ids"], scope[:depth])) for depth in range(1, len(scope) + 1))
    ids = (f"{_PREFIX}{uuid.uuid5(uuid.NAMESPACE_OID, path)}" for path in paths)
    return dask.annotate(span={"name": (*outer["name"], *scope), "ids": (*outer["ids"], *ids)})


def trim_history(most_groups: int, dask_scheduler: distributed.Scheduler) -> None:
    """Runs on the scheduler, which remembers every stage of every graph: keep the latest `most_groups` of dmlx's."""
    known = getattr(dask_scheduler.extensions.get("spans"), "spans", {})
    spans = [span for name, span in known.items() if name.startswith(_PREFIX)]
    past = [(group, span) for span in spans for group in span.groups if group.name not in dask_scheduler.task_groups]
    dropped = set()
    for group, span in sorted(past, key=lambda pair: -pair[0].stop)[most_groups:]:
        if len(span.groups) > 1:  # a span without any has no end
            span.groups.remove(group)
            dropped.add(group)
    for computation in dask_scheduler.computations:
        computation.groups -= dropped
    for span in spans:
        if span.metadata:
            del span.metadata["collections"][1:]

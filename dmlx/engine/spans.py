"""Spans, which label work for displays. On a cluster, the outermost one also lists the work on the dashboard."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from dmlx.engine import context
from dmlx.engine.backends import current_backend


@contextmanager
def span(name: str) -> Iterator[None]:
    """Label the work in the block, for progress events and the dashboard's spans."""
    with _listing(name, ()), context.scope.set_to((*context.scope.get(), name)):
        report = context.reporter("", 1)
        report(0)
        yield
        report(1)


def listed_as(name: str) -> AbstractContextManager[None]:
    """List the block's spans, such as folds, under one `name` on the dashboard, unless they are part of other work."""
    return _listing(name, (name,))


def _listing(name: str, outer_spans: tuple[str, ...]) -> AbstractContextManager[None]:
    if context.scope.get() or context.listeners.get() or "distributed" not in sys.modules:
        return nullcontext()
    client = getattr(current_backend(), "client", None)
    if client is None:
        return nullcontext()
    from dmlx.cluster.runs import listing_if_slow

    return listing_if_slow(client, name, outer_spans)

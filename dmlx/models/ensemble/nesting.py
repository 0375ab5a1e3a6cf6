"""What a model, and the models inside it, need of a profile that is made for them."""

from collections.abc import Iterator
from typing import Any

from dmlx.models.base import Estimator


def profile_needs(model: Estimator) -> dict[str, Any]:
    """The arguments `bins` and `categorical` of `load_dataset`."""
    models = list(_with_nested(model))
    declared = (getattr(own, "categorical_features", None) for own in models)
    return {
        "bins": max(getattr(own, "max_bins", 0) for own in models),
        "categorical": [entry for entries in declared if entries is not None for entry in entries],
    }


def _with_nested(model: Estimator) -> Iterator[Estimator]:
    """An ensemble has a `_member`, and a search an `estimator`. A Pipeline profiles what its own steps make."""
    yield model
    inner = getattr(model, "_member", getattr(model, "estimator", None))
    if isinstance(inner, Estimator):
        yield from _with_nested(inner)

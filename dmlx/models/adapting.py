"""What evaluation, prediction and saving accept as a model."""

from typing import Any

from sklearn.pipeline import Pipeline

from dmlx.errors import DmlxError
from dmlx.models.base import Estimator
from dmlx.models.pipeline import Chain, chain_of


def as_estimator(model: Any) -> Estimator:
    """A dmlx estimator as it is, or a Pipeline of dmlx steps as an estimator of its final model's kind."""
    if isinstance(model, Pipeline):
        return chain_of(model)
    if not isinstance(model, Estimator):
        raise DmlxError(f"Expected a dmlx estimator, not a {type(model).__module__}.{type(model).__name__}.")
    return model


def as_given(model: Any) -> Any:
    """The inverse of `as_estimator`: what a user should be handed."""
    return model.to_pipeline() if isinstance(model, Chain) else model

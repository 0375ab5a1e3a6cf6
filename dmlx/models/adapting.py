"""What evaluation, prediction and saving accept as a model."""

from typing import Any

from dmlx.errors import DmlxError
from dmlx.models.base import Estimator


def as_estimator(model: Any) -> Estimator:
    if not isinstance(model, Estimator):
        raise DmlxError(f"Expected a dmlx estimator, not a {type(model).__module__}.{type(model).__name__}.")
    return model

"""Which quantile a model predicts, so that it can be judged by the pinball loss at that level."""

from typing import Any

from sklearn.pipeline import Pipeline

from dmlx.models.pipeline import Chain
from dmlx.rules import number


def predicted_quantile(model: Any) -> float | None:
    """Return the level of the quantile that `model` is fitted to predict, or None if it predicts something else.

    A Pipeline predicts what its last step does, and an ensemble what its members do, which may be scikit-learn's.
    A class can give its own answer in a method `_predicted_quantile`, as a search does.
    """
    if hasattr(type(model), "_predicted_quantile"):
        return model._predicted_quantile()
    if isinstance(model, Chain):
        return predicted_quantile(model.final)
    if isinstance(model, Pipeline):
        return predicted_quantile(model.steps[-1][1])
    params = model.get_params(deep=False) if hasattr(model, "get_params") else {}
    if params.get("estimator") is not None:
        return predicted_quantile(params["estimator"])
    if params.get("loss") == "quantile":
        level = params.get("quantile", params.get("alpha"))
    else:
        level = params["quantile"] if type(model).__name__ == "QuantileRegressor" else None
    # A level that is not valid is reported by the model's own checks.
    return float(level) if level is not None and number(0, 1).accepts(level) else None

"""The losses of gradient boosting and of the linear models.

A model gives each row raw scores: one for a number or for two classes, and otherwise one for each class. Softmax
couples a row's scores. Under the other losses, each score is a problem of its own: its class against the rest.

Each loss is a subclass of `Loss`. Boosting calls its methods on whole blocks of rows. The linear solvers work row by
row inside kernels, which cannot call methods, so they take its `compiled` form and the `formulas`.

To add a loss, subclass `Loss`, list it under the estimator's ``loss`` parameter, and regenerate the JSON
Schema with ``dmlx schema``.

- For boosting, define `name`, `baseline`, `fill_derivatives` and `loss_per_row`. `Squared` is a short example.
  Set `has_log_link` and `is_logarithmic` if a prediction is the exponential of its score, and `leaf_quantile` if the
  loss has no curvature. Name it in the `_rules` and `_loss` of ``models/trees/boosting/estimators.py``.
- For the linear models, give it a new `kind` and its `curvature`, and add a branch for that kind to `score_loss`
  and to `derivatives.fill_derivatives`. `SquaredHinge` is a short example.
"""

from dmlx.optimize.losses.base import BlockDerivatives, BlockScores, BlockTargets, CompiledLoss, Loss, Total
from dmlx.optimize.losses.classification import Hinge, Logistic, Softmax, SquaredHinge
from dmlx.optimize.losses.formulas import (
    HINGE,
    HUBER,
    LOGISTIC,
    SOFTMAX,
    SQUARED,
    SQUARED_HINGE,
    TWEEDIE,
    far_target,
    score_loss,
    tweedie_loss,
)
from dmlx.optimize.losses.regression import Absolute, Huber, Quantile, Squared
from dmlx.optimize.losses.tweedie import Tweedie

__all__ = [
    "HINGE",
    "HUBER",
    "LOGISTIC",
    "SOFTMAX",
    "SQUARED",
    "SQUARED_HINGE",
    "TWEEDIE",
    "Absolute",
    "BlockDerivatives",
    "BlockScores",
    "BlockTargets",
    "CompiledLoss",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Quantile",
    "Softmax",
    "Squared",
    "SquaredHinge",
    "Total",
    "Tweedie",
    "far_target",
    "score_loss",
    "tweedie_loss",
]

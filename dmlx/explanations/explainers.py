"""Which explainer each model has, and what its raw score is. A classifier's explainer has an output for each class."""

from typing import Any, Literal

import numpy as np

from dmlx.decisions.base import Wrapper
from dmlx.decisions.calibration import CalibratedClassifierCV
from dmlx.errors import DmlxError
from dmlx.explanations.attribution import Explainer
from dmlx.explanations.blends import AfterSteps, Average, Exponential, OnFeatures, Probabilities, TwoSided, WithOffset
from dmlx.explanations.kernels import KernelExplainer
from dmlx.explanations.linear import LinearExplainer
from dmlx.explanations.origins import Origins, Players
from dmlx.explanations.trees import TreeExplainer
from dmlx.models.base import Classifier
from dmlx.models.ensemble.bagging import BaggingClassifier, BaggingRegressor
from dmlx.models.ensemble.voting import VotingClassifier, VotingRegressor
from dmlx.models.foreign.adapter import ForeignModel
from dmlx.models.linear.estimator import LinearModel
from dmlx.models.linear.nystroem import KernelModel
from dmlx.models.pipeline import Chain
from dmlx.models.rank.pointwise import PointwiseRanker
from dmlx.models.trees.boosting.model import BoostedModel
from dmlx.models.trees.estimator import TreeModel

# What is explained: a model's own raw score or, in a blend, its prediction or probability, or its vote.
Scale = Literal["raw", "prediction", "vote"]

_Blend = BaggingClassifier | BaggingRegressor | VotingClassifier | VotingRegressor


def explainer_of(model: Any, origins: Origins, scale: Scale = "raw") -> Explainer:
    """Return the explainer of a fitted model, or raise the reason why it has none."""
    model = _unwrapped(model, scale)
    if isinstance(model, Chain):
        for number, (_, step) in enumerate(model.steps_):
            origins = origins.renamed(step.input_columns) if number and not step.has_names_ else origins
            origins = origins if step is model.final else origins.after(step)
        return AfterSteps(explainer_of(model.final, origins, scale), model)
    if scale == "vote" and not (isinstance(model, TreeModel) and len(model.trees_) == 1):
        raise DmlxError(
            f"Cannot explain the hard vote of a {type(model).__name__}, which is no sum over its columns. Use "
            "voting='soft', with members that give probabilities."
        )
    if isinstance(model, TreeModel):
        return TreeExplainer(model, origins, scale == "vote" or getattr(model, "_votes_hard", False))
    if isinstance(model, BaggingClassifier | BaggingRegressor):
        return OnFeatures(_average(model, origins.with_generated(model)), model)
    if isinstance(model, _Blend):
        return _average(model, origins)
    scores = _explainer_of_scores(model, origins)
    if (position := model._offset_position) is not None:
        scores = WithOffset(scores, model, Players([model.input_columns[position]], origins))
    if not isinstance(model, Classifier):
        return Exponential(scores) if scale == "prediction" and model._has_log_link else scores
    if scale == "prediction":
        return Probabilities(scores, len(model.labels_))
    return TwoSided(scores) if len(model.labels_) == 2 else scores


def _unwrapped(model: Any, scale: Scale = "raw") -> Any:
    """Return the model that computes the scores of a search, an automatic model, a wrapper or a pointwise ranker."""
    model = model.delegate()
    if isinstance(model, Wrapper | PointwiseRanker):
        if scale == "vote" or (scale == "prediction" and isinstance(model, CalibratedClassifierCV)):
            raise DmlxError(f"Cannot explain a blend of a {type(model).__name__}, which changes its model's outputs.")
        return _unwrapped(model.estimator_, scale)
    return _unwrapped(model.best_estimator_, scale) if "best_estimator_" in vars(model) else model


def _explainer_of_scores(model: Any, origins: Origins) -> Explainer:
    if isinstance(model, BoostedModel):
        return TreeExplainer(model, origins)
    if isinstance(model, LinearModel):
        return LinearExplainer(model, origins)
    if isinstance(model, KernelModel) and model.landmarks_.degree is None:
        return KernelExplainer(model, origins)
    name = type(model.estimator if isinstance(model, ForeignModel) else model).__name__
    detail = " with a polynomial kernel" if isinstance(model, KernelModel) else ""
    raise DmlxError(
        f"Cannot explain a {name}{detail}. SHAP values exist for dmlx's trees, forests, boosting, linear and RBF "
        "kernel models, and for bagging and voting of those. Try partial_dependence or permutation_importance."
    )


def _average(model: Any, origins: Origins) -> Average:
    members = model.estimators_
    explainers = []
    outputs = []
    for member in members:
        is_classifier = isinstance(model, Classifier)
        votes = is_classifier and (model.voting == "hard" or not member.has_probabilities)
        explainers.append(explainer_of(member, origins, "vote" if votes else "prediction"))
        outputs.append(member._positions_in(model.labels_).tolist() if is_classifier else [0])
    weights = getattr(model, "weights_", np.full(len(members), 1 / len(members)))
    return Average(explainers, weights, outputs, len(origins.columns))

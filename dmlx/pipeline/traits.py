"""What the report needs of a model that was fitted on all the rows, as plain values that a checkpoint can hold."""

from collections.abc import Mapping
from concurrent.futures import CancelledError
from typing import Any

from dmlx import engine
from dmlx.decisions.threshold_search import OUTCOMES
from dmlx.decisions.thresholds import ThresholdClassifier, TunedThresholdClassifierCV
from dmlx.errors import DmlxError, RunError, without_credentials
from dmlx.explanations.drivers import Drivers, drivers_of
from dmlx.metrics.measure import positive_class
from dmlx.models.linear.logistic import LogisticRegression
from dmlx.pipeline.estimators import ModelSetup
from dmlx.pipeline.schema import PipelineSpec
from dmlx.report.outcomes import DecisionRule
from dmlx.report.usefulness import ModelTraits


def traits_of(model: Any, setup: ModelSetup, spec: PipelineSpec) -> ModelTraits:
    """Return the traits of `model`, which is the fitted model of `setup`."""
    final = getattr(model, "final", model)
    weights = getattr(final, "cluster_weights_", None)
    unit = getattr(final, "unit", None)
    return ModelTraits(
        _rule_of(final, setup.pos_label(spec)),
        _drivers_if_any(model, setup, spec),
        () if weights is None else (weights / weights.sum()).tolist(),
        unit if unit in ("user", "query") else None,
    )


def _rule_of(model: Any, pos_label: Any) -> DecisionRule | None:
    if isinstance(model, LogisticRegression) and model.threshold != 0.5:
        if positive_class(model.labels_, pos_label) == 0:  # its threshold is for the second class
            return DecisionRule(1 - model.threshold, 0)
        return DecisionRule(model.threshold, 1)
    if not isinstance(model, ThresholdClassifier):
        return None
    rule = DecisionRule(float(model.threshold_), model._positive, model._response_kind == "probability")
    if not isinstance(model, TunedThresholdClassifierCV):
        return rule
    has_gains = isinstance(model.scoring, Mapping)
    gains = tuple(float(model.scoring.get(outcome, 0)) for outcome in OUTCOMES) if has_gains else None
    return rule._replace(tuned_for=model.metric_, gains=gains)


def _drivers_if_any(model: Any, setup: ModelSetup, spec: PipelineSpec) -> Drivers | None:
    """A model that cannot be explained has no drivers, and a failure to find them does not end the run."""
    try:
        return drivers_of(model, setup.inputs.table, setup.pos_label(spec), spec.seed)
    except (CancelledError, RunError):
        raise
    except DmlxError:
        return None
    except Exception as error:
        engine.report_note(f"The model's drivers could not be found: {without_credentials(str(error))}")
        return None

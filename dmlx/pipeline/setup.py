"""One model of a run, with the columns and the folds that it gets."""

from typing import Any, NamedTuple

from dmlx.data.dataset import Inputs
from dmlx.evaluation.trials import inputs_for_fit
from dmlx.models.adapting import as_estimator
from dmlx.models.base import Classifier, Estimator
from dmlx.pipeline.schema import Pipeline
from dmlx.sampling.folds import Splitter


class Setup(NamedTuple):
    given: Any  # an estimator, or a scikit-learn `Pipeline`
    inputs: Inputs  # with the time column, if only the splitter needs it
    cv: int | Splitter

    @property
    def model(self) -> Estimator:
        return as_estimator(self.given)

    @property
    def training(self) -> Inputs:
        """What a fit outside the folds gets. With folds in time, a model that holds out rows is told the time."""
        return inputs_for_fit(self.inputs, self.cv, self.model)

    @property
    def training_in_time(self) -> Inputs:
        """As `training`, but with the time for any model: for a diagnostic that holds out rows itself."""
        return inputs_for_fit(self.inputs, self.cv)

    def arguments(self, spec: Pipeline) -> dict[str, Any]:
        """The keywords that every evaluating function takes."""
        return {
            "y": self.inputs.target,
            "sample_weight": self.inputs.weight,
            "groups": self.inputs.groups,
            "n_resamples": spec.evaluate.n_resamples,
            "confidence_level": spec.evaluate.confidence_level,
            "random_state": spec.seed,
        }

    def pos_label(self, spec: Pipeline) -> Any:
        return spec.data.pos_label if isinstance(self.model.delegate(), Classifier) else None

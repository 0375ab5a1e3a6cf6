"""A classifier's held-out scores as cached blocks, and sums over the sorted scores of one class."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import logit

from dmlx import engine
from dmlx.data.dataset import Inputs, Roles
from dmlx.data.plan import Block
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.measure import Measurement, ScoringTask, classes_of, measured, merged_classes
from dmlx.metrics.threshold_curves import ExtraSums

LEAST_PROBABILITY = 1e-12  # below this, 1 - p has too few digits for its logarithm


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Return log(p / (1 - p)), which stays within ±28."""
    return logit(np.clip(probabilities, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))


class HeldOutScores(NamedTuple):
    """Blocks of `Scored`, which hold the inner model's own choice and a response for each class of `codes`."""

    blocks: engine.Blocks
    n_rows: int
    codes: Sequence[int]

    @classmethod
    def of(
        cls, scores_of: Callable[..., Inputs], classes: pa.Array, codes: Sequence[int], respond: Callable[..., Any]
    ) -> "HeldOutScores":
        """Cache ``respond(class scores)``, which is (rows, codes), for the rows that `scores_of` holds out."""
        held_out = scores_of(
            ["choice", *(f"response {code}" for code in codes)], _choice_and_responses, classes, respond
        )
        table = held_out.table
        names = table.columns[: 1 + len(codes)]
        roles = Roles(held_out.target, classes, held_out.weight, held_out.weight, None)
        blocks = table.blocks().map(_scored, names, roles)
        n_bytes = len(table) * 8 * (len(codes) + 2)
        return cls(engine.cache(blocks, "held-out-scores", n_bytes, overflow="spill"), len(table), codes)

    def measure(self, position: int, extra_sums: ExtraSums) -> Measurement:
        """Return the confusion matrix, the curve and `extra_sums` of the class ``codes[position]`` against the rest."""
        task = ScoringTask(("roc_auc",), pa.array([False, True]), 1, ("confusion", "matrix"), extra_sums=extra_sums)
        return measured(self.blocks.map(against_rest, self.codes[position], position), task, self.n_rows)


def against_rest(block: Scored, code: int, position: int) -> Scored:
    """Return a block of two classes, of which the second is `code` and has the responses in column `position`."""
    assert block.scores is not None
    scores = np.broadcast_to(block.scores[:, position, None], (len(block.truth), 2))
    truth = (block.truth == code).astype(np.int32)
    return Scored(truth, (block.predicted == code).astype(np.int32), scores, block.weights)


def require_known_classes(inputs: Inputs, classes: pa.Array) -> None:
    """Refuse rows of a class that a model which was fitted on other rows does not have."""
    present = classes_of(inputs.table, str(inputs.target))
    if len(merged_classes(classes, present)) > len(classes):
        raise DmlxError(
            f"The target {inputs.target!r} has the classes {present.to_pylist()}, but the fitted estimator knows only "
            f"{classes.to_pylist()}."
        )


def _choice_and_responses(models: list[Any], rows: pa.Table, classes: pa.Array, respond: Callable[..., Any]) -> Any:
    (model,) = models
    scores = model._class_scores(rows)
    choice = model._positions_in(classes)[model._choose(scores)]
    scores = model._for_classes(scores, classes)
    # A class that a fold lacks has the decision value −∞. It gets the row's lowest instead.
    lowest = np.where(np.isfinite(scores), scores, np.inf).min(axis=1, keepdims=True)
    return np.column_stack([choice, respond(np.maximum(scores, lowest))])


def _scored(block: Block, names: list[str], roles: Roles) -> Scored:
    choice, *responses = (block.rows[name].to_numpy() for name in names)
    return Scored(roles.targets(block), choice.astype(np.int32), np.stack(responses).T, roles.weights(block))

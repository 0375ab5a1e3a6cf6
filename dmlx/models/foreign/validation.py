"""The rows that another library's estimator holds out when it is an ensemble's member.

Some estimators stop early or cross-validate. Left alone they would draw those rows at random, across groups, time and
the copies of a resampled row. So dmlx chooses them, and hands them over as `X_val` or as `cv`. An estimator that takes
neither is refused.
"""

from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier
from sklearn.utils.validation import has_fit_parameter

from dmlx.data.dataset import Inputs
from dmlx.errors import ParameterError
from dmlx.models.foreign.libraries import final_step, parts_of
from dmlx.models.validation_rows import split_for_early_stopping, splitter_within
from dmlx.sampling.streams import stream_key

_AUTOMATIC_STOPPING_ROWS = 10_000  # above which early_stopping="auto" is on
_DEFAULT_FOLDS = 5


def stops_early(estimator: Any, n_rows: float) -> bool:
    """Return whether this very estimator, fitted on `n_rows` rows, holds some out to stop early."""
    params = estimator.get_params(deep=False)
    if params.get("validation_fraction") is None:
        return False
    setting = params.get("early_stopping", params.get("n_iter_no_change"))
    return n_rows > _AUTOMATIC_STOPPING_ROWS if setting == "auto" else bool(setting)


def find_validating_step(estimator: Any, n_rows: int) -> Any | None:
    """Return the step of `estimator` that holds out rows, or None. Refuse one that cannot be told which rows."""
    final = final_step(estimator)
    for model in parts_of(estimator):
        is_stopping = stops_early(model, n_rows)
        holds_out_rows = is_stopping or _cross_validates(model)
        can_be_told = model is final and (not is_stopping or has_fit_parameter(model, "X_val"))
        if holds_out_rows and not can_be_told:
            raise ParameterError(
                f"This {type(model).__name__} holds out random rows, and cannot be told to respect groups, time or the "
                "copies of a resampled row. Turn its early stopping or cross-validation off, or use a dmlx model.",
                "estimator",
            )
    return final if stops_early(final, n_rows) or _cross_validates(final) else None


def _cross_validates(model: Any) -> bool:
    cv = model.get_params(deep=False).get("cv", "prefit")
    return not isinstance(cv, str)


def folds_for(step: Any, inputs: Inputs, origins: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return folds for `step`, which gets the rows of `inputs` at the positions `origins`, some perhaps repeated."""
    cv = _DEFAULT_FOLDS if step.cv is None else step.cv
    splitter = splitter_within(inputs, cv, _seed_of(step), by_class=is_classifier(step))
    table, splits, _ = splitter.folds(inputs.table, inputs.target, inputs.groups)
    rows = table.to_arrow().take(origins)
    return [(np.flatnonzero(split.trains_on(rows)), np.flatnonzero(split.holds_out(rows))) for split in splits]


def fit_stopping_early(estimator: Any, inputs: Inputs, X: Any, y: np.ndarray, weights: np.ndarray | None) -> Any:
    """Fit `estimator` on `X` and `y`, the rows of `inputs`, with the right rows as its validation set."""
    final = final_step(estimator)
    column = inputs.table.unused_name("position")
    table = inputs.table.derive(
        [(column, pa.int64())], _positions, [], per_source_batch=inputs.table.source_batch_offsets()
    )
    numbered = Inputs(
        table, inputs.target, groups=inputs.groups, in_time=inputs.in_time, time=inputs.time, gap=inputs.gap
    )
    size = final.validation_fraction
    share = int(size) / len(y) if isinstance(size, Integral) else float(size)
    sides = split_for_early_stopping(
        numbered, share, stream_key(_seed_of(final), "validation"), by_class=is_classifier(final)
    )
    training, validation = (side.table.select(column).to_arrow().column(0).to_numpy() for side in sides)

    X_training = X.take(training, axis=0)
    X_validation = X.take(validation, axis=0)
    if final is not estimator and len(estimator) > 1:
        transformers = estimator[:-1]
        X_training = transformers.fit_transform(X_training, y[training])
        X_validation = transformers.transform(X_validation)
        estimator.steps[:-1] = transformers.steps
    options = {} if weights is None else {"sample_weight": weights[training], "sample_weight_val": weights[validation]}
    if "early_stopping" in final.get_params(deep=False):
        final.set_params(early_stopping=True)  # "auto" would count the training rows alone
    final.fit(X_training, y[training], X_val=X_validation, y_val=y[validation], **options)
    return estimator


def _seed_of(step: Any) -> int:
    seed = getattr(step, "random_state", None)
    return int(seed) if isinstance(seed, Integral) else 0


def _positions(rows: pa.Table, first: int) -> list[np.ndarray]:
    return [np.arange(first, first + rows.num_rows)]

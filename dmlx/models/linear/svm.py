"""Maximum-margin classifiers. With more than two classes, each is set against the rest, all in the same passes."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs
from dmlx.data.plan import Block
from dmlx.data.roles import class_codes
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.inference import feature_table
from dmlx.models.linear.docs import fill_linear_docstring
from dmlx.models.linear.estimator import LinearClassifier, ScoreClassifier
from dmlx.optimize.losses import Hinge, SquaredHinge

MARGIN_LOSSES = {"squared_hinge": SquaredHinge(), "hinge": Hinge()}
_ON_THE_MARGIN = 1 + 1e-4  # rows that lie on it come out a little to either side


class MarginClassifier(ScoreClassifier):
    """An SVM. It gives decision values and no probabilities."""

    @property
    def has_probabilities(self) -> bool:
        return False

    @fill_linear_docstring
    def margin_rows(self, X: Any, y: Any) -> Table | pd.DataFrame:
        """Return the rows on or inside the margin, or on its wrong side. Among training rows, the support vectors.

        Parameters
        ----------
        X : table
            Anything that `dmlx.as_table` takes, with the model's columns.
        $y

        Returns
        -------
        DataFrame, or Table for lazy `X`
            The rows keep their columns and gain two. `row` is their position in `X`. `margin` is the decision value,
            signed so that the correct side is positive. With more than two classes it is the least of a row's values.
        """
        features = self.input_columns
        inputs = Inputs.to_score(X, y)
        if inputs.target is None:
            raise DmlxError("margin_rows requires y to be passed, but the target y is None.")
        table = feature_table(self, inputs.table, inputs.has_names, ignore=[inputs.target])
        margin = table.unused_name("margin")
        fields = [(table.unused_name("row"), pa.int64()), (margin, pa.float64())]
        model = engine.broadcast("model", self)
        starts = table.source_batch_offsets()
        needs = [*features, inputs.target]
        table = table.derive(fields, _margins, needs, model, inputs.target, per_source_batch=starts)
        inside = table.keep_rows(_is_inside, [margin]).select([*inputs.table.columns, *dict(fields)])
        return inside if inputs.is_lazy else inside.to_pandas()


def _margins(rows: pa.Table, start: int, model: MarginClassifier, target: str) -> list[np.ndarray]:
    scores = ScoreClassifier._class_scores(model, rows)  # the decision values, even of a model with probabilities
    codes = class_codes(Block(start, rows), target, model.labels_)
    if (codes < 0).any():
        label = rows[target][int(codes.argmin())].as_py()
        raise DmlxError(f"The target column {target!r} holds {label!r}, which is not one of the model's classes.")
    signed = np.where(codes[:, None] == np.arange(scores.shape[1]), scores, -scores)
    return [start + np.arange(len(rows)), signed.min(axis=1)]


def _is_inside(rows: pa.Table) -> pa.ChunkedArray:
    return pc.less_equal(rows.column(0), _ON_THE_MARGIN)


@fill_linear_docstring
class LinearSVC(MarginClassifier, LinearClassifier):
    """A linear support vector classifier.

    It minimises C × Σ weight × (squared) hinge loss + penalty. With more than two classes, each is set against the
    rest. It gives `decision_function` and no probabilities.

    Parameters
    ----------
    $penalty
    $margin_loss
    $C
    $l1_ratio
    $fit_intercept
    $standardize
    $class_weight
    $categorical_features
    $generated_features
    $solver
    $max_iter
    $tol_and_steps
    $random_state

    Attributes
    ----------
    $classes_
    $class_coefficients
    $terms
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[1.0], [2.0], [3.0], [6.0], [7.0], [8.0]], [0, 0, 0, 1, 1, 1]
    >>> model = dmlx.LinearSVC(C=100).fit(X, y)
    >>> model.predict([[2.5], [6.5]]).tolist()
    [0, 1]
    >>> model.margin_rows(X, y)["row"].tolist()
    [2, 3]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = LinearClassifier._rules | {"loss": rules.one_of(*MARGIN_LOSSES)}
    loss: str

    def __init__(
        self,
        penalty: str | None = "l2",
        loss: str = "squared_hinge",
        *,
        C: float = 1.0,
        l1_ratio: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        class_weight: Any = None,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        learning_rate: str = "adaptive",
        eta0: float | None = None,
        batch_size: int = 32,
        n_replicas: int = 8,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _fit(self, data: Dataset) -> None:
        self._fit_classes(data, MARGIN_LOSSES[self.loss])

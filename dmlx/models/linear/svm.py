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
from dmlx.models.linear.estimator import LinearClassifier, ScoreClassifier
from dmlx.optimize.losses import Hinge, SquaredHinge

MARGIN_LOSSES = {"squared_hinge": SquaredHinge(), "hinge": Hinge()}
_ON_THE_MARGIN = 1 + 1e-4  # rows that lie on it come out a little to either side


class MarginClassifier(ScoreClassifier):
    @property
    def has_probabilities(self) -> bool:
        return False

    def margin_rows(self, X: Any, y: Any) -> Table | pd.DataFrame:
        """The rows on or inside the margin, or on its wrong side: of the training rows, the support vectors.

        They keep their columns, and gain `row`, their position in `X`, and `margin`: the decision value, signed so that
        the right side is positive. With more than two classes it is the least of a row's. Lazy `X` gives a lazy table.
        """
        needs, inputs = self.input_columns, Inputs.to_score(X, y)
        if inputs.target is None:
            raise DmlxError("margin_rows requires y to be passed, but the target y is None.")
        table = feature_table(self, inputs.table, inputs.has_names, ignore=[inputs.target])
        fields = [(table.unused_name("row"), pa.int64()), (table.unused_name("margin"), pa.float64())]
        model, starts = engine.broadcast("model", self), table.source_batch_offsets()
        table = table.derive(fields, _margins, [*needs, inputs.target], model, inputs.target, per_source_batch=starts)
        inside = table.keep_rows(_is_inside, [fields[1][0]]).select([*inputs.table.columns, *dict(fields)])
        return inside if inputs.is_lazy else inside.to_pandas()


def _margins(rows: pa.Table, start: int, model: MarginClassifier, target: str) -> list[np.ndarray]:
    scores, codes = model._class_scores(rows), class_codes(Block(start, rows), target, model.labels_)
    if (codes < 0).any():
        label = rows[target][int(codes.argmin())].as_py()
        raise DmlxError(f"The target column {target!r} holds {label!r}, which is not one of the model's classes.")
    signed = np.where(codes[:, None] == np.arange(scores.shape[1]), scores, -scores)
    return [start + np.arange(len(rows)), signed.min(axis=1)]


def _is_inside(rows: pa.Table) -> pa.ChunkedArray:
    return pc.less_equal(rows.column(0), _ON_THE_MARGIN)


class LinearSVC(MarginClassifier, LinearClassifier):
    """Minimises C × Σ weight × (squared) hinge loss + penalty. docs/linear-models.md describes the parameters."""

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

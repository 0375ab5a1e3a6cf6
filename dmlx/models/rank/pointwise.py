"""Ranking by a regression on the labels. Rows are fitted where they are, without bringing queries together."""

from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, clone, is_regressor

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.errors import ParameterError
from dmlx.models.base import Regressor
from dmlx.models.pipeline import as_estimator
from dmlx.models.rank.base import Ranker
from dmlx.models.trees.boosting import GradientBoostingRegressor
from dmlx.plots.specs import ChartSpec

_REGRESSOR = rules.Rule("a regressor", lambda value: isinstance(value, BaseEstimator) and is_regressor(value))


class PointwiseRanker(Ranker):
    """A ranker that orders rows by a regressor's prediction of their label. Its loss ignores the queries.

    Parameters
    ----------
    estimator : regressor, optional
        A regressor of dmlx or scikit-learn, or a search or a pipeline that ends in one. The default is
        `GradientBoostingRegressor`.
    categorical_features : list of str or int, optional
        The names or positions of numeric columns whose values are categories. If given, it replaces the regressor's.
    random_state : int, optional
        If given, it replaces the regressor's seed.

    Attributes
    ----------
    estimator_ : regressor
        The fitted regressor. Of a search, it is the best model.

    Examples
    --------
    >>> import dmlx
    >>> X = [[0.1], [0.5], [0.9], [0.2], [0.8]]
    >>> ranker = dmlx.PointwiseRanker(dmlx.LinearRegression())
    >>> ranker = ranker.fit(X, [0, 1, 2, 0, 1], groups=["a", "a", "a", "b", "b"])
    >>> int(ranker.predict([[0.3], [0.7], [0.4]]).argmax())
    1
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "estimator": _REGRESSOR | rules.NONE,
        "categorical_features": rules.COLUMNS,
        "random_state": rules.SEED | rules.NONE,
    }
    estimator: Any
    estimator_: Regressor

    def __init__(
        self, estimator: Any = None, *, categorical_features: Any = None, random_state: int | None = None
    ) -> None:
        self._set_arguments(locals())

    @property
    def _chooses_rounds(self) -> bool:
        return self.estimator is None  # the default regressor does

    def _new_regressor(self) -> Any:
        """Return an unfitted regressor, with the ranker's `categorical_features` and `random_state` where given."""
        given = GradientBoostingRegressor() if self.estimator is None else clone(self.estimator)
        regressor: Any = as_estimator(given, is_member=True)
        for name in ("categorical_features", "random_state"):
            value = getattr(self, name)
            if value is not None:
                paths = [path for path in regressor.get_params() if path.rpartition("__")[2] == name]
                if not paths and name == "categorical_features":
                    raise ParameterError(f"A {type(given).__name__} takes no categorical_features.", name)
                regressor.set_params(**dict.fromkeys(paths, value))
        return regressor

    def check_params(self) -> None:
        super().check_params()
        regressor = self._new_regressor()
        regressor.check_params()
        if not getattr(regressor, "refit", True):
            raise ParameterError("estimator is a search with refit=False, which gives no model.", "estimator")

    def fit_inputs(self, inputs: Inputs) -> Self:
        self.check_params()
        with engine.span(type(self).__name__):
            self.check_roles(inputs)
            self.estimator_ = self._new_regressor().fit_inputs(inputs).delegate()
        self.columns_ = self.estimator_.columns_
        self.has_names_ = self.estimator_.has_names_
        return self

    def _seconds_to_predict(self, n_rows: int) -> float:
        return self.estimator_._seconds_to_predict(n_rows)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.estimator_._predict(rows)

    def _check_state(self) -> None:
        if self.estimator_.input_columns != self.input_columns:
            raise ValueError("its regressor is not a model of its columns")

    def report_items(self) -> list[ChartSpec]:
        return self.estimator_.report_items()

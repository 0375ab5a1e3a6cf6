"""A regressor that is fitted on a function of the target, and predicts in the target's own units.

The transformed target is a derived column, so the fit costs what the inner regressor's does.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from dmlx import engine, names, rules
from dmlx.data.dataset import Inputs, load_roles
from dmlx.data.plan import Block
from dmlx.data.roles import finite_numbers
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Regressor
from dmlx.models.pipeline import as_estimator
from dmlx.plots.specs import ChartSpec


class _Transform(NamedTuple):
    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]
    domain: str


_TRANSFORMS = {
    "log": _Transform(np.log, np.exp, "above 0"),
    "log1p": _Transform(np.log1p, np.expm1, "above -1"),
    "sqrt": _Transform(np.sqrt, np.square, "of at least 0"),
}


def _name_of(function: Any) -> Any:
    """Return the name of one of NumPy's own functions, and anything else as it is."""
    is_numpys = isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is function
    return function.__name__ if is_numpys else function


def _one_of_functions(*choices: str) -> rules.Rule:
    named = rules.one_of(*choices)
    words = f"{named.words}, or NumPy's function of that name,"
    return rules.Rule(words, lambda value: named.accepts(_name_of(value)), named.schemas) | rules.NONE


class TransformedTargetRegressor(Regressor):
    """A regressor that is fitted on the logarithm or the square root of the target, and predicts the target itself.

    That suits a skewed target, such as a price, whose errors grow with its size. Predictions and scores are in the
    target's own units. The inverse of a mean logarithm is near the median, and so lies below the mean.

    Parameters
    ----------
    regressor : regressor, optional
        The model of the transformed target: any regressor, Pipeline or search. The default is `LinearRegression`.
    func : {"log", "log1p", "sqrt"}, optional
        The function, by its name or as NumPy's function, such as ``np.log``. Every target must be above 0 for "log",
        above -1 for "log1p", and at least 0 for "sqrt". By default the target is not changed.
    inverse_func : {"exp", "expm1", "square"}, optional
        It follows from `func`, and is only checked against that.
    categorical_features : list of str or int, optional
        Numeric columns whose values are categories, in place of those that `regressor` names.

    Attributes
    ----------
    regressor_ : regressor
        The fitted model, which predicts the transformed target.

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.TransformedTargetRegressor(func="log").fit([[0], [1], [2]], [1, 10, 100])
    >>> model.predict([[3]]).round().tolist()
    [1000.0]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "regressor": rules.Rule("a regressor", lambda value: hasattr(value, "get_params")) | rules.NONE,
        "func": _one_of_functions(*_TRANSFORMS),
        "inverse_func": _one_of_functions(*(_name_of(transform.inverse) for transform in _TRANSFORMS.values())),
        "categorical_features": rules.COLUMNS,
    }

    regressor: Any
    func: Any
    inverse_func: Any
    categorical_features: Any
    regressor_: Regressor

    def __init__(
        self, regressor: Any = None, *, func: Any = None, inverse_func: Any = None, categorical_features: Any = None
    ) -> None:
        self._set_arguments(locals())

    @property
    def inverse_name(self) -> str | None:
        """The name of the function that turns the predictions of `regressor_` into the target's units."""
        return None if self.func is None else _name_of(_TRANSFORMS[_name_of(self.func)].inverse)

    @property
    def _member(self) -> Any:
        """The unfitted regressor, as a dmlx model."""
        given = names.resolve("LinearRegression")() if self.regressor is None else self.regressor
        regressor = clone(as_estimator(given))
        if self.categorical_features is not None:
            paths = [path for path in regressor.get_params() if path.rpartition("__")[2] == "categorical_features"]
            if not paths:
                message = f"A {type(given).__name__} takes no categorical_features."
                raise ParameterError(message, "categorical_features")
            regressor.set_params(**dict.fromkeys(paths, self.categorical_features))
        return regressor

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of this model or its regressor. No data is needed."""
        super().check_params()
        if self.inverse_func is not None and _name_of(self.inverse_func) != self.inverse_name:
            message = f"inverse_func is {_name_of(self.inverse_func)!r}, which does not undo {_name_of(self.func)!r}."
            raise ParameterError(f"{message} Leave it out.", "inverse_func")
        regressor = self._member
        regressor.check_params()
        if not isinstance(regressor.delegate(), Regressor) or not getattr(regressor, "refit", True):
            message = f"regressor must be a regressor, or a search that refits one, not {self.regressor!r}."
            raise ParameterError(message, "regressor")

    def check_roles(self, inputs: Inputs) -> None:
        """Raise what `fit` would for a bad target or weight, without reading features."""
        load_roles(self._transformed(inputs), "response")

    def fit_inputs(self, inputs: Inputs) -> Self:
        """Do the work of `fit`, on inputs that are parsed already."""
        self.check_params()
        with engine.span(type(self).__name__):
            self.regressor_ = self._member.fit_inputs(self._transformed(inputs)).delegate()
        self.columns_ = self.regressor_.columns_
        self.has_names_ = self.regressor_.has_names_
        return self

    def _transformed(self, inputs: Inputs) -> Inputs:
        self._require_target(inputs)
        if self.func is None:
            return inputs
        target = str(inputs.target)
        has_other_role = target in (inputs.weight, inputs.groups, inputs.time)
        name = inputs.table.unused_name(target) if has_other_role else target
        offsets = inputs.table.source_batch_offsets()
        arguments = (_transformed_target, [target], _name_of(self.func))
        table = inputs.table.derive([(name, pa.float64())], *arguments, per_source_batch=offsets)
        return replace(inputs, table=table, target=name)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        predicted = self.regressor_._predict(rows)
        with np.errstate(over="ignore"):
            return predicted if self.func is None else _TRANSFORMS[_name_of(self.func)].inverse(predicted)

    def _check_state(self) -> None:
        if self.regressor_.columns_ != self.columns_:
            raise ValueError("its regressor has other columns than it has")

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables of `regressor_`. Their titles say that they are of the transformed target."""
        scale = "" if self.func is None else f" (for the {_name_of(self.func)} of the target)"
        return [replace(item, title=item.title + scale) for item in self.regressor_.report_items()]


def _transformed_target(rows: pa.Table, first_row: int, func: str) -> list[np.ndarray]:
    name = rows.column_names[0]
    targets = finite_numbers(Block(first_row, rows), name, "target")
    with np.errstate(invalid="ignore", divide="ignore"):
        transformed = _TRANSFORMS[func].forward(targets)
    if not (is_finite := np.isfinite(transformed)).all():
        row = int(np.argmin(is_finite))
        advice = "Use func='log1p', or filter" if targets[row] == 0 else "Filter"
        raise DmlxError(
            f"func={func!r} needs targets {_TRANSFORMS[func].domain}, but {name!r} is {targets[row]:g} in row "
            f"{first_row + row:,}. {advice} such rows out."
        )
    return [transformed]

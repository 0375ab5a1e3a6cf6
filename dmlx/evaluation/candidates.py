"""The settings that a search tries."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, ParameterSampler

from dmlx.errors import ParameterError, suggestion
from dmlx.evaluation.scorer import metrics_for
from dmlx.evaluation.search_spaces import default_grid, default_space
from dmlx.models.base import Estimator
from dmlx.models.foreign.libraries import unfitted_copy, unlisted_parameters
from dmlx.models.pipeline import as_estimator
from dmlx.rules import NONE, Rule

MAX_CANDIDATES = 10_000
_MAX_INTEGER = 2**62  # of a list's length, a number of combinations, or an end of a range, which NumPy must hold
_RANGES = ("uniform", "loguniform", "randint")


def _is_list(values: Any) -> bool:
    if isinstance(values, range) and values[_MAX_INTEGER:]:
        return False
    is_vector = isinstance(values, np.ndarray) and values.ndim > 0
    return (is_vector or isinstance(values, list | tuple | range)) and len(values) > 0


def _is_range(value: Any) -> bool:
    if not isinstance(value, Mapping) or len(value) != 1:
        return False
    ((kind, ends),) = value.items()
    end_type = Integral if kind == "randint" else Real
    is_pair = kind in _RANGES and _is_list(ends) and len(ends) == 2 and all(isinstance(end, end_type) for end in ends)
    largest = _MAX_INTEGER if kind == "randint" else sys.float_info.max / 2
    return is_pair and -largest <= ends[0] < ends[1] <= largest and (kind != "loguniform" or ends[0] > 0)


def _spaces(space: Any) -> list[Any]:
    return list(space) if isinstance(space, list | tuple | np.ndarray) and _is_list(space) else [space]


def _space_of(words: str, accepts: Callable[[Any], bool]) -> Rule:
    def is_space(space: Any) -> bool:
        return all(isinstance(part, Mapping) and all(map(accepts, part.values())) for part in _spaces(space))

    return Rule(f"a mapping from each parameter to {words}", is_space)


GRID = _space_of("a list of its values", _is_list) | NONE
DISTRIBUTIONS = (
    _space_of(
        "a list, a SciPy distribution, or one of uniform, loguniform and randint with [low, high]",
        lambda value: _is_list(value) or _is_range(value) or hasattr(value, "rvs"),
    )
    | NONE
)


def _count_combinations(spaces: list[Any]) -> int:
    return sum(math.prod(map(len, part.values())) for part in spaces)


def count_grid(estimator: Any, grid: Any) -> int:
    """Return the number of candidates in `grid`, without building them. Too many are refused."""
    grid = default_grid(estimator) if grid is None else grid
    if (count := _count_combinations(_spaces(grid))) > MAX_CANDIDATES:
        message = f"param_grid has {count:,} candidates, and the limit is {MAX_CANDIDATES:,}."
        raise ParameterError(f"{message} Use RandomizedSearchCV.", "param_grid")
    return count


def from_grid(estimator: Any, grid: Any) -> list[dict[str, Any]]:
    """Return every combination in `grid`, or in the default grid."""
    grid = default_grid(estimator) if grid is None else grid
    _check_names(estimator, grid, "param_grid")
    count_grid(estimator, grid)
    return list(map(_plain, ParameterGrid(_spaces(grid))))


def from_distributions(estimator: Any, space: Any, n_draws: int, seed: int | None) -> list[dict[str, Any]]:
    """Return `n_draws` random settings. If all parameters have lists, none repeats, so there may be fewer."""
    space = default_space(estimator) if space is None else space
    _check_names(estimator, space, "param_distributions")
    spaces = [{name: _distribution(value) for name, value in part.items()} for part in _spaces(space)]
    if (
        all(_is_list(values) for part in spaces for values in part.values())
        and _count_combinations(spaces) > _MAX_INTEGER
    ):
        # Too many to number, and so many that no two draws will be the same.
        spaces = [{name: _Choice(values) for name, values in part.items()} for part in spaces]
    sampler = ParameterSampler(spaces, n_draws, random_state=np.random.RandomState(np.random.PCG64(seed or 0)))
    sampler.n_iter = len(sampler)
    return list(map(_plain, sampler))


class _Choice(NamedTuple):
    """A list of values as a distribution."""

    values: Sequence[Any]

    def rvs(self, random_state: np.random.RandomState) -> Any:
        return self.values[random_state.randint(len(self.values))]


def _distribution(value: Any) -> Any:
    if not _is_range(value):
        return value
    from scipy import stats

    ((kind, (low, high)),) = value.items()
    return getattr(stats, kind)(low, {"uniform": high - low, "loguniform": high, "randint": high + 1}[kind])


def _plain(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in sorted(params.items())}


def check_name(estimator: Any, name: Any, argument: str) -> None:
    """Raise unless `estimator` has the parameter `name`, which came from `argument`."""
    valid = {*estimator.get_params(), *unlisted_parameters(estimator)}
    if name not in valid:
        message = f"{argument} names {name!r}, which {type(estimator).__name__} does not have."
        raise ParameterError(f"{message} {suggestion(name, sorted(valid))}", argument)


def _check_names(estimator: Any, space: Any, argument: str) -> None:
    for part in _spaces(space):
        for name in part:
            # Where a part replaces an inner estimator, that one's parameters are not known yet.
            if (outer := str(name).partition("__")[0]) == name or outer not in part:
                check_name(estimator, name, argument)


def with_params(estimator: Any, params: dict[str, Any]) -> Estimator:
    """Return an unfitted copy of `estimator` with these parameters."""
    return as_estimator(unfitted_copy(estimator).set_params(**clone(params, safe=False)))


def by_loss(estimator: Any, settings: list[dict[str, Any]]) -> dict[str, Estimator]:
    """Return a model, with a description, for each different way in which `settings` choose the loss."""
    models = {}
    for params in settings:
        deciding = {name: value for name, value in params.items() if _can_change_loss(name, value)}
        if (description := f"a candidate with {deciding}") not in models:
            with suppress(ValueError):  # `configured` refuses such a candidate
                models[description] = with_params(estimator, deciding)
    return models


def _can_change_loss(name: str, value: Any) -> bool:
    return name.rpartition("__")[2] in ("loss", "alpha", "quantile") or hasattr(value, "get_params")


def configured(estimator: Any, params: dict[str, Any], metrics: tuple[str, ...]) -> Estimator | str:
    """Return the model with these parameters, or the reason why they are refused."""
    try:
        model = with_params(estimator, params)
        model.check_params()
        metrics_for(model, metrics)
    except ValueError as error:
        return str(error)
    return model

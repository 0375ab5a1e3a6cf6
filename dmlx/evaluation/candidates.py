"""The settings that a search tries."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, ParameterSampler

from dmlx.errors import ParameterError, suggestion
from dmlx.evaluation.scorer import metrics_for
from dmlx.models.adapting import as_estimator
from dmlx.models.base import Estimator
from dmlx.rules import Rule

MOST_CANDIDATES = 10_000
_RANGES = ("uniform", "loguniform", "randint")


def _is_list(values: Any) -> bool:
    return isinstance(values, list | tuple | range | np.ndarray) and len(values) > 0


def _is_range(value: Any) -> bool:
    if not isinstance(value, Mapping) or len(value) != 1:
        return False
    ((kind, ends),) = value.items()
    wanted = Integral if kind == "randint" else Real
    is_pair = kind in _RANGES and _is_list(ends) and len(ends) == 2 and all(isinstance(end, wanted) for end in ends)
    return is_pair and ends[0] < ends[1] and (kind != "loguniform" or ends[0] > 0)


def _spaces(space: Any) -> list[Any]:
    return list(space) if _is_list(space) else [space]


def _space_of(words: str, accepts: Callable[[Any], bool]) -> Rule:
    def is_space(space: Any) -> bool:
        return all(isinstance(part, Mapping) and all(map(accepts, part.values())) for part in _spaces(space))

    return Rule(f"a mapping from each parameter to {words}", is_space)


GRID = _space_of("a list of its values", _is_list)
DISTRIBUTIONS = _space_of(
    "a list, a SciPy distribution, or one of uniform, loguniform and randint with [low, high]",
    lambda value: _is_list(value) or _is_range(value) or hasattr(value, "rvs"),
)


def from_grid(estimator: Any, grid: Any) -> list[dict[str, Any]]:
    _check_names(estimator, grid, "param_grid")
    if len(combinations := ParameterGrid(_spaces(grid))) > MOST_CANDIDATES:
        message = f"param_grid has {len(combinations):,} candidates, and the limit is {MOST_CANDIDATES:,}."
        raise ParameterError(f"{message} Use RandomizedSearchCV.", "param_grid")
    return list(map(_plain, combinations))


def from_distributions(estimator: Any, space: Any, n_draws: int, seed: int) -> list[dict[str, Any]]:
    """If every parameter has a list, no candidate is drawn twice, so there may be fewer than `n_draws`."""
    _check_names(estimator, space, "param_distributions")
    spaces = [{name: _distribution(value) for name, value in part.items()} for part in _spaces(space)]
    sampler = ParameterSampler(spaces, n_draws, random_state=np.random.RandomState(np.random.PCG64(seed)))
    sampler.n_iter = len(sampler)
    return list(map(_plain, sampler))


def _distribution(value: Any) -> Any:
    if not _is_range(value):
        return value
    from scipy import stats

    ((kind, (low, high)),) = value.items()
    return getattr(stats, kind)(low, {"uniform": high - low, "loguniform": high, "randint": high + 1}[kind])


def _plain(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in sorted(params.items())}


def check_name(estimator: Any, name: Any, argument: str) -> None:
    if name not in (valid := estimator.get_params()):
        message = f"{argument} names {name!r}, which {type(estimator).__name__} does not have."
        raise ParameterError(f"{message} {suggestion(name, valid)}", argument)


def _check_names(estimator: Any, space: Any, argument: str) -> None:
    for part in _spaces(space):
        for name in part:
            # Where a part replaces an inner estimator, that one's parameters are not known yet.
            if (outer := str(name).partition("__")[0]) == name or outer not in part:
                check_name(estimator, name, argument)


def with_params(estimator: Any, params: dict[str, Any]) -> Estimator:
    return as_estimator(clone(estimator).set_params(**clone(params, safe=False)))


def configured(estimator: Any, params: dict[str, Any], metrics: tuple[str, ...]) -> Estimator | str:
    """`with_params`, or why that model is refused."""
    try:
        (model := with_params(estimator, params)).check_params()
        metrics_for(model, metrics)
    except ValueError as error:
        return str(error)
    return model

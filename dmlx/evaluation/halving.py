"""Successive halving: a search that tries many candidates cheaply, and gives only the best of them more.

Each round cross-validates the remaining candidates on the same folds, with some amount of a *resource*: training rows,
or a parameter such as `n_estimators`. The best 1 / `factor` of them go on, with `factor` times as much. So every round
costs about the same. A round's rows include those of the round before, and the test rows are always the whole fold.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from dmlx import engine, rules
from dmlx.docstrings import fill_docstring
from dmlx.errors import ParameterError
from dmlx.evaluation import candidates
from dmlx.evaluation.scorer import Scorer
from dmlx.evaluation.search import SEARCH_RULES, SEARCH_TEXTS, GridOfCandidates, Search
from dmlx.evaluation.search_spaces import Space, default_grid, default_space
from dmlx.evaluation.trials import FoldRunner, TrialResult

_ROWS = "n_samples"
_AUTO_ROUNDS = 4
_AUTO_MIN_ROWS = 200  # on fewer, most models hardly differ

_fill_docstring = fill_docstring(
    **SEARCH_TEXTS,
    halving_options="""
        factor : float, default 3
            Each round keeps one in so many candidates, and multiplies the resource by as much.
        resource : str, default "n_samples"
            What grows from round to round: the number of rows, or a whole-number parameter such as "n_estimators".
        max_resources : int or "auto", default "auto"
            The most of it that a round may use. "auto" means all the rows, and suits no other resource.
        """,
    aggressive_elimination="""
        aggressive_elimination : bool, default False
            If the resource runs out while many candidates remain, repeat the first amount until they are few enough.
        """,
    halving_attributes="""
        n_resources_, n_candidates_ : list of int
            The resource and the number of candidates in each round. `cv_results_` has an entry for each candidate in
            each round, with `iter` and `n_resources`, and ranks later rounds first. Only the last round has
            intervals.
        n_remaining_candidates_ : int
            The number of candidates that another round would have had.
        min_resources_, max_resources_ : int
            The values that those parameters stood for.
        n_iterations_, n_possible_iterations_, n_required_iterations_ : int
            The rounds that were run, that the resource allows, and that would leave fewer than `factor` candidates.
        """,
)


def _count_rounds(ratio: float, factor: float) -> int:
    """Return 1 + ⌊log(ratio) / log(factor)⌋, without an error of rounding at an exact power."""
    return 1 + math.floor(math.log(ratio, factor) + 1e-9)


class _HalvingSearch(Search):
    _rules: ClassVar[dict[str, rules.Rule]] = SEARCH_RULES | {
        "factor": rules.number(1.1, 100),
        "resource": rules.Rule("a parameter's name", lambda value: isinstance(value, str), ({"type": "string"},)),
        "max_resources": rules.whole(1) | rules.one_of("auto"),
        "min_resources": rules.whole(1) | rules.one_of("auto", "exhaust", "smallest"),
        "aggressive_elimination": rules.BOOLEAN,
    }
    factor: float
    resource: str
    max_resources: Any
    min_resources: Any
    aggressive_elimination: bool

    def check_params(self) -> None:
        """Raise if a parameter is invalid, if every candidate is, or if the search would be too large."""
        super().check_params()
        if self.resource == _ROWS:
            return
        candidates.check_name(self.estimator, self.resource, "resource")
        if self.max_resources == "auto":
            raise ParameterError(f"resource={self.resource!r} needs a number as max_resources.", "max_resources")
        if any(self.resource in params for params in self._candidates()):
            raise ParameterError(f"{self.resource!r} is the resource, so it cannot be searched too.", "resource")

    def _without_resource(self, space: Space) -> Space:
        """Return a default search space without the parameter that is the resource, unless it has no other."""
        return {name: values for name, values in space.items() if name != self.resource} or space

    def _first_round(self, settings: list[dict[str, Any]], least: int, most: int) -> list[dict[str, Any]]:
        """Return the candidates of the first round, given the least and the most of the resource."""
        return settings

    def _resource_range(self, n_candidates: int, scorer: Scorer, validation: FoldRunner) -> tuple[int, int]:
        """Return the numbers that `min_resources` and `max_resources` stand for."""
        n_rows = len(validation.inputs.table)
        counts_rows = self.resource == _ROWS
        most = n_rows if self.max_resources == "auto" else int(self.max_resources)
        if counts_rows and most > n_rows:
            raise ParameterError(f"max_resources is {most:,}, but the table has {n_rows:,} rows.", "max_resources")
        if not isinstance(self.min_resources, str):
            if self.min_resources > most:
                message = f"min_resources is {self.min_resources:,}, and cannot be above max_resources, {most:,}."
                raise ParameterError(message, "min_resources")
            return int(self.min_resources), most
        smallest = 2 * len(validation.folds.splits) * len(scorer.task.classes or [None]) if counts_rows else 1
        n_rounds = _count_rounds(n_candidates, self.factor)
        if self.min_resources == "auto":
            n_useful = _count_rounds(most / _AUTO_MIN_ROWS if counts_rows else most, self.factor)
            n_rounds = max(1, min(n_rounds, n_useful, _AUTO_ROUNDS))
        least = smallest if self.min_resources == "smallest" else int(most // self.factor ** (n_rounds - 1))
        return min(max(smallest, least), most), most

    def _search(self, settings: list[dict[str, Any]], scorer: Scorer, validation: FoldRunner) -> dict[str, Any]:
        least, most = self._resource_range(len(settings), scorer, validation)
        remaining = self._first_round(settings, least, most)
        n_required = _count_rounds(len(remaining), self.factor)
        n_possible = _count_rounds(most // least, self.factor)
        n_rounds = n_required if self.aggressive_elimination else min(n_required, n_possible)
        n_repeated = max(0, n_rounds - n_possible)
        amounts = [min(most, int(least * self.factor ** max(0, number - n_repeated))) for number in range(n_rounds)]

        tried: list[dict[str, Any]] = []
        outcomes: list[TrialResult] = []
        sizes = []
        for number, amount in enumerate(amounts):
            share = amount / len(validation.inputs.table) if self.resource == _ROWS else 1.0
            remaining = [params | ({} if self.resource == _ROWS else {self.resource: amount}) for params in remaining]
            is_last = number == n_rounds - 1
            with engine.span(f"round {number + 1}"):
                results = self._try(remaining, scorer if is_last else scorer.without_intervals(), validation, share)
            tried += remaining
            outcomes += results
            sizes.append(len(remaining))
            remaining = self._survivors(remaining, results)

        rounds = np.repeat(np.arange(n_rounds), sizes)
        state = self._rank(tried, outcomes, rounds)
        state["cv_results_"] |= {"iter": rounds, "n_resources": np.repeat(amounts, sizes)}
        return state | {
            "n_resources_": amounts,
            "n_candidates_": sizes,
            "n_remaining_candidates_": len(remaining),
            "min_resources_": least,
            "max_resources_": most,
            "n_iterations_": n_rounds,
            "n_possible_iterations_": n_possible,
            "n_required_iterations_": n_required,
        }

    def _survivors(self, settings: list[dict[str, Any]], outcomes: list[TrialResult]) -> list[dict[str, Any]]:
        """Return the best candidates, in their order. A round that could score none, as on too few rows, drops none."""
        losses = np.array([self._loss_of(outcome) for outcome in outcomes])
        if not np.isfinite(losses).any():
            return settings
        best = np.argsort(losses, kind="stable")[: math.ceil(len(settings) / self.factor)]
        return [settings[position] for position in np.sort(best)]

    def _loss_of(self, outcome: TrialResult) -> float:
        if outcome.test is None:
            return np.nan
        name = self._ranking_name(outcome.test)
        return outcome.test.estimates[name] * (-1 if outcome.test.greater_is_better[name] else 1)


@_fill_docstring
class HalvingGridSearchCV(GridOfCandidates, _HalvingSearch):
    """Choose among every combination of the given values by successive halving.

    A fitted search predicts as its best model does. A candidate that fails is ranked last, with a warning.

    Parameters
    ----------
    $estimator
    $param_grid
    $halving_options
    min_resources : int, "exhaust", "smallest" or "auto", default "exhaust"
        The resource of the first round. "exhaust" makes the last round use nearly all of it, and "smallest" is two
        rows for each fold and class. "auto" is like "exhaust", but for at most four rounds of 200 rows or more.
    $aggressive_elimination
    $search_options
    $n_jobs
    $random_state

    Attributes
    ----------
    $search_attributes
    $halving_attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(90)], [2.0 * row + 1 for row in range(90)]
    >>> search = dmlx.HalvingGridSearchCV(dmlx.DecisionTreeRegressor(), {"max_depth": [1, 2, 3, 5]}, cv=2).fit(X, y)
    >>> search.n_candidates_, search.n_resources_, search.best_params_
    ([4, 2], [30, 90], {'max_depth': 5})
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _HalvingSearch._rules | {"param_grid": candidates.GRID}

    def __init__(
        self,
        estimator: Any = None,
        param_grid: Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        *,
        factor: float = 3,
        resource: str = _ROWS,
        max_resources: int | str = "auto",
        min_resources: int | str = "exhaust",
        aggressive_elimination: bool = False,
        scoring: Any = None,
        cv: Any = 5,
        refit: bool | str = True,
        pos_label: Any = None,
        n_resamples: int = 200,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _candidates(self) -> list[dict[str, Any]]:
        grid = self._without_resource(default_grid(self.estimator)) if self.param_grid is None else self.param_grid
        return candidates.from_grid(self.estimator, grid)


@_fill_docstring
class HalvingRandomSearchCV(_HalvingSearch):
    """Choose among random draws of the parameters by successive halving.

    A fitted search predicts as its best model does. A candidate that fails is ranked last, with a warning.

    Parameters
    ----------
    $estimator
    $param_distributions
    n_candidates : int or "exhaust", default "exhaust"
        The number of candidates in the first round. "exhaust" is `max_resources` / `min_resources`, at most 10,000.
        If every parameter has a list, none is drawn twice, so there may be fewer.
    $halving_options
    min_resources : int, "auto", "exhaust" or "smallest", default "auto"
        The resource of the first round. "auto" allows up to four rounds, of 200 rows or more. "exhaust" makes the last
        round use nearly all of it. "smallest", which is scikit-learn's default, is two rows for each fold and class.
    $aggressive_elimination
    $search_options
    $n_jobs
    $random_state

    Attributes
    ----------
    $search_attributes
    $halving_attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(600)], [2.0 * row + 1 for row in range(600)]
    >>> dmlx.HalvingRandomSearchCV(dmlx.LinearRegression(), cv=2).fit(X, y).n_resources_
    [200, 600]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _HalvingSearch._rules | {
        "param_distributions": candidates.DISTRIBUTIONS,
        "n_candidates": rules.whole(1, candidates.MAX_CANDIDATES) | rules.one_of("exhaust"),
    }
    param_distributions: Any
    n_candidates: Any

    def __init__(
        self,
        estimator: Any = None,
        param_distributions: Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        *,
        n_candidates: int | str = "exhaust",
        factor: float = 3,
        resource: str = _ROWS,
        max_resources: int | str = "auto",
        min_resources: int | str = "auto",
        aggressive_elimination: bool = False,
        scoring: Any = None,
        cv: Any = 5,
        refit: bool | str = True,
        pos_label: Any = None,
        n_resamples: int = 200,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        """Raise if a parameter is invalid, if every candidate is, or if the search would be too large."""
        super().check_params()
        if self.n_candidates == self.min_resources == "exhaust":
            raise ParameterError("n_candidates and min_resources cannot both be 'exhaust'.", "min_resources")

    def _count_candidates(self) -> int:
        """Where the number depends on the table, the checks before a fit go by that of four rounds."""
        if self.n_candidates == "exhaust":
            return min(math.ceil(self.factor ** (_AUTO_ROUNDS - 1)), candidates.MAX_CANDIDATES)
        return int(self.n_candidates)

    def _candidates(self) -> list[dict[str, Any]]:
        return self._draw(self._count_candidates())

    def _first_round(self, settings: list[dict[str, Any]], least: int, most: int) -> list[dict[str, Any]]:
        if self.n_candidates != "exhaust":
            return settings
        # A small table allows only one or two rounds, which by default should still have enough to choose from.
        fewest = math.ceil(self.factor**2) if self.min_resources == "auto" else 1
        return self._draw(min(max(most // least, fewest), candidates.MAX_CANDIDATES))

    def _draw(self, n_draws: int) -> list[dict[str, Any]]:
        space = self.param_distributions
        space = self._without_resource(default_space(self.estimator)) if space is None else space
        return candidates.from_distributions(self.estimator, space, n_draws, self.random_state)

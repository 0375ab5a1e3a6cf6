"""Models that hold other models, such as ensembles and searches: what they need of the data, and their total work."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

from dmlx.errors import ParameterError
from dmlx.models.base import Estimator

_MAX_KEPT = 1_000_000
_MAX_FOLD_FITS = 1_000_000
_MAX_FITTED = 100_000_000
_USUAL_ROUNDS = 500  # of boosting that chooses its own number of rounds


def profile_needs(model: Estimator) -> dict[str, Any]:
    """Return the arguments of `load_dataset` that suit `model` and the models inside it."""
    models = list(_with_nested(model))
    bins = {getattr(nested, "max_bins", 0) for nested in models}
    declared = (getattr(nested, "categorical_features", None) for nested in models)
    return {
        "bins": max(bins),
        # Bin edges serve only one number of bins, and a search, which has `cv`, may try several.
        "keeps_sketches": len(bins - {0}) > 1 or any(hasattr(nested, "cv") for nested in models),
        "categorical": [entry for entries in declared if entries is not None for entry in entries],
    }


def holds_out_rows(model: Any) -> bool:
    """Return whether `model`, or a model inside it, may set rows aside to stop early, cross-validate or make features.

    Only such a model needs to know the groups and the time. It may be one of scikit-learn's.
    """
    params = [(path.rpartition("__")[2], value) for path, value in model.get_params().items()]
    if any(getattr(inner, "_chooses_rounds", False) for inner in [model, *(value for _, value in params)]):
        return True
    switches = ("n_iter_no_change", "early_stopping", "generate_features")
    return any(name == "cv" or (name in switches and value) for name, value in params)


def offset_columns(model: Estimator, columns: list[str]) -> list[str]:
    """Return those of `columns` that `model`, or a model inside it, names as its offset."""
    offsets = (value for path, value in model.get_params().items() if path.rpartition("__")[2] == "offset")
    return [offset for offset in offsets if isinstance(offset, str) and offset in columns]


class Work(NamedTuple):
    """The size of a fit. A base model is a tree, a round of boosting, or any model that holds no others."""

    n_kept: int = 1  # base models in the result
    n_fitted: int = 1  # base models in all, with those that searches try and drop
    n_fold_fits: int = 0  # fits on a fold, at any depth

    @classmethod
    def total(cls, works: Iterable["Work"]) -> "Work":
        """Return the work of doing all these fits."""
        return cls(*map(sum, zip(cls(0, 0, 0), *works, strict=True)))

    def times(self, n_copies: int) -> "Work":
        """Return the work of doing this fit `n_copies` times, and keeping the results."""
        return Work(*(n_copies * count for count in self))

    def over_folds(self, n_fits: int) -> "Work":
        """Return the work of doing this fit `n_fits` times on folds, and dropping the results."""
        return Work(0, n_fits * self.n_fitted, n_fits * (1 + self.n_fold_fits))

    def check(self, subject: str, parameter: str = "") -> None:
        """Refuse work that could never finish."""
        if self.n_fold_fits > _MAX_FOLD_FITS:
            raise ParameterError(
                f"{subject} would take {self.n_fold_fits:,} fits on folds, nested searches included, and the limit is "
                f"{_MAX_FOLD_FITS:,}. Use fewer candidates or folds.",
                parameter,
            )
        if self.n_fitted > _MAX_FITTED:
            raise ParameterError(
                f"{subject} would fit {self.n_fitted:,} trees or other models in all, and the limit is "
                f"{_MAX_FITTED:,}. Use fewer candidates or folds, or lower n_estimators.",
                parameter,
            )


def work_of(model: Any) -> Work:
    """Return the work of fitting `model`, from its parameters alone. One-vs-rest counts as one member."""
    if hasattr(type(model), "_work"):  # it fits models on folds
        return model._work()
    params = model.get_params(deep=False) if hasattr(model, "get_params") else {}
    if members := _named_members(model):
        return Work.total(map(work_of, members))
    inner = params["steps"][-1][1] if params.get("steps") else params.get("estimator", params.get("regressor"))
    n_copies = int(params["n_estimators"]) if isinstance(params.get("n_estimators"), Integral) else 1
    if inner is None and getattr(model, "_chooses_rounds", False):
        n_copies = _USUAL_ROUNDS
    return (Work() if inner is None else work_of(inner)).times(n_copies)


def check_ensemble_size(ensemble: Estimator, n_copies: int = 1) -> None:
    """Refuse an ensemble whose nested `n_estimators`, times `n_copies`, multiply to an absurd number."""
    name = type(ensemble).__name__
    work = work_of(ensemble).times(n_copies)
    if work.n_kept >= _MAX_KEPT:
        raise ParameterError(
            f"This {name} would hold {work.n_kept:,} trees or other models, those inside its members included, and "
            f"must hold fewer than {_MAX_KEPT:,}. Lower n_estimators.",
            next(name for name in ("n_estimators", "estimators", "estimator") if hasattr(ensemble, name)),
        )
    work.check(f"This {name}", "estimator")


def _with_nested(model: Estimator) -> Iterator[Estimator]:
    """Yield `model`, its members if it is an ensemble, its `estimator` if it is a search, and so on inwards.

    The steps of a Pipeline are left out, since each profiles what the step before it makes.
    """
    yield model
    inner = getattr(model, "_member", getattr(model, "estimator", None))
    for nested in (inner, *_named_members(model)):
        if isinstance(nested, Estimator):
            yield from _with_nested(nested)


def _named_members(model: Any) -> list[Estimator]:
    """Return the unfitted members of a voting or stacking ensemble. Other models have none."""
    return list(model._members.values()) if hasattr(type(model), "_members") else []

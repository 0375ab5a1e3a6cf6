"""What dmlx must know of another library's estimator: what it can read, and how to make it use one thread."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags
from threadpoolctl import ThreadpoolController

BOOSTING_LIBRARIES = ("lightgbm", "xgboost", "catboost")
_CATBOOST_VERBOSITY = {"verbose", "silent", "logging_level", "verbose_eval"}


def library_of(estimator: Any) -> str:
    """Return the package that the estimator's class is from. A subclass of a boosting library's counts as that."""
    packages = [kind.__module__.partition(".")[0] for kind in type(estimator).__mro__]
    return next((package for package in packages if package in BOOSTING_LIBRARIES), packages[0])


def parts_of(estimator: Any) -> list[Any]:
    """Return the estimator and all the estimators and transformers inside it."""
    nested = [estimator, *estimator.get_params().values()]
    return [part for part in nested if hasattr(part, "get_params") and not isinstance(part, type)]


def final_step(estimator: Any) -> Any:
    """Return the last step of a Pipeline, or else the estimator itself."""
    return estimator.steps[-1][1] if isinstance(estimator, Pipeline) else estimator


def first_reader(estimator: Any) -> Any:
    """Return the estimator that reads the columns: a Pipeline's first step, or the one that a wrapper holds."""
    if isinstance(estimator, Pipeline):
        return first_reader(next(step for _, step in estimator.steps if hasattr(step, "fit")))
    params = estimator.get_params(deep=False)
    inner = params.get("estimator", params.get("regressor"))
    return first_reader(inner) if hasattr(inner, "fit") else estimator


def reads_categories(estimator: Any) -> bool:
    """Return whether the estimator is a boosting model that takes pandas' ``category`` type."""
    reader = first_reader(estimator)
    return library_of(reader) in BOOSTING_LIBRARIES or type(reader).__name__.startswith("HistGradientBoosting")


def reads_texts(estimator: Any) -> bool:
    """Return whether the estimator takes one column of documents, as `TfidfVectorizer` does."""
    reader = first_reader(estimator)
    return library_of(reader) == "sklearn" and not get_tags(reader).input_tags.two_d_array


def prepares_columns(estimator: Any, *, trusts_other_code: bool) -> bool:
    """Return whether the estimator turns raw columns into numbers by itself.

    With `trusts_other_code`, so does any that has a function, or a class that is not from a library known here.
    """
    if reads_texts(estimator):
        return True
    for part in parts_of(estimator):
        library = library_of(part)
        is_encoder = library == "sklearn" and hasattr(part, "transform") and get_tags(part).input_tags.categorical
        is_other_code = isinstance(part, FunctionTransformer) or library not in ("sklearn", *BOOSTING_LIBRARIES)
        if is_encoder or isinstance(part, ColumnTransformer) or library == "dmlx":
            return True
        if is_other_code and trusts_other_code:
            return True
    return False


def takes_missing_values(estimator: Any) -> bool:
    """Return whether the estimator takes NaN, itself or through an imputer."""
    final = final_step(estimator)
    has_imputer = any("Imputer" in type(part).__name__ for part in parts_of(estimator))
    return has_imputer or get_tags(final).input_tags.allow_nan


def unlisted_parameters(estimator: Any) -> list[str]:
    """Return the parameters of any CatBoost model in `estimator`, whose `get_params` has only those that were set."""
    parts = {"": estimator} | {f"{path}__": part for path, part in estimator.get_params().items()}
    catboost_models = {path: part for path, part in parts.items() if library_of(part) == "catboost"}
    return [path + name for path, part in catboost_models.items() for name in inspect.signature(type(part)).parameters]


def unfitted_copy(estimator: Any) -> Any:
    """Return scikit-learn's `clone`, which would refuse a CatBoost model that has a list among its parameters."""
    return type(estimator)(**estimator.get_params()) if library_of(estimator) == "catboost" else clone(estimator)


def copy_for_task(estimator: Any) -> Any:
    """Return an unfitted copy that uses one thread and a fixed seed, prints nothing and writes no files.

    A number of threads, a seed or a verbosity that the user has chosen stays.
    """
    model = unfitted_copy(estimator)
    for part in parts_of(model):
        library = library_of(part)
        params = part.get_params(deep=False)
        threads = "thread_count" if library == "catboost" else "n_jobs"
        n_threads = params.get(threads) or (-1 if library in BOOSTING_LIBRARIES else 1)  # what None means
        settings: dict[str, Any] = {threads: 1} if n_threads < 0 else {}
        if library not in BOOSTING_LIBRARIES and params.get("random_state", 0) is None:  # those have fixed defaults
            settings["random_state"] = 0
        if library == "lightgbm" and {"verbose", "verbosity"}.isdisjoint(params):
            settings["verbose"] = -1
        if library == "catboost":
            settings |= {"verbose": False} if _CATBOOST_VERBOSITY.isdisjoint(params) else {}
            settings |= {} if "train_dir" in params else {"allow_writing_files": False}
        if settings:
            part.set_params(**settings)
    return model


def declare_categories(model: Any, names: list[str]) -> None:
    """Tell XGBoost or CatBoost that the columns `names` are categorical. The others see that for themselves."""
    reader = first_reader(model)
    params = reader.get_params(deep=False)
    if names and library_of(reader) == "xgboost":
        reader.set_params(enable_categorical=True)
    elif names and library_of(reader) == "catboost" and not {"cat_features", "text_features"} & set(params):
        reader.set_params(cat_features=tuple(names))


@contextmanager
def one_openmp_thread(estimator: Any) -> Iterator[None]:
    """Limit OpenMP, whose setting belongs to the calling thread, since every core has a task of its own."""
    with ExitStack() as restorers:
        for pool in _openmp_pools(frozenset(map(type, parts_of(estimator)))):
            restorers.callback(pool.set_num_threads, pool.num_threads)
            pool.set_num_threads(1)
        yield


@cache
def _openmp_pools(kinds: frozenset[type]) -> list[Any]:
    """Looking is slow, so it is done once for these `kinds` of estimator, whose libraries are loaded by now."""
    return ThreadpoolController().select(user_api="openmp").lib_controllers

"""Generalized linear models of motor insurance claims with their exposure, against glum, from a DataFrame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import mean_tweedie_deviance

import dmlx
from benchmarks.harness import Benchmark, Job, Target, faster_than
from benchmarks.workloads import reference

WARM_UP_ROWS = 20_000

Fit = Callable[[pd.DataFrame, np.ndarray, float], Callable[[], np.ndarray]]


def claims(has_postcodes: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the policies and their numbers of claims. A postcode, of which there are 583, determines the position."""
    rows = pd.read_parquet(reference("suite/motor_claims.parquet"))
    rows = rows.drop(columns=["long", "lat"] if has_postcodes else ["postcode"])
    return rows.assign(expo=np.log(rows["expo"])).drop(columns="nclaims"), rows["nclaims"].to_numpy(np.float64)


def with_categories(X: pd.DataFrame) -> pd.DataFrame:
    """Return `X` with pandas' categories in place of its texts, as glum needs them."""
    return X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "category"]), "category"))


def fit_dmlx(X: pd.DataFrame, y: np.ndarray, power: float) -> Callable[[], np.ndarray]:
    """This fit computes the standard errors too, and glum's does not."""
    model = dmlx.PoissonRegressor(offset="expo") if power == 1 else dmlx.TweedieRegressor(power=power, offset="expo")
    return partial(model.fit(X, y).predict, X)


def fit_glum(X: pd.DataFrame, y: np.ndarray, power: float) -> Callable[[], np.ndarray]:
    import glum

    family = "poisson" if power == 1 else glum.TweedieDistribution(power)
    features = with_categories(X.drop(columns="expo"))
    model = glum.GeneralizedLinearRegressor(family=family, alpha=0, drop_first=True).fit(features, y, offset=X["expo"])
    return partial(model.predict, features, offset=X["expo"])


@contextmanager
def job(fit: Fit, power: float, has_postcodes: bool, is_prepared: bool) -> Iterator[Job]:
    X, y = claims(has_postcodes=False)
    fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS], power)
    X, y = claims(has_postcodes)
    X = with_categories(X) if is_prepared else X
    yield Job(partial(fit, X, y, power), lambda predict: mean_tweedie_deviance(y, predict(), power=power))


def contest(power: float, has_postcodes: bool = False, is_prepared: bool = False) -> Benchmark:
    fits = {"dmlx": fit_dmlx, "glum": fit_glum}
    contenders = {name: partial(job, fit, power, has_postcodes, is_prepared) for name, fit in fits.items()}
    ratio = Target("deviance against glum's", lambda found: found["dmlx"].score / found["glum"].score, most=1.000001)
    title = f"a GLM of power {power:g} on 163,212 policies{' with postcodes' * has_postcodes}"
    title += ", from categories" if is_prepared else ", from texts"
    return Benchmark(title, "Training deviance", contenders, [faster_than("glum", 2), ratio])


BENCHMARKS = {
    "glm-poisson": partial(contest, 1),
    "glm-poisson-categories": partial(contest, 1, is_prepared=True),
    "glm-poisson-postcodes": partial(contest, 1, has_postcodes=True),
    "glm-tweedie": partial(contest, 1.5),
}

"""The public scores for counts and amounts."""

from typing import Any

from dmlx.metrics.arguments import NumericArguments
from dmlx.metrics.deviances import POWER
from dmlx.metrics.functions import with_parameters


@with_parameters
def mean_poisson_deviance(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the mean Poisson deviance, for targets of at least 0 and predictions above 0.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        0 or more, and lower is better.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.mean_poisson_deviance([2, 1, 4], [1, 2, 3]), 3)
    0.563
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mean_poisson_deviance")


@with_parameters
def mean_gamma_deviance(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the mean Gamma deviance, which judges relative errors. Targets and predictions must be above 0.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        0 or more, and lower is better.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.mean_gamma_deviance([2, 1, 4], [1, 2, 3]), 3)
    0.364
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mean_gamma_deviance")


@with_parameters
def mean_tweedie_deviance(
    y_true: Any, y_pred: Any, *, power: float = 0, sample_weight: Any = None, data: Any = None
) -> float:
    """Return the mean Tweedie deviance, for a target whose variance grows as its mean to some power.

    Parameters
    ----------
    $y_true
    $y_pred
    power : float, default 0
        0 for the squared error, or at least 1: 1 is Poisson's deviance and 2 the Gamma's. Predictions must then be
        above 0, and so must targets from a power of 2 on.
    $sample_weight
    $data

    Returns
    -------
    float
        0 or more, and lower is better.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.mean_tweedie_deviance([2, 1, 4], [1, 2, 3], power=1.5), 3)
    0.446
    """
    POWER.check("power", power)
    return NumericArguments(y_true, y_pred, sample_weight, data).value(f"mean_tweedie_deviance@{abs(float(power))}")


@with_parameters
def d2_tweedie_score(
    y_true: Any, y_pred: Any, *, power: float = 0, sample_weight: Any = None, data: Any = None
) -> float:
    """Return D², the share of the Tweedie deviance that the predictions explain.

    Parameters
    ----------
    $y_true
    $y_pred
    power : float, default 0
        0 for the squared error, or at least 1: 1 is Poisson's deviance and 2 the Gamma's. Predictions must then be
        above 0, and so must targets from a power of 2 on.
    $sample_weight
    $data

    Returns
    -------
    float
        1 for exact predictions, and 0 for always predicting the mean.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.d2_tweedie_score([2, 1, 4], [1, 2, 3], power=1), 3)
    0.156
    """
    POWER.check("power", power)
    return NumericArguments(y_true, y_pred, sample_weight, data).value(f"d2_tweedie_score@{abs(float(power))}")

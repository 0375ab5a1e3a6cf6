"""The exponential and the logarithm as polynomials without branches, so that loops over them are vectorised.

Each covers only the range that a loss needs, and is within a few units of the last place there.
"""

import math

import numpy as np

from dmlx.jit import helper, reordering_helper

_LOG_2 = math.log(2)
_LOG_2_HIGH = math.floor(_LOG_2 * 2**32) / 2**32  # its multiples are exact
_LOG_2_LOW = 1.9082149292705877e-10  # the rest of log 2
_LOG2_E = 1 / _LOG_2
_MIN_EXPONENT = -700.0
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(14))
_ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(10))
_ROOT_2_LESS_1 = math.sqrt(2) - 1


@helper
def exp_of_negative(value: float) -> float:
    """Return exp(value) for a value of at most 700. Below −700, the result is 0."""
    clipped = value if value > _MIN_EXPONENT else _MIN_EXPONENT
    n_doublings = np.floor(clipped * _LOG2_E + 0.5)
    rest = (value - n_doublings * _LOG_2_HIGH) - n_doublings * _LOG_2_LOW
    power_of_two = np.int64((np.int64(np.int32(n_doublings)) + 1023) << 52).view(np.float64)
    result = _exp_series(rest) * power_of_two
    return 0.0 if value < _MIN_EXPONENT else result


@reordering_helper
def _exp_series(x: float) -> float:
    """Sum Taylor's series for |x| ≤ log(2) / 2 by Estrin's scheme, whose steps need not wait for each other."""
    c = _EXP_SERIES
    x2 = x * x
    x4 = x2 * x2
    low = (c[0] + c[1] * x) + (c[2] + c[3] * x) * x2
    middle = (c[4] + c[5] * x) + (c[6] + c[7] * x) * x2
    high = (c[8] + c[9] * x) + (c[10] + c[11] * x) * x2 + (c[12] + c[13] * x) * x4
    return low + (middle + high * x4) * x4


@helper
def log_one_plus_share(share: float) -> float:
    """Return log(1 + share) for a share from 0 to 1, with full relative precision for a tiny one."""
    # log z = 2 atanh((z − 1) / (z + 1)). Halving a large z keeps that ratio below 0.172.
    is_halved = 1.0 * (share > _ROOT_2_LESS_1)
    ratio = (share - is_halved) / (share + (2.0 + is_halved))
    return ratio * _atanh_series(ratio * ratio) + is_halved * _LOG_2


@helper
def log_of(value: float) -> float:
    """Return the logarithm of a positive value. For 0 it is about −709."""
    bits = np.float64(value).view(np.int64)
    mantissa = np.int64(bits & (1 << 52) - 1 | 1023 << 52).view(np.float64)
    return np.float64(np.int32((bits >> 52 & 2047) - 1023)) * _LOG_2 + log_one_plus_share(mantissa - 1)


@reordering_helper
def _atanh_series(x: float) -> float:
    c = _ATANH_SERIES
    x2 = x * x
    x4 = x2 * x2
    low = (c[0] + c[1] * x) + (c[2] + c[3] * x) * x2
    middle = (c[4] + c[5] * x) + (c[6] + c[7] * x) * x2
    return low + (middle + (c[8] + c[9] * x) * x4) * x4

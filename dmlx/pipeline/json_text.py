"""Results as strict JSON, for the run folder and for ``--json``."""

import json
import math
from typing import Any

import numpy as np
import pandas as pd


def json_text(content: Any, ensure_ascii: bool = False) -> str:
    return json.dumps(_plain(content), indent=2, ensure_ascii=ensure_ascii, default=str) + "\n"


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so an undefined figure is null."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Series([value]).iloc[0]
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_undefined = value is pd.NA or value is pd.NaT or (isinstance(value, float) and not math.isfinite(value))
    return None if is_undefined else value

"""Arrow rows as the DataFrame that another library's estimator accepts."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data.columns import Column, holds
from dmlx.data.pieces import without_dictionaries
from dmlx.models.foreign import libraries

# The characters that each library refuses in a column's name.
_REFUSED_IN_NAMES = {"lightgbm": re.compile(r'[\[\]{}":,\s]'), "xgboost": re.compile(r"[\[\]<]")}
_MISSING_CATEGORY = "<missing>"  # CatBoost refuses a null in a categorical column


@dataclass(frozen=True)
class FrameFormat:
    """How the columns are converted. The default converts nothing."""

    library: str = ""  # of a boosting model that reads the columns itself
    categories: dict[str, Any] = field(default_factory=dict)  # of each categorical column; None takes those that occur
    fillers: dict[str, float] = field(default_factory=dict)  # what replaces a missing number
    is_changed: bool = False  # whether the estimator needed any conversion of its training rows

    @classmethod
    def of(cls, estimator: Any, marked: list[str], rows: pa.Table, *, is_fitted: bool = False) -> "FrameFormat":
        """Return the format for training on `rows`, in which the `marked` columns had pandas' ``category`` type.

        For an estimator that `is_fitted` elsewhere, only the types of `rows` count.
        """
        frame = _plain_frame(rows)
        library = ""
        names = marked
        fillers = {}
        is_changed = False
        if libraries.reads_categories(estimator):
            library = libraries.library_of(libraries.first_reader(estimator))
            kinds = {entry.name: holds(entry.type) for entry in rows.schema}
            names = [name for name, kind in kinds.items() if kind == "text" or name in marked]
            are_read_as_they_are = all(kind == "numbers" or name in marked for name, kind in kinds.items())
            are_declared = not names or library not in ("xgboost", "catboost")
            is_changed = not (are_read_as_they_are and are_declared and _safe_names(library, kinds) == list(kinds))
        elif not is_fitted and not libraries.prepares_columns(estimator, trusts_other_code=True):
            numbers = frame.select_dtypes("floating")
            if not libraries.takes_missing_values(estimator):
                fillers = numbers.mean().fillna(0).to_dict() | frame.select_dtypes(["integer", "bool"]).mean().to_dict()
                is_changed = bool(numbers.isna().to_numpy().any())
            names = []
        categories = {name: None if is_fitted else frame[name].astype("category").cat.categories for name in names}
        is_changed |= bool(library) and not is_fitted and not all(map(_are_plain, categories.values()))
        return cls(library, categories, fillers, is_changed)

    def frame(self, rows: pa.Table) -> pd.DataFrame:
        """Return `rows` in this format. A category that the training rows lacked becomes a missing value."""
        frame = _plain_frame(rows)
        for entry in rows.schema if self.library else ():
            if holds(entry.type) not in ("numbers", "text") and entry.name not in self.categories:
                frame[entry.name] = Column.of(entry).numbers(rows)
        for name, categories in self.categories.items():
            if self.library == "catboost" and categories is not None and not _are_plain(categories):
                frame[name] = categories.get_indexer(frame[name])
            elif self.library == "catboost":
                frame[name] = rows[name].cast(pa.string()).fill_null(_MISSING_CATEGORY).to_pandas().astype(object)
            elif categories is None or not self.library:
                frame[name] = frame[name].astype("category")
            else:
                labels = categories if _are_plain(categories) else pd.RangeIndex(1 + len(categories))
                frame[name] = pd.Categorical.from_codes(categories.get_indexer(frame[name]), labels)
        if self.fillers and frame.isna().to_numpy().any():
            frame = frame.fillna(self.fillers)
        return frame.set_axis(_safe_names(self.library, frame.columns), axis=1)


def _are_plain(categories: Any) -> bool:
    """Return whether the boosting libraries can store these categories. Any others are numbered."""
    return len(categories) > 0 and categories.inferred_type in ("string", "integer")


def _plain_frame(rows: pa.Table) -> pd.DataFrame:
    """Return the rows with NumPy's types, which every library reads: numbers that have nulls become floats."""
    rows = without_dictionaries(rows)
    for position, entry in enumerate(rows.schema):
        is_numpy_type = pa.types.is_primitive(entry.type) and not rows.column(position).null_count
        if holds(entry.type) == "numbers" and not is_numpy_type and not pa.types.is_floating(entry.type):
            numbers = Column.of(entry).numbers(rows).astype(np.float64)
            rows = rows.set_column(position, entry.name, pa.array(numbers))
    return rows.to_pandas(date_as_object=False, use_threads=False, ignore_metadata=True)


def _safe_names(library: str, names: Any) -> list[str]:
    """Return `names` without the characters that `library` refuses. If that makes two alike, all get their position."""
    if library not in _REFUSED_IN_NAMES:
        return list(names)
    safe = [_REFUSED_IN_NAMES[library].sub("_", name) for name in names]
    return safe if len(set(safe)) == len(safe) else [f"{name}_{position}" for position, name in enumerate(safe)]

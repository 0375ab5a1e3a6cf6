"""What the state of any model must satisfy when it comes from a file. Kernels check no bounds, so this comes first.

Attributes and the fields of records must have their annotated types. A family's `_check_state` can rely on that, and
adds the shapes and ranges that only it knows.
"""

import inspect
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import Column, holds
from dmlx.data.encoding import Encoding
from dmlx.data.records import RECORDS
from dmlx.models.base import Classifier, Estimator, is_state
from dmlx.models.training_record import TrainingRecord


def check_state(model: Estimator) -> None:
    """Raise a `ValueError` that says what is wrong. Nested estimators have been checked already."""
    state = {name: value for name, value in vars(model).items() if is_state(name)}
    required = ["columns_", "has_names_", *(["labels_"] if isinstance(model, Classifier) else [])]
    missing = [name for name in required if name not in state]
    if missing:
        raise ValueError(f"its {type(model).__name__} has no {missing[0]}")
    if model.delegate() is not model:
        raise ValueError("it holds a fitted search, in place of the best model")
    _check_types(model, state)
    for record in _records_in(list(state.values())):
        _check_types(record, _fields_of(record))
        if isinstance(record, Encoding) and not _encodes(record, model._feature_columns):
            raise ValueError("its encoding does not match its columns")
    _check_columns(model.columns_)
    if (generated := state.get("generated_")) is not None:
        for columns in (generated.features, *(generator.sources for generator in generated.generators)):
            _check_columns(columns)
        if not generated.is_sound(model.columns_):
            raise ValueError("its generated features are malformed")
    if isinstance(model, Classifier) and not (len(model.labels_) and _is_vocabulary(model.labels_)):
        raise ValueError("its classes are malformed")
    if "training_" in state and not (isinstance(state["training_"], TrainingRecord) and state["training_"].is_sound()):
        raise ValueError("its record of training is malformed")
    model._check_state()


def _check_types(owner: object, values: dict[str, Any]) -> None:
    for name, annotation in _annotations(type(owner)).items():
        if name in values and not _conforms(values[name], annotation):
            raise ValueError(f"{type(owner).__name__}.{name} has the wrong type")


def _annotations(kind: type) -> dict[str, Any]:
    return {name: hint for base in reversed(kind.__mro__) for name, hint in inspect.get_annotations(base).items()}


def _conforms(value: Any, annotation: Any) -> bool:
    """Return whether `value` has the annotated type.

    A file gives back every sequence as a list. An annotation that names no class accepts anything.
    """
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return any(_conforms(value, option) for option in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin is tuple and ... not in arguments:
        return isinstance(value, list) and len(value) == len(arguments) and all(map(_conforms, value, arguments))
    if origin in (list, tuple, Sequence):
        return isinstance(value, list) and all(_conforms(item, arguments[0]) for item in value)
    kind = origin or annotation
    return kind is Any or not isinstance(kind, type) or isinstance(value, int | float if kind is float else kind)


def _fields_of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _annotations(type(record)) if hasattr(record, name)}


def _records_in(value: Any) -> Iterator[Any]:
    if type(value) in RECORDS.values():
        yield value
        value = list(_fields_of(value).values())
    for item in value if isinstance(value, list) else ():
        yield from _records_in(item)


def _encodes(encoding: Encoding, columns: list[Column]) -> bool:
    """Return whether `encoding` covers exactly these columns."""
    ordered = [column for column in columns if column.levels is None and column.holds != "text"]
    categorical = [column for column in columns if column.levels is not None]
    is_whole = len(ordered) + len(categorical) == len(columns)
    return is_whole and (encoding.ordered, encoding.categorical) == (ordered, categorical)


def _check_columns(columns: list[Column]) -> None:
    if not columns or len({column.name for column in columns}) < len(columns):
        raise ValueError("its columns are missing, or their names repeat")
    for column in columns:
        if column.levels is not None and not (_has_level_type(column) and _is_vocabulary(column.levels)):
            raise ValueError(f"the categories of column {column.name!r} are malformed")
        if column.ranks is not None and not (
            pa.types.is_decimal(column.ranks.type) and len(column.ranks) and _is_vocabulary(column.ranks)
        ):
            raise ValueError(f"the ranks of column {column.name!r} are malformed")


def _has_level_type(column: Column) -> bool:
    assert column.levels is not None
    if column.holds == "text":
        return column.levels.type == (pa.binary() if column.wide else pa.string())
    if column.wide:
        return column.holds == "numbers" and pa.types.is_decimal(column.levels.type)
    return column.levels.type == (pa.int64() if column.is_integer else pa.float64())


def _is_vocabulary(values: pa.Array) -> bool:
    """Return whether the values are sorted, distinct and not null."""
    if values.null_count or holds(values.type) is None:
        return False
    return pc.all(pc.less(values[:-1], values[1:]), min_count=0).as_py()

"""The model file: an uncompressed ZIP of ``model.json`` and NumPy arrays. Nothing in it can run code.

It holds no path, time or plan, so equal models are equal files. docs/model-file.md describes the format.
"""

import datetime
import inspect
import math
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from dmlx import names
from dmlx.data.archive import Archive, write_archive
from dmlx.data.files import PathLike, details_of, locate, storage_errors
from dmlx.data.identity import array_of, from_ipc, to_ipc
from dmlx.data.publication import new_file
from dmlx.data.records import RECORDS
from dmlx.errors import DmlxError, MissingPathError, without_credentials
from dmlx.models.base import Estimator, is_state
from dmlx.models.parts import Parts
from dmlx.models.pipeline import Chain, as_estimator, as_given
from dmlx.persistence.validation import check_state

FORMAT_VERSION = 2
_FORMAT = "dmlx-model"
_LONGEST_REASON = 300
_ARROW_SCALARS = (bytes, Decimal, datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_SPELLED_TYPES = (
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_string,
    pa.types.is_date32,
)


class _NewerFormatError(DmlxError):
    """The file may well be sound."""


def save(model: Any, path: PathLike, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None) -> None:
    """Write a fitted model to a path or fsspec URL. The file appears whole or not at all."""
    check_is_fitted(model)
    if isinstance(model, Pipeline | Estimator):
        check_is_fitted(model := as_estimator(model))
        model = as_given(model.delegate())
    arrays: list[Any] = []
    index = {"format": _FORMAT, "version": FORMAT_VERSION, "model": _encode(model, arrays)}
    with new_file(path, overwrite, storage_options) as handle:
        write_archive(handle, index, arrays)


def load(path: PathLike, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Read a model that `save` wrote."""
    filesystem, source = locate(path, storage_options)
    with storage_errors("read", path, filesystem):
        if (details := details_of(filesystem, source)) is None or details["type"] == "directory":
            raise MissingPathError(f"No such model file: {path}")
        handle = filesystem.open(source, "rb")
    try:
        with handle:
            return _read_model(Archive(handle), path)
    except _NewerFormatError:
        raise
    except Exception as error:  # ZIP, JSON, NumPy and Arrow each have their own ways to fail
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        reason = without_credentials(reason, filesystem.storage_options)[:_LONGEST_REASON]
        raise DmlxError(f"{path} is damaged, or is no dmlx model file: {reason}") from None


def _read_model(archive: Archive, path: PathLike) -> Any:
    index = archive.index()
    if index["format"] != _FORMAT or index["version"] < 1:
        raise ValueError("it has another format")
    if index["version"] > FORMAT_VERSION:
        raise _NewerFormatError(f"{path} has model format {index['version']}, which needs a newer dmlx.")
    model = _decode(index["model"], archive, index["version"])
    if not hasattr(as_estimator(model), "columns_"):
        raise ValueError("its model is not fitted")
    return model


def _encode(value: Any, arrays: list[Any]) -> Any:
    """JSON for `value`. What JSON has no word for becomes an object whose first key names its kind."""
    if isinstance(value, _ARROW_SCALARS):
        return {"scalar": _encode(array_of([value]), arrays)}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, pa.Array):
        if not any(is_kind(value.type) for is_kind in _SPELLED_TYPES):
            return {"ipc": _encode(to_ipc(value), arrays)}
        return {"arrow": str(value.type), "values": value.cast(pa.string()).to_pylist()}
    if isinstance(value, Parts):
        first = len(arrays)
        arrays.extend(value.suppliers())  # fetched only as they are written
        return {"parts": np.arange(first, len(arrays)).reshape(value.count, value.width).tolist()}
    if isinstance(value, Pipeline):
        return {"pipeline": _encode(value.steps, arrays)}
    if isinstance(value, Chain):
        return {"chain": _encode(value.to_pipeline(), arrays)}
    if type(value) in RECORDS.values():
        keys = inspect.signature(type(value)).parameters
        return {"record": type(value).__name__, "fields": {key: _encode(getattr(value, key), arrays) for key in keys}}
    if isinstance(value, list | tuple | np.ndarray):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"mapping": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    return _encode_estimator(value, arrays)


def _encode_estimator(model: Any, arrays: list[Any]) -> dict[str, Any]:
    name = type(model).__name__
    if name not in names.ESTIMATORS or names.resolve(name) is not type(model):
        raise DmlxError(f"Cannot save a {type(model).__module__}.{name}: a model file holds only dmlx's own types.")
    params = clone(model.get_params(deep=False), safe=False)  # an estimator among them is a pattern, even if fitted
    params.pop("n_jobs", None)  # it suits one machine, and changes no result
    state = {key: value for key, value in sorted(vars(model).items()) if is_state(key)}
    return {
        "estimator": name,
        "params": {key: _encode(value, arrays) for key, value in params.items()},
        "state": {key: _encode(value, arrays) for key, value in state.items()},
    }


def _decode(value: Any, archive: Archive, version: int) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive, version) for item in value]
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    if "array" in value:
        return archive.read(archive.claim(value["array"]))
    if "parts" in value:
        return Parts.in_archive(archive, value["parts"])
    if "arrow" in value:
        return pa.array(value["values"], pa.string()).cast(pa.type_for_alias(value["arrow"]))
    if "ipc" in value:
        return from_ipc(_decode(value["ipc"], archive, version))
    if "scalar" in value:
        return _decode(value["scalar"], archive, version)[0].as_py()
    if "record" in value:
        return RECORDS[value["record"]](
            **{key: _decode(item, archive, version) for key, item in value["fields"].items()}
        )
    if "pipeline" in value:
        as_estimator(
            pipeline := Pipeline([(name, step) for name, step in _decode(value["pipeline"], archive, version)])
        )
        return pipeline
    if "chain" in value:
        return as_estimator(_decode(value["chain"], archive, version))
    if "mapping" in value:
        return {_decode(key, archive, version): _decode(item, archive, version) for key, item in value["mapping"]}
    return _decode_estimator(value, archive, version)


def _decode_estimator(entry: dict[str, Any], archive: Archive, version: int) -> Estimator:
    if entry["estimator"] not in names.ESTIMATORS:
        raise ValueError(f"this version of dmlx has no estimator {entry['estimator']!r}")
    # Importing the estimator's module also registers the records that its state uses.
    kind = names.resolve(entry["estimator"])
    model = kind(**{key: _decode(value, archive, version) for key, value in entry["params"].items()})
    # Each parameter's own rule, and no more: a search's full check builds all its candidates, which can nest.
    Estimator.check_params(model)
    if state := {key: _decode(value, archive, version) for key, value in entry["state"].items() if is_state(key)}:
        vars(model).update(state)
        if version < FORMAT_VERSION:
            model._upgrade_state(version)
        check_state(model)
    return model

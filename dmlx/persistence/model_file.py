"""The model file: an uncompressed ZIP of ``model.json`` and NumPy arrays. Nothing in it can run code.

It can name only the public estimators and the `stored` records. It holds no path, time or plan, so equal models are
equal files. docs/model-file.md describes the format.
"""

import datetime
import inspect
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, names
from dmlx.data.files import PathLike, details_of, locate, storage_errors
from dmlx.data.identity import array_of
from dmlx.data.publication import new_file
from dmlx.data.records import RECORDS
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, MissingPathError, without_credentials
from dmlx.models.base import Estimator, is_state
from dmlx.models.foreign.adapter import ForeignModel
from dmlx.models.parts import Part, Parts
from dmlx.models.pipeline import Chain, as_estimator, as_given, as_own
from dmlx.models.replay import Replay
from dmlx.persistence.archive import Archive, write_archive
from dmlx.persistence.codec import Decoder, Encoder, UnsupportedTypeError
from dmlx.persistence.validation import check_state
from dmlx.sampling.given_folds import gives_positions

FORMAT_VERSION = 2
_FORMAT = "dmlx-model"
_MAX_REASON_CHARACTERS = 300
_MAX_LOADED_ROWS_SIZE = "1 GiB"  # by default; a model with more rows than this leaves them in the file
_ARROW_SCALARS = (bytes, Decimal, datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
# Arrow arrays of these types are written as text in the JSON, where a person can read them.
_TEXT_TYPES = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating, pa.types.is_string, pa.types.is_date32)
_SPLITTERS = {name: names.resolve(name) for name in names.SPLITTERS}


class _NewerFormatError(DmlxError):
    """The file is not damaged, but a later version of dmlx wrote it."""


@fill_docstring()
def save(model: Any, path: PathLike, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None) -> None:
    """Write a fitted model to a file, which appears whole or not at all.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted dmlx estimator, or a scikit-learn `Pipeline` of them. A search saves its best model.
    path : str or path-like
        A local path or an fsspec URL.
    overwrite : bool, default False
        Whether to replace an existing file. If false, an existing file is an error.
    $storage_options

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.StandardScaler().fit([[1.0], [3.0]])
    >>> dmlx.save(model, "memory://scaler.dmlx", overwrite=True)
    """
    estimator = as_own(model, "save")
    check_is_fitted(estimator)
    model = as_given(estimator.delegate())
    encoder = _ModelEncoder()
    index = {"format": _FORMAT, "version": FORMAT_VERSION, "model": encoder.encode(model)}
    with new_file(path, overwrite, storage_options) as handle:
        write_archive(handle, index, encoder.arrays)


@fill_docstring()
def load(path: PathLike, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Read a model that `save` wrote, in this or any earlier version of dmlx.

    Loading runs no code from the file, and needs no cluster. A damaged file raises a `DmlxError`.

    Parameters
    ----------
    path : str or path-like
        A local path or an fsspec URL.
    $storage_options

    Returns
    -------
    estimator or Pipeline
        The fitted model, without results for single training rows, such as out-of-bag predictions.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.save(dmlx.StandardScaler().fit([[1.0], [3.0]]), "memory://scaler.dmlx", overwrite=True)
    >>> dmlx.load("memory://scaler.dmlx")
    StandardScaler()
    """
    filesystem, source = locate(path, storage_options)
    with storage_errors("read", path, filesystem):
        details = details_of(filesystem, source)
        if details is None or details["type"] == "directory":
            raise MissingPathError(f"No such model file: {path}")
        handle = filesystem.open(source, "rb")
    try:
        with handle:
            return _read_model(Archive(handle), path)
    except _NewerFormatError:
        raise
    except Exception as error:  # ZIP, JSON, NumPy and Arrow each have their own ways to fail
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        reason = without_credentials(reason, filesystem.storage_options)[:_MAX_REASON_CHARACTERS]
        raise DmlxError(f"{path} is damaged, or is no dmlx model file: {reason}") from None


def _read_model(archive: Archive, path: PathLike) -> Any:
    index = archive.index()
    if index["format"] != _FORMAT or index["version"] < 1:
        raise ValueError("it has another format")
    if index["version"] > FORMAT_VERSION:
        raise _NewerFormatError(f"{path} has model format {index['version']}, which needs a newer dmlx.")
    model = _ModelDecoder(archive, index["version"]).decode(index["model"])
    if not hasattr(as_own(model, "load"), "columns_"):
        raise ValueError("its model is not fitted")
    return model


class _ModelEncoder(Encoder):
    """Writes equal values alike: a tuple as a list, for example, and a NumPy scalar as a Python number."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []  # arrays, or functions that fetch them

    def encode_other(self, value: Any) -> Any:
        if isinstance(value, _ARROW_SCALARS):
            return {"scalar": self.encode(array_of([value]))}
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            return self.encode(value.item())
        if isinstance(value, np.ufunc):  # a parameter that takes one also takes its name
            return value.__name__
        if isinstance(value, int | str):
            return value
        if isinstance(value, float):
            return self.encode(float(value))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if isinstance(value, pa.Array):
            if any(is_type(value.type) for is_type in _TEXT_TYPES):
                return {"arrow": str(value.type), "values": value.cast(pa.string()).to_pylist()}
            return self.encode_arrow(value)
        if isinstance(value, Parts):
            first = len(self.arrays)
            self.arrays.extend(value.suppliers())
            return {"parts": np.arange(first, len(self.arrays)).reshape(value.count, value.width).tolist()}
        if isinstance(value, Pipeline):
            return {"pipeline": self.encode(value.steps)}
        if isinstance(value, FrozenEstimator):  # a parameter, whose fitted model is in the state too
            return self.encode(clone(value.estimator))
        if isinstance(value, Chain):
            return {"chain": self.encode(value.to_pipeline())}
        if type(value) in _SPLITTERS.values():
            return {"splitter": type(value).__name__, "params": self.encode_fields(vars(value))}
        if type(value) in RECORDS.values():
            fields = {name: getattr(value, name) for name in inspect.signature(type(value)).parameters}
            return {"record": type(value).__name__, "fields": self.encode_fields(fields)}
        if isinstance(value, list | tuple | np.ndarray):
            return self.encode(list(value))
        if isinstance(value, set):  # a group of interaction_cst
            return self.encode(sorted(value, key=str))
        if isinstance(value, dict):
            return self.encode(dict(value))
        return self._encode_estimator(value)

    def _encode_estimator(self, model: Any) -> dict[str, Any]:
        kind = type(model.estimator if isinstance(model, ForeignModel) else model)
        if _estimator_class(kind.__name__) is not kind:
            raise UnsupportedTypeError(
                f"Cannot save a {kind.__module__}.{kind.__name__}: a model file holds only dmlx's own types."
            )
        # An estimator among the parameters is only a template, so it is saved unfitted.
        params = clone(model.get_params(deep=False), safe=False)
        params.pop("n_jobs", None)  # it suits one machine, and changes no result
        if gives_positions(params.get("cv")):
            del params["cv"]  # row positions suit one table, and no prediction needs them
        state = model.fitted_state()
        return {"estimator": kind.__name__, "params": self.encode_fields(params), "state": self.encode_fields(state)}


class _ModelDecoder(Decoder):
    def __init__(self, archive: Archive, version: int) -> None:
        self._archive = archive
        self._version = version

    def decode_other(self, entry: dict[str, Any]) -> Any:
        if "array" in entry:
            return self._archive.read(self._archive.claim(entry["array"]))
        if "parts" in entry:
            return _parts_in(self._archive, entry["parts"])
        if "arrow" in entry:
            return pa.array(entry["values"], pa.string()).cast(pa.type_for_alias(entry["arrow"]))
        if "scalar" in entry:
            return self.decode(entry["scalar"])[0].as_py()
        if "record" in entry:
            return RECORDS[entry["record"]](**self.decode_fields(entry["fields"]))
        if "splitter" in entry:
            return _SPLITTERS[entry["splitter"]](**self.decode_fields(entry["params"]))
        if "pipeline" in entry:
            pipeline = Pipeline([(name, step) for name, step in self.decode(entry["pipeline"])])
            as_own(pipeline, "load")  # raises unless the steps are dmlx's, in a valid order
            return pipeline
        if "chain" in entry:
            return as_estimator(self.decode(entry["chain"]))
        return self._decode_estimator(entry)

    def _decode_estimator(self, entry: dict[str, Any]) -> Estimator:
        # Importing the estimator's module also registers the records that its state uses.
        if (kind := _estimator_class(entry["estimator"])) is None:
            raise ValueError(f"this version of dmlx has no estimator {entry['estimator']!r}")
        model = kind(**self.decode_fields(entry["params"]))
        # Only each parameter's rule is checked. A search's full check builds all its candidates, which can nest.
        Estimator.check_params(model)
        state = self.decode_fields({name: value for name, value in entry["state"].items() if is_state(name)})
        if state:
            vars(model).update(state)
            if self._version < FORMAT_VERSION:
                model._upgrade_state(self._version)
            check_state(model)
        return model


def _estimator_class(name: str) -> Any:
    """Return the class that a model file may call `name`, or None."""
    if name == Replay.__name__:
        return Replay
    return names.resolve(name) if name in names.ESTIMATORS else None


def _parts_in(archive: Archive, numbers: list[list[int]]) -> Parts:
    """Return the parts whose arrays have these numbers. Large ones stay in the file, for the workers to read."""
    if len(set(map(len, numbers))) != 1:
        raise ValueError("its rows are missing, or are in unlike parts")
    members = [{number: archive.claim(number) for number in part} for part in numbers]
    n_bytes = sum(member.file_size for part in members for member in part.values())
    if engine.fits_in_model(n_bytes, _MAX_LOADED_ROWS_SIZE):
        return Parts.of([tuple(map(archive.read, part.values())) for part in members])
    handle: Any = archive.handle  # fsspec opened it, so it knows its file system and path
    partitions = []
    for position, part in enumerate(members):
        checksums = {number: member.CRC for number, member in part.items()}
        partitions.append(engine.Partition(position, _read_part, (handle.fs, handle.path, checksums)))
    return Parts(engine.Blocks(partitions), len(numbers), len(numbers[0]))


def _read_part(filesystem: Any, path: str, checksums: dict[int, int]) -> Iterator[Part]:
    """Worker code: read one part from a model file, which must not have changed since `load`."""
    try:
        with filesystem.open(path, "rb") as handle:
            archive = Archive(handle)
            members = list(map(archive.claim, checksums))
            if [member.CRC for member in members] != list(checksums.values()):
                raise ValueError("it has changed since it was loaded")
            part = tuple(map(archive.read, members))
    except Exception as error:  # as in `load`
        reason = without_credentials(str(error), filesystem.storage_options)
        raise DmlxError(f"The model's rows stay in {path}, which every worker must be able to read: {reason}") from None
    yield part

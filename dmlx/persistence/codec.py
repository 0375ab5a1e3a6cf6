"""The codec that turns values into JSON and back, for model files and for checkpoints.

None, booleans, integers, finite floats, strings and lists are plain JSON. Every other value becomes a JSON object with
a key that names its kind, such as ``{"float": "nan"}``. The bytes of arrays are kept beside the JSON, in the archive.

This module has the kinds that both formats share. `model_file` and `checkpoint_file` each add their own in a subclass.
A decoder builds only the kinds that it lists, so reading a file cannot run code from it.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from dmlx.data.identity import from_ipc, to_ipc
from dmlx.errors import DmlxError


class UnsupportedTypeError(DmlxError):
    """The format has no kind for a value."""


class Encoder(ABC):
    """Turns values into JSON. A subclass collects the arrays among them for the archive."""

    def encode(self, value: Any) -> Any:
        """Return the JSON for `value`. Instances of subclasses of the built-in types go to `encode_other`."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is list:
            return [self.encode(item) for item in value]
        if kind is dict:
            return {"mapping": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        return self.encode_other(value)

    def encode_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a JSON object with the same names, for attributes or parameters."""
        return {name: self.encode(value) for name, value in fields.items()}

    def encode_arrow(self, values: pa.Array) -> dict[str, Any]:
        """Return the JSON for an Arrow array of any type, which is stored as an IPC stream."""
        return {"ipc": self.encode(to_ipc(values))}

    @abstractmethod
    def encode_other(self, value: Any) -> Any:
        """Return the JSON for a value of the format's own kinds, or raise `UnsupportedTypeError`."""


class Decoder(ABC):
    """Rebuilds the values that an `Encoder` turned into JSON. Malformed JSON may raise any exception."""

    def decode(self, entry: Any) -> Any:
        """Return the value that `entry` stands for."""
        if isinstance(entry, list):
            return [self.decode(item) for item in entry]
        if not isinstance(entry, dict):
            return entry
        if "float" in entry:
            return float(entry["float"])
        if "mapping" in entry:
            return {self.decode(key): self.decode(item) for key, item in entry["mapping"]}
        if "ipc" in entry:
            return from_ipc(self.decode(entry["ipc"]))
        return self.decode_other(entry)

    def decode_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the values that `Encoder.encode_fields` was given."""
        return {name: self.decode(entry) for name, entry in fields.items()}

    @abstractmethod
    def decode_other(self, entry: dict[str, Any]) -> Any:
        """Return the value of an entry of the format's own kinds."""

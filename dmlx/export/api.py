"""``dmlx.to_onnx`` and ``dmlx.onnx_inputs``, as in docs/export.md. Only the first needs the ``onnx`` package."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from dmlx.data.files import PathLike
from dmlx.data.inputs import as_table, has_column_names
from dmlx.data.publication import new_file
from dmlx.errors import DmlxError
from dmlx.export.signature import exportable, inputs_of
from dmlx.models.inference import feature_table

if TYPE_CHECKING:
    import onnx


def to_onnx(
    model: Any, path: PathLike | None = None, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
) -> "onnx.ModelProto":
    """A fitted tree, forest, boosted or linear model, or a Pipeline that ends in one, as an ONNX model.

    With `path`, a path or fsspec URL, it is also written there.
    """
    if find_spec("onnx") is None:
        raise DmlxError("Exporting needs the onnx package. Install dmlx's extra [onnx], or run: pip install onnx")
    from dmlx.export.models import convert

    exported = convert(exportable(model))
    if path is not None:
        with new_file(path, overwrite, storage_options) as handle:
            handle.write(exported.SerializeToString(deterministic=True))
    return exported


def onnx_inputs(model: Any, X: Any) -> dict[str, np.ndarray]:
    """The rows of `X`, in memory, as the arrays that ``to_onnx(model)`` takes."""
    model = exportable(model)
    rows = feature_table(model, as_table(X), has_column_names(X)).select(model.input_columns).to_arrow()
    return {entry.name: entry.array(rows) for entry in inputs_of(model)}

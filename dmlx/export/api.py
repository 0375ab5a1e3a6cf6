"""``dmlx.to_onnx`` and ``dmlx.onnx_inputs``. Only the first needs the ``onnx`` package. See docs/export.md."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from dmlx.data.files import PathLike
from dmlx.data.inputs import as_table, has_column_names
from dmlx.data.publication import new_file
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.export.signature import exportable, inputs_of
from dmlx.models.inference import feature_table

if TYPE_CHECKING:
    import onnx


@fill_docstring()
def to_onnx(
    model: Any, path: PathLike | None = None, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
) -> "onnx.ModelProto":
    """Convert a fitted model to ONNX, so that it can score raw columns without dmlx.

    This needs the ``onnx`` package.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted decision tree, forest, gradient boosting or linear model, or a Pipeline or search that ends in one.
    path : str or path-like, optional
        A local path or an fsspec URL to write the ONNX file to.
    overwrite : bool, default False
        Whether to replace an existing file at `path`.
    $storage_options

    Returns
    -------
    onnx.ModelProto
        A graph with an input for each feature, and the output "prediction". A classifier also has "probabilities"
        or "scores".

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.LinearRegression().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> [output.name for output in dmlx.to_onnx(model).graph.output]
    ['prediction']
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
    """Convert rows to the arrays that the graph from `to_onnx` takes.

    Parameters
    ----------
    model : estimator or Pipeline
        The fitted model that was exported.
    X : table
        The rows to score, in any form that `dmlx.as_table` takes. They are read into memory.

    Returns
    -------
    dict of str to ndarray
        An array for each of the graph's inputs, with each null replaced by its type's stand-in.

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.LinearRegression().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> dmlx.onnx_inputs(model, [[4.0]])
    {'X': array([[4.]])}
    """
    model = exportable(model)
    rows = feature_table(model, as_table(X), has_column_names(X)).select(model.input_columns).to_arrow()
    return {entry.name: entry.array(rows) for entry in inputs_of(model)}

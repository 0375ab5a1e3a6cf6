"""The contents of ``metrics.json`` and ``run.json``. docs/pipeline-file.md describes both."""

import platform
import re
from importlib.metadata import version
from typing import Any

import dmlx
from dmlx.data.parquet import ParquetSource
from dmlx.data.table import Table
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.pipeline.building import data_paths
from dmlx.pipeline.file import PipelineFile

FORMAT_VERSION = 1
_LIBRARIES = ("dask", "distributed", "duckdb", "numba", "numpy", "pandas", "pyarrow", "scikit-learn", "scipy")


def metrics_of(name: str, results: dict[str, CrossValidation]) -> dict[str, Any]:
    models = {model: _model_metrics(result) for model, result in results.items()}
    return {"format_version": FORMAT_VERSION, "name": name, "models": models}


def _model_metrics(result: CrossValidation) -> dict[str, Any]:
    by_fold = result.scores
    scores = {name: {**row, "folds": by_fold[name].tolist()} for name, row in result.summary.to_dict("index").items()}
    if result.task.classes is None:
        return {"scores": scores}
    matrix = result.confusion_matrix
    return {"scores": scores, "confusion_matrix": {"classes": matrix.index.tolist(), "counts": matrix.to_numpy()}}


def resolved_pipeline(file: PipelineFile, features: list[str], models: dict[str, Any]) -> dict[str, Any]:
    """The pipeline with every default written out. It is a valid pipeline file itself."""
    spec = file.spec.model_copy(update={"name": file.name}).model_dump()
    spec["data"] |= {"path": [_without_credentials(path) for path in data_paths(file)], "features": features}
    return spec | {"models": {name: _estimator_spec(model) for name, model in models.items()}}


def _estimator_spec(value: Any) -> Any:
    if not hasattr(value, "get_params"):
        return value
    params = value.get_params(deep=False)
    return {"type": type(value).__name__} | {name: _estimator_spec(item) for name, item in params.items()}


def _without_credentials(path: str) -> str:
    """A URL less its user, password and query, where secrets travel."""
    return re.sub(r"(?<=://)[^/]*@|\?[\w-]+=.*", "", path) if "://" in path else path


def input_of(table: Table) -> dict[str, Any]:
    source = table.plan.source
    stored = (
        {"files": len(source.files), "fingerprint": source.fingerprint()} if isinstance(source, ParquetSource) else {}
    )
    return {"rows": len(table), "stored_rows": source.n_rows} | stored


def versions() -> dict[str, str]:
    return {"dmlx": dmlx.__version__, "python": platform.python_version()} | {
        name: version(name) for name in _LIBRARIES
    }

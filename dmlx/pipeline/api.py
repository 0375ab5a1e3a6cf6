"""``dmlx.run``, which does from Python what the command ``dmlx run`` does."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dmlx
from dmlx import rules
from dmlx.data.files import PathLike
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, unknown
from dmlx.pipeline import folder, runner
from dmlx.pipeline.file import MAX_DEPTH, Document, PipelineFile, read_pipeline, validated
from dmlx.pipeline.preparation import prepare_file
from dmlx.report.sections import as_yaml

_MAPPING_NAME = "pipeline"


def run(
    pipeline: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
) -> "RunResult":
    """Run a pipeline: cross-validate its models, fit them on all rows, and write scores, models and a report.

    It computes on the current Dask client if there is one, and otherwise on threads. The folder gets the same files as
    from the command ``dmlx run``.

    Parameters
    ----------
    pipeline : str, path-like or dict
        A pipeline file, or a dict with the same keys and plain values. A dict's paths start at the working folder.
    out : str or path-like, optional
        The folder for the results: a path or an fsspec URL. By default it is a new ``runs/NAME-DATE-TIME``.
    overwrite : bool, default False
        Whether to replace an earlier run in that folder.
    resume : bool, default False
        Whether to continue the folder's unfinished run. If it has finished already, its results are returned.

    Returns
    -------
    RunResult
        Has `summary`, `metrics`, `folder`, `files`, `load_model` and `predictions`.

    Examples
    --------
    >>> import dmlx
    >>> data = {"path": "sample:flights", "filter": "day = 1 AND month = 1", "target": "distance", "features": "dest"}
    >>> pipeline = {"data": data, "models": {"tree": {"type": "DecisionTreeRegressor"}}, "evaluate": {"cv": 2}}
    >>> result = dmlx.run(pipeline, out="memory://distances", overwrite=True)
    >>> result.summary.loc["tree"].index.tolist()
    ['rmse', 'mae', 'r2']
    """
    rules.BOOLEAN.check("overwrite", overwrite)
    rules.BOOLEAN.check("resume", resume)
    if not isinstance(pipeline, str | os.PathLike | Mapping):
        raise ParameterError(f"pipeline must be a file's path or a dict, not a {type(pipeline).__name__}.", "pipeline")
    file = file_of(pipeline) if isinstance(pipeline, Mapping) else read_pipeline(Path(pipeline))
    prepared = prepare_file(file)
    with folder.opened(prepared, out, overwrite, resume) as destination:
        if not destination.is_finished:
            runner.execute(prepared, destination)
    return RunResult(destination.name, destination.files, destination.metrics(), destination.url)


def file_of(pipeline: Mapping[str, Any], settings: Sequence[str] = (), name: str = _MAPPING_NAME) -> PipelineFile:
    """Read a dict as the file that holds its values. An error then names a key, where a file's names a line."""
    document = Document.read(name, as_yaml(_plain(pipeline, ())).encode())
    document.origins = {place: f"at {'.'.join(place) or 'its top'}" for place in document.origins}
    for setting in settings:
        document.apply(setting)
    return validated(Path(name), document)


def _plain(value: Any, place: tuple[Any, ...]) -> Any:
    """Return `value` in the types of a YAML file, or refuse it."""
    if len(place) > MAX_DEPTH:
        raise DmlxError(f"The pipeline is nested too deeply: the limit is {MAX_DEPTH} levels.")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key, place): _plain(item, (*place, key)) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, (*place, position)) for position, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise DmlxError(
        f"The pipeline has a {type(value).__name__} at {'.'.join(map(str, place))}, but like a file it holds only "
        "text, numbers, lists and dicts. Give a table by its path, and a model as a dict with a 'type'."
    )


@dataclass(frozen=True, repr=False, eq=False)
class RunResult:
    """The result of `run`.

    Attributes
    ----------
    folder : str
        The run's folder.
    files : list of str
        The files of the results in it.
    metrics : dict
        The contents of ``metrics.json``.
    summary : DataFrame
        Each model's scores, with their intervals.
    """

    folder: str
    files: list[str]
    metrics: dict[str, Any]
    _url: str = field(repr=False)  # with any credentials

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each model and metric: the `mean` over the folds, its interval, and the `std` between folds."""
        rows = [
            {"model": name, "metric": metric} | score
            for name, model in self.metrics["models"].items()
            for metric, score in model["scores"].items()
        ]
        frame = pd.DataFrame(rows, columns=["model", "metric", "mean", "low", "high", "std"])
        return frame.set_index(["model", "metric"]).astype(float)

    def load_model(self, name: str) -> Any:
        """Return the model called `name`, as it was fitted on all the rows."""
        return dmlx.load(f"{self._url}/models/{self._checked(name)}.dmlx")

    def predictions(self, name: str) -> Table:
        """Return the out-of-fold predictions of the model called `name`, which ``evaluate.predictions`` asks for."""
        path = f"predictions/{self._checked(name)}/"
        if not any(file.startswith(path) for file in self.files):
            raise DmlxError(f"The run has no predictions of {name!r}. Set evaluate.predictions to true.")
        return dmlx.read_parquet(f"{self._url}/{path}")

    def _checked(self, name: str) -> str:
        if name not in self.metrics["models"]:
            raise unknown("model", name, self.metrics["models"])
        return name

    def __repr__(self) -> str:
        scores = [self.summary.to_string()] if len(self.summary) else []
        return "\n".join([f"The run in {self.folder}", *scores, self.metrics["verdict"]["sentence"]])

"""Logging a finished run to MLflow: one MLflow run for the pipeline, and inside it one for each model.

Everything is read from the published run folder, so a failure here loses nothing, and ``--resume`` can log it later.

A logged model carries dmlx's own source, and its requirements name only dmlx's dependencies. dmlx is not on PyPI, so
its name in a requirements file would install whatever somebody else had published under it.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

import dmlx
from dmlx.data.embeddings import with_embeddings
from dmlx.data.files import locate
from dmlx.errors import DmlxError, RunError, remember_credentials, without_credentials
from dmlx.models.replay import replay_of
from dmlx.models.training_record import steps_of
from dmlx.monitoring import pyfunc
from dmlx.pipeline.folder import RECORD, RunFolder
from dmlx.pipeline.preparation import Run

_ARTIFACTS = ("report.html", "metrics.json", RECORD)
_MAX_KEY_CHARACTERS = 250
_MAX_VALUE_CHARACTERS = 6000
# MLflow's settings, unless the user has chosen others
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # for a URI that is a folder
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # so that a wrong address fails in seconds
    "MLFLOW_UV_AUTO_DETECT": "false",  # which would log the working folder's project files
}


class MlflowLog:
    """The experiment that a run will be logged to. Making this object checks that it can be reached."""

    def __init__(self, uri: str, run: Run) -> None:
        remember_credentials(uri)
        self.uri = without_credentials(uri)
        self._run = run
        if not uri:
            raise DmlxError("--mlflow needs a URI, such as sqlite:///mlflow.db or http://HOST:5000.")
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        try:
            import mlflow
        except ImportError:
            raise DmlxError(
                "--mlflow needs MLflow. Install dmlx's mlflow extra, or run: pip install mlflow-skinny alembic"
            ) from None
        logging.getLogger("mlflow").setLevel(logging.ERROR)  # its notes can quote the URI with its password
        logging.getLogger("alembic").setLevel(logging.ERROR)
        self._mlflow: Any = mlflow
        with _reporting_as(DmlxError, f"Cannot use MLflow at {self.uri}"):
            mlflow.set_tracking_uri(uri)
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.file.name
            self._experiment_id = mlflow.set_experiment(name).experiment_id

    def log(self, folder: RunFolder) -> dict[str, Any]:
        """Log a published run, unless it has been logged before. Return the MLflow run's id and the models' URIs."""
        failure = f"The run in {folder.name} is complete, and --resume will log it, but MLflow at {self.uri} failed"
        with _reporting_as(RunError, failure), tempfile.TemporaryDirectory() as scratch:
            filesystem, root = locate(folder.url)
            for name in folder.files:
                if name in _ARTIFACTS or name.startswith("models/"):
                    Path(scratch, name).parent.mkdir(exist_ok=True)
                    filesystem.get_file(f"{root}/{name}", str(Path(scratch, name)))
            run_id = self._log_once(Path(scratch), folder.name)
            tags = self._mlflow.get_run(run_id).data.tags
        return {"uri": self.uri, "run_id": run_id, "models": json.loads(tags["dmlx.models"])}

    def _log_once(self, files: Path, folder_name: str) -> str:
        mlflow = self._mlflow
        digest = hashlib.sha256((files / RECORD).read_bytes()).hexdigest()
        query = f"tags.`dmlx.digest` = '{digest}' AND status = 'FINISHED'"
        if earlier := mlflow.MlflowClient().search_runs([self._experiment_id], query, max_results=1):
            return earlier[0].info.run_id
        pipeline = json.loads((files / RECORD).read_bytes())["pipeline"]
        metrics = json.loads((files / "metrics.json").read_bytes())
        tags = {"dmlx.digest": digest, "dmlx.folder": folder_name, "dmlx.version": dmlx.__version__}
        with mlflow.start_run(run_name=pipeline["name"], tags=tags, description=metrics["verdict"]["sentence"]) as run:
            mlflow.log_params(_parameters({key: value for key, value in pipeline.items() if key != "models"}))
            for name in _ARTIFACTS:
                mlflow.log_artifact(str(files / name))
            source = Path(dmlx.__file__).parent
            code = shutil.copytree(source, files / "dmlx", ignore=shutil.ignore_patterns("__pycache__", "sample_files"))
            uris = {}
            for name, spec in pipeline["models"].items():
                with mlflow.start_run(run_name=name, nested=True):
                    mlflow.log_params(_parameters(spec))
                    mlflow.log_metrics(_scores(metrics["models"][name]["scores"]))
                    uris[name] = self._log_model(name, files / "models" / f"{name}.dmlx", code)
            mlflow.set_tag("dmlx.models", json.dumps(uris))
        return run.info.run_id

    def _log_model(self, name: str, path: Path, code: Path) -> str | None:
        """Log a model that predicts as a pyfunc, and return its URI. Another is logged as a file."""
        served = pyfunc.ServedModel(str(path)).model
        if not hasattr(steps_of(served)[-1], "_output_fields"):
            self._mlflow.log_artifact(str(path))
            return None
        data = self._run.tables.data
        table = data.result if replay_of(dmlx.load(path)) else data.stored
        inputs = table.schema_of(with_embeddings(served.input_columns, table.columns))
        logged = self._mlflow.pyfunc.log_model(
            name=re.sub(r"[^\w -]", "_", name),
            loader_module=pyfunc.__name__,
            data_path=str(path),
            code_paths=[str(code)],
            signature=_signature(inputs, pa.schema(served._output_fields())),
            pip_requirements=_requirements(),
        )
        return logged.model_uri


@contextmanager
def _reporting_as(kind: type[DmlxError], subject: str) -> Iterator[None]:
    """Give any failure as one message, and keep MLflow's links out of standard output, which may be JSON."""
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*An input example was not provided")  # one would be a user's row
            yield
    except Exception as error:  # each of MLflow's stores has errors of its own
        raise kind(f"{subject}: {error}") from None


def _parameters(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return nested values under keys such as ``data.target``. Empty ones are left out."""
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _parameters(value, f"{prefix}{key}.")
        elif value != []:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[_as_key(f"{prefix}{key}")] = without_credentials(text)[:_MAX_VALUE_CHARACTERS]
    return flat


def _scores(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Return each defined score, with the ends of its interval as ``NAME_low`` and ``NAME_high``."""
    endings = {"mean": "", "low": "_low", "high": "_high"}
    return {
        _as_key(f"{metric}{ending}"): score[statistic]
        for metric, score in scores.items()
        for statistic, ending in endings.items()
        if score[statistic] is not None
    }


def _as_key(name: str) -> str:
    """Return a name in the characters that MLflow takes, so that ``ndcg@10`` becomes ``ndcg_10``."""
    return re.sub(r"[^\w.-]+", "_", name)[:_MAX_KEY_CHARACTERS]


def _signature(inputs: pa.Schema, outputs: pa.Schema) -> Any:
    """Return a signature by which MLflow changes no value.

    As `long`, it would cut 2.5 to 2, and as `datetime` it would refuse an offset. So such inputs are of the type `any`.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    def schema(fields: pa.Schema, names: Mapping[Any, str]) -> Any:
        types = [next((name for is_type, name in names.items() if is_type(kind)), AnyType()) for kind in fields.types]
        return Schema(list(map(ColSpec, types, fields.names)))

    names = {pa.types.is_floating: "double", pa.types.is_string: "string", pa.types.is_boolean: "boolean"}
    return ModelSignature(schema(inputs, names), schema(outputs, names | {pa.types.is_integer: "long"}))


def _requirements() -> list[str]:
    """Return dmlx's dependencies and MLflow, at the versions that are installed."""
    declared = [line for line in metadata.requires("dask-dmlx") or () if "extra ==" not in line]
    names = [re.split(r"[<>=!~; ]", line)[0] for line in [*declared, "mlflow-skinny"]]
    return [f"{name}=={metadata.version(name.partition('[')[0])}" for name in names]

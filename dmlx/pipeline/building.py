"""From a pipeline file to a table. This reads footers only, so mistakes show before a cluster starts."""

import os
from pathlib import Path

from dmlx.data.inputs import read_parquet
from dmlx.data.samples import SAMPLE_PREFIX
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.pipeline.file import PipelineFile


def data_paths(file: PipelineFile) -> list[str]:
    """Local paths are relative to the pipeline file or, if ``--set`` gave them, to the working folder."""
    paths = []
    for position, path in enumerate(file.spec.data.path):
        folder = Path() if file.document.is_set(("data", "path", position)) else file.path.parent
        paths.append(str(folder / os.path.expanduser(path)) if is_local(path) else path)
    return paths


def is_local(path: str) -> bool:
    return "://" not in path and not path.startswith(SAMPLE_PREFIX)


def read_table(file: PipelineFile) -> Table:
    """The table as it is stored."""
    paths = data_paths(file)
    with file.blaming("data", "path"):
        return read_parquet(paths[0] if len(paths) == 1 else paths)


def build_table(file: PipelineFile, table: Table) -> Table:
    """The rows of the stored `table` that pass the filter, with the derived columns."""
    data = file.spec.data
    # The filter comes first, so that it can guard the expressions, unless it names a column that they add.
    added = {name.lower() for name in data.derive} - {name.lower() for name in table.columns}
    filters_last = bool(added) and data.filter is not None and not _can_filter(table, data.filter)
    table = table if filters_last else _filtered(file, table)
    for name, expression in data.derive.items():
        with file.blaming("data", "derive", name):
            table = table.assign(**{name: expression})
    return _filtered(file, table) if filters_last else table


def _can_filter(table: Table, condition: str) -> bool:
    try:
        table.filter(condition)
    except DmlxError:
        return False
    return True


def _filtered(file: PipelineFile, table: Table) -> Table:
    with file.blaming("data", "filter"):
        return table if file.spec.data.filter is None else table.filter(file.spec.data.filter)


def choose_features(file: PipelineFile, table: Table) -> list[str]:
    """Check every column that the `data` section names, and return the features."""
    data = file.spec.data
    roles = data.roles
    for key, name in roles.items():
        with file.blaming("data", key):
            table.schema_of([name])
    for key in ("features", "drop", "categorical"):
        for position, name in enumerate(getattr(data, key) or ()):
            with file.blaming("data", key, position):
                table.schema_of([name])
                if key != "drop" and name in roles.values():
                    raise DmlxError(
                        f"The column {name!r} is the target, the weight or the groups, so it cannot be a feature."
                    )
    features = [name for name in data.features or table.columns if name not in (*roles.values(), *data.drop)]
    with file.blaming("data", "features"):
        table.schema_of(features)
    if strays := [name for name in data.categorical if name not in features]:
        raise file.error(("data", "categorical"), f"The categorical column {strays[0]!r} is not among the features.")
    return features

"""Opening the stored tables that a pipeline file names."""

import os
from pathlib import Path

from dmlx.data.formats import open_table
from dmlx.data.samples import SAMPLE_PREFIX
from dmlx.data.table import Table
from dmlx.pipeline.file import PipelineFile
from dmlx.pipeline.schema import SourceSpec


def is_local(path: str) -> bool:
    return "://" not in path and not path.startswith(SAMPLE_PREFIX)


def source_paths(file: PipelineFile, spec: SourceSpec, place: tuple[str, ...]) -> list[str]:
    """Return the paths of the source at the key `place`.

    Local ones start at the file's folder or, if they come from ``--set``, at the working folder.
    """
    paths = []
    for position, path in enumerate(spec.path):
        folder = Path() if file.document.is_set((*place, "path", position)) else file.path.parent
        paths.append(str(folder / os.path.expanduser(path)) if is_local(path) else path)
    return paths


def open_source(file: PipelineFile, spec: SourceSpec, place: tuple[str, ...]) -> Table:
    """Return the table at the key `place`, as it is stored."""
    paths = source_paths(file, spec, place)
    with file.blaming(*place, "path"):
        return open_table(paths[0] if len(paths) == 1 else paths, spec.format, spec.options, spec.version)

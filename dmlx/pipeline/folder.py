"""The run folder. A run's files appear together when it succeeds, and never replace others unless that is asked for."""

import json
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from dmlx.errors import DmlxError, OutputExistsError

RECORD = "run.json"
_STAGING_PREFIX = ".writing-"


def new_folder(name: str) -> Path:
    """``runs/NAME-DATE-TIME`` below the working folder, created here so that no other run takes it."""
    stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name).strip('-')[:60] or 'run'}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            break
        if not folder.parent.is_dir():
            raise DmlxError("Cannot create the folder 'runs', since a file has that name. Choose one with --out.")
    return folder


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to write into, whose files move into `folder` if the block succeeds."""
    _earlier_files(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as name:
            staging = Path(name)
            yield staging
            # Checked again, since another run may have finished here in the meantime.
            for earlier in _earlier_files(folder, overwrite):
                earlier.unlink(missing_ok=True)
            for path in files_in(staging):
                (folder / path).parent.mkdir(exist_ok=True)
                (staging / path).replace(folder / path)
    finally:
        with suppress(OSError):
            folder.rmdir()  # only if the run left nothing


def files_in(folder: Path) -> list[str]:
    """Without those of a run that is under way, or was killed."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith(_STAGING_PREFIX))


def _earlier_files(folder: Path, overwrite: bool) -> list[Path]:
    """The files of the run that is to be replaced. Anything else in its folder stays."""
    if folder.exists() and not folder.is_dir():
        raise OutputExistsError(f"{folder} is a file, but a run needs a folder.")
    present = files_in(folder)
    if not present:
        return []
    if not overwrite:
        raise OutputExistsError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")
    try:
        listed = json.loads((folder / RECORD).read_bytes())["files"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise OutputExistsError(f"Refusing to overwrite {folder}: it has no {RECORD} of an earlier run.") from error
    return [folder / name for name in present if name in listed or name == RECORD]


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(_plain(content), indent=2, ensure_ascii=False, default=str) + "\n", encoding="utf-8")


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so an undefined figure is null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

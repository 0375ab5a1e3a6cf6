"""The run folder, at any fsspec URL.

A run works in a hidden folder within it, which also holds its checkpoints. Its files appear together when it succeeds,
and never replace others unless that is asked for. Only its log is visible from the start.
"""

import hashlib
import inspect
import json
import os
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import dmlx
from dmlx import engine, names
from dmlx.data.files import PathLike, locate, storage_errors, with_retries
from dmlx.data.publication import (
    Changes,
    Destination,
    finish_abandoned,
    list_files,
    publish,
    remove_folder,
)
from dmlx.data.table import Table
from dmlx.data.writer import check_outside
from dmlx.errors import DmlxError, OutputExistsError, RunError, without_credentials
from dmlx.pipeline import record
from dmlx.pipeline.checkpoints import Checkpoints, write_whole
from dmlx.pipeline.log import LOG, RunLog
from dmlx.pipeline.preparation import Run
from dmlx.report.text import json_text

RECORD = "run.json"
_WORKING = ".unfinished-"  # the start of the hidden folder's name
_STATE = "state.json"  # in the hidden folder: the run's identity, its owner, and the files that it will replace
_RUNS = Path("runs")


@contextmanager
def opened(run: Run, out: PathLike | None, overwrite: bool = False, resume: bool = False) -> Iterator["RunFolder"]:
    """Yield the folder for `run`. It keeps the block's checkpoints, and is published if the block succeeds.

    With `resume`, the folder may hold this same run, finished. Then `is_finished` is true, and there is nothing to do.
    """
    if overwrite and resume:
        raise DmlxError("--overwrite starts again and --resume continues, so they cannot go together.")
    if out is None:
        out = (_newest_unfinished(run.file.name) if resume else None) or _new_folder(run.file.name)
    folder = RunFolder(os.fspath(out), run, overwrite, resume)
    if folder.is_finished:
        yield folder
        return
    folder.log.add(f"dmlx {dmlx.__version__} started {run.file.name!r} on {socket.gethostname()}.")
    with folder.log.recording():
        try:
            with engine.checkpointing(folder.checkpoints):
                yield folder
        except BaseException:
            folder.abandon()
            raise
        folder.publish()


class RunFolder:
    """The folder of one run. Making this object claims it."""

    def __init__(self, url: str, run: Run, overwrite: bool, resume: bool) -> None:
        self._filesystem, root = locate(url)
        self.name = without_credentials(url)
        self.record: dict[str, Any] = {}
        self.files: list[str] = []  # once the run has finished
        self.is_finished = False
        self.url = url.rstrip("/")
        self._root = root.rstrip("/")
        self.log = RunLog(self._filesystem, self._root)
        self._destination = Destination.of_folder(self._filesystem, root, self.name)
        with self._storage_errors():
            self._claim(run, overwrite, resume)

    def _claim(self, run: Run, overwrite: bool, resume: bool) -> None:
        """Start a new run or take over the unfinished one, and become its owner. A previous owner then stops."""
        if self._filesystem.isfile(self._root):
            raise OutputExistsError(f"{self.name} is a file, but a run needs a folder.")
        check_outside(self._destination, run.tables.files)
        finish_abandoned(self._destination, is_abandoned=resume)
        present = [name for name in list_files(self._filesystem, self._root) if name != LOG]
        unfinished = [name.partition("/")[0] for name in present if re.fullmatch(rf"{_WORKING}\w+/{_STATE}", name)]
        if resume and unfinished:
            self._working = f"{self._root}/{unfinished[0]}"
            self._state = self._resumed_state(record.identity_of(run))
        elif resume and RECORD in present:
            self._accept_finished(run, present)
            return
        else:
            self._working = f"{self._root}/{_WORKING}{uuid.uuid4().hex[:12]}"
            self._state = self._new_state(record.identity_of(run), present, bool(unfinished), overwrite)
        self._state["owner"] = uuid.uuid4().hex
        self._save_state()
        self.checkpoints = Checkpoints(self._filesystem, f"{self._working}/checkpoints", self._check_owner)

    def _accept_finished(self, run: Run, present: list[str]) -> None:
        """Accept a finished run, so that a retry succeeds, unless its pipeline or data differ or a file is missing."""
        try:
            self.record = self._read_json(f"{self._root}/{RECORD}")
            changed = _changed_since(self.record, run)
            missing = sorted(set(self.record["files"]) - set(present))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DmlxError(f"The {RECORD} in {self.name} is damaged. Choose another folder.") from error
        if changed or missing:
            reason = f"{' and '.join(changed)} changed since" if changed else f"its file {missing[0]} is missing"
            raise OutputExistsError(
                f"The run in {self.name} has finished, but {reason}. Choose another folder, or pass --overwrite."
            )
        self.files = sorted([*self.record["files"], RECORD])
        self.is_finished = True

    def _storage_errors(self) -> AbstractContextManager[None]:
        return storage_errors("use the run folder", self.name, self._filesystem)

    @property
    def identity(self) -> dict[str, Any]:
        """The run's `record.identity_of`, as it was when the run started."""
        return self._state["identity"]

    def metrics(self) -> dict[str, Any]:
        """Read a finished run's ``metrics.json``."""
        with self._storage_errors():
            return self._read_json(f"{self._root}/metrics.json")

    def write(self, name: str, text: str) -> None:
        """Write one of the run's files. It stays hidden until `publish`."""
        write_whole(self._filesystem, f"{self._working}/files/{name}", text.encode())

    def save_model(self, name: str, model: Any) -> None:
        dmlx.save(model, self._hidden_url(name), overwrite=True)

    def save_table(self, name: str, table: Table) -> None:
        table.to_parquet(self._hidden_url(name), overwrite=True)

    def _hidden_url(self, name: str) -> str:
        return f"{self.url}{self._working.removeprefix(self._root)}/files/{name}"

    def publish(self) -> None:
        """Move the run's files into place. The record goes last, since it shows that the others belong together."""
        with self._storage_errors():
            self._check_owner()
            files = [name for name in self._written() if name != RECORD]
            self.write(RECORD, json_text(self.record | {"files": files}))
            publish(self._destination, self._changes)
        self.files = sorted([*files, RECORD])

    def _written(self) -> dict[str, int]:
        """Return the size of each file that is ready to be published."""
        listed = list_files(self._filesystem, f"{self._working}/files")
        return {name: listed[name]["size"] for name in sorted(listed) if "/." not in f"/{name}"}

    def _changes(self) -> Changes:
        """Return the moves and removals that publish the run, or raise if the folder has changed meanwhile."""
        self._check_owner()
        present = list_files(self._filesystem, self._root)
        if self._digest_of_record() != self._state["earlier record"]:
            raise OutputExistsError(f"Another run has finished in {self.name} meanwhile. Choose another folder.")
        sizes = self._written()
        others = sorted(set(sizes) & set(present) - set(self._state["replaces"]))
        if others:
            raise OutputExistsError(
                f"{self.name} holds a file {others[0]} that no run wrote. Move it, and continue with --resume."
            )
        files_folder = f"{self._working.removeprefix(f'{self._root}/')}/files"
        record_last = sorted(sizes, key=lambda name: name == RECORD)
        return Changes(
            moves=[(f"{files_folder}/{name}", name, sizes[name]) for name in record_last],
            removals=sorted(set(self._state["replaces"]) - set(sizes)),
            hidden_folders=sorted({name.partition("/")[0] for name in present if name.startswith(_WORKING)}),
            last_marks_completion=True,
        )

    def _digest_of_record(self) -> str | None:
        with suppress(FileNotFoundError):
            return hashlib.sha256(with_retries(self._filesystem.cat_file, f"{self._root}/{RECORD}")).hexdigest()
        return None

    def abandon(self) -> None:
        """Remove the hidden folder of a failed run, unless it has checkpoints to resume from."""
        if self.checkpoints:
            return
        with suppress(DmlxError), self._storage_errors():
            self._check_owner()
            remove_folder(self._filesystem, self._working)

    def _new_state(
        self, identity: dict[str, Any], present: list[str], has_unfinished: bool, overwrite: bool
    ) -> dict[str, Any]:
        """Return a new run's state. `identity` is what must not change if the run is to be continued."""
        if has_unfinished and not overwrite:
            raise OutputExistsError(
                f"{self.name} holds an unfinished run. Pass --resume to continue it, or --overwrite to start again."
            )
        replaced = self._earlier_files([name for name in present if not name.startswith(_WORKING)], overwrite)
        for working in {name.partition("/")[0] for name in present if name.startswith(_WORKING) and overwrite}:
            remove_folder(self._filesystem, f"{self._root}/{working}")
        return {
            "identity": identity,
            "replaces": replaced,
            "earlier record": self._digest_of_record() if replaced else None,
        }

    def _earlier_files(self, present: list[str], overwrite: bool) -> list[str]:
        """Return the files of the run that is to be replaced. Anything else in its folder stays."""
        if not present:
            return []
        if not overwrite:
            raise OutputExistsError(f"{self.name} is not empty. Choose another folder, or pass --overwrite.")
        try:
            listed = self._read_json(f"{self._root}/{RECORD}")["files"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise OutputExistsError(
                f"Refusing to overwrite {self.name}: it has no {RECORD} of an earlier run."
            ) from error
        return [name for name in present if name in listed or name == RECORD]

    def _resumed_state(self, identity: dict[str, Any]) -> dict[str, Any]:
        """Return the unfinished run's state, or raise if the pipeline, the data or dmlx has changed."""
        try:
            state = self._read_json(f"{self._working}/{_STATE}")
            changed = [f"the {part}" for part, now in identity.items() if state["identity"].get(part) != now]
        except (ValueError, LookupError, TypeError) as error:
            raise DmlxError(f"The unfinished run in {self.name} is damaged. Start again with --overwrite.") from error
        if changed:
            raise DmlxError(
                f"Cannot resume the run in {self.name}: {' and '.join(changed)} changed since it started. "
                "Undo that, or start again with --overwrite."
            )
        return state

    def _check_owner(self) -> None:
        with suppress(FileNotFoundError):
            if self._read_json(f"{self._working}/{_STATE}")["owner"] == self._state["owner"]:
                return
        raise RunError(f"Another run has taken over {self.name}, or the folder was removed.")

    def _save_state(self) -> None:
        write_whole(self._filesystem, f"{self._working}/{_STATE}", json_text(self._state).encode())

    def _read_json(self, path: str) -> Any:
        return json.loads(with_retries(self._filesystem.cat_file, path))


def _changed_since(recorded: dict[str, Any], run: Run) -> list[str]:
    """Return which of the pipeline, the data and the further tables differ from those in a finished run's record."""
    then = record.without_locations(recorded["pipeline"], run)
    now = record.without_locations(json.loads(json_text(record.resolved_pipeline(run))), run)
    fingerprints = record.recorded_fingerprints(recorded)
    changed = [f"the {title}" for title, value in record.fingerprints(run).items() if fingerprints.get(title) != value]
    return changed if _is_same_spec(then, now) else ["the pipeline", *changed]


def _is_same_spec(then: Any, now: Any) -> bool:
    """Compare two pipelines. Parameters that an estimator has gained since `then` must be at their defaults."""
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_is_same_spec, then, now))
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return then == now
    kind = now.get("type")
    if isinstance(kind, str) and kind in names.PUBLIC:
        parameters = inspect.signature(names.resolve(kind)).parameters
        then = {key: parameters[key].default for key in now if key in parameters} | then
    return then.keys() == now.keys() and all(_is_same_spec(then[key], now[key]) for key in now)


def _stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60] or "run"


def _new_folder(name: str) -> Path:
    """Create and return ``runs/NAME-DATE-TIME`` in the working folder. Creating it keeps other runs from taking it."""
    stem = f"{_stem(name)}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        folder = _RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            _RUNS.mkdir(exist_ok=True)
            folder.mkdir()
            break
        if not _RUNS.is_dir():
            raise DmlxError("Cannot create the folder 'runs', since a file has that name. Choose one with --out.")
    return folder


def _newest_unfinished(name: str) -> Path | None:
    states = _RUNS.glob(f"{_stem(name)}-{'[0-9]' * 8}-*/{_WORKING}*/{_STATE}")
    return max((state.parents[1] for state in states), default=None)

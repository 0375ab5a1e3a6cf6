"""The run folder, at any fsspec URL.

A run works in a hidden folder within it, which also holds its checkpoints. Its files appear together when it succeeds,
and never replace others unless that is asked for.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import dmlx
from dmlx import engine
from dmlx.data.files import PathLike, locate, make_folder, storage_errors
from dmlx.errors import DmlxError, OutputExistsError, RunError, without_credentials
from dmlx.pipeline import record
from dmlx.pipeline.checkpoints import Checkpoints, write_whole
from dmlx.pipeline.json_text import json_text
from dmlx.pipeline.preparing import Run

RECORD = "run.json"
_WORKING, _STATE = ".unfinished-", "state.json"
_RUNS = Path("runs")


@contextmanager
def opened(run: Run, out: PathLike | None, overwrite: bool = False, resume: bool = False) -> Iterator["RunFolder"]:
    """The folder for `run`, which keeps the journals of the block's work and is published if the block succeeds."""
    if overwrite and resume:
        raise DmlxError("--overwrite starts again and --resume continues, so they cannot go together.")
    if out is None:
        out = (_newest_unfinished(run.file.name) if resume else None) or _new_folder(run.file.name)
    folder = RunFolder(os.fspath(out), record.identity_of(run), overwrite, resume)
    try:
        with engine.journalling(folder.checkpoints):
            yield folder
    except BaseException:
        folder.abandon()
        raise
    folder.publish()


class RunFolder:
    """`identity` is what must not have changed for a run to be continued."""

    def __init__(self, url: str, identity: dict[str, Any], overwrite: bool, resume: bool) -> None:
        self.name, self.record = without_credentials(url), dict[str, Any]()
        self._filesystem, root = locate(url)
        self._url, self._root = url.rstrip("/"), root.rstrip("/")
        with self._explained():
            self._claim(identity, overwrite, resume)
            self.checkpoints = Checkpoints(self._filesystem, f"{self._working}/checkpoints", self._check_owner)

    def _claim(self, identity: dict[str, Any], overwrite: bool, resume: bool) -> None:
        if self._filesystem.isfile(self._root):
            raise OutputExistsError(f"{self.name} is a file, but a run needs a folder.")
        present = self._listed(self._root)
        unfinished = [name.partition("/")[0] for name in present if re.fullmatch(rf"{_WORKING}\w+/{_STATE}", name)]
        if resume and unfinished:
            self._working = f"{self._root}/{unfinished[0]}"
            self._state = self._continued(identity)
        else:
            self._working = f"{self._root}/{_WORKING}{uuid.uuid4().hex[:12]}"
            self._state = self._started(identity, present, bool(unfinished), overwrite, resume)
        self._state["owner"] = uuid.uuid4().hex
        self._save_state()

    def _explained(self) -> AbstractContextManager[None]:
        return storage_errors("use the run folder", self.name, self._filesystem)

    @property
    def fingerprint(self) -> str | None:
        return self._state["identity"]["data"]

    @property
    def files(self) -> list[str]:
        return sorted([*self._state["files"], RECORD])

    def write(self, name: str, text: str) -> None:
        write_whole(self._filesystem, f"{self._working}/files/{name}", text.encode())

    def save_model(self, name: str, model: Any) -> None:
        dmlx.save(model, f"{self._url}{self._working.removeprefix(self._root)}/files/{name}", overwrite=True)

    def publish(self) -> None:
        with self._explained():
            self._publish()

    def _publish(self) -> None:
        """Each step can be done again, so a run that is killed here can be resumed too."""
        self._check_owner()
        if RECORD not in self._state["replaces"] and self._filesystem.exists(f"{self._root}/{RECORD}"):
            raise OutputExistsError(f"Another run has finished in {self.name} meanwhile. Choose another folder.")
        for name in set(self._state["replaces"]) & set(self._listed(self._root)):
            self._filesystem.rm_file(f"{self._root}/{name}")
        ready = [name for name in self._listed(f"{self._working}/files") if "/." not in f"/{name}"]
        self._state |= {"replaces": [], "files": sorted({*self._state["files"], *ready})}
        self._save_state()
        for name in ready:
            make_folder(self._filesystem, f"{self._root}/{name}".rpartition("/")[0])
            self._filesystem.mv(f"{self._working}/files/{name}", f"{self._root}/{name}")
        content = json_text(self.record | {"files": self._state["files"]})
        write_whole(self._filesystem, f"{self._root}/{RECORD}", content.encode())
        self._filesystem.rm(self._working, recursive=True)

    def abandon(self) -> None:
        """A run that has finished nothing leaves nothing."""
        if self.checkpoints:
            return
        with suppress(DmlxError), self._explained():
            self._check_owner()
            self._filesystem.rm(self._working, recursive=True)
            if "file" in self._filesystem.protocol:  # elsewhere this might remove a bucket
                self._filesystem.rmdir(self._root)

    def _started(
        self, identity: dict[str, Any], present: list[str], has_unfinished: bool, overwrite: bool, resume: bool
    ) -> dict[str, Any]:
        if has_unfinished and not overwrite:
            raise OutputExistsError(
                f"{self.name} holds an unfinished run. Pass --resume to continue it, or --overwrite to start again."
            )
        if resume and RECORD in present:
            raise OutputExistsError(f"The run in {self.name} has finished, so there is nothing to resume.")
        replaced = self._earlier_files([name for name in present if not name.startswith(_WORKING)], overwrite)
        for working in {name.partition("/")[0] for name in present if name.startswith(_WORKING) and overwrite}:
            self._filesystem.rm(f"{self._root}/{working}", recursive=True)
        return {"identity": identity, "replaces": replaced, "files": []}

    def _earlier_files(self, present: list[str], overwrite: bool) -> list[str]:
        """The files of the run that is to be replaced. Anything else in its folder stays."""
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

    def _continued(self, identity: dict[str, Any]) -> dict[str, Any]:
        try:
            state = self._read_json(f"{self._working}/{_STATE}")
            changed = [f"the {part}" for part, now in identity.items() if state["identity"][part] != now]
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
        return json.loads(self._filesystem.cat_file(path))

    def _listed(self, folder: str) -> list[str]:
        self._filesystem.invalidate_cache(folder)
        return [path.removeprefix(f"{folder}/") for path in self._filesystem.find(folder) if not path.endswith("/")]


def _stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60] or "run"


def _new_folder(name: str) -> Path:
    """``runs/NAME-DATE-TIME`` below the working folder, created here so that no other run takes it."""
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

"""Making written files visible, so that no interruption and no second writer can lose or mix data.

Tables, runs, models and pipeline files are first written under hidden names. `publish` then takes these steps:

1. It creates a record beside the files. Only one writer can create it, and readers refuse a table that has one.
2. It checks that no other writer has changed the destination, and writes the moves and removals into the record.
3. It makes those changes. Each can be repeated, so anyone who finds the record can finish them.
4. It removes the record.

Before step 2 ends, the old files are untouched. After it, the new ones are complete.
"""

import json
import os
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import psutil
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from dmlx.data.files import (
    PUBLISHING_RECORD,
    PathLike,
    Version,
    concurrently,
    details_of,
    is_object_store,
    locate,
    make_folder,
    storage_errors,
    with_retries,
)
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, MissingPathError, OutputExistsError, RunError

# The ids of the records of this process's writes in progress. Any other record of this process is abandoned.
_active_records: set[str] = set()


class Changes(NamedTuple):
    """What to publish. Every path is relative to the folder of the record."""

    moves: Sequence[tuple[str, str, int]]  # each new file's hidden path, its final path, and its size
    removals: Sequence[str] = ()  # old files that no new one replaces
    hidden_folders: Sequence[str] = ()  # this writer's, and those of earlier writers that never finished
    last_marks_completion: bool = False  # if so, the last move's old file goes first, and its new one comes last


class Destination(NamedTuple):
    """A folder or a single file that is being published."""

    filesystem: Any
    record: str  # the path of its record
    url: str  # as the user named it

    @classmethod
    def of_folder(cls, filesystem: Any, path: str, url: PathLike) -> "Destination":
        """Return the destination of a folder, whose record lies inside it."""
        return cls(filesystem, f"{path.rstrip('/')}/{PUBLISHING_RECORD}", os.fspath(url))

    @classmethod
    def of_file(cls, filesystem: Any, path: str, url: PathLike) -> "Destination":
        """Return the destination of a single file, whose record is hidden beside it."""
        return cls(filesystem, _hidden_beside(path, PUBLISHING_RECORD), os.fspath(url))

    @property
    def folder(self) -> str:
        return self.record.rpartition("/")[0]

    def changed_meanwhile(self) -> OutputExistsError:
        """Return the error for a writer that another one has overtaken."""
        return OutputExistsError(f"Another job has written {self.url} meanwhile, so this one's output was not saved.")


def publish(destination: Destination, plan: Callable[[], Changes]) -> None:
    """Make the changes that ``plan()`` returns. It runs while no other writer can publish, and may refuse by raising.

    After an error or Ctrl-C in the middle, this still tries to finish. If `is_pending` is true afterwards, the hidden
    files are the only complete copy, and must stay.
    """
    filesystem = destination.filesystem
    record_id = uuid.uuid4().hex
    writer = {
        "id": record_id,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }
    _active_records.add(record_id)
    try:
        with_retries(_create_record, destination, writer)
        changes = plan()
        if len(changes.moves) > 1 or changes.removals:  # a single move cannot be half done
            with whole_file(filesystem, destination.record) as handle:
                handle.write(json.dumps(writer | {"changes": changes._asdict()}).encode())
        _finish(destination, changes)
    except _RecordExistsError:
        raise _in_use(destination) from None
    except BaseException as error:
        try:
            record = _read_record(destination)
            if record is not None and record.get("id", record_id) == record_id:
                _finish_recorded(destination, record)
                if "changes" in record and isinstance(error, Exception):
                    return  # the second attempt has published everything
        except Exception:
            if isinstance(error, Exception) and not isinstance(error, DmlxError):
                raise OSError(f"{error}. Once that is solved, run: dmlx recover {destination.url}") from None
        raise
    finally:
        _active_records.discard(record_id)


def is_pending(destination: Destination) -> bool:
    """Return whether a writer has begun to change the files and has not finished."""
    return "changes" in (_read_record(destination) or {})


def finish_abandoned(destination: Destination, *, is_abandoned: bool = False) -> bool:
    """Finish what an interrupted writer left, and return whether there was anything.

    A writer that may still be alive is an error. Only one on this machine can be known to have ended, so for any other,
    the user must say so with `is_abandoned`.
    """
    if (record := _read_record(destination)) is None:
        return False
    is_alive = _is_alive(record)
    if is_alive or (is_alive is None and not is_abandoned):
        raise _in_use(destination)
    _finish_recorded(destination, record)
    return True


@fill_docstring()
def recover(path: PathLike, *, storage_options: dict[str, Any] | None = None) -> bool:
    """Finish a write that was killed while its files were taking their names.

    Afterwards the path holds all of the old table, run or file, or all of the new one. Call this only when nothing is
    writing there any more.

    Parameters
    ----------
    path : str or path-like
        The folder or file that the error message named. It may be an fsspec URL.
    $storage_options

    Returns
    -------
    bool
        False if there was nothing to finish.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.as_table({"x": [1, 2]}).to_parquet("scored")
    >>> dmlx.recover("scored")  # this write was not interrupted
    False
    """
    filesystem, target = locate(path, storage_options)
    with storage_errors("recover", path, filesystem):
        details = details_of(filesystem, target)
        is_folder = details is not None and details["type"] == "directory"
        destination = (Destination.of_folder if is_folder else Destination.of_file)(filesystem, target, path)
        if finish_abandoned(destination, is_abandoned=True):
            return True
    if details is None:
        raise MissingPathError(f"No such file or folder: {path}")
    return False


@contextmanager
def new_file(path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None) -> Iterator[IO[bytes]]:
    """Open a file to write at a user's path or URL. It appears whole, and replaces another only with `overwrite`."""
    filesystem, target = locate(path, storage_options)
    destination = Destination.of_file(filesystem, target, path)

    def version_now() -> tuple[Any, ...] | None:
        details = details_of(filesystem, target)
        if details and details["type"] == "directory":
            raise OutputExistsError(f"{path} is a folder. Give the name of a file.")
        return write_stamp(details) if details else None

    def plan() -> Changes:
        if version_now() != version:
            raise destination.changed_meanwhile()
        return Changes([(hidden.rpartition("/")[2], target.rpartition("/")[2], filesystem.size(hidden))])

    with storage_errors("write", path, filesystem):
        finish_abandoned(destination)
        version = version_now()
        if version and not overwrite:
            raise OutputExistsError(f"{path} exists. Choose another name, or pass overwrite=True (--overwrite).")
        with _hidden_file(filesystem, target) as hidden:
            with filesystem.open(hidden, "wb") as handle:
                yield handle
            publish(destination, plan)


@contextmanager
def whole_file(filesystem: Any, path: str) -> Iterator[IO[bytes]]:
    """Open a file that no one else writes. It takes its name only if the block ends well."""
    with _hidden_file(filesystem, path) as hidden:
        with filesystem.open(hidden, "wb") as handle:
            yield handle
        _move(filesystem, hidden, path)


def write_stamp(details: dict[str, Any]) -> tuple[Any, ...]:
    """Return what changes whenever a file is written again, from fsspec's details of it."""
    return *Version.of(details), details.get("ino"), details.get("LastModified")


def list_files(filesystem: Any, folder: str) -> dict[str, dict[str, Any]]:
    """Return fsspec's details of each file below `folder`, by its relative path."""
    filesystem.invalidate_cache()
    entries = with_retries(filesystem.find, folder, detail=True)
    return {
        path.removeprefix(f"{folder}/"): details
        for path, details in entries.items()
        if path.startswith(f"{folder}/") and not path.endswith("/")
    }


def remove_folder(filesystem: Any, folder: str) -> None:
    """Remove a folder and all in it. fsspec's own ``rm`` would take brackets in its path for a glob."""
    folder = folder.rstrip("/")
    _for_each(lambda name: _remove_file(filesystem, f"{folder}/{name}"), list_files(filesystem, folder), filesystem)
    if not is_object_store(filesystem):
        for path in sorted({folder, *filesystem.find(folder, withdirs=True)}, reverse=True):
            with suppress(FileNotFoundError):
                filesystem.rmdir(path)


class _RecordExistsError(Exception):
    """Another writer has created the record."""


def _create_record(destination: Destination, writer: dict[str, Any]) -> None:
    try:
        with destination.filesystem.open(destination.record, "xb") as handle:
            handle.write(json.dumps(writer).encode())
    except FileExistsError:
        if _read_record(destination) != writer:  # or else an earlier attempt succeeded, and only its answer was lost
            raise _RecordExistsError from None


def _read_record(destination: Destination) -> dict[str, Any] | None:
    """Return the record, or None if there is none. It is empty if its writer was stopped while creating the file."""
    try:
        content = with_retries(destination.filesystem.cat_file, destination.record)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with suppress(ValueError):
        if isinstance(record := json.loads(content), dict):
            return record
    return {}


def _changes_in(record: dict[str, Any], destination: Destination) -> Changes:
    try:
        changes = Changes(**record.get("changes", {"moves": []}))
        moved = [path for hidden, final, _ in changes.moves for path in (hidden, final)]
        paths = [*moved, *changes.removals, *changes.hidden_folders]
        is_inside = all({"", ".", ".."}.isdisjoint(path.split("/")) for path in paths)
    except (AttributeError, TypeError, ValueError):
        is_inside = False
    if not is_inside:
        raise DmlxError(f"The file {PUBLISHING_RECORD} of {destination.url} is damaged. Write to another folder.")
    return changes


def _finish_recorded(destination: Destination, record: dict[str, Any]) -> None:
    """Finish after an interruption, which may have left a hidden copy of the record too."""
    changes = _changes_in(record, destination)
    destination.filesystem.invalidate_cache()
    for path in destination.filesystem.ls(destination.folder or "/", detail=False):
        if path.startswith(_hidden_beside(destination.record, "")):
            _remove_file(destination.filesystem, path)
    _finish(destination, changes)


def _finish(destination: Destination, changes: Changes) -> None:
    filesystem = destination.filesystem
    folder = destination.folder

    def move(entry: tuple[str, str, int]) -> None:
        hidden, final, size = entry
        make_folder(filesystem, f"{folder}/{final}".rpartition("/")[0] or "/")
        try:
            _move(filesystem, f"{folder}/{hidden}", f"{folder}/{final}")
        except FileNotFoundError:
            if (details_of(filesystem, f"{folder}/{final}") or {}).get("size") != size:
                raise RunError(
                    f"Cannot finish writing {destination.url}: the new {final} was deleted before it took its name. "
                    "Remove the folder, and write it again."
                ) from None

    moves = list(changes.moves)
    last_moves = [moves.pop()] if changes.last_marks_completion else []
    for hidden, final, _ in last_moves:
        if details_of(filesystem, f"{folder}/{hidden}"):
            _remove_file(filesystem, f"{folder}/{final}")
    _for_each(move, moves, filesystem)
    _for_each(lambda name: _remove_file(filesystem, f"{folder}/{name}"), changes.removals, filesystem)
    _for_each(move, last_moves, filesystem)
    for name in changes.hidden_folders:
        with suppress(OSError):  # a writer that has lost may still be adding to its folder, and will remove it itself
            remove_folder(filesystem, f"{folder}/{name}")
    _remove_file(filesystem, destination.record)


def _for_each(function: Callable[[Any], None], items: Any, filesystem: Any) -> None:
    if is_object_store(filesystem):
        concurrently(function, items)
    else:
        for item in items:
            function(item)


def _move(filesystem: Any, source: str, target: str) -> None:
    if isinstance(filesystem, LocalFileSystem):
        os.replace(source, target)
    elif type(filesystem).mv is AbstractFileSystem.mv:  # which would take brackets in the paths for a glob
        with_retries(filesystem.cp_file, source, target)
        _remove_file(filesystem, source)
    else:
        filesystem.mv(source, target)


def _remove_file(filesystem: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        with_retries(filesystem.rm_file, path)


@contextmanager
def _hidden_file(filesystem: Any, path: str) -> Iterator[str]:
    """Give a new hidden path beside `path`, and remove whatever is there if the block fails."""
    hidden = _hidden_beside(path, uuid.uuid4().hex)
    make_folder(filesystem, path.rpartition("/")[0] or "/")
    try:
        yield hidden
    except BaseException:
        with suppress(OSError):
            filesystem.rm_file(hidden)
        raise


def _hidden_beside(path: str, suffix: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.{suffix}"


def _is_alive(record: dict[str, Any]) -> bool | None:
    """Return whether the record's writer is still at work, or None if this machine cannot tell."""
    if record.get("host") != socket.gethostname() or not isinstance(pid := record.get("pid"), int):
        return None
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if process.create_time() != record.get("started"):
            return None  # a later process has the same id, or the clock was set
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, ValueError):
        return None
    return pid != os.getpid() or record.get("id") in _active_records


def _in_use(destination: Destination) -> OutputExistsError:
    return OutputExistsError(
        f"Another job is writing {destination.url}, or was killed while it did. "
        f"Wait for it or, if it has ended, run: dmlx recover {destination.url}"
    )

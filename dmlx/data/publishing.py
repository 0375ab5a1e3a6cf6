"""Making written files visible, whole or not at all."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from dmlx.data.files import make_folder


@contextmanager
def whole_file(filesystem: Any, path: str) -> Iterator[IO[bytes]]:
    """A file to write, which takes its name only if the block ends well."""
    folder, _, name = path.rpartition("/")
    partial = f"{folder}/.{name}.{uuid.uuid4().hex}"
    make_folder(filesystem, folder or "/")
    try:
        with filesystem.open(partial, "wb") as handle:
            yield handle
        filesystem.mv(partial, path)
    finally:
        with suppress(OSError):
            filesystem.rm_file(partial)

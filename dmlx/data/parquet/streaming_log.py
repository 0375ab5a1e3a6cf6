"""The log that Spark's streaming file sink keeps in ``_spark_metadata/``.

Such a table is the files that its log lists. Its folder also holds the files of failed batches, which repeat rows.
The log has one file for each batch, named by the batch's number. Now and then Spark writes ``N.compact`` instead,
which also lists the files of all earlier batches.
"""

import json
import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote

from dmlx.errors import DmlxError

STREAMING_LOG = "_spark_metadata"

_BATCH_NAME = re.compile(r"([0-9]+)(\.compact)?")


def current_batches(names: Iterable[str], log: object) -> list[str]:
    """Return the names of the log's files that count, in order: the last compacted batch and all later ones."""
    batches = {int(match[1]): match[0] for match in map(_BATCH_NAME.fullmatch, sorted(names)) if match}
    first = max((number for number, name in batches.items() if name.endswith(".compact")), default=0)
    numbers = sorted(number for number in batches if number >= first)
    for expected, number in enumerate(numbers, first):
        if number != expected:
            raise DmlxError(f"Spark's log {log} lacks batch {expected}, so the table's files are not known.")
    return [batches[number] for number in numbers]


def committed_paths(batches: Iterable[bytes], log: object) -> set[str]:
    """Return the paths that the batches add and do not delete again, as they were where Spark wrote them."""
    paths: set[str] = set()
    for content in batches:
        try:
            version, *lines = content.decode().splitlines()
            if version != "v1":
                raise ValueError(f"its version is {version[:20]!r}, not 'v1'")
            for entry in map(json.loads, filter(None, lines)):
                if entry.get("action") == "delete":
                    paths.discard(unquote(entry["path"]))
                elif not entry.get("isDir"):
                    paths.add(unquote(entry["path"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DmlxError(f"Cannot read Spark's log {log}, which says which files are the table: {error}") from None
    return paths


def paths_in_table(logged_paths: Collection[str], listed_paths: Collection[str]) -> set[str]:
    """Return `logged_paths` relative to the table's folder, which may have been moved or copied since.

    All of a table's files lie equally deep, under one ``key=value`` folder for each key. Since the table's own folder
    may have such a name too, `listed_paths`, which are relative to it, settle the depth.
    """
    for depth in sorted({path.count("/") for path in listed_paths}, reverse=True):
        endings = {"/".join(path.split("/")[-depth - 1 :]) for path in logged_paths}
        if not endings.isdisjoint(listed_paths):
            return endings
    return {re.sub(r"^.*?/(?=([^/=]*=[^/]*/)*[^/]*$)", "", path) for path in logged_paths}

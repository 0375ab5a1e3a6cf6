"""Whether a cluster can take a run: the same dmlx everywhere, and the same data."""

import asyncio
import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import distributed

import dmlx
from dmlx.errors import RunError, without_credentials


def installation() -> str:
    """The version, and a digest of the sources: two installations from git can share a version."""
    return f"dmlx {dmlx.__version__} (build {_source_digest()})"


@cache
def _source_digest() -> str:
    package, digest = Path(dmlx.__file__).parent, hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("[!.]*.py")):
        if "/." not in name:
            digest.update(name.encode() + (package / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]


def check_scheduler(client: distributed.Client) -> None:
    """The scheduler needs dmlx too, since it unpickles the graphs."""
    try:
        found = client.run_on_scheduler(installation)
    except ImportError as error:
        found = error
    _compare({"the scheduler": found})


def check_workers(client: distributed.Client, workers: Sequence[str] | None = None) -> None:
    """Of these workers or all, those that are still there."""
    answers = client.run(installation, workers=workers, on_error="return")
    _compare({f"the worker {name}": found for name, found in answers.items() if isinstance(found, str | ImportError)})


def _compare(installations: Mapping[str, object]) -> None:
    if others := {where: found for where, found in installations.items() if found != installation()}:
        where, found = next(iter(others.items()))
        more = f" (one of {len(others)} that differ)" if len(others) > 1 else ""
        theirs = found if isinstance(found, str) else "no dmlx"
        raise RunError(
            f"There is {theirs} on {where}{more}, but this is {installation()}. "
            f"Install dmlx {dmlx.__version__} from the same source on the whole cluster, and restart its processes."
        )


def check_reading(client: distributed.Client, probe: Callable[[], object]) -> None:
    """Every worker must be able to call `probe`, which raises if it does not find the data as this process does."""
    # Pickled apart, so that a worker without the storage's package can say so.
    problems = client.run(_problem_with, pickle.dumps(probe), on_error="ignore")
    if failed := [(worker, problem) for worker, problem in problems.items() if problem]:
        worker, problem = failed[0]
        raise RunError(
            f"{len(failed)} of {len(problems)} workers cannot read the data. On {worker}: {problem.rstrip('.')}. "
            "Put the data where every worker can read it: at the same path on a shared disk, or in object storage, "
            "with its package and credentials on every worker."
        )


async def _problem_with(probe: bytes) -> str | None:
    try:
        await asyncio.to_thread(lambda: pickle.loads(probe)())
    except Exception as error:  # Dask would log it, with the arguments
        return without_credentials(str(error) or type(error).__name__)
    return None

"""Whether a cluster can take a run: the same dmlx and libraries everywhere, and the same data."""

import asyncio
import pickle
from collections.abc import Callable, Sequence

import distributed

from dmlx.engine.versions import dmlx_build, installation, require_same
from dmlx.errors import RunError, without_credentials

_NO_DMLX = "no dmlx (or an older one)"


def check_scheduler(client: distributed.Client) -> None:
    """The scheduler needs dmlx too, since it unpickles the graphs. It computes nothing, so its libraries may differ."""
    try:
        build = client.run_on_scheduler(dmlx_build)
    except ImportError:
        build = _NO_DMLX
    require_same(dmlx_build(), {"the scheduler": build})


def check_workers(client: distributed.Client, workers: Sequence[str] | None = None, libraries: bool = True) -> None:
    """Compare this process with these workers, or with all. Those that have left are passed over."""
    describe = installation if libraries else dmlx_build
    answers = client.run(describe, workers=workers, on_error="return")
    installations = {
        f"the worker {address}": answer if isinstance(answer, str) else _NO_DMLX
        for address, answer in answers.items()
        if isinstance(answer, str | ImportError)
    }
    require_same(describe(), installations)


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

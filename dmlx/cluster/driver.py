"""The process that drives a submitted run. The scheduler starts it, and sends its instructions to standard input.

What it writes to standard error goes to the scheduler's log.
"""

import base64
import json
import pickle
import sys
import traceback
from typing import Any

import dask

from dmlx.cluster.clients import remote_cluster
from dmlx.cluster.runs import RegistryClient
from dmlx.errors import DmlxError, without_credentials


def drive(instructions: dict[str, Any]) -> int:
    """Run the job that `RunRegistry.submit` sent, and return the exit status."""
    dask.config.update(dask.config.config, instructions["settings"])
    try:
        with (
            remote_cluster(instructions["scheduler"]) as client,
            RegistryClient(client).driving(instructions["id"]) as tracker,
        ):
            pickle.loads(base64.b64decode(instructions["job"]))(client, tracker)
    except (Exception, KeyboardInterrupt) as error:
        is_plain = isinstance(error, DmlxError | OSError | KeyboardInterrupt)
        message = (str(error) or "Interrupted.") if is_plain else traceback.format_exc()
        print(without_credentials(f"dmlx run {instructions['id']}: {message}"), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(drive(json.load(sys.stdin)))

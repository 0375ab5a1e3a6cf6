"""The process that drives a submitted run. The scheduler starts it, and gives it its order on standard input.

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
from dmlx.cluster.runs import Runs
from dmlx.errors import DmlxError, without_credentials


def drive(order: dict[str, Any]) -> int:
    dask.config.update(dask.config.config, order["settings"])
    try:
        with remote_cluster(order["scheduler"]) as client, Runs(client).driving(order["id"]) as tracker:
            pickle.loads(base64.b64decode(order["job"]))(client, tracker)
    except (Exception, KeyboardInterrupt) as error:
        is_plain = isinstance(error, DmlxError | OSError | KeyboardInterrupt)
        message = (str(error) or "Interrupted.") if is_plain else traceback.format_exc()
        print(without_credentials(f"dmlx run {order['id']}: {message}"), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(drive(json.load(sys.stdin)))

import pytest
from distributed import Client, LocalCluster


@pytest.fixture
def empty():
    """The current client, of a scheduler of its own. Scaling its `workers` adds some, as threads."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, processes=False, protocol="tcp://", memory_limit=0, **options) as workers,
        Client(workers.scheduler_address) as client,
    ):
        client.workers = workers
        yield client

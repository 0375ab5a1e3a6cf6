"""An S3 server on loopback."""

import json
import logging
import uuid
from typing import NamedTuple

import fsspec
import pytest

KEY, SECRET = "AKIADUMMYDUMMYDUMMY0", "dummy/secret+of0the1tests"


class S3(NamedTuple):
    endpoint: str
    filesystem: object
    key: str = KEY
    secret: str = SECRET

    def bucket(self):
        """The URL of a new, empty bucket."""
        self.filesystem.mkdir(name := f"bucket-{uuid.uuid4().hex}")
        return f"s3://{name}"


@pytest.fixture(scope="session")
def s3():
    """Every ``s3://`` URL leads to this server: here, in new processes, and in tasks sent to older workers."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
    environment = {
        "FSSPEC_S3": json.dumps(options),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", options)  # a pickled file system carries these along
        for name, value in environment.items():
            patch.setenv(name, value)
        yield S3(endpoint, fsspec.filesystem("s3", use_listings_cache=False))
    server.stop()

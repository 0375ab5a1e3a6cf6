"""Every file of a table is found exactly once, or the table is refused."""

import errno
import json
import os
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data import files, listing
from dmlx.data.parquet.source import ParquetSource


def parquet_bytes(numbers):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": numbers}), sink)
    return sink.getvalue().to_pybytes()


def put(url, content):
    with fsspec.open(str(url), "wb", expand=False) as handle:
        handle.write(content if isinstance(content, bytes) else parquet_bytes([content]))


def numbers_in(path):
    return dmlx.read_parquet(path).to_arrow()["n"].to_pylist()


@pytest.fixture(params=["local", "s3"])
def top(request, tmp_path):
    return f"{tmp_path}/t" if request.param == "local" else request.getfixturevalue("s3").bucket() + "/t"


@pytest.fixture(autouse=True)
def no_waiting(tune):
    tune(storage_retry_seconds=(0, 0, 0))


@pytest.fixture
def lake(tmp_path):
    for number, folder in enumerate(["a=1/b=1", "a=1/b=2", "a=2/b=1"]):
        put(tmp_path / "lake" / folder / "p.parquet", number)
    return tmp_path / "lake"


WHOLE_LAKE = ["", "*", "*/*", "*/*/*.parquet", "**", "**/*.parquet", "a=?/**/p.*", "**/b=*"]


def deny(monkeypatch, name):
    """File modes would not stop a test that runs as root."""
    scan = os.scandir

    def scan_unless_denied(path):
        if str(path).endswith(name):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", scan_unless_denied)


class TestFoldersAndLinks:
    @pytest.mark.parametrize("pattern", WHOLE_LAKE)
    def test_a_linked_folder_is_read_and_an_unreadable_one_is_named(self, lake, monkeypatch, pattern):
        shutil.move(lake / "a=1", lake.parent / "elsewhere")
        (lake / "a=1").symlink_to(lake.parent / "elsewhere")
        assert numbers_in(lake / pattern) == [0, 1, 2]
        deny(monkeypatch, "b=2")
        with pytest.raises(dmlx.DmlxError, match=r"Permission denied.*a=1/b=2"):
            dmlx.read_parquet(lake / pattern)

    def test_an_unreadable_folder_without_wanted_rows_does_no_harm(self, lake, monkeypatch):
        put(lake / "_temporary/p.parquet", 9)
        deny(monkeypatch, ("_temporary", "a=2"))
        assert numbers_in(lake / "*1/*/*") == [0, 1]
        shutil.rmtree(lake / "a=1")
        (lake / "a=2").rename(lake / "a=3")
        assert numbers_in(lake) == [2]

    @pytest.mark.parametrize("pattern", WHOLE_LAKE)
    @pytest.mark.parametrize(("target", "words"), [("gone", "does not exist"), ("..", "leads back"), ("b=3", "links")])
    def test_a_broken_or_circular_link_is_named(self, lake, pattern, target, words):
        (lake / "a=1/b=3").symlink_to(target)
        with pytest.raises(dmlx.DmlxError, match=words) as refusal:
            dmlx.read_parquet(lake / pattern)
        assert "a=1/b=3" in str(refusal.value)

    def test_an_empty_object_does_not_hide_the_folder_of_its_name(self, s3):
        bucket = s3.bucket()
        for name, content in [("a/p", 1), ("b/p", 2), ("a", b"")]:
            put(f"{bucket}/{name}", content)
        assert numbers_in([f"{bucket}/a", f"{bucket}/b"]) == [1, 2]
        assert numbers_in(f"{bucket}/*") == numbers_in(f"{bucket}/*/p") == numbers_in(bucket) == [1, 2]

    def test_a_glob_that_passes_through_a_delta_table_is_refused(self, lake):
        put(lake / "a=2/_delta_log/0.json", b"{}")
        with pytest.raises(dmlx.DmlxError, match="Delta"):
            dmlx.read_parquet(lake / "*/*/*.parquet")
        assert numbers_in(lake / "a=1/*/*.parquet") == [0, 1]


class TestReplacement:
    def test_a_table_that_is_being_replaced_is_refused_however_it_is_named(self, top):
        put(f"{top}/k=1/p", 1)
        put(f"{top}/{files.PUBLISHING_RECORD}", b"{}")
        for path in ["", "/*/p", "/none*", "/k=1", "/k=1/p", "*/k=1/p"]:
            with pytest.raises(dmlx.DmlxError, match=f"is being replaced.*dmlx recover {top}$"):
                dmlx.read_parquet([top + path])

    def test_a_file_that_is_replaced_after_the_listing_has_changed(self, lake):
        listed = listing.find_files(lake, None)
        assert {file.found_under for file in listed} == {str(lake)}
        os.utime(listed[0].path, (1e9, 1e9))
        with pytest.raises(dmlx.DmlxError, match="has changed"):
            ParquetSource(listed)


def log_batch(top, name, added, deleted=()):
    """The table was written in another place than where it is read."""
    actions = [("add", path) for path in added] + [("delete", path) for path in deleted]
    entries = [{"path": f"hdfs://old/run=5/{quote(path, '/=')}", "action": action} for action, path in actions]
    put(f"{top}/_spark_metadata/{name}", "\n".join(["v1", *map(json.dumps, entries)]).encode())


class TestSparksStreamingLog:
    @pytest.fixture
    def stream(self, top):
        names = ["k=a%3Ab/one", "k=a%3Ab/deleted", "k=a%3Ab/failed", "k=c/one", "k=c/two", "k=c/expired"]
        for number, name in enumerate(names):
            put(f"{top}/{name}", number)
        log_batch(top, "8", [names[5]])
        log_batch(top, "9.compact", [names[0], names[1], names[3]])
        log_batch(top, "10", [names[4]], deleted=[names[1]])
        log_batch(top, ".11.tmp", [names[2]])
        return top

    def test_only_committed_files_are_read(self, stream):
        for pattern in ("", "/*", "/*/*", "/**", "*"):
            assert numbers_in(stream + pattern) == [0, 3, 4], pattern
        assert numbers_in(stream.removesuffix("/t")) == [0, 3, 4]
        assert numbers_in(f"{stream}/k=c") == numbers_in(f"{stream}/k=c/*") == [3, 4]
        assert numbers_in(f"{stream}/*/one") == [0, 3]

    def test_a_committed_file_that_is_missing_is_named(self, stream):
        fsspec.url_to_fs(stream)[0].rm_file(f"{stream}/k=c/two")
        with pytest.raises(dmlx.DmlxError, match="k=c/two is missing"):
            dmlx.read_parquet(stream)
        assert numbers_in(f"{stream}/k=a%3Ab") == [0]

    @pytest.mark.parametrize(("name", "content"), [("12", b"v1"), ("11", b'v1\n{"pa'), ("11", b"v2"), ("11", b"")])
    def test_a_damaged_log_is_refused(self, tmp_path, name, content):
        put(tmp_path / "p", 1)
        log_batch(tmp_path, "10.compact", ["p"])
        put(tmp_path / "_spark_metadata" / name, content)
        with pytest.raises(dmlx.DmlxError, match="Spark's log"):
            dmlx.read_parquet(tmp_path)


class WebHandler(BaseHTTPRequestHandler):
    """Serves one file under any name. The name says how the server misbehaves."""

    content = parquet_bytes(range(100))

    def do_HEAD(self):
        counts = self.server.counts
        counts[self.path] += 1
        is_failing = self.path == "/down" or (self.path == "/flaky" and counts[self.path] % 3)
        self.send_response(503 if is_failing else 404 if self.path == "/missing" else 200)
        if self.path != "/streamed":
            self.send_header("Content-Length", str(len(self.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        is_cut = self.path == "/cut" and self.server.counts[self.path] % 2 == 0
        self.wfile.write(self.content[: 50 if is_cut else None])

    def log_message(self, *_):
        pass


class TestUnreliableStorage:
    @pytest.fixture
    def server(self):
        with ThreadingHTTPServer(("127.0.0.1", 0), WebHandler) as server:
            server.counts = Counter()
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield server
            server.shutdown()

    @pytest.mark.parametrize("name", ["streamed", "flaky", "cut"])
    def test_all_rows_arrive(self, server, name):
        assert numbers_in([f"{server.url}/plain", f"{server.url}/{name}"]) == [*range(100)] * 2

    def test_a_lasting_failure_is_not_taken_for_a_missing_file(self, server):
        with pytest.raises(dmlx.DmlxError, match=r"Cannot read .*503"):
            dmlx.read_parquet(f"{server.url}/down")
        with pytest.raises(FileNotFoundError):
            dmlx.read_parquet(f"{server.url}/missing")
        assert server.counts["/down"] == 4 * server.counts["/missing"]

    @pytest.mark.parametrize(
        ("error", "attempts"),
        [
            (TimeoutError(), 4),
            (ConnectionResetError(), 4),
            (OSError(errno.EBUSY, "Slow down"), 4),
            (PermissionError(), 1),
            (FileNotFoundError(), 1),
            (OSError(errno.ENOSPC, "No space left"), 1),
        ],
    )
    def test_only_passing_errors_are_retried(self, lake, monkeypatch, error, attempts):
        calls = []

        def fail(path):
            calls.append(path)
            raise error

        monkeypatch.setattr(os, "scandir", fail)
        with pytest.raises(dmlx.DmlxError, match="Cannot read"):
            dmlx.read_parquet(lake)
        assert len(calls) == attempts

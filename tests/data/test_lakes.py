"""Delta and Iceberg tables, written by their own libraries and compared with those libraries' readers."""

import json
import shutil
import struct
import sys
import zlib
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx

pytestmark = pytest.mark.slow


def rows(start, stop):
    ids = np.arange(start, stop)
    return pa.table(
        {
            "id": ids,
            "code": [["007", "a b/%20", None][number % 3] for number in ids],
            "day": [date(2024, 1, 1 + number % 2) for number in ids],
            "x": (ids / 10).astype(np.float32),
            "note": [f"note {number}" for number in ids],
            "point": [{"u": int(number), "v": "v"} for number in ids],
        }
    )


def assert_same(table, expected):
    assert len(table) == expected.num_rows
    assert table.columns == expected.column_names
    assert table.to_arrow().sort_by("id").to_pylist() == expected.sort_by("id").to_pylist()


def delta_rows(path, version=None):
    from deltalake import DeltaTable

    rows = pa.table(DeltaTable(path, version).scan())
    return pa.Table.from_pylist(rows.to_pylist()) if len(rows) else rows.schema.empty_table()


def write_delta(path, table, **options):
    from deltalake import DeltaTable, write_deltalake

    write_deltalake(path, table, **options)
    return DeltaTable(path)


def commit(path, *actions):
    """Add a commit of a kind that deltalake reads but does not write."""
    number = len(list(path.glob("_delta_log/*.json")))
    (path / f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def first_action(path, kind):
    lines = (path / f"_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


class TestDelta:
    @pytest.mark.parametrize("mapping", ["none", "name", "id"])
    def test_every_version(self, tmp_path, mapping):
        path = tmp_path / "a table=1"
        configuration = {"delta.columnMapping.mode": mapping}
        delta = write_delta(path, rows(0, 30), partition_by=["code", "day"], configuration=configuration)
        pinned = dmlx.as_table(path)
        delta.delete("id % 4 = 0")
        delta.update({"x": "x + 1"}, predicate="id > 20")
        added = rows(30, 40).append_column("new", pa.array(range(10))) if mapping == "none" else rows(30, 40)
        delta = write_delta(path, added, mode="append", schema_mode="merge" if mapping == "none" else None)
        for version in range(4):
            assert_same(dmlx.read_delta(path, version=version), delta_rows(path, version))
        assert_same(pinned, rows(0, 30))
        assert_same(dmlx.as_table(delta), delta_rows(path))
        latest = dmlx.read_delta(path, version=datetime.now(UTC))
        assert latest.stored.provenance == {"format": "delta", "version": 3}
        pruned = latest.filter("code = '007'")
        assert pruned.stored.n_rows == len(pruned) == delta_rows(path)["code"].to_pylist().count("007")
        assert latest.select("day").to_arrow()["day"] == latest.to_arrow()["day"]
        delta.create_checkpoint()
        assert dmlx.read_delta(path).stored.fingerprint() == latest.stored.fingerprint() != pinned.stored.fingerprint()
        delta.delete()
        assert dmlx.read_delta(path).to_arrow() == latest.schema.empty_table()

    def test_renamed_columns(self, tmp_path):
        write_delta(tmp_path, rows(0, 9), partition_by=["code"], configuration={"delta.columnMapping.mode": "name"})
        metadata = first_action(tmp_path, "metaData")
        for old, new in [("x", "y"), ("note", "x"), ("u", "w"), ("code", "key")]:
            metadata["schemaString"] = metadata["schemaString"].replace(f'"name":"{old}"', f'"name":"{new}"')
        commit(tmp_path, {"metaData": metadata | {"partitionColumns": ["key"]}})
        assert dmlx.read_delta(tmp_path).columns == ["id", "key", "day", "y", "x", "point"]
        assert_same(dmlx.read_delta(tmp_path), delta_rows(tmp_path))

    def test_deletion_vectors_in_any_blocks(self, tmp_path, tune, cluster):
        from pyroaring import BitMap

        tune(max_block_rows=64, max_blocks_per_read=1)
        path = tmp_path / "a %20b"
        write_delta(path, rows(0, 1000), configuration={"delta.enableDeletionVectors": "true"})
        deleted = sorted({0, 1, 999, *range(100, 300), *range(0, 1000, 7)})
        bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(deleted).serialize()
        (path / "vector.bin").write_bytes(
            b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
        )
        vector = {"storageType": "p", "pathOrInlineDv": (path / "vector.bin").as_uri(), "offset": 1}
        vector |= {"sizeInBytes": len(bitmap), "cardinality": len(deleted)}
        added = first_action(path, "add")
        removed = {"path": added["path"], "dataChange": True}
        commit(path, {"remove": removed}, {"add": added | {"deletionVector": vector}})
        table = dmlx.read_delta(path)
        assert table.to_arrow().to_pylist() == rows(0, 1000).take(np.setdiff1d(range(1000), deleted)).to_pylist()
        assert_same(table, delta_rows(path))

    def test_refusals(self, tmp_path, monkeypatch):
        write_delta(tmp_path, rows(0, 9), partition_by=["day"])
        for version in (5, -1, "2001-01-01", "yesterday"):
            with pytest.raises(dmlx.DmlxError, match="version"):
                dmlx.read_delta(tmp_path, version=version)
        for part in (tmp_path / "day=2024-01-01", tmp_path / "*/*.parquet", [tmp_path, tmp_path]):
            with pytest.raises(dmlx.DmlxError, match="read_delta"):
                dmlx.as_table(part)
        for folder in (tmp_path, tmp_path / "day=2024-01-01", tmp_path / "new"):
            with pytest.raises(dmlx.DmlxError, match="Refusing"):
                dmlx.as_table(tmp_path).to_parquet(folder, overwrite=True)
        features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
        commit(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
        with pytest.raises(dmlx.DmlxError, match="futureFeature"):
            dmlx.as_table(tmp_path)
        monkeypatch.setitem(sys.modules, "deltalake", None)
        with pytest.raises(dmlx.DmlxError, match="delta extra"):
            dmlx.as_table(tmp_path)

    def test_in_object_storage(self, tmp_path, s3):
        write_delta(tmp_path, rows(0, 9), partition_by=["day"]).delete("id = 3")
        url = f"{s3.bucket()}/table"
        s3.filesystem.put(str(tmp_path), url, recursive=True)
        assert_same(dmlx.as_table(url), delta_rows(tmp_path))


def create_iceberg(warehouse, schema, **properties):
    from pyiceberg.catalog import load_catalog

    catalog = load_catalog("test", type="in-memory", warehouse=str(warehouse), **properties)
    catalog.create_namespace("shop")
    return catalog.create_table("shop.orders", schema)


def add_deletes(iceberg, path, content, positions):
    """Commit a delete file, which pyiceberg reads but does not write."""
    from pyiceberg.manifest import DataFile, FileFormat, ManifestContent, ManifestWriterV2
    from pyiceberg.table.snapshots import Operation
    from pyiceberg.table.update.snapshot import _FastAppendFiles
    from pyiceberg.typedef import Record

    (task,) = iceberg.scan().plan_files()
    pq.write_table(pa.table({"file_path": [task.file.file_path] * len(positions), "pos": positions}), path)
    sizes = {"record_count": len(positions), "file_size_in_bytes": path.stat().st_size}
    file = DataFile.from_args(
        content=content, file_path=str(path), file_format=FileFormat.PARQUET, partition=Record(), **sizes
    )
    file.spec_id = 0
    with pytest.MonkeyPatch.context() as patch, iceberg.transaction() as transaction:
        patch.setattr(ManifestWriterV2, "content", lambda self: ManifestContent.DELETES)
        with _FastAppendFiles(Operation.APPEND, transaction, iceberg.io) as update:
            update.append_data_file(file)


class TestIceberg:
    def test_every_snapshot(self, tmp_path, cluster):
        from pyiceberg.types import DoubleType, LongType

        iceberg = create_iceberg(tmp_path, rows(0, 1).schema)
        assert len(dmlx.as_table(iceberg).to_arrow()) == 0
        iceberg.append(rows(0, 10))
        iceberg.update_spec().add_identity("code").add_identity("day").commit()
        iceberg.append(rows(10, 30))
        assert dmlx.as_table(iceberg).head(10)["id"].tolist() == list(range(10))
        iceberg.delete("id = 4 OR id > 25")
        iceberg.overwrite(rows(40, 45), overwrite_filter="id = 12")
        iceberg.update_schema().delete_column("note").update_column("x", DoubleType()).commit()
        iceberg.update_schema().rename_column("x", "y").rename_column("point.u", "w").delete_column("point.v").commit()
        iceberg.update_schema().add_column("note", LongType()).add_column(("point", "v"), LongType()).commit()
        assert_same(dmlx.read_iceberg(iceberg), iceberg.scan().to_arrow())
        iceberg.append(iceberg.scan(row_filter="id = 0").to_arrow().set_column(0, "id", pa.array([99])))
        for source in (iceberg.location(), iceberg.metadata_location):
            assert_same(dmlx.as_table(source), iceberg.scan().to_arrow())
        for snapshot in iceberg.snapshots():
            table = dmlx.read_iceberg(iceberg.location(), version=snapshot.snapshot_id)
            assert_same(table, iceberg.scan(snapshot_id=snapshot.snapshot_id).to_arrow())
            assert table.stored.provenance["version"] == snapshot.snapshot_id
        assert_same(table.filter("code = '007'"), iceberg.scan(row_filter="code = '007'").to_arrow())
        assert table.select("note").to_arrow()["note"].null_count == len(table)
        iceberg.manage_snapshots().create_tag(iceberg.snapshots()[0].snapshot_id, "first").commit()
        assert_same(dmlx.read_iceberg(iceberg, version="first"), rows(0, 10))

    def test_added_files_without_ids(self, tmp_path):
        iceberg = create_iceberg(tmp_path, rows(0, 1).schema)
        pq.write_table(rows(0, 9), tmp_path / "plain.parquet")
        iceberg.add_files([str(tmp_path / "plain.parquet")])
        iceberg.update_schema().rename_column("x", "y").commit()
        assert_same(dmlx.read_iceberg(iceberg), iceberg.scan().to_arrow())

    def test_delete_files(self, tmp_path):
        from pyiceberg.manifest import DataFileContent

        iceberg = create_iceberg(tmp_path, rows(0, 1).schema)
        iceberg.append(rows(0, 9))
        add_deletes(iceberg, tmp_path / "first.parquet", DataFileContent.POSITION_DELETES, [0, 4])
        add_deletes(iceberg, tmp_path / "second.parquet", DataFileContent.POSITION_DELETES, [4, 8])
        assert len(dmlx.read_iceberg(iceberg)) == 6
        assert_same(dmlx.read_iceberg(iceberg), iceberg.scan().to_arrow())
        add_deletes(iceberg, tmp_path / "third.parquet", DataFileContent.EQUALITY_DELETES, [1])
        with pytest.raises(dmlx.DmlxError, match="equality deletes"):
            dmlx.read_iceberg(iceberg)

    def test_refusals(self, tmp_path, monkeypatch):
        iceberg = create_iceberg(tmp_path, rows(0, 1).schema)
        iceberg.append(rows(0, 9))
        folder = Path(iceberg.location())
        with pytest.raises(dmlx.DmlxError, match=str(iceberg.current_snapshot().snapshot_id)):
            dmlx.read_iceberg(folder, version=1)
        for part in (folder / "data", tmp_path):
            with pytest.raises(dmlx.DmlxError, match="read_iceberg"):
                dmlx.as_table(part)
        with pytest.raises(dmlx.DmlxError, match="Refusing"):
            dmlx.as_table(folder).to_parquet(folder / "data", overwrite=True)
        shutil.copy(iceberg.metadata_location, folder / "metadata/00001-failed.metadata.json")
        with pytest.raises(dmlx.DmlxError, match="same number"):
            dmlx.as_table(folder)
        monkeypatch.setitem(sys.modules, "pyiceberg", None)
        with pytest.raises(dmlx.DmlxError, match="iceberg extra"):
            dmlx.as_table(folder)

    def test_in_object_storage(self, s3):
        login = {"s3.endpoint": s3.endpoint, "s3.access-key-id": s3.key, "s3.secret-access-key": s3.secret}
        login |= {"s3.region": "us-east-1", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
        iceberg = create_iceberg(s3.bucket(), rows(0, 1).schema, **login)
        iceberg.append(rows(0, 9))
        for source in (iceberg, iceberg.location()):
            assert_same(dmlx.as_table(source), rows(0, 9))

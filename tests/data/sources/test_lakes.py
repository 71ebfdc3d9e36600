import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pyarrow as pa
import pytest
import s3fs
from deltalake import DeltaTable, TableFeatures, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from tests.support.logs import export
from tests.support.servers import use_s3_endpoint
from watchnext.errors import InputError, SourceUnavailableError

DAY = "2024-03-10"


@pytest.fixture
def uncorrected_events(tables):
    """User 99 must be deleted, and the likes of user 3 corrected."""
    events = tables["events"].assign(ts=tables["events"].ts.dt.as_unit("us"))
    deleted = events.head(30).assign(user_id=99)
    return pa.Table.from_pandas(
        pd.concat([events.assign(liked=events.liked ^ (events.user_id == 3)), deleted]), preserve_index=False
    )


def write_delta(location, events):
    write_deltalake(location, events, partition_by=["surface"])
    table = DeltaTable(location)
    table.delete("user_id = 99")
    table.update({"liked": "NOT liked"}, predicate="user_id = 3")
    return table


def write_iceberg(warehouse, catalog_directory, events, corrected_events, **properties):
    catalog = SqlCatalog("test", uri=f"sqlite:///{catalog_directory}/catalog.db", warehouse=warehouse, **properties)
    catalog.create_namespace("log")
    table = catalog.create_table("log.events", events.schema, location=f"{warehouse}/events")
    table.append(events)
    table.delete("user_id = 99")
    corrected = pa.Table.from_pandas(corrected_events.query("user_id == 3"), events.schema, preserve_index=False)
    table.overwrite(corrected, "user_id = 3")
    return table


def test_export_of_delta_table_after_delete_and_update_equals_parquet(uncorrected_events, expected_snapshot, tmp_path):
    source, store = tmp_path / "source", tmp_path / "store"
    table = write_delta(source / "events", uncorrected_events)
    assert export(source, store, DAY).snapshot == expected_snapshot
    assert export(source, store, DAY).days_reread == []
    assert export(source, store, DAY, "source.events.version=0").snapshot.counts["events"] == 630
    table.alter.add_feature(TableFeatures.DeletionVectors, allow_protocol_versions_increase=True)
    assert export(source, store, DAY).snapshot == expected_snapshot


def test_export_of_delta_table_reads_escaped_partition_values(tmp_path):
    events = pa.table({"user_id": [1], "video_id": ["a b/c%20"], "ts": [DAY]})
    write_deltalake(tmp_path / "partitioned" / "events", events, partition_by=["video_id"])
    write_deltalake(tmp_path / "plain" / "events", events)
    assert (
        export(tmp_path / "partitioned", tmp_path, DAY).snapshot == export(tmp_path / "plain", tmp_path, DAY).snapshot
    )


def test_export_of_iceberg_table_after_delete_and_overwrite_equals_parquet(
    tables, uncorrected_events, expected_snapshot, tmp_path
):
    source, store = tmp_path / "source", tmp_path / "store"
    table = write_iceberg(f"file://{source}", tmp_path, uncorrected_events, tables["events"])
    assert export(source, store, DAY).snapshot == expected_snapshot
    assert export(source, store, DAY).days_reread == []
    first_version = f"source.events.version={table.snapshots()[0].snapshot_id}"
    assert export(source, store, DAY, first_version).snapshot.counts["events"] == 630


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("_delta_log/0.json", "deltalake", r"Delta Lake table.*watchnext\[delta\]"),
        ("metadata/v1.metadata.json", "pyiceberg", r"Iceberg table.*watchnext\[iceberg\]"),
    ],
)
def test_export_of_lake_table_without_its_extra_names_the_extra(tmp_path, monkeypatch, name, module, message):
    (path := tmp_path / "events" / name).parent.mkdir(parents=True)
    path.write_text("{}")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=message):
        export(tmp_path, tmp_path / "store", DAY)


def test_export_from_s3_equals_local_parquet(
    tables, uncorrected_events, expected_snapshot, s3_options, monkeypatch, tmp_path
):
    use_s3_endpoint(monkeypatch, s3_options["endpoint_url"])
    fs, bucket = s3fs.S3FileSystem(**s3_options), "s3://recs"
    for day, events in tables["events"].groupby(tables["events"].ts.dt.day):
        fs.call_s3("put_object", Bucket="recs", Key=f"files/events/day={day}/")
        fs.pipe(f"{bucket}/files/events/day={day}/part-0", events.to_parquet())
    write_delta(f"{bucket}/delta/events", uncorrected_events)
    endpoint = {"s3.endpoint": s3_options["endpoint_url"], "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    write_iceberg(f"{bucket}/iceberg", tmp_path, uncorrected_events, tables["events"], **endpoint)
    for layout in ("files", "delta", "iceberg"):
        assert export(f"{bucket}/{layout}", tmp_path / layout, DAY).snapshot == expected_snapshot
        assert export(f"{bucket}/{layout}", tmp_path / layout, DAY).days_reread == []


@pytest.mark.parametrize(
    ("status", "code", "error"), [(500, "InternalError", SourceUnavailableError), (403, "AccessDenied", InputError)]
)
def test_export_with_s3_error_is_retried_only_if_transient(tmp_path, monkeypatch, status, code, error):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode() * (self.command == "GET"))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_s3_endpoint(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        with pytest.raises(error):
            export("s3://bucket/log", tmp_path, DAY)
        server.shutdown()


def test_export_from_unreachable_sftp_server_is_retried(tmp_path):
    pytest.importorskip("paramiko")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        with pytest.raises(SourceUnavailableError) as caught:
            export(f"sftp://ann:hunter2@127.0.0.1:{closed_port.getsockname()[1]}/log", tmp_path, DAY)
    assert "hunter2" not in str(caught.value)

"""Delta Lake and Iceberg tables. Their metadata is loaded once, so one export reads one table version."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec import AbstractFileSystem

from watchnext.data.sources.readers import normalize_types
from watchnext.data.sources.schema import Chunk, TableSpec
from watchnext.errors import InputError
from watchnext.extras import require_extra
from watchnext.hashing import compute_digest

_ICEBERG_METADATA = re.compile(r"/v?(\d+)[^/]*\.metadata\.json$")


@dataclass(frozen=True)
class FilePartition:
    fingerprint: str | None  # None if a change cannot be detected
    read: Callable[[TableSpec, int], Iterator[Chunk]]  # given the columns to read and the partition's index


ParquetReader = Callable[[str, int, dict[str, Any], TableSpec, int], Iterator[Chunk]]


def list_delta_partitions(
    fs: AbstractFileSystem, path: str, spec: TableSpec, read_file: ParquetReader
) -> dict[str, FilePartition]:
    require_extra("delta", "deltalake", f"The Delta Lake table {spec.source_name}")
    from deltalake import DeltaTable

    table = DeltaTable(path if "file" in fs.protocol else fs.unstrip_protocol(path), version=spec.settings.version)
    features = set(table.protocol().reader_features or ()) - {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
    if features or table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        # With deletion vectors or column mapping, a data file alone does not give the table's rows.
        headers = [field.name for field in table.schema().fields]
        scan = partial(_read_batches, headers, lambda names: pa.RecordBatchReader.from_stream(table.scan(names)))
        return {spec.source_name: FilePartition(f"{table.metadata().id}:{table.version()}", scan)}
    partitions = {}
    for action in pa.table(table.get_add_actions(flatten=True)).to_pylist():
        constants = {name: action[f"partition.{name}"] for name in table.metadata().partition_columns}
        file_path = unquote(action["path"])
        file_path = fs._strip_protocol(file_path) if "://" in file_path else f"{path}/{file_path}"
        fingerprint = f"{action['size_bytes']}:{action['modification_time']}"
        partitions[file_path] = FilePartition(
            fingerprint, partial(read_file, file_path, action["size_bytes"], constants)
        )
    return partitions


def find_iceberg_metadata(paths: Sequence[str], spec: TableSpec) -> str | None:
    """Of the files in a `metadata` directory, the one with the highest version."""
    versions = sorted((int(match[1]), path) for path in paths if (match := _ICEBERG_METADATA.search(path)))
    if len(versions) > 1 and versions[-1][0] == versions[-2][0]:
        raise InputError(
            f"The Iceberg table {spec.source_name} has two metadata files of version {versions[-1][0]}. "
            f"Name the one that its catalog points to in {spec.setting}.table."
        )
    return versions[-1][1] if versions else None


def list_iceberg_partitions(fs: AbstractFileSystem, metadata_path: str, spec: TableSpec) -> dict[str, FilePartition]:
    require_extra("iceberg", "pyiceberg", f"The Iceberg table {spec.source_name}")
    from pyiceberg.io.pyarrow import ArrowScan
    from pyiceberg.table import FileScanTask, StaticTable

    # Through fsspec, an object store gets the same endpoint and credentials as for the other tables.
    properties = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    table = StaticTable.from_metadata(fs.unstrip_protocol(metadata_path), properties)
    scan = table.scan(snapshot_id=spec.settings.version)
    schema = scan.projection()
    headers = [field.name for field in schema.fields]

    def scan_task(task: FileScanTask, names: list[str]) -> Iterator[pa.RecordBatch]:
        return ArrowScan(table.metadata, table.io, schema.select(*names), scan.row_filter).to_record_batches([task])

    return {
        task.file.file_path: FilePartition(
            compute_digest([schema.schema_id, sorted(file.file_path for file in task.delete_files)]),
            partial(_read_batches, headers, partial(scan_task, task)),
        )
        for task in scan.plan_files()
    }


def _read_batches(
    headers: list[str], scan: Callable[[list[str]], Iterator[pa.RecordBatch]], spec: TableSpec, partition: int
) -> Iterator[Chunk]:
    matched, first_row = spec.match_headers(headers, spec.source_name), 1
    for batch in scan(sorted({headers[index] for index in matched.values()})):
        rows = normalize_types(pa.table({name: batch[headers[index]] for name, index in matched.items()}))
        yield Chunk(rows, spec.source_name, headers, first_row, partition=partition)
        first_row += len(rows)

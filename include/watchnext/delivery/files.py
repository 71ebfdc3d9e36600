"""Writes lists to any fsspec URL, in the format of its extension. The file is replaced atomically."""

import gzip
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fsspec.utils import get_protocol
from pyarrow import csv

from watchnext.data.spreadsheets import escape_formulas
from watchnext.delivery.batches import RANKED_SCHEMA, ListBatch, iterate_served_lists, iterate_served_row
from watchnext.errors import InputError
from watchnext.extras import require_extra
from watchnext.redaction import redact_secrets
from watchnext.storage.store import Store
from watchnext.workspace import Workspace

Writer = Callable[[IO[bytes], Iterable[pa.RecordBatch]], None]


def export_lists(workspace: Workspace, url: str, row: str | None = None) -> None:
    """All rows come from one registry transaction, whatever is published meanwhile."""
    store, key = open_destination(url)
    with workspace.registry.read() as db:
        write_lists(store, key, iterate_served_lists(db) if row is None else iterate_served_row(db, row))


def open_destination(url: str, **storage_options: Any) -> tuple[Store, str]:
    """The store of the URL's parent directory, and the file's key in it."""
    if (protocol := get_protocol(url)) in ("s3", "s3a"):
        require_extra("s3", "s3fs", f"Writing to {protocol}://")
    directory, _, key = (url if "://" in url else str(Path(url).expanduser().absolute())).rpartition("/")
    try:
        store = Store(f"{directory}/", **storage_options)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot write to {redact_secrets(url)}: {error}. Give a path or an fsspec URL.") from None
    if not key or directory.endswith(":/") or store.fs.isdir(store.path(key)):
        raise InputError(f"{redact_secrets(url)} is a directory. Name a file in it, such as lists.parquet.")
    return store, key


def write_lists(store: Store, key: str, batches: Iterable[ListBatch]) -> None:
    write = _select_writer(key)
    store.write(key, lambda file: write(file, (batch.to_ranked_rows() for batch in batches)))


def _select_writer(file_name: str) -> Writer:
    uncompressed_name = file_name.lower().removesuffix(".gz")
    extension, is_compressed = PurePosixPath(uncompressed_name).suffix, file_name.lower().endswith(".gz")
    if extension in ("", ".parquet", ".pq") and not is_compressed:
        return _write_parquet
    if extension not in _TEXT_WRITERS:
        raise InputError(
            f"Cannot infer a format from the name {file_name}. End it with .parquet, or with "
            f"{', '.join(_TEXT_WRITERS)} and optionally .gz."
        )
    return partial(_write_gzip, _TEXT_WRITERS[extension]) if is_compressed else _TEXT_WRITERS[extension]


def _write_parquet(file: IO[bytes], batches: Iterable[pa.RecordBatch]) -> None:
    # Rows are ordered by user, so only that column's statistics let a reader skip row groups.
    with pq.ParquetWriter(file, RANKED_SCHEMA, write_statistics=["user_id"]) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_delimited(file: IO[bytes], batches: Iterable[pa.RecordBatch], delimiter: str) -> None:
    with csv.CSVWriter(file, RANKED_SCHEMA, write_options=csv.WriteOptions(delimiter=delimiter)) as writer:
        for batch in batches:
            columns = [escape_formulas(column) if column.type == pa.string() else column for column in batch.columns]
            writer.write_batch(pa.record_batch(columns, schema=RANKED_SCHEMA))


def _write_json_lines(file: IO[bytes], batches: Iterable[pa.RecordBatch]) -> None:
    for batch in batches:
        parts: list[str | pa.Array] = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            encoded = column.dictionary_encode()
            values = [json.dumps(value, default=str) for value in encoded.dictionary.to_pylist()]
            parts += [f'{"," if parts else "{"}"{name}":', pa.array(values, pa.string()).take(encoded.indices)]
        file.write("".join(pc.binary_join_element_wise(*parts, "}\n", "").to_pylist()).encode())


def _write_gzip(write: Writer, file: IO[bytes], batches: Iterable[pa.RecordBatch]) -> None:
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as compressed:
        write(cast(IO[bytes], compressed), batches)


_TEXT_WRITERS: dict[str, Writer] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_json_lines,
}

"""A source that is a directory, local or behind any fsspec URL."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import islice
from typing import IO, Any
from urllib.parse import unquote

import duckdb
import fsspec

from watchnext.data.sources import lakes
from watchnext.data.sources.engine import Engine
from watchnext.data.sources.lakes import FilePartition
from watchnext.data.sources.listing import Listing
from watchnext.data.sources.readers import SourceFile, read_delimited, read_json, read_parquet
from watchnext.data.sources.schema import Chunk, TableSpec, create_table_specs
from watchnext.errors import InputError, SourceUnavailableError, WatchnextError, is_transient
from watchnext.hashing import compute_digest
from watchnext.redaction import redact_secrets
from watchnext.settings import Settings

_READERS = {"parquet": read_parquet, "csv": read_delimited, "json": read_json}
_FORMATS = {"parquet": "parquet", "parq": "parquet", "csv": "csv", "tsv": "csv", "txt": "csv"}
_FORMATS |= dict.fromkeys(("json", "jsonl", "ndjson"), "json")
# A file's name, format extension and compression extension. Digits, as in Spark's `.c000`, make no extension.
_FILE_NAME = re.compile(r"(.*?)(?:\.((?!(?:gz|xz|zst)$)[a-z]+))?(?:\.(gz|bz2|xz|zst))?")
# Markers, manifests and unfinished work of Spark, Hive, Athena and Redshift.
_SKIPPED_NAME = re.compile(r"^[._]|_\$folder\$$|manifest(\.csv)?$|\.(crc|metadata)$")
_VERSION_FIELDS = ("mtime", "created", "ino", "ETag", "etag", "LastModified", "last_modified", "generation")
_SUPPORTED = "Parquet, CSV, TSV or JSON Lines"
_SAMPLED_FILES = 30


class FileSource:
    def __init__(self, location: str, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine, self.specs = settings, engine, create_table_specs(settings)
        self.name = redact_secrets(location)
        self._partitions: dict[str, dict[str, FilePartition] | None] = {}
        queries = [f"{spec.setting}.query" for spec in self.specs.values() if spec.settings.query]
        if sql_settings := queries + ["source.watermark_column"] * bool(settings.source.watermark_column):
            raise InputError(f"{sql_settings[0]} needs a database, but the source {self.name} is a directory.")
        with self._translate_errors(self.name):
            # A cached instance would keep its directory listings.
            self.fs, self.root = fsspec.core.url_to_fs(location, skip_instance_cache=True)
            try:
                is_directory = self.fs.info(self.root)["type"] == "directory"
            except FileNotFoundError:
                is_directory = False
        if not is_directory:
            raise InputError(
                f"The source {self.name} is not a directory. Give a directory that holds events.parquet, "
                "events.csv or the like, or a SQLAlchemy URL."
            )

    def close(self) -> None:
        """Files are closed as they are read."""

    def has_table(self, table: str) -> bool:
        return self._find_table(self.specs[table]) is not None

    def read_table(self, table: str) -> Iterator[Chunk]:
        for index, key in enumerate(self._get_partitions(table)):
            yield from self._read_partition(self.specs[table], key, index)

    def list_partitions(self, first_day: date, last_day: date, previous: Listing) -> Listing:
        partitions = self._get_partitions("events")
        return Listing(
            fingerprints={key: partition.fingerprint or "" for key, partition in partitions.items()},
            volatile={key for key, partition in partitions.items() if partition.fingerprint is None},
        )

    def read_partitions(self, indices: Mapping[str, int]) -> Iterator[Chunk]:
        for key, index in indices.items():
            yield from self._read_partition(self.specs["events"], key, index)

    def read_later_times(self, day: date) -> Iterator[tuple[str | None, Iterator[Chunk]]]:
        spec = replace(self.specs["events"], kinds={"ts": "time"}, keys=("ts",))
        # Files are mostly named by date, so the last ones hold the latest events.
        for index, (key, partition) in enumerate(reversed(self._get_partitions("events").items())):
            yield partition.fingerprint and f"{key}:{partition.fingerprint}", self._read_partition(spec, key, index)

    def read_sample(self) -> Iterator[Chunk]:
        keys = list(self._get_partitions("events"))
        sampled = {*keys[:: len(keys) // _SAMPLED_FILES + 1], *keys[-3:]}
        for index, key in enumerate(keys):
            if key in sampled:
                yield from islice(self._read_partition(self.specs["events"], key, index), 1)

    def has_marker(self, marker: str) -> bool:
        if "://" in marker or marker.startswith("/"):
            return file_exists(marker)
        with self._translate_errors(marker):
            return self.fs.exists(f"{self.root}/{marker}")

    def run_complete_query(self, query: str, day: date) -> bool:
        raise InputError(f"source.complete_query needs a database, but {self.name} is not one. Use source.marker_file.")

    def _read_partition(self, spec: TableSpec, key: str, index: int) -> Iterator[Chunk]:
        with self._translate_errors(self._get_origin(key)):
            yield from self._get_partitions(spec.name)[key].read(spec, index)

    def _get_partitions(self, table: str) -> dict[str, FilePartition]:
        """Listed once, so that one export sees one state of the table."""
        if table not in self._partitions:
            spec = self.specs[table]
            info = self._find_table(spec)
            with self._translate_errors(spec.source_name):
                self._partitions[table] = dict(sorted(self._list_table(info, spec).items())) if info else None
        return self._partitions[table] or {}

    def _find_table(self, spec: TableSpec) -> dict[str, Any] | None:
        table = spec.source_name.strip("/")
        parent, _, name = f"{self.root}/{table}".rpartition("/")
        with self._translate_errors(table):
            entries = {_get_base_name(info["name"]): info for info in self._list_directory(parent)}
        similar = sorted(base for base in entries if base.startswith(f"{name.lower()}."))
        matches = [
            base
            for base in similar
            if _split_name(base)[0] == name.lower() and _split_name(base)[1] in (None, *_FORMATS)
        ]
        matches = [name.lower()] * (name.lower() in entries) + matches
        if len(matches) > 1:
            raise InputError(
                f"{self.name} holds {' and '.join(matches)}. Keep one, or name it in {spec.setting}.table."
            )
        if not matches and (spec.must_exist or similar):
            raise InputError(
                f"{self.name} has no {table} table{f', only {similar[0]}' if similar else ''}. Add it as a "
                f"{_SUPPORTED} file or a directory of them, or give its name in {spec.setting}.table."
            )
        return entries[matches[0]] if matches else None

    def _list_table(self, info: dict[str, Any], spec: TableSpec) -> dict[str, FilePartition]:
        path = info["name"].rstrip("/")
        if path.endswith(".metadata.json"):
            return lakes.list_iceberg_partitions(self.fs, path, spec)
        if info["type"] == "directory":
            children = {_get_base_name(child["name"]) for child in self._list_directory(path)}
            if "_delta_log" in children:
                return lakes.list_delta_partitions(self.fs, path, spec, self._read_file)
            metadata_paths = self.fs.ls(f"{path}/metadata", detail=False) if "metadata" in children else []
            if metadata_path := lakes.find_iceberg_metadata(metadata_paths, spec):
                return lakes.list_iceberg_partitions(self.fs, metadata_path, spec)
        partitions = {}
        for file in self._walk(info):
            pairs = (part.split("=", 1) for part in file["name"].removeprefix(path).split("/")[:-1] if "=" in part)
            constants = {unquote(key): unquote(value.replace("__HIVE_DEFAULT_PARTITION__", "")) for key, value in pairs}
            version = [str(file[field]) for field in _VERSION_FIELDS if file.get(field)]
            fingerprint = compute_digest([file["size"], version]) if version else None
            partitions[file["name"]] = FilePartition(
                fingerprint, partial(self._read_file, file["name"], file["size"], constants)
            )
        return partitions

    def _walk(self, info: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Unlike fsspec's `find`, this fails on a directory that cannot be listed."""
        if info["type"] != "directory":
            yield info
            return
        children = self._list_directory(info["name"])
        if unsupported := {"_delta_log", ".hoodie"} & {_get_base_name(child["name"]) for child in children}:
            raise InputError(
                f"{self._get_origin(info['name'])} holds {min(unsupported)}, so some of its files may be obsolete. "
                "A Delta Lake table must be the table's own directory, and Hudi is not supported."
            )
        for child in children:
            base = _get_base_name(child["name"])
            is_marker = child["type"] != "directory" and not child["size"] and _split_name(base)[1] is None
            if not (is_marker or _SKIPPED_NAME.search(base)):
                yield from self._walk(child)

    def _list_directory(self, path: str) -> list[dict[str, Any]]:
        """Without an object store's marker for the directory itself, and with symbolic links resolved."""
        entries = (info for info in self.fs.ls(path, detail=True) if info["name"].rstrip("/") != path.rstrip("/"))
        return [self.fs.info(info["name"]) if info.get("islink") else info for info in entries]

    def _read_file(
        self, path: str, size: int, constants: dict[str, Any], spec: TableSpec, index: int
    ) -> Iterator[Chunk]:
        _, extension, _ = _split_name(_get_base_name(path))
        file_format, origin = spec.settings.format or _FORMATS.get(extension or ""), self._get_origin(path)
        if extension and not file_format:
            raise InputError(
                f"{origin} is not named as a {_SUPPORTED} file. Rename it, set {spec.setting}.format, "
                "or begin its name with _ to have it skipped."
            )
        with self.fs.open(path, "rb") as stored:
            # Athena and Firehose write gzip files without an extension.
            is_gzip = not extension and _peek(stored).startswith(b"\x1f\x8b")
            compression = "gzip" if is_gzip else fsspec.utils.infer_compression(path)
            stream = fsspec.compression.compr[compression](stored, mode="r")
            if not file_format:
                start = _peek(stream)
                file_format = "parquet" if start == b"PAR1" else "json" if start.startswith((b"{", b"[")) else "csv"
            encoding = self.settings.source.encoding
            file = SourceFile(stream, stored, size, origin, spec, index, constants)
            yield from _READERS[file_format](file, self.engine, "utf-8-sig" if encoding == "utf-8" else encoding)

    def _get_origin(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")

    @contextmanager
    def _translate_errors(self, origin: str) -> Iterator[None]:
        try:
            yield
        except (WatchnextError, SourceUnavailableError, duckdb.OutOfMemoryException):
            raise
        except UnicodeError:
            raise InputError(
                f"{origin} is not {self.settings.source.encoding} text. Save it as UTF-8, or set source.encoding "
                "(Excel on Windows writes cp1252 or utf-16)."
            ) from None
        except Exception as error:  # each filesystem and table format has its own exception types
            cause = redact_secrets(str(error) or type(error).__name__).strip().partition("\n")[0].rstrip(".")[:300]
            if is_transient(error):
                raise SourceUnavailableError(f"Cannot reach {self.name}: {cause}.") from None
            raise InputError(f"Cannot read {origin}: {cause}. Check that it is complete and readable.") from None


def file_exists(url: str) -> bool:
    try:
        fs, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except (ValueError, ImportError) as error:
        raise InputError(f"Cannot look for source.marker_file: {redact_secrets(str(error))}.") from None
    return fs.exists(path)


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(4)
    stream.seek(0)
    return start


def _get_base_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2].lower()


def _split_name(base_name: str) -> tuple[str, str | None, str | None]:
    match = _FILE_NAME.fullmatch(base_name)
    return (match[1], match[2], match[3]) if match else (base_name, None, None)

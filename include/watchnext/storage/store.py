"""Artifacts on a local directory or an object store. Each file is complete or absent, and none is a pickle."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from watchnext.hashing import compute_digest
from watchnext.storage.integrity import CorruptArtifactError, is_truncated, report_corruption

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from watchnext.numerics.disk_arrays import SpilledArray
    from watchnext.numerics.types import Array
    from watchnext.storage.archives import ArchiveReader

PARTIAL_SUFFIX = ".partial"
_MIN_MEMOIZED_BYTES = 1 << 24  # verifying this much takes longer than one tick of the file system's clock


class Store:
    """Keys are relative paths with forward slashes. NumPy and Arrow load late, to keep light commands quick."""

    def __init__(self, url: str | Path, **storage_options: Any) -> None:
        # Other machines write too, so a remembered listing of a folder would hide their files.
        self.fs, self.root = fsspec.core.url_to_fs(str(url), use_listings_cache=False, **storage_options)
        self._verified_versions: dict[str, tuple[int, int, int]] = {}  # by key

    def path(self, key: str) -> str:
        return f"{self.root}/{key}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def exists(self, key: str) -> bool:
        """Whether `key` is a complete file. A truncated one counts as absent, so that its stage rebuilds it."""
        try:
            with self.fs.open(self.path(key), "rb", cache_type="none") as file:
                return not is_truncated(key, file)
        except FileNotFoundError:
            return False

    def get_version(self, key: str) -> str:
        """Changes whenever the file is written again."""
        return self.fs.ukey(self.path(key))

    def find(self, prefix: str) -> list[str]:
        """Every key below `prefix`, sorted, including what a killed writer left behind."""
        return sorted(path[len(self.root) + 1 :] for path in self._list_files(prefix))

    def delete(self, key: str) -> None:
        """Removes a file or a directory, if it exists, and verifies that: s3fs ignores per-key errors."""
        path = self.path(key)
        if not self.fs.exists(path):
            return
        before = self._list_files(key)
        with suppress(FileNotFoundError):  # a concurrent deletion
            self.fs.rm(path, recursive=True)
        # A file with other metadata was written after the deletion.
        remaining = [name for name, info in self._list_files(key).items() if before.get(name) == info]
        if remaining:
            raise PermissionError(
                f"{len(remaining)} file(s) still exist after deletion, such as {remaining[0]}. "
                "Grant the permission to delete (s3:DeleteObject on S3), and remove any object lock"
            )

    def write(self, key: str, fill: Callable[[IO[bytes]], object]) -> None:
        """Atomic, and durable once it returns."""
        final = self.path(key)
        partial = f"{final}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        if self.is_local:
            Path(final).parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.fs.open(partial, "wb") as file:
                fill(file)
            if self.is_local:
                _sync_path(partial)
                os.replace(partial, final)  # noqa: PTH105
                _sync_path(Path(final).parent)
            else:
                self.fs.mv(partial, final)
        except BaseException:
            if self.fs.exists(partial):
                self.fs.rm_file(partial)
            raise

    def write_bytes(self, key: str, data: bytes) -> None:
        self.write(key, lambda file: file.write(data))

    def read_bytes(self, key: str, checksum: str | None = None) -> bytes:
        """`checksum` is the `digest` of the bytes that were written, for formats that record none themselves."""
        data = self.fs.cat_file(self.path(key))
        if is_truncated(key, BytesIO(data)):
            raise CorruptArtifactError(self.path(key), f"truncated at {len(data)} bytes")
        if checksum is not None and compute_digest(data) != checksum:
            raise CorruptArtifactError(self.path(key), "checksum mismatch")
        return data

    def write_json(self, key: str, value: Any) -> None:
        self.write_bytes(key, json.dumps(value, indent=1, allow_nan=False).encode())

    def read_json(self, key: str) -> Any:
        return json.loads(self.read_bytes(key))

    def write_arrays(self, key: str, arrays: Mapping[str, Array | SpilledArray]) -> None:
        from watchnext.storage.archives import write_archive

        self.write(key, lambda file: write_archive(file, arrays))

    def read_arrays(self, key: str) -> dict[str, Array]:
        """Verifies each array's CRC-32, and memory-maps the large ones. A large file is verified once per version."""
        from watchnext.storage.archives import locate_arrays, verify_checksums

        with self._open_local(key) as file, report_corruption(self.path(key)):
            status = os.fstat(file.fileno())
            version = status.st_ino, status.st_size, status.st_ctime_ns
            if self._verified_versions.get(key) != version:
                verify_checksums(file)
            if self.is_local and status.st_size >= _MIN_MEMOIZED_BYTES:
                self._verified_versions[key] = version
            return {name: location.map_array(file) for name, location in locate_arrays(file).items()}

    @contextmanager
    def open_arrays(self, key: str) -> Iterator[ArchiveReader]:
        """For reading part of an archive, which verifies its size and not its checksums."""
        from watchnext.storage.archives import ArchiveReader

        with self.fs.open(self.path(key), "rb", cache_type="none") as file, report_corruption(self.path(key)):
            yield ArchiveReader(file, self.is_local)

    def write_table(self, key: str, table: pa.Table, **options: Any) -> None:
        import pyarrow.parquet as pq

        self.write(key, lambda file: pq.write_table(table, file, write_page_checksum=True, **options))

    def read_table(self, key: str, columns: list[str] | None = None) -> pa.Table:
        with self.open_parquet(key) as parquet:
            return parquet.read(columns)

    @contextmanager
    def open_parquet(self, key: str) -> Iterator[pq.ParquetFile]:
        """Verifies the checksum of each page that has one."""
        import pyarrow.parquet as pq

        with self._open_native(key) as file, report_corruption(self.path(key)):
            yield pq.ParquetFile(file, page_checksum_verification=True)

    def _list_files(self, prefix: str) -> dict[str, dict[str, Any]]:
        """Metadata by path. Some object stores also list empty directories."""
        entries = self.fs.find(self.path(prefix), detail=True)
        return {path: info for path, info in entries.items() if info["type"] != "directory" and not path.endswith("/")}

    @contextmanager
    def _open_local(self, key: str) -> Iterator[IO[bytes]]:
        """A remote file is copied to an unnamed file in TMPDIR."""
        if self.is_local:
            with Path(self.path(key)).open("rb") as file:
                yield file
        else:
            with tempfile.TemporaryFile() as copy:
                with self.fs.open(self.path(key), "rb") as remote:
                    shutil.copyfileobj(remote, copy)
                copy.flush()
                yield copy

    def _open_native(self, key: str) -> pa.NativeFile:
        """Arrow's threads must hold no Python object: releasing one while the interpreter exits causes SIGABRT."""
        import pyarrow as pa

        if self.is_local:
            return pa.OSFile(self.path(key))
        copy = pa.BufferOutputStream()
        copy.write(self.fs.cat_file(self.path(key)))
        return pa.BufferReader(copy.getvalue())


def _sync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

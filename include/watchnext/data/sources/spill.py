"""Temporary directories for an export's rows. They hold user ids, so one that a killed process left is removed."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import pyarrow as pa
from filelock import FileLock

from watchnext.errors import InputError

_PREFIX = "watchnext-export-"
_LOCK_NAME = "in-use.lock"
_READY_NAME = "ready"  # written once the lock is held, so that a directory that is being created is left alone


@contextmanager
def create_spill_directory(parent: str | None) -> Iterator[Path]:
    root = Path(parent or gettempdir())
    root.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_directories(root)
    with TemporaryDirectory(prefix=_PREFIX, dir=root) as name, FileLock(Path(name, _LOCK_NAME)):
        Path(name, _READY_NAME).touch()
        try:
            yield Path(name)
        finally:
            Path(name, _READY_NAME).unlink()


def write_spill_file(directory: Path, table: pa.Table) -> Path:
    path, options = directory / f"{uuid.uuid4().hex}.arrows", pa.ipc.IpcWriteOptions(compression="lz4")
    try:
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, table.schema, options=options) as writer:
            writer.write_table(table)
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error}. Set source.spill_directory to a larger disk."
        ) from None
    return path


def read_spill_file(path: Path) -> pa.Table:
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()


def _remove_abandoned_directories(root: Path) -> None:
    for directory in root.glob(f"{_PREFIX}*"):
        # A held lock, another account's directory and one that has just been removed all raise OSError.
        with suppress(OSError):
            if (directory / _READY_NAME).exists():
                with FileLock(directory / _LOCK_NAME, timeout=0):
                    if (directory / _READY_NAME).exists():
                        shutil.rmtree(directory)

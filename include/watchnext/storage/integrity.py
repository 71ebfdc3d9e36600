"""Detects corrupt artifacts by what their formats record, so files stay readable by any Parquet, ZIP or JSON tool."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

_PARQUET_MAGIC = b"PAR1"
_ZIP_END_MAGIC, _ZIP_END_RECORD_BYTES = b"PK\x05\x06", 22  # the store writes no archive comment


class CorruptArtifactError(OSError):
    """A stored file is empty, truncated or fails its checksum."""

    def __init__(self, path: str, cause: object) -> None:
        detail = " ".join(str(cause).split()).rstrip(".")
        super().__init__(f"{path} is corrupt ({detail}). Delete it and run its day again to rebuild it")

    def __reduce__(self) -> tuple[type[OSError], tuple[object, ...]]:
        return OSError, self.args


@contextmanager
def report_corruption(path: str) -> Iterator[None]:
    """Translates the errors of the JSON, ZIP, NumPy and Parquet decoders."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise CorruptArtifactError(path, error) from None
    except OSError as error:
        # Arrow reports a checksum or Thrift failure as a plain OSError. One from the system has an errno.
        if type(error) is not OSError or error.errno is not None:
            raise
        raise CorruptArtifactError(path, error) from None


def is_truncated(key: str, file: IO[bytes]) -> bool:
    """Parquet, ZIP and JSON all end with a terminator. Only JSON is read in full."""
    size = file.seek(0, 2)
    if key.endswith(".parquet"):
        file.seek(max(size - len(_PARQUET_MAGIC), 0))
        return size <= 2 * len(_PARQUET_MAGIC) or file.read() != _PARQUET_MAGIC
    if key.endswith(".npz"):
        file.seek(max(size - _ZIP_END_RECORD_BYTES, 0))
        return not file.read().startswith(_ZIP_END_MAGIC)
    if key.endswith(".json"):
        file.seek(0)
        try:
            json.loads(file.read())
        except ValueError:
            return True
    return size == 0

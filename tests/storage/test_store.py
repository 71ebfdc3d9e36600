import io
import mmap
import os
import uuid
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from watchnext.storage import archives
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.store import Store


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_write_that_fails_leaves_only_old_file(protocol, tmp_path):
    store = Store(f"{protocol}://{tmp_path}")
    store.write_bytes("directory/file", b"old")

    def fail(file):
        file.write(b"half")
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        store.write("directory/file", fail)
    assert store.find("directory") == ["directory/file"]
    assert store.read_bytes("directory/file") == b"old"


VALUES = np.random.default_rng(0).integers(2**60, size=2000)
FORMATS = {
    "parquet": (lambda store, key: store.write_table(key, pa.table({"x": VALUES})), Store.read_table),
    "npz": (lambda store, key: store.write_arrays(key, {"x": VALUES}), Store.read_arrays),
    "json": (lambda store, key: store.write_json(key, {"x": VALUES.tolist()}), Store.read_json),
}


@pytest.fixture(params=["file", "s3"])
def store(request, tmp_path, monkeypatch):
    if request.param == "s3":
        monkeypatch.setitem(fsspec.config.conf, "s3", request.getfixturevalue("s3_options"))
        return Store(f"s3://recs/{uuid.uuid4().hex}")
    return Store(f"{request.param}://{tmp_path}")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("kept_share", [0, 0.001, 0.5, 0.9999])
def test_truncated_file_counts_as_absent_and_read_names_it(store, suffix, kept_share):
    (write, read), key = FORMATS[suffix], f"file.{suffix}"
    write(store, key)
    assert store.exists(key)
    data = store.read_bytes(key)
    store.write_bytes(key, data[: int(len(data) * kept_share)])
    assert not store.exists(key)
    with pytest.raises(CorruptArtifactError, match=f"{key} is corrupt"):
        read(store, key)


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_read_with_flipped_bit_names_file(store, suffix):
    (write, read), key = FORMATS[suffix], f"file.{suffix}"
    write(store, key)
    data = bytearray(store.read_bytes(key))
    data[len(data) // 3] ^= 1
    store.write_bytes(key, bytes(data))
    with pytest.raises(CorruptArtifactError, match=f"{key} is corrupt"):
        read(store, key)


def test_read_arrays_verifies_a_large_file_again_only_after_it_changes(tmp_path):
    store = Store(tmp_path)
    store.write_arrays("file.npz", {"values": np.ones(1 << 24, np.uint8)})
    with mock.patch.object(archives, "verify_checksums", wraps=archives.verify_checksums) as verify_checksums:
        assert all(store.read_arrays("file.npz")["values"].all() for _ in range(3))
    assert verify_checksums.call_count == 1
    with (tmp_path / "file.npz").open("r+b") as file:
        os.pwrite(file.fileno(), b"\0", 1 << 23)
    with pytest.raises(CorruptArtifactError, match="CRC-32"):
        store.read_arrays("file.npz")


def test_write_syncs_content_before_rename_and_directory_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), (tmp_path / "file").exists())))
    Store(tmp_path).write_bytes("file", b"data")
    (content, renamed_before), (directory, renamed_after) = synced
    assert (content.st_size, renamed_before) == (4, False)
    assert (directory.st_ino, renamed_after) == (tmp_path.stat().st_ino, True)


@pytest.mark.parametrize("key", ["directory", "directory/file"])
def test_delete_ignored_by_filesystem_raises(store, key, monkeypatch):
    store.write_bytes("directory/file", b"data")
    with monkeypatch.context() as patch:
        patch.setattr(store.fs, "rm", lambda *arguments, **options: None)
        with pytest.raises(PermissionError, match="directory/file"):
            store.delete(key)
    store.delete(key)
    assert store.find("") == []


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_delete_with_per_key_errors_from_s3_raises(store, monkeypatch):
    store.write_bytes("directory/file", b"data")
    call_s3 = store.fs._call_s3

    async def deny_deletion(method, *arguments, **options):
        if method != "delete_objects":
            return await call_s3(method, *arguments, **options)
        return {"Errors": [{"Code": "AccessDenied", "Message": "", **key} for key in options["Delete"]["Objects"]]}

    monkeypatch.setattr(store.fs, "_call_s3", deny_deletion)
    with pytest.raises(PermissionError, match="s3:DeleteObject"):
        store.delete("directory")


def test_read_table_gives_arrow_no_python_file(store, monkeypatch):
    """An Arrow thread that releases one during interpreter shutdown aborts the process."""
    store.write_table("file.parquet", pa.table({"x": VALUES}))
    sources, open_parquet = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda file, **options: sources.append(file) or open_parquet(file))
    assert store.read_table("file.parquet")["x"].to_pylist() == VALUES.tolist()
    assert [type(source) in (pa.OSFile, pa.BufferReader) for source in sources] == [True]


def test_read_arrays_maps_large_arrays_and_stays_compatible_with_numpy(store):
    large = np.arange(300_000.0).reshape(-1, 3)
    arrays = {"é": large, "fortran": large.T, "scalar": np.array(3), "empty": np.empty((0, 2)), "text": np.array(["a"])}
    store.write_arrays("new.npz", arrays)
    store.write("unaligned.npz", lambda file: np.savez(file, **arrays))
    mapped = store.read_arrays("new.npz")
    for actual in (mapped, store.read_arrays("unaligned.npz"), dict(np.load(io.BytesIO(store.read_bytes("new.npz"))))):
        np.testing.assert_equal(actual, arrays)
    assert isinstance(mapped["é"].base, mmap.mmap) and mapped["é"].ctypes.data % 64 == 0
    mapped["é"][0] = -1
    np.testing.assert_equal(store.read_arrays("new.npz"), arrays)


def test_read_arrays_with_pickled_objects_raises(store):
    store.write("file.npz", lambda file: np.savez(file, x=np.array([{}], object)))
    with pytest.raises(CorruptArtifactError, match="pickled"):
        store.read_arrays("file.npz")

"""Uncompressed .npz archives whose arrays are aligned, so that they can be memory-mapped or read by row range."""

import struct
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from watchnext.numerics.disk_arrays import BLOCK_BYTES, ArrayLocation, SpilledArray

_ALIGNMENT = 64
_DOWNLOAD_BYTES = 1 << 25
# Layouts from sections 4.3.7 and 4.5 of the ZIP specification, APPNOTE.TXT.
_LOCAL_HEADER = struct.Struct("<26xHH")
_EXTRA_HEADER = struct.Struct("<HH")
_PADDING_FIELD_ID = 0xD935
_ZIP64_FIELD_BYTES = 20


class ArchiveReader:
    """Maps arrays of a local file. Of a remote file it downloads only the requested bytes, to temporary files."""

    def __init__(self, file: IO[bytes], is_local: bool) -> None:
        self._file, self._is_local, self.locations = file, is_local, locate_arrays(file)

    def read_array(self, name: str, rows: range | None = None) -> NDArray[Any]:
        location = self.locations[name]
        if rows is not None:
            location = location.slice_rows(rows.start, rows.stop)
        if self._is_local:
            return location.map_array(self._file)
        with tempfile.TemporaryFile() as copy:
            self._file.seek(location.offset)
            for start in range(0, location.byte_count, _DOWNLOAD_BYTES):
                copy.write(self._file.read(min(_DOWNLOAD_BYTES, location.byte_count - start)))
            copy.flush()
            return replace(location, offset=0).map_array(copy)


def write_archive(file: IO[bytes], arrays: Mapping[str, NDArray[Any] | SpilledArray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            header_size = _LOCAL_HEADER.size + len(member.filename.encode()) + _EXTRA_HEADER.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + header_size) % _ALIGNMENT
            member.extra = _EXTRA_HEADER.pack(_PADDING_FIELD_ID, padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as output:
                if isinstance(array, SpilledArray):
                    header = {"descr": npy.dtype_to_descr(array.dtype), "fortran_order": False, "shape": (len(array),)}
                    npy.write_array_header_1_0(output, header)
                    output.writelines(array.iterate_blocks())
                else:
                    npy.write_array(output, np.asarray(array), allow_pickle=False)


def locate_arrays(file: IO[bytes]) -> dict[str, ArrayLocation]:
    """Reads only headers, which verifies the archive's size and not its checksums."""
    locations = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            _seek_content(file, member)
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
            if dtype.hasobject:
                raise ValueError(f"{member.filename} holds pickled objects")
            locations[member.filename.removesuffix(".npy")] = ArrayLocation(dtype, shape, file.tell(), fortran_order)
    return locations


def verify_checksums(file: IO[bytes]) -> None:
    """Reads through a small buffer, so that it adds nothing to resident memory."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            _seek_content(file, member)
            checksum = 0
            for start in range(0, member.file_size, BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(BLOCK_BYTES, member.file_size - start)), checksum)
            if checksum != member.CRC:
                raise ValueError(f"CRC-32 mismatch in {member.filename}")


def _seek_content(file: IO[bytes], member: zipfile.ZipInfo) -> None:
    file.seek(member.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)

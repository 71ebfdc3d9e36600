"""Arrow columns as NumPy sees them: hashes, sorted codes and distinct rows, with no Python object per row."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.hashing import compute_digest
from watchnext.numerics.mixing import mix
from watchnext.numerics.types import Array

TEXT = pa.large_string()
EMBEDDING = pa.large_list(pa.float32())
TIME = pa.timestamp("us", "UTC")

_BYTE_MASKS = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)  # by the number of bytes kept


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """Nulls become NaN."""
    return column.to_numpy(zero_copy_only=False)


def to_mask(column: pa.Array | pa.ChunkedArray) -> Array:
    """Nulls become False."""
    return to_numpy(column.fill_null(False))


def to_microseconds(times: pa.Array | pa.ChunkedArray) -> Array:
    return to_numpy(times.cast(pa.int64()))


def release_memory() -> None:
    """Arrow keeps what it has freed for itself, and NumPy, which does the later work, cannot use it."""
    pa.default_memory_pool().release_unused()


def hash_ids(ids: pa.Array) -> Array:
    """A well-mixed uint64 of each id's bytes, taken eight at a time."""
    offsets, data = _get_text_buffers(ids)
    words, position, left = _view_words(data), offsets[:-1], np.diff(offsets)
    hashes, rows = _mix(left.astype(np.uint64)), np.arange(len(ids))
    while len(rows):
        hashes[rows] = _mix(hashes[rows] ^ (words[position] & _BYTE_MASKS[np.minimum(left, 8)]))
        longer = left > 8
        rows, position, left = rows[longer], position[longer] + 8, left[longer] - 8
    return hashes


def compute_sorted_codes(*columns: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, list[Array]]:
    """The sorted distinct values of some text columns, and each column as int32 positions in them; -1 is missing."""
    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    if not chunks:
        return pa.array([], TEXT), [np.empty(0, np.int32) for _ in columns]
    texts = pa.chunked_array(chunks, TEXT)
    values, codes = _encode_short_texts(texts) or _encode_texts(texts)
    return values, np.split(codes, np.cumsum([len(column) for column in columns])[:-1])


def _encode_texts(texts: pa.ChunkedArray) -> tuple[pa.Array, Array]:
    encoded = texts.dictionary_encode()
    values = encoded.chunks[-1].dictionary
    order = to_numpy(pc.sort_indices(values))
    position = np.full(len(values) + 1, -1, np.int32)
    position[order] = np.arange(len(values), dtype=np.int32)
    codes = np.concatenate([position[to_numpy(chunk.indices.fill_null(-1))] for chunk in encoded.chunks])
    return values.take(order), codes


def _encode_short_texts(texts: pa.ChunkedArray) -> tuple[pa.Array, Array] | None:
    """Texts of up to eight bytes sort as big-endian integers, several times faster. None for any other column."""
    if texts.null_count or pc.max(pc.binary_length(texts)).as_py() > 8:
        return None
    offsets, data = _get_text_buffers(column := combine_chunks(texts))
    if not data.all():  # a NUL byte would equal the padding
        return None
    keys = (_view_words(data)[offsets[:-1]] & _BYTE_MASKS[np.diff(offsets)]).byteswap()
    order, codes = np.argsort(keys), np.empty(len(keys), np.int32)
    is_first = np.append(True, np.diff(keys[order]) != 0)
    codes[order] = np.cumsum(is_first, dtype=np.int32) - 1
    return column.take(order[is_first]), codes


def hash_content(table: pa.Table) -> str:
    """Hashes names, types and values, since the bytes of a Parquet file change with the library's version."""
    content = hashlib.sha256(str(len(table)).encode())
    for field, chunks in zip(table.schema, table.columns, strict=True):
        column = combine_chunks(chunks)
        content.update(f"{field.name}\0{field.type}\0{column.null_count}\0".encode())
        if column.null_count:
            content.update(np.packbits(to_mask(column.is_null())).data)
            column = column.drop_null()
        if field.type == EMBEDDING:
            content.update(to_numpy(pc.list_value_length(column)).data)
            column = column.flatten()
        for values in _get_text_buffers(column) if field.type == TEXT else [to_numpy(column)]:
            content.update(values.view(np.uint8).data)
    return compute_digest(content.digest())


def _get_text_buffers(texts: pa.Array) -> tuple[Array, Array]:
    """Offsets from zero, and the bytes that they point into."""
    if not len(texts):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    texts = texts.cast(TEXT)
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def _view_words(data: Array) -> Array:
    """For each index of `data`, the eight bytes from there as a little-endian integer, padded with zeros."""
    return np.ndarray(len(data) + 1, "<u8", np.concatenate([data, np.zeros(8, np.uint8)]).data, strides=(1,))


def _mix(values: Array) -> Array:
    """The SplitMix64 step."""
    return mix(values + np.uint64(0x9E3779B97F4A7C15))

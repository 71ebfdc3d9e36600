"""The Parquet files that snapshots are made of."""

import pyarrow as pa

from watchnext.data.arrays import hash_content
from watchnext.data.snapshots.manifest import TableFile
from watchnext.storage.prefixes import DATA_PREFIX
from watchnext.storage.store import Store

_ENCODINGS = {"ts": "DELTA_BINARY_PACKED", **dict.fromkeys(("user_id", "video_id"), "DELTA_LENGTH_BYTE_ARRAY")}


def store_table(store: Store, directory: str, table: pa.Table) -> TableFile:
    """Named by content, so it is written once however many snapshots hold it."""
    key = f"{DATA_PREFIX}/{directory}/{hash_content(table)}.parquet"
    if not store.exists(key):
        write_data(store, key, table)
    return TableFile(key=key, rows=len(table))


def write_data(store: Store, key: str, table: pa.Table) -> None:
    # Dictionaries of so many distinct values make a file several times slower to read.
    encodings = {name: encoding for name, encoding in _ENCODINGS.items() if name in table.column_names}
    repetitive = [name for name in table.column_names if name not in encodings]
    store.write_table(
        key, table, compression="zstd", use_dictionary=repetitive, column_encoding=encodings, write_statistics=False
    )

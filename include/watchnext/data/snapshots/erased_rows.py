"""Finds and removes the rows of erased users, who are known only by a keyed hash of their id."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TEXT
from watchnext.erased_users import ErasedUsers

_BATCH_SIZE = 1 << 16


def find_erased_ids(tables: Iterable[pa.Table], erased_users: ErasedUsers) -> pa.Array:
    """The `user_id` values in `tables` that belong to `erased_users`. Each distinct id is hashed once."""
    matches: list[str] = []
    if erased_users:
        chunks = [chunk for table in tables for chunk in table["user_id"].cast(TEXT).chunks]
        user_ids = pc.unique(pa.chunked_array(chunks, TEXT))
        for start in range(0, len(user_ids), _BATCH_SIZE):
            batch = user_ids[start : start + _BATCH_SIZE].to_numpy(zero_copy_only=False)
            matches += [user_id for user_id in batch if user_id in erased_users]
    return pa.array(matches, TEXT)


def drop_user_rows(table: pa.Table, user_ids: pa.Array) -> pa.Table:
    return table.filter(pc.invert(pc.is_in(table["user_id"], user_ids))) if len(user_ids) else table

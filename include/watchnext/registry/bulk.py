"""Moves sets of lists between Arrow and the database, a batch at a time.

A list is stored as `codes`: little-endian uint32 indices into its set's video ids, best first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from watchnext.erased_users import ErasedUsers
from watchnext.records import ModelCard, TrainingSpec
from watchnext.registry import list_sets, partitions, tables
from watchnext.registry.copying import insert_batch
from watchnext.registry.database import Registry, Transaction
from watchnext.registry.lists import get_erased_users, list_hidden_videos, split_id_batches
from watchnext.registry.rows import insert_slots
from watchnext.registry.tables import MAIN_ARM, get_current_time, list_shards, list_videos, lists, pending_sets

CODE_TYPE = np.dtype("<u4")
_VIDEOS_PER_BATCH = 100_000

# Returns one shard's batches of `user_id`, `codes` and, with rows, `row_codes`. Not called for a loaded shard.
ShardReader = Callable[[], Iterable[pa.RecordBatch]]


def load_shard(registry: Registry, set_id: int, shard: int, read_shard: ShardReader) -> None:
    """Idempotent. Shards of one pending set may load concurrently."""
    with registry.write() as db:
        # If another process is loading this shard, this waits for it and then inserts nothing.
        claim = db.upsert_into(list_shards).values(set_id=set_id, shard=shard, row_count=0).on_conflict_do_nothing()
        if db.connection.scalar(claim.returning(list_shards.c.shard)) is None:
            return
        erased_users, user_ids = get_erased_users(db), []
        for batch in read_shard():
            kept = batch.filter(~_get_erased_mask(batch["user_id"], erased_users)) if erased_users else batch
            insert_batch(db, partitions.get_table_name(db, set_id), set_id, kept)
            user_ids.append(kept["user_id"])
        row_count = sum(map(len, user_ids))

        # The lock comes last, so that a rollback or a takedown never waits for a load.
        db.lock()
        list_sets.renew_pending_set(db, set_id)
        if newly_erased := get_erased_users(db) - erased_users:
            row_count -= _delete_users(db, set_id, user_ids, newly_erased)
        db.connection.execute(list_shards.update().filter_by(set_id=set_id, shard=shard).values(row_count=row_count))


def load_list_set(
    registry: Registry,
    spec: TrainingSpec,
    card: ModelCard,
    video_ids: Sequence[str] | pa.Array,
    *shard_readers: ShardReader,
    arm: str = MAIN_ARM,
    read_similar: ShardReader = tuple,
) -> int:
    """Loads the shards that are missing, and completes the set. Returns its id; it is not live yet.

    `read_similar` returns batches of `video_id` and `codes`. Rows and similar videos are served from the main arm only.
    """
    with registry.read() as db:
        if (set_id := list_sets.find(db, spec, card, arm)) is not None:
            return set_id
    set_id = list_sets.open_pending_set(registry, spec, card, arm, len(shard_readers))
    for shard, read_shard in enumerate(shard_readers):
        load_shard(registry, set_id, shard, read_shard)
    while True:
        with registry.write() as db:
            row_count = sa.select(sa.func.sum(list_shards.c.row_count)).filter_by(set_id=set_id).scalar_subquery()
            values = {"id": set_id, "feed": db.feed, "day": spec.day, "loaded_at": get_current_time()}
            values |= {"daily_rules": spec.model_settings.daily_rules}
            values |= {"users": sa.func.coalesce(row_count, 1) - 1}  # excludes the fallback list
            claim = db.upsert_into(tables.list_sets).values(values | list_sets.build_origin_columns(spec, card, arm))
            # If another process is completing the same set, this waits for it and then inserts nothing.
            if db.connection.scalar(claim.on_conflict_do_nothing().returning(tables.list_sets.c.id)) is not None:
                _insert_videos(db, set_id, pa.array(video_ids, pa.large_string()))
                if arm == MAIN_ARM:
                    insert_slots(db, set_id, spec.model_settings.rows)
                    for batch in read_similar():
                        insert_batch(db, tables.similar_lists.name, set_id, batch)
                partitions.analyze_partition(db, set_id)
                db.lock()
                list_sets.renew_pending_set(db, set_id)
                db.delete(pending_sets, pending_sets.c.set_id == set_id)
                return set_id
            if (existing_id := list_sets.find(db, spec, card, arm)) is not None:
                return existing_id


def read_video_ids(db: Transaction, set_id: int) -> pa.Array:
    """In order of code."""
    query = sa.select(list_videos.c.code, list_videos.c.video_id).where(list_videos.c.set_id == set_id)
    codes, video_ids = bytearray(), [pa.array([], pa.string())]
    for rows in db.connection.execute(query.execution_options(yield_per=_VIDEOS_PER_BATCH)).partitions():
        batch_codes, batch_ids = zip(*rows, strict=True)
        codes += b"".join(batch_codes)
        video_ids.append(pa.array(batch_ids, pa.string()))
    return pa.concat_arrays(video_ids).take(np.argsort(np.frombuffer(codes, CODE_TYPE)))


def iterate_lists(
    db: Transaction, set_id: int, *among: sa.ColumnElement[bool], slot: slice | None = None
) -> Iterator[pa.RecordBatch]:
    """Batches of `user_id` and `videos`, a list of dictionary-encoded ids without hidden videos. It may be empty.

    With `slot`, the videos of that named row.
    """
    video_ids = read_video_ids(db, set_id)
    is_hidden = pc.is_in(video_ids, pa.array(list_hidden_videos(db), pa.string())).to_numpy(zero_copy_only=False)
    is_hidden = np.append(is_hidden, True)  # for a row's padding
    column: sa.ColumnElement = lists.c.codes
    if slot:
        first = slot.start + CODE_TYPE.itemsize  # after the seed
        column = sa.func.substr(lists.c.row_codes, first + 1, slot.stop - first, type_=sa.LargeBinary)
    for rows in list_sets.iterate_rows(db, set_id, *among, columns=[column]):
        user_ids, packed = zip(*rows, strict=True)
        codes = np.frombuffer(b"".join(packed), CODE_TYPE)
        offsets = np.cumsum([0, *map(len, packed)]) // CODE_TYPE.itemsize
        hidden_indices = np.flatnonzero(is_hidden.take(codes, mode="clip"))
        offsets -= np.searchsorted(hidden_indices, offsets)
        videos = pa.DictionaryArray.from_arrays(np.delete(codes, hidden_indices), video_ids, safe=False)
        yield pa.record_batch(
            {"user_id": pa.array(user_ids, pa.string()), "videos": pa.ListArray.from_arrays(offsets, videos)}
        )


def _insert_videos(db: Transaction, set_id: int, video_ids: pa.Array) -> None:
    # In the codes' byte order, so that each row is appended to the primary key's index.
    indices = np.sort(np.arange(len(video_ids), dtype=CODE_TYPE).byteswap()).byteswap()
    codes = pa.Array.from_buffers(pa.binary(CODE_TYPE.itemsize), len(indices), [None, pa.py_buffer(indices)])
    for batch in pa.table({"code": codes, "video_id": video_ids.take(indices)}).to_batches(_VIDEOS_PER_BATCH):
        insert_batch(db, list_videos.name, set_id, batch)


def _get_erased_mask(user_ids: pa.Array, erased_users: ErasedUsers) -> np.ndarray:
    return np.array([user_id in erased_users for user_id in user_ids.to_pylist()], bool)


def _delete_users(db: Transaction, set_id: int, loaded_ids: list[pa.Array], erased_users: ErasedUsers) -> int:
    matches = (column.filter(_get_erased_mask(column, erased_users)) for column in loaded_ids)
    user_ids = [user_id for column in matches for user_id in column.to_pylist()]
    for batch in split_id_batches(user_ids):
        db.connection.execute(lists.delete().where(lists.c.set_id == set_id, lists.c.user_id.in_(batch)))
    return len(user_ids)

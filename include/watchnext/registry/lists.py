"""Reading lists, and taking videos and users out of them."""

import secrets
from collections.abc import Iterator, Sequence, Set
from datetime import date
from typing import Any

import sqlalchemy as sa

from watchnext.erased_users import NO_ERASED_USERS, ErasedUsers
from watchnext.errors import InputError
from watchnext.registry import audit, live
from watchnext.registry.database import Transaction
from watchnext.registry.locks import lock_list_rows
from watchnext.registry.partitions import get_pending_tables
from watchnext.registry.tables import (
    FALLBACK_USER,
    SCHEMA,
    assignments,
    blocks,
    erasure_keys,
    forgotten,
    list_sets,
    list_videos,
    lists,
)

_IDS_PER_STATEMENT = 5_000

recommendations = sa.Table(
    "recommendations",
    sa.MetaData(schema=SCHEMA),
    sa.Column("feed", sa.Text),
    sa.Column("user_id", sa.Text),
    sa.Column("day", sa.Date),
    sa.Column("model_version", sa.Integer),
    sa.Column("experiment", sa.Text),
    sa.Column("arm", sa.Text),
    sa.Column("videos", sa.ARRAY(sa.Text).with_variant(sa.JSON, "sqlite")),
)


def recommend(db: Transaction, user_id: str) -> dict[str, Any]:
    """A user's list or the fallback, by the query that docs/serving.md gives to applications."""
    live.require_live_state(db)
    query = db.select(recommendations).where(recommendations.c.user_id.in_([user_id, FALLBACK_USER]))
    (row,) = db.all(query.order_by(recommendations.c.user_id.desc()).limit(1))
    return row._asdict() | {"user_id": user_id, "fallback": row.user_id == FALLBACK_USER}


def list_blocked_videos(db: Transaction) -> list[str]:
    return db.column(db.select(blocks, blocks.c.video_id).where(blocks.c.by_hand).order_by(blocks.c.video_id))


def list_hidden_videos(db: Transaction, **conditions: bool) -> list[str]:
    """Videos blocked by an operator or removed from the catalogue. `conditions` filters on columns of `blocks`."""
    return db.column(db.select(blocks, blocks.c.video_id).filter_by(**conditions))


def hide_removed_videos(db: Transaction, removed_ids: Set[str], replace: bool) -> None:
    """Hide `removed_ids` in every stored set; with `replace`, unhide all other removals. Needs the feed's lock."""
    hidden_ids = set(list_hidden_videos(db, removed=True))
    _set_block_flag(db, sorted(removed_ids - hidden_ids), "removed")
    if replace:
        for batch in split_id_batches(sorted(hidden_ids - removed_ids)):
            db.update(blocks, blocks.c.video_id.in_(batch), removed=False)
        _delete_inactive_blocks(db)


def _set_block_flag(db: Transaction, video_ids: Sequence[str], cause: str) -> None:
    for batch in split_id_batches(video_ids):
        db.insert_missing(blocks, [{"video_id": one, "by_hand": False, "removed": False} for one in batch])
        db.update(blocks, blocks.c.video_id.in_(batch), **{cause: True})


def _delete_inactive_blocks(db: Transaction) -> None:
    db.delete(blocks, ~blocks.c.by_hand, ~blocks.c.removed)


def get_stored_video_ids(db: Transaction, last_day: date = date.max) -> set[str]:
    """The videos that a stored set of `last_day` or earlier can list."""
    set_ids = db.select(list_sets, list_sets.c.id).where(list_sets.c.day <= last_day)
    return set(db.column(sa.select(list_videos.c.video_id).where(list_videos.c.set_id.in_(set_ids)).distinct()))


def block(db: Transaction, video_ids: Sequence[str], audit_context: audit.AuditContext) -> None:
    _require_ids(video_ids, "video")
    _set_block_flag(db, video_ids, "by_hand")
    for video_id in video_ids:
        audit.record(db, "block", video_id, audit_context)


def unblock(db: Transaction, video_ids: Sequence[str], audit_context: audit.AuditContext) -> None:
    _require_ids(video_ids, "video")
    for video_id in dict.fromkeys(video_ids):
        if not db.update(blocks, blocks.c.video_id == video_id, blocks.c.by_hand, by_hand=False):
            raise InputError(f"Video {video_id} is not blocked, so nothing was changed. See `watchnext status`.")
        audit.record(db, "unblock", video_id, audit_context)
    _delete_inactive_blocks(db)


def get_erased_users(db: Transaction) -> ErasedUsers:
    # Hashes first: the key is committed with the first of them, and never changes.
    hashes = frozenset(db.column(db.select(forgotten, forgotten.c.digest)))
    return ErasedUsers(_get_erasure_key(db), hashes) if hashes else NO_ERASED_USERS


def _get_erasure_key(db: Transaction) -> bytes:
    return bytes(db.column(db.select(erasure_keys, erasure_keys.c.key))[0])


def count_erased_users(db: Transaction) -> int:
    return db.column(db.select(forgotten, sa.func.count()))[0]


def forget(db: Transaction, user_ids: Sequence[str], audit_context: audit.AuditContext) -> set[str]:
    """Record the erasure, and delete the users from every stored set and experiment. Returns the ids that had a row.

    Acquires the feed's lock itself, after the lock on list rows.
    """
    _require_ids(user_ids, "user")
    lock_list_rows(db)
    db.lock()
    db.insert_missing(erasure_keys, [{"key": secrets.token_bytes(32)}])
    hasher = ErasedUsers(_get_erasure_key(db))
    db.insert_missing(forgotten, [{"digest": hasher.hash_id(user_id)} for user_id in user_ids])
    set_ids, matched_ids = db.column(db.select(list_sets, list_sets.c.id)), set()
    scopes = [(table, table.c.set_id == set_id) for table, set_id in get_pending_tables(db)]
    scopes += [(lists, lists.c.set_id.in_(set_ids)), (assignments, assignments.c.feed == db.feed)]
    for batch in split_id_batches(user_ids):
        for table, scope in scopes:
            matched_ids.update(
                db.column(table.delete().where(scope, table.c.user_id.in_(batch)).returning(table.c.user_id))
            )
    audit.record(db, "forget", f"{len({user_id.strip() for user_id in user_ids})} user(s)", audit_context)
    return matched_ids


def split_id_batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(ids), _IDS_PER_STATEMENT):
        yield ids[start : start + _IDS_PER_STATEMENT]


def _require_ids(ids: Sequence[str], kind: str) -> None:
    if not ids or not all(ids):
        raise InputError(f"Give at least one {kind} id, and no empty one.")

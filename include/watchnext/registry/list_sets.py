"""Sets of lists: each is pending while its shards load, complete once it is in `list_sets`, and at last retired."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

import sqlalchemy as sa

from watchnext.errors import WatchnextError
from watchnext.hashing import compute_digest
from watchnext.records import ModelCard, TrainingSpec
from watchnext.registry.database import Registry, Transaction
from watchnext.registry.partitions import create_partition
from watchnext.registry.tables import MAIN_ARM, get_current_time, list_sets, lists, models, pending_sets

_USERS_PER_BATCH = 5_000


def find(db: Transaction, spec: TrainingSpec, card: ModelCard, arm: str = MAIN_ARM) -> int | None:
    row = db.first(db.select(list_sets, list_sets.c.id).filter_by(**build_origin_columns(spec, card, arm)))
    return row.id if row else None


def iterate_rows(
    db: Transaction, set_id: int, *among: sa.ColumnElement[bool], columns: Sequence[sa.ColumnElement] = (lists.c.codes,)
) -> Iterator[Sequence[sa.Row]]:
    """Batches of `user_id` and `columns`, in the order of the ids' bytes."""
    query = sa.select(lists.c.user_id, *columns).where(lists.c.set_id == set_id, *among)
    return db.connection.execute(
        query.order_by(lists.c.user_id).execution_options(yield_per=_USERS_PER_BATCH)
    ).partitions()


def open_pending_set(registry: Registry, spec: TrainingSpec, card: ModelCard, arm: str, shard_count: int) -> int:
    """The id of the set that these shards load into. The first caller creates it."""
    origin = build_origin_columns(spec, card, arm)
    with registry.write() as db:
        # Takes an id from the table's own sequence, which SQLite exposes in no other way.
        placeholder = origin | {
            "feed": db.feed,
            "arm": uuid.uuid4().hex,
            "day": spec.day,
            "users": 0,
            "loaded_at": get_current_time(),
        }
        (new_id,) = db.column(list_sets.insert().values(placeholder).returning(list_sets.c.id))
        db.delete(list_sets, list_sets.c.id == new_id)
        row = {
            "set_id": new_id,
            "feed": db.feed,
            "load_key": compute_digest([origin, shard_count]),
            "used_at": get_current_time(),
        }
        statement = db.upsert_into(pending_sets).values(row)
        statement = statement.on_conflict_do_update(
            index_elements=["feed", "load_key"], set_={"used_at": get_current_time()}
        )
        (set_id,) = db.column(statement.returning(pending_sets.c.set_id))
        if set_id == new_id:
            create_partition(db, set_id)
    return set_id


def renew_pending_set(db: Transaction, set_id: int) -> None:
    """Needs the feed's lock."""
    is_loading = pending_sets.c.set_id == set_id, pending_sets.c.load_key.is_not(None)
    if not db.update(pending_sets, *is_loading, used_at=get_current_time()):
        raise WatchnextError(
            f"Cleanup removed set {set_id} during its load, which exceeded operations.retention.in_use_hours. "
            "Run the day again."
        )


def retire_sets(db: Transaction, set_ids: Collection[int], idle_since: datetime) -> None:
    """Marks `set_ids`, and loads unused since `idle_since`, for `drop_retired_sets`. Needs the feed's lock."""
    db.update(pending_sets, pending_sets.c.used_at <= idle_since, load_key=None)
    for set_id in set_ids:
        db.delete(list_sets, list_sets.c.id == set_id)
        db.insert(pending_sets, set_id=set_id, used_at=get_current_time())


def build_origin_columns(spec: TrainingSpec, card: ModelCard, arm: str) -> dict[str, str]:
    hashes = {
        "snapshot_id": spec.snapshot_id,
        "code_hash": spec.code_hash,
        "rules_hash": compute_digest(spec.model_settings.daily_rules),
    }
    return {"arm": arm, "model_key": card.key, **hashes}


def has_same_filters(db: Transaction, stored_set: sa.Row, latest_set: sa.Row) -> bool:
    """Whether two rows of `list_sets` were made under the same `rules.filters`, country restriction and `rows`."""
    return _read_filters(db, stored_set) == _read_filters(db, latest_set)


def _read_filters(db: Transaction, list_set: sa.Row) -> list[object]:
    """A set from before revision 0007 has no `daily_rules`, so its model's settings are used."""
    card_query = db.select(models, models.c.card).where(models.c.key == list_set.model_key)
    settings = list_set.daily_rules or db.column(card_query)[0]["recipe"]
    rules = settings.get("rules", {})
    countries = (rules["countries_column"], rules["country_attribute"]) if rules.get("countries_column") else None
    return [rules.get("filters", []), countries, settings.get("rows", {})]

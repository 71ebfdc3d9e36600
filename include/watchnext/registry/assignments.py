"""Which user is in which arm, and who has been shown a list."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date

import sqlalchemy as sa

from watchnext.registry import experiments
from watchnext.registry.database import Registry, Transaction
from watchnext.registry.lists import get_erased_users, split_id_batches
from watchnext.registry.tables import MAIN_ARM, assignments, feeds, get_current_time, lists

_ROWS_AT_ONCE = 5_000


def iterate_members(db: Transaction, split: str, *columns: str) -> Iterator[Sequence[sa.Row]]:
    """Batches of `user_id` and these columns, in the order of the ids' bytes."""
    query = db.select(assignments, *assignments.c["user_id", *columns]).where(assignments.c.split == split)
    ordered = query.order_by(assignments.c.user_id).execution_options(yield_per=_ROWS_AT_ONCE)
    return db.connection.execute(ordered).partitions()


def enroll_users(registry: Registry, split: str, first_day: date, arm_of: Mapping[str, str]) -> None:
    """Add users to a split. Whoever is in it already stays in the same arm."""
    if not arm_of:
        return
    with registry.read() as db:
        erased_users = get_erased_users(db)
    user_ids = sorted(user_id for user_id in arm_of if user_id not in erased_users)
    with registry.write() as db:
        for arm in sorted(set(arm_of.values())):
            for batch in split_id_batches([user_id for user_id in user_ids if arm_of[user_id] == arm]):
                ids = _build_value_rows(db, batch)
                rows = sa.select(ids.c.value, *map(sa.literal, (db.feed, split, arm, first_day))).where(sa.true())
                columns = ["user_id", "feed", "split", "arm", "first_day"]
                db.connection.execute(db.upsert_into(assignments).from_select(columns, rows).on_conflict_do_nothing())
        # The lock comes last, so that a rollback or a takedown never waits for all these rows.
        db.lock()
        if newly_erased := get_erased_users(db) - erased_users:
            for batch in split_id_batches([user_id for user_id in user_ids if user_id in newly_erased]):
                db.delete(assignments, assignments.c.user_id.in_(batch))
        db.update(feeds, enrolled_change=db.change)


def get_enrolled_change(db: Transaction) -> int | None:
    return db.column(db.select(feeds, feeds.c.enrolled_change))[0]


def expose(db: Transaction, split: str, day: date, user_ids: Collection[str]) -> None:
    """Keeps each user's first exposure. It only updates, so it cannot bring back a user who was forgotten."""
    for batch in split_id_batches(sorted(user_ids)):
        unexposed = assignments.c.split == split, assignments.c.user_id.in_(batch), assignments.c.exposed_at.is_(None)
        db.update(assignments, *unexposed, exposed_at=get_current_time(), exposed_day=day)


def get_arm_conditions(db: Transaction) -> dict[int, sa.ColumnElement[bool]]:
    """Each live set's id, and a condition on `lists` for the users who are served from it."""
    sets, read = experiments.get_live_sets(db), experiments.get_running_phase(db)
    main = sets.pop(MAIN_ARM)
    if read is None:
        return {main.id: sa.true()}

    def build_in_arms_condition(*arms: str) -> sa.ColumnElement[bool]:
        found = assignments.c.split == read.split, assignments.c.user_id == lists.c.user_id, assignments.c.arm.in_(arms)
        return db.select(assignments).where(*found).exists()

    return {main.id: ~build_in_arms_condition(*sets)} | {
        one.id: build_in_arms_condition(arm) for arm, one in sets.items()
    }


def _build_value_rows(db: Transaction, texts: Sequence[str]) -> sa.TableValuedAlias:
    """One parameter for all the rows, which is ten times as quick as one for each."""
    unpack = sa.func.json_array_elements_text if db.is_postgresql else sa.func.json_each
    return unpack(sa.literal(texts, sa.JSON)).table_valued("value")

"""What is live, and the only ways to change it. Every function that writes needs the feed's lock."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import sqlalchemy as sa

from watchnext.errors import InputError, WatchnextError
from watchnext.records import AttemptId, TrainingSpec
from watchnext.registry import attempts, audit, experiments, runs
from watchnext.registry.database import Transaction
from watchnext.registry.models import Model, get, withdraw, withdraw_successors
from watchnext.registry.tables import MAIN_ARM, feeds, get_current_time, list_sets, live, models


@dataclass(frozen=True)
class LiveState:
    set_id: int
    day: date
    snapshot_id: str
    users: int
    since: datetime
    model: Model
    latest_day: date  # later than `day` after a rollback
    pinned_at: datetime | None  # a pinned model is always the live one


def get_live_state(db: Transaction) -> LiveState | None:
    row = db.first(
        db.select(live, live, *list_sets.c["snapshot_id", "users"], *feeds.c["latest_day", "pinned_at"])
        .join(list_sets, list_sets.c.id == live.c.set_id)
        .join(feeds, feeds.c.feed == live.c.feed)
        .where(live.c.arm == MAIN_ARM)
    )
    if row is None:
        return None
    model = get(db, row.version)
    return LiveState(row.set_id, row.day, row.snapshot_id, row.users, row.since, model, row.latest_day, row.pinned_at)


def require_live_state(db: Transaction) -> LiveState:
    state = get_live_state(db)
    if state is None:
        raise InputError(
            f"Feed {db.feed} has no live lists. Run the daily DAG or `watchnext run` first, "
            "or check WATCHNEXT_HOME and WATCHNEXT_DATABASE_URL."
        )
    return state


def swap_live_set(db: Transaction, set_id: int, version: int) -> None:
    """Point readers at a loaded set."""
    found = db.first(db.select(list_sets, list_sets.c.day).where(list_sets.c.id == set_id))
    if found is None:
        raise WatchnextError("Cleanup removed these lists before they went live. Nothing has changed; try again.")
    state, change = get_live_state(db), db.change
    if state is None or state.set_id != set_id:
        db.upsert(live, arm=MAIN_ARM, set_id=set_id, day=found.day, version=version, since=get_current_time())
    db.update(list_sets, list_sets.c.id == set_id, live_change=change)
    db.update(models, models.c.version == version, live_change=change)
    db.update(feeds, latest_day=max(found.day, state.latest_day) if state else found.day)


def get_previous_model(db: Transaction) -> Model | None:
    """The last model to be live before this one, excluding those that were rolled back."""
    serving = db.select(live, live.c.version).where(live.c.arm == MAIN_ARM)
    row = db.first(
        db.select(models, models.c.version)
        .where(models.c.live_change.is_not(None), models.c.version.not_in(serving))
        .order_by(models.c.live_change.desc())
    )
    return get(db, row.version) if row else None


def get_last_served_set(db: Transaction, model: Model) -> sa.Row | None:
    return db.first(_select_served_sets(db).where(list_sets.c.model_key == model.card.key))


def get_latest_served_set(db: Transaction) -> sa.Row:
    """Its snapshot is the newest data that has passed its checks. Something must be live."""
    (row,) = db.all(_select_served_sets(db).limit(1))
    return row


def _select_served_sets(db: Transaction) -> sa.Select[Any]:
    served = db.select(list_sets).where(list_sets.c.arm == MAIN_ARM, list_sets.c.live_change.is_not(None))
    return served.order_by(list_sets.c.day.desc(), list_sets.c.live_change.desc())


def roll_back(db: Transaction, model: Model, set_id: int, audit_context: audit.AuditContext) -> None:
    previous_version = require_live_state(db).model.version
    withdraw_successors(db, model)
    if previous_version != model.version:
        withdraw(db, models.c.version == previous_version)
    swap_live_set(db, set_id, model.version)
    experiments.follow_main(db)
    db.update(feeds, pinned_version=model.version, pinned_at=get_current_time())
    audit.record(db, "rollback", f"version {previous_version} to version {model.version}", audit_context)


def require_pinned_state(db: Transaction) -> LiveState:
    state = require_live_state(db)
    if state.pinned_at is None:
        raise InputError("No model is pinned, so there is nothing to undo. `watchnext status` shows what is live.")
    return state


def unpin(db: Transaction, audit_context: audit.AuditContext) -> int:
    state = require_pinned_state(db)
    db.update(feeds, pinned_version=None, pinned_at=None)
    audit.record(db, "unpin", f"version {state.model.version}", audit_context)
    return state.model.version


def release_arm_model(db: Transaction, model: Model, audit_context: audit.AuditContext) -> None:
    """Waive the findings against an experiment arm's model. It does not become the feed's reference."""
    db.update(models, models.c.version == model.version, promoted=True)
    audit.record(db, "promote", f"version {model.version}", audit_context)


def promote(db: Transaction, model: Model, set_id: int, audit_context: audit.AuditContext) -> None:
    run = attempts.get_latest_result(db, version=model.version)
    swap_live_set(db, set_id, model.version)
    experiments.follow_main(db)
    passed = {"passed_day": require_live_state(db).latest_day, "passed_change": db.change}
    db.update(models, models.c.version == model.version, promoted=True, **passed)
    summary = f"Promoted by {audit_context.who}: {audit_context.reason} (it was {run.verdict}: {run.summary})"
    runs.finish(db, run.job_key, "published", summary, AttemptId("promotion"), served_version=model.version)
    audit.record(db, "promote", f"version {model.version}", audit_context)


def is_superseded(state: LiveState | None, spec: TrainingSpec) -> bool:
    return state is not None and spec.day < state.latest_day

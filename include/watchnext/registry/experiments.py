"""Experiments: which lists each arm gets, and when a read of them begins and ends. Writing needs the feed's lock."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.registry import audit
from watchnext.registry.database import Transaction
from watchnext.registry.tables import assignments, feeds, get_current_time, list_sets, live, models, reads
from watchnext.settings import flatten_settings
from watchnext.settings.experiments import MAIN_ARM, ExperimentSettings

Treatments = dict[str, dict[str, Any]]

_CHANGES_NAMED = 4


def get_running_phase(db: Transaction) -> sa.Row | None:
    return db.first(db.select(reads).where(reads.c.state == "running"))


def list_phases(db: Transaction) -> list[sa.Row]:
    """Newest first."""
    return db.all(db.select(reads).order_by(reads.c.number.desc()))


def is_stopped(db: Transaction, name: str) -> bool:
    return db.first(db.select(reads, reads.c.number).filter_by(experiment=name, state="stopped")) is not None


def get_live_sets(db: Transaction) -> dict[str, sa.Row]:
    """By arm, the main one included: the set's row, with its model's `version` and `card`."""
    query = (
        db.select(live, list_sets, live.c.version, models.c.card)
        .join(list_sets, list_sets.c.id == live.c.set_id)
        .join(models, (models.c.feed == live.c.feed) & (models.c.version == live.c.version))
    )
    return {row.arm: row for row in db.all(query)}


def serve(db: Transaction, requested: ExperimentSettings, sets: Mapping[str, int]) -> list[str]:
    """Once the main lists are swapped, give arms their own `sets`. Returns notes for the run's report."""
    read = get_running_phase(db)
    if read and read.experiment != requested.name:
        return [_close(db, read, "ended", "It was taken out of the settings."), *serve(db, requested, sets)]
    if requested.name is None:
        return []
    if is_stopped(db, requested.name):
        return [f"Experiment {requested.name} was stopped. Take it out of the settings, or rename it to begin again."]
    notes = _point_arms(db, read, requested, sets)
    if read and not notes and _parse_settings(read).analysis != requested.analysis:
        return [
            "A read keeps the experiment.analysis that it began with. To change it: `watchnext experiment restart`."
        ]
    return notes


def follow_main(db: Transaction) -> None:
    """After a rollback or a promotion, move every arm to its lists on the data behind the main ones."""
    if (read := get_running_phase(db)) is None:
        return
    sets = find_arm_sets(db, get_live_sets(db)[MAIN_ARM].snapshot_id)
    if sets is None:
        _close(db, read, "void", "The feed was rolled back to a day for which an arm has no lists.")
    else:
        _point_arms(db, read, _parse_settings(read), sets)


def find_arm_sets(db: Transaction, snapshot_id: str) -> dict[str, int] | None:
    """The set id on `snapshot_id` of each arm that has lists of its own, or None if an arm has none there."""
    served = {arm: live_set for arm, live_set in get_live_sets(db).items() if arm != MAIN_ARM}
    stored = db.select(list_sets).where(
        list_sets.c.snapshot_id == snapshot_id,
        list_sets.c.arm.in_(served),
        list_sets.c.model_key.in_(db.select(models, models.c.key)),  # a run that never ended leaves lists too
    )
    sets = {one.arm: one.id for one in db.all(stored.order_by(list_sets.c.id))}
    sets |= {arm: one.id for arm, one in served.items() if one.snapshot_id == snapshot_id}
    return sets if sets.keys() == served.keys() else None


def stop(db: Transaction, requested: ExperimentSettings, audit_context: audit.AuditContext) -> str:
    last = next(iter(list_phases(db)), None)
    # A rollback has closed its read, and the next daily run would begin another.
    if last and last.experiment == requested.name and last.state in ("void", "ended"):
        _begin(db, _parse_settings(last), last.treatments)
    read = _require_running(db)
    audit.record(db, "stop experiment", read.experiment, audit_context)
    return _close(db, read, "stopped", f"Stopped by {audit_context.who}: {audit_context.reason}")


def restart(db: Transaction, requested: ExperimentSettings, audit_context: audit.AuditContext) -> list[str]:
    """The arms stay as they are. The plan of analysis is taken afresh from settings that name this experiment."""
    read = _require_running(db)
    audit.record(db, "restart experiment", read.experiment, audit_context)
    settings = _parse_settings(read)
    if requested.name == settings.name:
        settings = settings.model_copy(update={"analysis": requested.analysis})
    return [
        _end(db, read, "void", f"Restarted by {audit_context.who}: {audit_context.reason}"),
        _begin(db, settings, read.treatments),
    ]


def get_live_day(read: sa.Row, timezone: str) -> date:
    """When its lists went live. A backfill begins a read on earlier days, which they cannot have changed."""
    return read.began_at.astimezone(ZoneInfo(timezone)).date()


def catch_up(db: Transaction, day: date, timezone: str) -> None:
    """Before the lists of `day` go live: if the feed has reached the running read's live day, count from there."""
    read = get_running_phase(db)
    if read and read.first_day < (first_day := get_live_day(read, timezone)) <= day + timedelta(days=1):
        db.update(reads, reads.c.number == read.number, first_day=first_day, result=None)


def record_result(db: Transaction, number: int, first_day: date, result: Any) -> None:
    """Unless the read has caught up meanwhile, and no longer counts from `first_day`."""
    db.update(reads, reads.c.number == number, reads.c.first_day == first_day, result=result)


def expire(db: Transaction, before: date) -> None:
    """Drop the assignments that no read has used since a day, and that no read still waits to be measured on."""
    waiting = reads.c.result["final"].as_boolean().is_not(True)
    needed = reads.c.last_day.is_(None) | (reads.c.last_day >= before) | waiting
    unused = assignments.c.split.not_in(db.select(reads, reads.c.split).where(needed))
    db.delete(assignments, unused, assignments.c.first_day < before)


def _point_arms(
    db: Transaction, read: sa.Row | None, settings: ExperimentSettings, sets: Mapping[str, int]
) -> list[str]:
    db.delete(live, live.c.arm != MAIN_ARM)
    for arm, set_id in sets.items():
        origin = db.select(list_sets, list_sets.c.day, models.c.version).where(list_sets.c.id == set_id)
        (found,) = db.all(origin.join(models, (models.c.feed == db.feed) & (models.c.key == list_sets.c.model_key)))
        db.insert(live, arm=arm, set_id=set_id, day=found.day, version=found.version, since=get_current_time())
    served = get_live_sets(db)
    treatments = {arm: _get_treatment(served.get(arm, served[MAIN_ARM])) for arm in settings.arms}
    if read is None:
        return [_begin(db, settings, treatments)]
    same_split = read.split == settings.split
    if changes := _describe_changes(read.treatments, treatments) if same_split else "The split of users changed.":
        return [_end(db, read, "void", changes), _begin(db, settings, treatments)]
    return []


def _get_treatment(served: sa.Row) -> dict[str, Any]:
    """A retrained model is the same treatment. The code counts, since it can change a pool under equal settings."""
    return dict(flatten_settings(served.card["recipe"])) | {
        "ranker": served.card["ranker"],
        "model code": served.code_hash,
    }


def _describe_changes(before: Treatments, after: Treatments) -> str:
    changes = [
        f"In arm {arm}, {key} changed from {old.get(key)} to {after[arm].get(key)}."
        for arm, old in before.items()
        for key in sorted(old | after[arm])
        if old.get(key) != after[arm].get(key)
    ]
    more = len(changes) - _CHANGES_NAMED
    return " ".join(changes[:_CHANGES_NAMED]) + (f" There are {more} more changes." if more > 0 else "")


def _begin(db: Transaction, settings: ExperimentSettings, treatments: Treatments) -> str:
    number = (db.column(db.select(reads, sa.func.max(reads.c.number)))[0] or 0) + 1
    first_day = _get_latest_day(db) + timedelta(days=1)
    design = {"experiment": settings.name, "split": settings.split, "settings": settings, "treatments": treatments}
    db.insert(
        reads, number=number, state="running", reason="", first_day=first_day, began_at=get_current_time(), **design
    )
    return f"Read {number} of experiment {settings.name} counts from {first_day}."


def _end(db: Transaction, read: sa.Row, state: Literal["void", "ended", "stopped"], reason: str) -> str:
    last_day = _get_latest_day(db)
    # A change that comes after the planned days are over takes nothing from what they showed.
    if state == "void" and (last_day - read.first_day).days + 1 >= _parse_settings(read).analysis.days:
        state = "ended"
    db.update(reads, reads.c.number == read.number, state=state, reason=reason, last_day=last_day)
    return f"Read {read.number} of experiment {read.experiment} is {state}. {reason}"


def _close(db: Transaction, read: sa.Row, state: Literal["void", "ended", "stopped"], reason: str) -> str:
    """End a read with none to follow it, so that everyone gets the main lists."""
    db.delete(live, live.c.arm != MAIN_ARM)
    return _end(db, read, state, reason)


def _require_running(db: Transaction) -> sa.Row:
    if (read := get_running_phase(db)) is None:
        raise InputError(f"Feed {db.feed} runs no experiment. `watchnext experiment report` shows the past ones.")
    return read


def _parse_settings(read: sa.Row) -> ExperimentSettings:
    return ExperimentSettings.model_validate(read.settings)


def _get_latest_day(db: Transaction) -> date:
    return db.column(db.select(feeds, feeds.c.latest_day))[0]

"""Bounds the registry's growth, and says which artifacts it still needs."""

from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.registry import experiments, list_sets, live, models, runs, tables
from watchnext.registry.database import Registry, Transaction
from watchnext.registry.partitions import drop_retired_sets
from watchnext.settings.operations import RetentionSettings


@dataclass(frozen=True)
class RetainedArtifacts:
    model_keys: set[str]
    snapshot_ids: set[str]
    work: set[str]  # ids of the snapshots whose working files stay


def drop_old_sets(registry: Registry, settings: RetentionSettings) -> int:
    """The feed's lock is held only to retire them, so that a rollback never waits for a long delete."""
    with registry.locked() as db:
        set_ids = _find_expired_sets(db, settings)
        list_sets.retire_sets(db, set_ids, tables.get_current_time() - timedelta(hours=settings.in_use_hours))
    drop_retired_sets(registry)
    return len(set_ids)


def expire(db: Transaction, settings: RetentionSettings) -> None:
    """Drop old rows. Needs the feed's lock."""
    state, model, run, snapshot = live.get_live_state(db), tables.models.c, tables.runs.c, tables.snapshots.c
    running, sets = runs.list_unfinished_runs(db, settings.in_use_hours), db.all(db.select(tables.list_sets))
    older, in_use = partial(_is_older, state), _get_models_in_use(db, settings)
    unused = model.key.not_in(in_use)
    db.update(tables.models, older(model.day, settings.model_days), unused, expired=True)
    db.delete(
        tables.models,
        older(model.day, settings.run_days),
        unused,
        model.version.not_in(_select_recently_served_versions(db, older(run.day, settings.run_days))),
    )
    db.delete(tables.runs, older(run.day, settings.run_days), run.job_key.not_in(in_use))
    attempt = tables.attempts.c
    db.delete(
        tables.attempts, older(attempt.day, settings.run_days), sa.func.coalesce(attempt.job_key, "").not_in(in_use)
    )
    db.delete(tables.step_costs, tables.step_costs.c.job_key.not_in(db.select(tables.runs, run.job_key)))
    db.delete(tables.alerts, tables.alerts.c.at < tables.get_current_time() - timedelta(days=settings.run_days))
    db.delete(tables.accepted_checks, older(tables.accepted_checks.c.last_day, settings.run_days))
    if state:
        experiments.expire(db, state.latest_day - timedelta(days=settings.snapshot_days))

    working = {row.snapshot_id for row in running}
    served = {row.snapshot_id for row in sets}
    # After a deploy, the gate replays these models' own days.
    cards = db.column(db.select(tables.models, model.card).where(model.key.in_(in_use)))
    replayed = {card["snapshot_id"] for card in cards}
    unneeded = snapshot.id.not_in(working | served | replayed)
    db.delete(tables.snapshots, older(snapshot.day, settings.snapshot_days), unneeded)


def find_needed(db: Transaction, settings: RetentionSettings) -> RetainedArtifacts:
    """Writes nothing, so that it works on a full disk. Working files can be rebuilt, so an old set keeps none."""
    model, snapshot, list_set = tables.models.c, tables.snapshots.c, tables.list_sets.c
    snapshots = db.select(tables.snapshots, snapshot.id)
    recent = db.column(snapshots.where(~_is_older(live.get_live_state(db), snapshot.day, settings.work_days)))
    served = db.column(
        db.select(tables.list_sets, list_set.snapshot_id).where(list_set.id.not_in(_find_expired_sets(db, settings)))
    )
    unexpired = db.column(db.select(tables.models, model.key).where(~model.expired))
    return RetainedArtifacts(
        model_keys={*_get_models_in_use(db, settings), *unexpired},
        snapshot_ids=set(db.column(snapshots)),
        work={*recent, *served, *(run.snapshot_id for run in runs.list_unfinished_runs(db, settings.in_use_hours))},
    )


def _is_older(state: live.LiveState | None, day: sa.Column[date], days: int) -> sa.ColumnElement[bool]:
    """Ages count back from the latest day served, so a feed that has stalled loses nothing more."""
    return day <= state.latest_day - timedelta(days=days) if state else sa.false()


def _get_models_in_use(db: Transaction, settings: RetentionSettings) -> set[str]:
    state, running = live.get_live_state(db), runs.list_unfinished_runs(db, settings.in_use_hours)
    days = {run.day for run in running} | ({state.latest_day, state.latest_day + timedelta(days=1)} if state else set())
    references = [card.key for day in days for card, _ in models.get_model_history(db, day)[:1]]
    listed = db.column(db.select(tables.list_sets, tables.list_sets.c.model_key))
    return {*references, *listed, *(run.job_key for run in running)}


def keep_simulation_apart(db: Transaction, simulated: bool) -> None:
    """The demo's runs make way for real ones, which they would otherwise outrank by day or serve as a reference."""
    if not runs.has_runs(db, simulated=not simulated):
        return
    if simulated:
        raise InputError(f"Feed {db.feed} holds real runs. Give the simulation another home and database.")
    db.delete(tables.live)
    db.delete(tables.attempts, tables.attempts.c.simulated)
    list_sets.retire_sets(db, db.column(db.select(tables.list_sets, tables.list_sets.c.id)), tables.get_current_time())
    run_tables = tables.models, tables.runs, tables.snapshots
    for table in (*run_tables, tables.accepted_checks, tables.reads, tables.assignments):
        db.delete(table)
    db.update(tables.feeds, last_version=0, latest_day=None, pinned_version=None, pinned_at=None)


def _select_recently_served_versions(db: Transaction, old: sa.ColumnElement[bool]) -> sa.Select[tuple[int]]:
    served = tables.runs.c.served_version
    return db.select(tables.runs, served).where(~old, served.is_not(None))


def _find_expired_sets(db: Transaction, settings: RetentionSettings) -> list[int]:
    sets = db.all(db.select(tables.list_sets))
    served = sorted((row for row in sets if row.live_change), key=lambda row: -row.live_change)
    kept = {row.id for row in served[: settings.list_sets]} | set(
        db.column(db.select(tables.live, tables.live.c.set_id))
    )
    if served:
        kept.add(live.get_latest_served_set(db).id)
    if (previous := live.get_previous_model(db)) and (target := live.get_last_served_set(db, previous)):
        kept.add(target.id)
    snapshot_ids = {row.snapshot_id for row in sets if row.id in kept}
    # A rollback takes an experiment's arms along.
    kept |= {row.id for row in sets if row.arm != tables.MAIN_ARM and row.snapshot_id in snapshot_ids}
    in_use_since = tables.get_current_time() - timedelta(hours=settings.in_use_hours)
    kept |= {row.id for row in sets if not row.live_change and row.loaded_at > in_use_since}
    return [row.id for row in sets if row.id not in kept]

"""Deletes the lists and artifacts that the retention settings no longer cover."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import date, timedelta

import sqlalchemy as sa

from watchnext.registry import experiments, leases, live, retention, runs
from watchnext.registry.database import Transaction
from watchnext.registry.exclusive import read_exclusively
from watchnext.registry.tables import get_current_time
from watchnext.storage.prefixes import (
    HOLDOUT_RESULTS_PREFIX,
    INCUMBENT_PREFIX,
    LIST_SAMPLES_PREFIX,
    MODELS_PREFIX,
    SEGMENTS_PREFIX,
    SNAPSHOTS_PREFIX,
    TUNING_PREFIX,
    WORK_PREFIX,
)
from watchnext.storage.store import PARTIAL_SUFFIX, Store
from watchnext.tasks import stages
from watchnext.workspace import Workspace


def clean_up(workspace: Workspace) -> str:
    """Frees files before each step that writes, since the disk may be full."""
    file_count = _remove_unneeded_files(workspace)
    try:
        try:
            set_count = _expire_rows(workspace)
        except sa.exc.OperationalError as error:
            is_disk_full = getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))
            if not (is_disk_full and workspace.store.is_local):
                raise
            file_count += _remove_idle_work(workspace)
            set_count = _expire_rows(workspace)
        file_count += _remove_unneeded_files(workspace)
    finally:
        stages.leases.finish_erasure(workspace)
    return f"Removed {set_count} set(s) of lists and {file_count} file(s)."


def _expire_rows(workspace: Workspace) -> int:
    """Returns the number of dropped sets."""
    settings = workspace.settings.operations.retention
    set_count = retention.drop_old_sets(workspace.registry, settings)
    with workspace.registry.locked() as db:
        retention.expire(db, settings)
    return set_count


def _remove_idle_work(workspace: Workspace) -> int:
    """For a disk that is still full: the working files of all but the live lists and running work can be rebuilt."""
    store, in_use_hours = workspace.store, workspace.settings.operations.retention.in_use_hours
    with _read_registry(workspace) as db:
        in_use = [*experiments.get_live_sets(db).values(), *runs.list_unfinished_runs(db, in_use_hours)]
        leased_days = leases.get_actively_leased_days(db, timedelta(hours=in_use_hours))
    entries = _group_unneeded_keys(store, WORK_PREFIX, 3, {row.snapshot_id for row in in_use}, leased_days)
    entries |= {key: [key] for key in store.find(SEGMENTS_PREFIX)}
    return _remove_idle_entries(store, entries, timedelta(hours=in_use_hours))


def _remove_unneeded_files(workspace: Workspace) -> int:
    store, keep = workspace.store, workspace.settings.operations.retention
    with _read_registry(workspace) as db:
        if store.find(MODELS_PREFIX):
            runs.require_any(db, "Nothing was removed: the storage holds models")
        needed, state = retention.find_needed(db, keep), live.get_live_state(db)
        idle = timedelta(hours=keep.in_use_hours)
        leased_days = leases.get_actively_leased_days(db, idle)
    count = _remove_idle_entries(store, _group_unneeded_keys(store, WORK_PREFIX, 3, needed.work, leased_days), idle)
    studies = _group_unneeded_keys(store, TUNING_PREFIX, 2, set())
    count += _remove_idle_entries(store, studies, max(idle, timedelta(days=keep.model_days)))
    count += _remove_idle_entries(store, _group_unneeded_keys(store, MODELS_PREFIX, 2, needed.model_keys), idle)
    count += _remove_idle_entries(
        store,
        _group_unneeded_keys(
            store, SNAPSHOTS_PREFIX, 3, {f"{snapshot_id}.json" for snapshot_id in needed.snapshot_ids}, leased_days
        ),
        idle,
    )
    count += _remove_idle_entries(
        store, _group_unneeded_keys(store, HOLDOUT_RESULTS_PREFIX, 3, needed.snapshot_ids), idle
    )
    if state:
        oldest_day = state.latest_day - timedelta(days=workspace.settings.horizon_days + keep.snapshot_days)
        old_samples = [key for key in store.find(LIST_SAMPLES_PREFIX) if key < f"{LIST_SAMPLES_PREFIX}/{oldest_day}"]
        count += _remove_idle_entries(store, {key: [key] for key in old_samples}, idle)
        # A copy of the incumbent's lists is read once, `horizon_days` later.
        oldest_day = state.latest_day - timedelta(days=workspace.settings.horizon_days + keep.work_days)
        old_copies = [key for key in store.find(INCUMBENT_PREFIX) if key < f"{INCUMBENT_PREFIX}/{oldest_day}"]
        count += _remove_idle_entries(store, {key: [key] for key in old_copies}, idle)
    loose = [
        *stages.snapshot_erasure.list_unused_files(store),
        *stages.segment_cache.list_unused_segments(store, needed.work),
        *(key for key in store.find("") if key.endswith(PARTIAL_SUFFIX)),
    ]
    return count + _remove_idle_entries(store, {key: [key] for key in loose}, idle)


def _read_registry(workspace: Workspace) -> contextlib.AbstractContextManager[Transaction]:
    try:
        return workspace.registry.read()
    except sa.exc.OperationalError as error:
        if not getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_IOERR_SHM"):
            raise
        return read_exclusively(workspace.registry_url(), workspace.settings.feed)


def _group_unneeded_keys(
    store: Store, root: str, depth: int, needed_names: set[str], leased_days: Iterable[date] = ()
) -> dict[str, list[str]]:
    """The keys of each entry at `depth` that is neither in `needed_names` nor under one of `leased_days`."""
    leased_prefixes = tuple(f"{root}/{day}/" for day in leased_days)
    keys_by_entry = defaultdict(list)
    for key in store.find(root):
        parts = key.split("/")[:depth]
        if parts[-1] not in needed_names and not key.startswith(leased_prefixes):
            keys_by_entry["/".join(parts)].append(key)
    return keys_by_entry


def _remove_idle_entries(store: Store, entries: dict[str, list[str]], idle: timedelta) -> int:
    """Deletes each entry entirely or not at all. A recent write protects work that the registry has no record of."""
    removed = 0
    for entry, keys in entries.items():
        with contextlib.suppress(FileNotFoundError):  # its writer has just renamed it
            if _are_idle(store, keys, idle):
                # A model's card marks it as complete, so it is deleted first.
                for key in (*(key for key in keys if key.endswith("/card.json")), entry):
                    store.delete(key)
                removed += len(keys)
    return removed


def _are_idle(store: Store, keys: Iterable[str], idle: timedelta) -> bool:
    return all(store.fs.modified(store.path(key)) <= get_current_time() - idle for key in keys)

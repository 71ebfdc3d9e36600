"""Applies erasures to the artifacts, and leases the working files that are in use.

Work in progress holds a lease on its day. It continues on the log that it has already mapped, the registry rejects
the erased users' lists, and the stale working files are deleted when the last lease on that day is released.
"""

import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from watchnext.data.snapshots.erasure import delete_stale_work, erase_users
from watchnext.data.snapshots.loading import load_dataset
from watchnext.erased_users import ErasedUsers
from watchnext.errors import WatchnextError
from watchnext.records import TrainingSpec
from watchnext.registry import leases, lists, runs
from watchnext.registry.database import Transaction
from watchnext.registry.locks import hold_lock
from watchnext.workspace import Workspace

_RECEIPT_KEY = "erased.json"  # fingerprint of the erased users that the stored tables are known to exclude
_ERASURE_LOCK = "erasure"
_PROCESS_LEASE_TIMEOUT = timedelta(minutes=10)
_HEARTBEAT_SECONDS = 60


class ErasureResult(NamedTuple):
    row_counts: Counter[str]  # removed snapshot rows per user id
    deferred_days: list[date]  # their stale working files are still leased


def finish_erasure(workspace: Workspace, rescan: bool = False) -> ErasureResult:
    """Apply recorded erasures to the artifacts. `rescan` reads the stored tables even if the receipt is current."""
    registry, store = workspace.registry, workspace.store
    with registry.read() as db:
        if not lists.count_erased_users(db):
            return ErasureResult(Counter(), [])
    with hold_lock(registry, _ERASURE_LOCK):
        with registry.write() as db:
            # A killed export may have stored rows after the last scan.
            rescan |= leases.delete_expired_leases(db, _get_max_idle_time(workspace)) > 0
            erased_users, leased_days = lists.get_erased_users(db), leases.get_leased_days(db)
        row_counts: Counter[str] = Counter()
        if rescan or not store.exists(_RECEIPT_KEY) or store.read_json(_RECEIPT_KEY) != erased_users.fingerprint:
            store.delete(_RECEIPT_KEY)
            row_counts = erase_users(store, erased_users, leased_days)
            store.write_json(_RECEIPT_KEY, erased_users.fingerprint)
        return ErasureResult(row_counts, delete_stale_work(store, leased_days))


@contextmanager
def hold_lease(workspace: Workspace, day: date) -> Iterator[None]:
    """Keep the working files of `day` from being deleted by an erasure while this process uses them."""
    holder = uuid.uuid4().hex
    _acquire_lease(workspace, holder, day, _PROCESS_LEASE_TIMEOUT)
    try:
        with send_heartbeats(workspace, holder):
            yield
    finally:
        _release_lease(workspace, holder)


@contextmanager
def send_heartbeats(workspace: Workspace, holder: str) -> Iterator[None]:
    """Renews the lease of `holder` from a thread, so that it expires soon after this process is killed."""
    stopped = threading.Event()

    def renew_until_stopped() -> None:
        while not stopped.wait(_HEARTBEAT_SECONDS):
            with suppress(sa.exc.OperationalError), workspace.registry.write() as db:  # the next heartbeat retries
                leases.renew_lease(db, holder, _PROCESS_LEASE_TIMEOUT)

    threading.Thread(target=renew_until_stopped, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


@contextmanager
def guard_export(workspace: Workspace) -> Iterator[ErasedUsers]:
    """Yields the users to exclude, and on exit removes those erased meanwhile. The caller holds a lease."""
    with workspace.registry.read() as db:
        erased_users = lists.get_erased_users(db)
    try:
        yield erased_users
    finally:
        with workspace.registry.read() as db:
            has_new_erasures = lists.count_erased_users(db) != len(erased_users)
        if has_new_erasures:
            finish_erasure(workspace, rescan=True)


def acquire_run_lease(workspace: Workspace, spec: TrainingSpec) -> None:
    """Held from the export to the verdict, across tasks. The log is mapped now, so all tasks index it alike.

    Call it within `hold_lease`, which covers the encoding: on a large log that can outlast a command's run lease.
    """
    load_dataset(workspace.store, spec.day, spec.snapshot_id)
    _acquire_lease(workspace, spec.key, spec.day, _get_run_lease_timeout(workspace))
    workspace.store.write_bytes(_get_run_marker_key(spec), b"started")


def renew_run_lease(workspace: Workspace, spec: TrainingSpec) -> None:
    timeout = _get_run_lease_timeout(workspace)
    with workspace.registry.write() as db:
        is_renewed = leases.renew_lease(db, spec.key, timeout)
        has_new_erasures = _has_new_erasures(db, spec)
    if is_renewed:
        return
    _acquire_lease(workspace, spec.key, spec.day, timeout)
    if has_new_erasures and not workspace.store.exists(_get_run_marker_key(spec)):
        release_run_lease(workspace, spec)
        raise WatchnextError(
            f"Users were forgotten after the run of {spec.day} had ended or timed out, and its working files were "
            "deleted. Repeat the command, or clear the whole DAG run."
        )


def release_run_lease(workspace: Workspace, spec: TrainingSpec) -> bool:
    """Whether users were erased during the run, which deletes its working files."""
    with workspace.registry.read() as db:
        has_new_erasures = _has_new_erasures(db, spec)
    # The run has stored per-user results from a log that predates those erasures.
    _release_lease(workspace, spec.key, rescan=has_new_erasures)
    return has_new_erasures


def _has_new_erasures(db: Transaction, spec: TrainingSpec) -> bool:
    return runs.get(db, spec.key).forgotten_users != lists.count_erased_users(db)


def _acquire_lease(workspace: Workspace, holder: str, day: date, timeout: timedelta) -> None:
    # The lock waits for an erasure that has already read the leases and may be deleting this day's files.
    with hold_lock(workspace.registry, _ERASURE_LOCK), workspace.registry.write() as db:
        leases.acquire_lease(db, holder, day, timeout)


def _release_lease(workspace: Workspace, holder: str, rescan: bool = False) -> None:
    if rescan:  # while the lease exists, whose expiry repeats an interrupted scan
        finish_erasure(workspace, rescan=True)
    with workspace.registry.write() as db:
        leases.release_lease(db, holder)
    finish_erasure(workspace)


def _get_run_marker_key(spec: TrainingSpec) -> str:
    """Deleted with the run's working files and, unlike the dataset, not rebuilt for serving."""
    return f"{spec.directory}/started"


def _get_run_lease_timeout(workspace: Workspace) -> timedelta:
    """A command sends heartbeats. A DAG run has no process while its next task is queued."""
    is_command = workspace.attempt_id is not None and workspace.attempt_id.origin == "command"
    return _PROCESS_LEASE_TIMEOUT if is_command else _get_max_idle_time(workspace)


def _get_max_idle_time(workspace: Workspace) -> timedelta:
    return timedelta(hours=workspace.settings.operations.retention.in_use_hours)

"""Erases users from the registry and from every artifact, without aborting work in progress."""

from collections.abc import Sequence

from watchnext.registry import lists, runs
from watchnext.registry.audit import AuditContext
from watchnext.tasks import stages
from watchnext.tasks.ids import format_ids, parse_ids
from watchnext.workspace import Workspace


def forget(workspace: Workspace, user_ids: Sequence[str], audit_context: AuditContext) -> str:
    spellings = parse_ids(user_ids, "user")
    with workspace.registry.write() as db:
        matched_ids = lists.forget(db, sorted(set().union(*spellings.values())), audit_context)
    workspace.registry.purge_journal()
    row_counts, deferred_days = stages.leases.finish_erasure(workspace, rescan=True)
    with workspace.registry.read() as db:
        runs.require_any(db, "The users were recorded as forgotten")
    matched_ids |= row_counts.keys()
    unmatched_ids = [user_id for user_id, variants in spellings.items() if variants.isdisjoint(matched_ids)]
    sentences = []
    if erased_count := len(spellings) - len(unmatched_ids):
        sentences.append(
            f"Forgot {erased_count} user(s) in feed {workspace.settings.feed}: "
            f"their lists are gone, and {row_counts.total():,} row(s) of stored snapshots."
        )
    if unmatched_ids:
        sentences.append(
            f"No stored list or snapshot of feed {workspace.settings.feed} matches {format_ids(unmatched_ids)}: "
            "misspelled, not exported yet, or already erased. Later exports exclude these ids."
        )
    if deferred_days:
        sentences.append(
            f"Unfinished work on {', '.join(map(str, deferred_days))} still has erased users in its working files, "
            "which are deleted when it ends. If it was killed, the watchdog DAG deletes them, or run "
            "`watchnext cleanup --set operations.retention.in_use_hours=0`."
        )
    return " ".join(sentences)

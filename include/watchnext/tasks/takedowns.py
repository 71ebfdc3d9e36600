"""Hides videos from the stored lists: blocks by an operator, and removals that an export found in `videos`."""

from collections.abc import Sequence

from watchnext.records import TrainingSpec
from watchnext.registry import lists, live, runs
from watchnext.registry.audit import AuditContext
from watchnext.tasks import stages
from watchnext.tasks.ids import format_ids, parse_ids
from watchnext.workspace import Workspace

_CATALOGUE_CHECKS = ("table_sizes", "catalogue_match")  # a failure of either means that rows are missing by mistake


def block_videos(workspace: Workspace, video_ids: Sequence[str], audit_context: AuditContext) -> str:
    spellings = parse_ids(video_ids, "video")
    with workspace.registry.read() as db:
        known_ids = lists.get_stored_video_ids(db) | set(lists.list_hidden_videos(db, removed=True))
    matches = {video_id: variants & known_ids for video_id, variants in spellings.items()}
    with workspace.registry.locked() as db:
        lists.block(
            db, [match for video_id in spellings for match in sorted(matches[video_id]) or [video_id]], audit_context
        )
    with workspace.registry.read() as db:
        runs.require_any(db, "The block was recorded")
    unmatched_ids = [video_id for video_id in spellings if not matches[video_id]]
    sentences = []
    if blocked_count := len(spellings) - len(unmatched_ids):
        sentences.append(f"Blocked {blocked_count} video(s) in feed {workspace.settings.feed}.")
    if unmatched_ids:
        sentences.append(
            f"No stored list of feed {workspace.settings.feed} matches {format_ids(unmatched_ids)}: "
            "check the spelling. Later lists exclude these ids."
        )
    return " ".join(sentences)


def unblock_videos(workspace: Workspace, video_ids: Sequence[str], audit_context: AuditContext) -> str:
    spellings = parse_ids(video_ids, "video")
    with workspace.registry.locked() as db:
        blocked_ids = set(lists.list_blocked_videos(db))
        matches = [match for video_id, variants in spellings.items() for match in variants & blocked_ids or [video_id]]
        lists.unblock(db, matches, audit_context)
    return f"Unblocked {len(spellings)} video(s) in feed {workspace.settings.feed}."


def apply_removals(workspace: Workspace, spec: TrainingSpec, failed_checks: set[str], restore: bool = False) -> None:
    """Hide the videos that the job's `videos` table marks as removed, or no longer has a row for.

    `failed_checks` names the data checks that stop the day: a table that they show to be broken must not empty the
    live lists. With `restore`, videos that the table lists again are shown again.
    """
    if "listable_videos" in failed_checks:
        return
    catalogue_ids, removed_ids = stages.loading.read_catalogue_ids(workspace.store, spec.day, spec.snapshot_id)
    with workspace.registry.locked() as db:
        # An older day's table omits later uploads, so a missing row does not imply a deletion there.
        is_current = not live.is_superseded(live.get_live_state(db), spec)
        if catalogue_ids and is_current and failed_checks.isdisjoint(_CATALOGUE_CHECKS):
            removed_ids |= lists.get_stored_video_ids(db, last_day=spec.day) - catalogue_ids
        lists.hide_removed_videos(db, removed_ids, replace=restore and is_current and runs.is_latest_export(db, spec))

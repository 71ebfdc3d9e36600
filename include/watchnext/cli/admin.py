"""Commands that change what is served. Each is recorded in the audit log."""

from __future__ import annotations

import getpass
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchnext.cli.options import Config, DayOrLatest, Reason, open_workspace
from watchnext.cli.output import show
from watchnext.errors import InputError

if TYPE_CHECKING:
    from watchnext.registry.audit import AuditContext

NO_REASON = "none given"
VideoIds = Annotated[list[str], typer.Argument(help="Ids of videos.")]


def promote(version: int, reason: Reason, config: Config = None) -> None:
    """Release a held or rejected model: it goes live, and becomes the reference."""
    from watchnext.tasks import admin

    show(admin.promote(open_workspace(config), version, create_audit_context(reason)))


def accept(
    checks: Annotated[list[str], typer.Argument(help="Names of failed data checks.")],
    reason: Reason,
    day: DayOrLatest = None,
    config: Config = None,
) -> None:
    """Accept a day's failed data checks, for that day and the next few."""
    from watchnext.tasks import admin

    first, last = admin.accept(open_workspace(config), checks, day, create_audit_context(reason))
    show(f"Accepted from {first} to {last}. Now run {first} again.")


def rollback(
    reason: Reason,
    to: Annotated[int | None, typer.Option(help="A version; by default the one that was live before.")] = None,
    config: Config = None,
) -> None:
    """Restore an earlier model and its lists, and pin it."""
    from watchnext.tasks import admin

    show(admin.roll_back(open_workspace(config), to, create_audit_context(reason)))


def unpin(reason: Reason = NO_REASON, config: Config = None) -> None:
    """Let new models go live again."""
    from watchnext.tasks import admin

    show(admin.unpin(open_workspace(config), create_audit_context(reason)))


def block(videos: VideoIds, reason: Reason = NO_REASON, config: Config = None) -> None:
    """Take videos out of every list at once."""
    from watchnext.tasks import takedowns

    show(takedowns.block_videos(open_workspace(config), videos, create_audit_context(reason)))


def unblock(videos: VideoIds, reason: Reason = NO_REASON, config: Config = None) -> None:
    """Let blocked videos be served again."""
    from watchnext.tasks import takedowns

    show(takedowns.unblock_videos(open_workspace(config), videos, create_audit_context(reason)))


def forget(
    users: Annotated[list[str] | None, typer.Argument(help="Ids of users.")] = None,
    file: Annotated[Path | None, typer.Option(help="A UTF-8 file with one id on each line.")] = None,
    reason: Reason = NO_REASON,
    config: Config = None,
) -> None:
    """Erase users from lists, snapshots and artifacts, for good."""
    from watchnext.tasks import erasure, serving_files

    try:
        listed = file.read_text(encoding="utf-8-sig").split("\n") if file else []
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {file}: {error}. Give a UTF-8 file with one id on each line.") from None
    workspace = open_workspace(config)
    show(erasure.forget(workspace, [*(users or []), *listed], create_audit_context(reason)))
    serving_files.try_restore_serving_files(workspace)


def create_audit_context(reason: str) -> AuditContext:
    from watchnext.registry.audit import AuditContext

    try:
        return AuditContext(getpass.getuser(), reason)
    except (KeyError, OSError):  # containers often run under a uid that has no name
        return AuditContext(f"uid {os.getuid()}", reason)

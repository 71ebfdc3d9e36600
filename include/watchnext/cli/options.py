"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from watchnext.workspace import Workspace


def _parse_day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter("write a day as YYYY-MM-DD, such as 2024-02-26.") from None


def create_day_option(help_text: str) -> Any:
    return typer.Option("--day", parser=_parse_day, metavar="YYYY-MM-DD", help=help_text)


Day = Annotated[date, create_day_option("Covers all events before its end.")]
DayOrLatest = Annotated[date | None, create_day_option("By default the latest.")]
Config = Annotated[Path | None, typer.Option("--config", help="The feed's settings file; by default WATCHNEXT_CONFIG.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override one setting.")]
Source = Annotated[
    str | None,
    typer.Option(
        "--source", help="A directory or a SQLAlchemy URL; by default source.location, then WATCHNEXT_SOURCE."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Reason = Annotated[str, typer.Option("--reason", help="Why, for the audit trail.")]


def open_workspace(config: Path | None, overrides: Iterable[str] | None = None, source: str | None = None) -> Workspace:
    from watchnext.numerics.threads import set_thread_count
    from watchnext.workspace import Workspace

    workspace = Workspace.open(config, overrides or (), source)
    set_thread_count(workspace.settings.operations.threads)
    return workspace

"""Read-only commands."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.options import Config, DayOrLatest, Json, open_workspace
from watchnext.cli.output import show, show_json


def status(as_json: Json = False, config: Config = None) -> None:
    """Show what is live, how fresh it is, the last verdicts, and any problem that needs attention."""
    from watchnext.reporting.report_text import format_status
    from watchnext.reporting.status import build_status

    result = build_status(open_workspace(config))
    show_json(result) if as_json else show(format_status(result))


def report(
    day: DayOrLatest = None,
    version: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="The run that trained this model.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as one self-contained web page.")] = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Show a run: verdict, quality, checks, cost and lineage."""
    from watchnext.reporting.report import build_report
    from watchnext.reporting.report_text import format_full_report, to_plain_text

    with open_workspace(config).registry.read() as db:
        result = build_report(db, day, version)
    if html:
        from watchnext.ui.run import write_run_page

        write_run_page(result, html)
    if as_json:
        show_json(result)
    else:
        show(to_plain_text(f"Wrote {html}.") if html else format_full_report(result))


def models(as_json: Json = False, config: Config = None) -> None:
    """List every model version with its verdict."""
    from watchnext.registry.models import list_models
    from watchnext.reporting.report_text import format_model_table

    with open_workspace(config).registry.read() as db:
        result = list_models(db)
    show_json(result) if as_json else show(format_model_table(result))


def recommend(
    user: Annotated[str, typer.Argument(help="A user's id.")],
    count: Annotated[int, typer.Option("-k", min=1, help="Videos to show.")] = 20,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add recent watches, and why each video is there.")
    ] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Show a user's live list, or the fallback list for an unknown user."""
    from watchnext.reporting.report_text import format_user_list
    from watchnext.tasks import lists

    result = lists.recommend(open_workspace(config), user, count, explain)
    show_json(result) if as_json else show(format_user_list(result))


def similar(
    video: Annotated[str, typer.Argument(metavar="VIDEO_ID", help="A video's id.")],
    count: Annotated[int, typer.Option("-k", min=1, help="Videos to show.")] = 20,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Show the published videos that are most similar to one video."""
    from watchnext.reporting.report_text import format_similar_videos
    from watchnext.tasks.lists import find_similar

    result = find_similar(open_workspace(config), video, count)
    show_json(result) if as_json else show(format_similar_videos(result))


def lists(
    out: Annotated[
        str, typer.Option(metavar="PATH_OR_URL", help="A .parquet, .csv, .tsv or .jsonl file; text may end with .gz.")
    ],
    row: Annotated[
        str | None, typer.Option(metavar="NAME", help="A row of [rows.NAME], in place of the lists.")
    ] = None,
    config: Config = None,
) -> None:
    """Write the live lists as user_id, video_id, rank, day and model_version. The empty user_id is the fallback."""
    from watchnext.delivery.files import export_lists

    export_lists(open_workspace(config), out, row)

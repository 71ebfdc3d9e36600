"""Commands that run the pipeline."""

import typer

from watchnext.cli.options import Config, Day, Overrides, Source, open_workspace
from watchnext.cli.output import show, show_progress

STOPPED_BY_CHECK = 3


def run(day: Day, source: Source = None, config: Config = None, overrides: Overrides = None) -> None:
    """Run the daily DAG's tasks for one day, without Airflow."""
    from watchnext.reporting.report import read_report
    from watchnext.reporting.report_text import format_brief_report
    from watchnext.tasks.local_runner import list_task_ids, run_day

    workspace = open_workspace(config, overrides, source)
    with show_progress(list_task_ids(workspace.settings)) as on_task_start:
        spec = run_day(workspace, day, on_task_start)
    report = read_report(workspace, spec)
    show(format_brief_report(report))
    if report.stopped_by_check:
        raise typer.Exit(STOPPED_BY_CHECK)


def refresh(source: Source = None, config: Config = None, overrides: Overrides = None) -> None:
    """Rescore the users who have events since the live lists were made, with the live model."""
    from watchnext.tasks.refresh import refresh_lists

    show(refresh_lists(open_workspace(config, overrides, source)).message)


def doctor(source: Source = None, config: Config = None, overrides: Overrides = None) -> None:
    """Check the settings, the source, the registry and the storage."""
    from watchnext.errors import InputError
    from watchnext.reporting.report_text import to_plain_text
    from watchnext.tasks.diagnostics import run_diagnostics

    failed = []
    for result in run_diagnostics(open_workspace(config, overrides, source)):
        label, colour = ("ok", "green") if result.healthy else ("FAILED", "red")
        show(to_plain_text(f"{label:7}", colour) + to_plain_text(f"{result.part}: {result.detail}"))
        failed += [] if result.healthy else [result.part]
    if failed:
        raise InputError(f"Not ready to run: fix the {' and the '.join(failed)}, as described above.")


def cleanup(config: Config = None, overrides: Overrides = None) -> None:
    """Remove old lists and artifacts, and rebuild missing working files of the live lists."""
    from watchnext.tasks import retention, serving_files

    workspace = open_workspace(config, overrides)
    show(retention.clean_up(workspace))
    serving_files.try_restore_serving_files(workspace)

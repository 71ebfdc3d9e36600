"""Commands that start a local Airflow. `make demo` and `make up` call them."""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from watchnext.cli.options import Config, Overrides, Source, create_day_option, open_workspace
from watchnext.cli.output import show
from watchnext.cli.pipeline import STOPPED_BY_CHECK
from watchnext.errors import InputError, WatchnextError

if TYPE_CHECKING:
    from watchnext.workspace import Workspace

_TERMINATION_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def demo(
    source: Source = None,
    day: Annotated[date | None, create_day_option("Needed with a source of your own.")] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Run the daily DAG once through Airflow, by default on a simulated platform, and show the result."""
    from watchnext.cli import demo_data

    # The demo is interactive, so it reports an error instead of retrying.
    workspace = open_workspace(config, [*(overrides or []), "operations.retries=0"], source)
    if not workspace.has_source:
        workspace, last_day = demo_data.create_simulated_workspace(workspace)
        day = day or last_day
    elif day is None:
        raise InputError("Say which day of this source to run: DAY=YYYY-MM-DD with make, or --day.")
    _run_daily_dag(workspace, day)
    if _show_result(workspace, day):
        raise typer.Exit(STOPPED_BY_CHECK)


def up(
    source: Source = None,
    port: Annotated[int, typer.Option(min=1, max=65_535, help="Of Airflow's UI, on 127.0.0.1.")] = 8080,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Start Airflow's UI and scheduler on loopback, until Ctrl-C."""
    from watchnext.cli import demo_data
    from watchnext.orchestration.local import USER, create_local_airflow

    workspace = open_workspace(config, overrides, source)
    if not workspace.has_source and demo_data.has_real_runs(workspace):
        show("No source is set: the UI shows the runs so far, but the daily DAG needs SOURCE=... to make more.")
    elif not workspace.has_source:
        # The scheduled run is for yesterday, and waits for an event of today.
        workspace, _ = demo_data.create_simulated_workspace(
            workspace, last_day=datetime.now(UTC).date() + timedelta(days=1)
        )
        show("No source is set, so the DAGs read a SIMULATED platform. Name your own with SOURCE=...")
    airflow = create_local_airflow(workspace, "airflow", port)
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, _exit_on_signal)
    show("Starting Airflow...")
    airflow.prepare()
    with airflow.run_processes() as processes:
        # Output that is not a terminal may be stored in a log, so it omits the password.
        password = airflow.password if sys.stdout.isatty() else f"as in {airflow.password_file}"
        show(f"Airflow is at {airflow.url}, user {USER}, password {password}", "Ctrl-C stops it.")
        while True:
            airflow.require_alive(processes)
            time.sleep(1)


def _exit_on_signal(*_: object) -> None:
    for signal_number in _TERMINATION_SIGNALS:  # a second signal would interrupt the shutdown of Airflow's processes
        signal.signal(signal_number, signal.SIG_IGN)
    sys.exit()


def _run_daily_dag(workspace: Workspace, day: date) -> None:
    from watchnext.orchestration.local import create_local_airflow, use_environment

    # Not the home of `up`, whose scheduler would run the same tasks a second time.
    airflow = create_local_airflow(workspace, "demo")
    use_environment(airflow.environment)
    log_path, print_progress = airflow.home / "airflow.log", partial(print, file=sys.stderr, flush=True)
    print_progress(f"Airflow runs the daily DAG for {day}, and logs to {log_path}")
    with log_path.open("w") as file, redirect_stdout(file), redirect_stderr(file):
        from watchnext.orchestration.feeds import get_dag_id
        from watchnext.orchestration.in_process import run_dag

        result = run_dag(
            get_dag_id("daily", workspace.settings), {"day": str(day), "wait": False}, partial(print_progress, " ")
        )
    logging.disable()  # Airflow logs at exit, to the file that is now closed
    for task_id, problem in result.problems.items():
        if problem.kind == "failure":
            raise WatchnextError(f"Task {task_id} failed. {problem.cause}")


def _show_result(workspace: Workspace, day: date) -> bool:
    """Returns whether a check stopped the run."""
    from watchnext.cli import demo_data
    from watchnext.reporting.report import build_report
    from watchnext.reporting.report_text import format_brief_report, format_user_list
    from watchnext.tasks import lists

    with workspace.registry.read() as db:
        report = build_report(db, day)
    show("", format_brief_report(report))
    if report.served_by:
        show(format_user_list(lists.recommend(workspace, demo_data.find_example_user(workspace), 10)))
    command = [os.path.relpath(sys.argv[0]), "report", f"--day {day}", "--html report.html"]
    if workspace.settings.feed != "default":
        command.append(f"--config {os.path.relpath(os.environ['WATCHNEXT_CONFIG'])}")
    show(
        f"The whole report, as one page: {' '.join(command)}",
        f"Airflow's UI: make up{'' if report.simulated else ' SOURCE=...'}",
    )
    return report.stopped_by_check

"""Commands that report and steer an A/B experiment. The daily run starts it, from the settings."""

import typer

from watchnext.cli.admin import create_audit_context
from watchnext.cli.options import Config, Json, Overrides, Reason, open_workspace
from watchnext.cli.output import show, show_json


def report(as_json: Json = False, config: Config = None) -> None:
    """Measure the experiment on the latest day, and show every read, newest first."""
    from watchnext.reporting.experiment_text import format_phases
    from watchnext.tasks.experiments import analyze_experiment

    phases = analyze_experiment(open_workspace(config))
    show_json(phases) if as_json else show(format_phases(phases))


def stop(reason: Reason, config: Config = None) -> None:
    """End the experiment now: everyone gets the feed's own lists."""
    from watchnext.registry import experiments

    workspace = open_workspace(config)
    with workspace.registry.locked() as db:
        messages = experiments.stop(db, workspace.settings.experiment, create_audit_context(reason))
    show(messages, "Everyone gets the feed's own lists.")


def restart(reason: Reason, config: Config = None, overrides: Overrides = None) -> None:
    """Void the running read and restart its clock, after a change that watchnext cannot see."""
    from watchnext.registry import experiments

    workspace = open_workspace(config, overrides)
    with workspace.registry.locked() as db:
        messages = experiments.restart(db, workspace.settings.experiment, create_audit_context(reason))
    show(*messages)


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Report, stop or restart the A/B experiment.", no_args_is_help=True)
    for command in (report, stop, restart):
        group.command()(command)
    app.add_typer(group, name="experiment")

"""Commands that send lists and metrics to other systems."""

from typing import Annotated

import typer

from watchnext.cli.options import Config, open_workspace
from watchnext.cli.output import show
from watchnext.errors import InputError


def deliver(
    sinks: Annotated[list[str] | None, typer.Argument(help="Names of sinks; all by default.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Also rewrite sinks that are current.")] = False,
    config: Config = None,
) -> None:
    """Copy the served lists to the sinks that have a url, as the deliver DAG does."""
    from watchnext.registry.live import require_live_state
    from watchnext.tasks.delivery import deliver_lists

    workspace = open_workspace(config)
    configured_names = list(workspace.settings.sinks)
    if not configured_names or not set(sinks or ()) <= set(configured_names):
        raise InputError(
            f"The configured sinks are: {', '.join(configured_names) or 'none'}. Add one under [sinks.NAME]; "
            "see docs/serving.md."
        )
    with workspace.registry.read() as db:
        require_live_state(db)
    errors = []
    for name in sinks or configured_names:
        try:
            show(f"Sink {name} {'was updated' if deliver_lists(workspace, name, None, force) else 'is current'}.")
        except Exception as error:  # one sink's outage must not keep a takedown from the others
            show(f"Sink {name} failed, and keeps its previous lists.")
            errors.append(error)
    if errors:
        raise errors[0]


def metrics(config: Config = None) -> None:
    """Print quality, verdicts, freshness and step times in Prometheus's text format."""
    from watchnext.reporting.metrics import format_prometheus_text

    print(format_prometheus_text(open_workspace(config)), end="")


def register(app: typer.Typer) -> None:
    app.command()(deliver)
    app.command()(metrics)

"""The `watchnext` command. Commands import their implementation lazily, so that `--help` is fast."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from watchnext.cli import admin, delivery, deployment, experiments, inspection, pipeline, protocols, serving, tuning
from watchnext.cli.output import start_logging
from watchnext.errors import SourceUnavailableError, WatchnextError, describe_outage

BAD_INPUT = 2

app = typer.Typer(
    help="Daily what-to-watch-next lists. "
    "Exit codes: 0 done, 1 registry or storage failed, 2 bad input, 3 stopped by a check.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and with them passwords
    rich_markup_mode=None,
)

app.command()(pipeline.run)
app.command()(pipeline.refresh)
app.command()(pipeline.doctor)
app.command()(pipeline.cleanup)
app.command()(inspection.status)
app.command()(inspection.report)
app.command()(inspection.models)
app.command()(inspection.recommend)
app.command()(inspection.similar)
app.command()(inspection.lists)
app.command()(admin.promote)
app.command()(admin.accept)
app.command()(admin.rollback)
app.command()(admin.unpin)
app.command()(admin.block)
app.command()(admin.unblock)
app.command()(admin.forget)
for module in (tuning, protocols, serving, experiments, delivery, deployment):
    module.register(app)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"watchnext {version('watchnext')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # The libraries create many long-lived objects, and garbage collection passes over them cost seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    start_logging()
    try:
        app()
    except (WatchnextError, SourceUnavailableError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception as error:
        if (message := describe_outage(error)) is None:
            raise
        sys.exit(f"Error: {message} Published lists are unchanged. Fix the cause, then repeat the command.")

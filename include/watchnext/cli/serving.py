"""The command that serves lists over HTTP."""

import os
from typing import Annotated

import typer

from watchnext.cli.options import Config, Overrides, open_workspace


def serve(
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs WATCHNEXT_SERVE_TOKEN.")] = "127.0.0.1",
    workers: Annotated[int, typer.Option(min=1, max=256, help="Server processes; each uses one core.")] = 1,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Serve the live lists over HTTP, and rank again on the spot from new watches."""
    from watchnext.serving import server

    server.serve(open_workspace(config, overrides), host, port, os.environ.get("WATCHNEXT_SERVE_TOKEN"), workers)


def register(app: typer.Typer) -> None:
    app.command()(serve)

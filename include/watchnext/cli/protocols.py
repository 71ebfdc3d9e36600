"""The command that measures the factorization machine under an evaluation protocol."""

from typing import Annotated, Literal

import typer

from watchnext.cli.options import Config, Day, Json, Overrides, Source, open_workspace
from watchnext.cli.output import show, show_json

_FEATURES = "A feature set, as A+P+H: A attributes, P previous video, H history, U user id; or none. Repeat for more."


def evaluate(
    protocol: Annotated[
        Literal["cold-start", "offline", "instant"],
        typer.Option(help="Hold out whole users, each user's last watch, or the last horizon a watch at a time."),
    ],
    day: Day,
    features: Annotated[list[str] | None, typer.Option(metavar="SET", help=_FEATURES)] = None,
    source: Source = None,
    config: Config = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Measure the factorization machine's feature sets beside popularity. Publishes nothing."""
    from watchnext.tuning.protocols import evaluate_protocol, format_protocol_table

    report = evaluate_protocol(open_workspace(config, overrides, source), day, protocol, features or [])
    if as_json:
        show_json(report)
    else:
        show(format_protocol_table(report))


def register(app: typer.Typer) -> None:
    app.command()(evaluate)

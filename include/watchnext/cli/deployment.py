"""Commands that put watchnext into an Airflow, and keep its registry up to date."""

import json
from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli import local
from watchnext.cli.options import open_workspace
from watchnext.errors import InputError
from watchnext.redaction import contains_secret


def init(
    directory: Annotated[
        Path, typer.Argument(help="The directory that contains dags/ and plugins/, such as AIRFLOW_HOME.")
    ] = Path(),
    feed: Annotated[str | None, typer.Option(help="Adds a feed of this name; the first is `default`.")] = None,
    source: Annotated[
        str | None, typer.Option(help="The feed's log: a directory, or a URL without a password.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite DAG and plugin files that differ.")] = False,
) -> None:
    """Write the DAG files, the plugin and a commented settings file."""
    from watchnext.orchestration import project
    from watchnext.settings import load_settings

    explicit_values = {"feed": feed, "source.location": source and _normalize_source(source)}
    settings = load_settings(
        overrides=[f"{key}={_quote_toml_string(value)}" for key, value in explicit_values.items() if value]
    )
    file = project.get_settings_path(directory, settings)
    if source and file.exists():
        raise InputError(f"{file} exists. Set source.location there, or add another feed with --feed.")
    written = project.write_airflow_files(directory, replace)
    # An upgrade names no feed, and must not add `default` beside the feeds that are there.
    is_new = not file.exists() and (feed or source or not any(file.parent.glob("*.toml")))
    if is_new:
        project.write_settings(file, settings)
        written.append(file)
    print("\n".join(f"Wrote {path}" for path in written) or "Every file is there, and up to date.")
    if is_new:
        print(
            f"Next, {'look over' if source else 'name the source in'} that file, then: watchnext doctor --config {file}"
        )


def upgrade() -> None:
    """Migrate the registry to this version's schema, in one transaction. Readers may stay connected."""
    from watchnext.registry import schema
    from watchnext.registry.database import create_engine

    engine = create_engine(open_workspace(None).registry_url())
    previous_revision = schema.upgrade(engine)
    change = (
        "was already"
        if previous_revision == schema.REVISIONS[-1]
        else f"was at {previous_revision}, and is now"
        if previous_revision
        else "is made,"
    )
    print(f"The registry {change} at revision {schema.REVISIONS[-1]}.")


def _normalize_source(source: str) -> str:
    """Makes a path absolute and rejects secrets, because anyone who can read the DAGs can read their settings."""
    if "://" not in source:
        return str(Path(source).expanduser().resolve())
    if contains_secret(source):
        raise InputError(
            "This source holds a password, which does not belong beside the DAGs. Leave --source out, "
            "and use source.connection_id or WATCHNEXT_SOURCE."
        )
    return source


def _quote_toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def register(app: typer.Typer) -> None:
    db = typer.Typer(help="Maintain the registry.", no_args_is_help=True)
    db.command()(upgrade)
    app.command()(init)
    app.add_typer(db, name="db")
    app.command()(local.demo)
    app.command()(local.up)

"""Brings a database to this code's schema. Alembic loads only when there is something to do."""

from contextlib import nullcontext
from pathlib import Path

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.registry.tables import SCHEMA

MIGRATIONS = Path(__file__).parent / "migrations"
REVISIONS = sorted(file.name.partition("_")[0] for file in MIGRATIONS.glob("versions/[0-9]*.py"))
_MIGRATION_LOCK = 0x77_6E_78_74  # any number, the same in every process
_TABLE_LOCK_WAIT = "2s"


def get_schema_name(engine: sa.Engine) -> str | None:
    return SCHEMA if engine.dialect.name == "postgresql" else None


def get_stored_revision(engine: sa.Engine) -> str | None:
    versions = sa.table("alembic_version", sa.column("version_num"), schema=get_schema_name(engine))
    with engine.connect() as connection:
        if not sa.inspect(connection).has_table(versions.name, versions.schema):
            return None
        return connection.scalar(sa.select(versions))


def ensure_schema(engine: sa.Engine) -> None:
    """Makes a new registry, but migrates none: one newer client would otherwise lock out every older worker."""
    revision = _get_known_revision(engine)
    if revision is None:
        _migrate(engine)
    elif revision != REVISIONS[-1]:
        raise InputError(
            f"The registry is at revision {revision}, and this watchnext needs {REVISIONS[-1]}. "
            "Run `watchnext db upgrade`."
        )


def upgrade(engine: sa.Engine) -> str | None:
    """Returns the revision that the registry was at."""
    revision = _get_known_revision(engine)
    if revision != REVISIONS[-1]:
        _migrate(engine)
    return revision


def _get_known_revision(engine: sa.Engine) -> str | None:
    revision = get_stored_revision(engine)
    if revision is not None and revision not in REVISIONS:
        raise InputError(
            f"The registry is at revision {revision}, which a newer watchnext wrote; "
            f"this one knows up to {REVISIONS[-1]}. Upgrade watchnext."
        )
    return revision


def _migrate(engine: sa.Engine) -> None:
    """One transaction under one lock, since the first tasks of a backfill all arrive at once."""
    from alembic import command
    from alembic.config import Config
    from filelock import FileLock

    schema = get_schema_name(engine)
    with nullcontext() if schema else FileLock(f"{engine.url.database}.lock"):
        if not schema:
            with engine.connect() as connection:
                # Lets readers go on while lists load. It cannot be set inside a transaction.
                connection.connection.cursor().execute("PRAGMA journal_mode = WAL")
        with engine.begin() as connection:
            if schema:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                # While a change of a table waits behind one long reader, every new reader waits behind it.
                connection.execute(sa.select(sa.func.set_config("lock_timeout", _TABLE_LOCK_WAIT, True)))
                # IF NOT EXISTS would demand the right to create schemas even where an administrator has made it.
                if not sa.inspect(connection).has_schema(schema):
                    connection.execute(sa.schema.CreateSchema(schema))
            config = Config(attributes={"connection": connection, "schema": schema})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")

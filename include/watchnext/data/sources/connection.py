"""A connection to the source database. Its errors are classified for retries, and never contain its password."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from watchnext.database_location import DatabaseLocation
from watchnext.errors import InputError, SourceUnavailableError, is_transient
from watchnext.redaction import redact_secrets

_CONNECT_TIMEOUT_SECONDS = 20


class Database:
    def __init__(self, location: str) -> None:
        try:
            url = sa.make_url(str(location))
        except (sa.exc.ArgumentError, ValueError):
            url = None
        # An unescaped @ leaves the end of the password in the host name, where it would be shown.
        if url is None or "@" in f"{url.host}{url.database if url.host else ''}":
            raise InputError(
                "The source is not a valid SQLAlchemy URL. Write dialect://user:password@host:port/database, "
                "with special characters in the password percent-encoded."
            )
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg2")
        backend = url.get_backend_name()
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self._secrets = [url.password, *(v for key, v in url.query.items() if key not in ("host", "port", "sslmode"))]
        if backend == "postgresql" and url.get_driver_name().startswith("psycopg"):
            url = url.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), **url.query})
        if backend == "sqlite" and "uri" not in url.query and not Path(url.database or "").is_file():
            raise InputError(f"The source {self.name} does not exist. An absolute path takes four slashes.")
        try:
            has_factory = isinstance(location, DatabaseLocation)
            self._engine: sa.Engine = location.create_engine() if has_factory else sa.create_engine(url)  # type: ignore[attr-defined]
        except (sa.exc.ArgumentError, ImportError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot open the source {self.name}: {self._describe(error)}. Check the URL, and install its driver."
            ) from None
        self.dialect = self._engine.dialect
        self._requires_tls = str(url.query.get("ssl_mode", "")).upper().startswith(("REQUIRED", "VERIFY"))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def connect(self, subject: str) -> Iterator[sa.Connection]:
        """Nothing is ever committed. `subject` names what is read, for error messages."""
        try:
            with self._engine.connect() as connection:
                if self.dialect.name in ("mysql", "mariadb"):
                    self._prepare_mysql_session(connection)
                yield connection
        except sa.exc.SQLAlchemyError as error:
            cause = self._describe(getattr(error, "orig", None) or error)
            if is_transient(error):
                raise SourceUnavailableError(f"Cannot reach {self.name} to read {subject}: {cause}.") from None
            raise InputError(
                f"Cannot read {subject} from {self.name}: {cause}. Check the URL, its rights and the source settings."
            ) from None

    def _prepare_mysql_session(self, connection: sa.Connection) -> None:
        # MariaDB's client library accepts ssl_mode, and then falls back to plain text.
        if self._requires_tls and not connection.exec_driver_sql("SHOW STATUS LIKE 'Ssl_cipher'").one()[1]:
            raise InputError(f"{self.name} does not support SSL, but ssl_mode requires it. Enable TLS on the server.")
        # TIMESTAMP values arrive in the session's zone, without an offset.
        connection.exec_driver_sql("SET time_zone = '+00:00'")

    def _describe(self, error: BaseException) -> str:
        return redact_secrets(str(error).strip().partition("\n")[0].rstrip("."), self._secrets)

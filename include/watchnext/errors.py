"""Exceptions, and the classification of any error as transient or permanent. Imports no third-party library."""

import errno
import re

from watchnext.redaction import redact_secrets

_TRANSIENT_ERRNOS: tuple[int, ...] = (
    errno.EIO,
    errno.EAGAIN,
    errno.EBUSY,
    errno.ESTALE,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
)
_TRANSIENT_ERRNOS += (121,)  # EREMOTEIO, which s3fs raises for HTTP 500
# Base classes in botocore, aiohttp and paramiko.
_NETWORK_ERROR_NAMES = ("ConnectionError", "HTTPClientError", "ClientConnectionError", "NoValidConnectionsError")
# deltalake and Arrow's S3 client report these in the message only.
_RETRIED_REQUEST = re.compile(
    r"after \d+ retries|AWS Error (INTERNAL_FAILURE|NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN)"
)
# Connection, rollback, resources, lock, operator intervention and I/O.
_TRANSIENT_SQLSTATE_CLASSES = ("08", "40", "53", "55P03", "57", "58")
# Too many connections, shutdown, lock timeout, deadlock, killed, and connection failures.
_TRANSIENT_MYSQL_CODES = (1040, 1053, 1205, 1213, 1317, 1927, 2002, 2003, 2005, 2006, 2013)
_INSUFFICIENT_PRIVILEGE = "42501"  # SQLSTATE
# Database drivers raise OperationalError for these too, but a retry cannot fix them.
_PERMANENT_DATABASE_MESSAGES = (
    "authentication failed",
    "no password supplied",
    "access denied",
    "permission denied",
    "pg_hba.conf",
    "does not exist",
    "does not support ssl",
    "certificate verify failed",
)


class WatchnextError(Exception):
    """A permanent error. The message names the cause and the fix, and is shown without a traceback."""


class InputError(WatchnextError):
    """The source, the settings or a command's arguments are invalid."""


class SourceUnavailableError(Exception):
    """A transient failure of the source, which is retried. The message contains no secret."""


def is_transient(error: BaseException) -> bool:
    """Whether a retry can succeed without any change by the user."""
    if (driver_error := _get_driver_error(error)) is None:
        return (
            isinstance(error, ConnectionError | TimeoutError)
            or getattr(error, "errno", None) in _TRANSIENT_ERRNOS
            or any(base.__name__ in _NETWORK_ERROR_NAMES for base in type(error).__mro__)
            or bool(_RETRIED_REQUEST.search(str(error)))
        )
    message = str(driver_error).strip().partition("\n")[0].lower()
    if type(driver_error).__module__ == "sqlite3":
        return "locked" in message
    if getattr(error, "connection_invalidated", False):
        return True
    if "mysql" in type(driver_error).__module__.lower():
        return _get_mysql_code(driver_error) in _TRANSIENT_MYSQL_CODES
    if sqlstate := getattr(driver_error, "pgcode", None) or getattr(driver_error, "sqlstate", None):
        return sqlstate.startswith(_TRANSIENT_SQLSTATE_CLASSES)
    is_permanent = any(fragment in message for fragment in _PERMANENT_DATABASE_MESSAGES)
    # psycopg2 raises a bare DatabaseError for a connection that is lost during COPY.
    return not is_permanent and (_is_operational(error) or "connection" in message)


def describe_outage(error: BaseException) -> str | None:
    """One line for a failure of the registry or the storage. None for a bug, which needs its traceback."""
    if (driver_error := _get_driver_error(error)) is not None and (
        _is_operational(error)
        or getattr(error, "connection_invalidated", False)
        # A bare DatabaseError is a connection lost during a statement, or a file that is not an SQLite database.
        or type(error).__name__ == "DatabaseError"
        or getattr(driver_error, "pgcode", None) == _INSUFFICIENT_PRIVILEGE
    ):
        return f"The database failed: {redact_secrets(' '.join(str(driver_error).split())).rstrip('.')}."
    # s3fs propagates botocore's errors for an unreachable server and for missing credentials.
    if isinstance(error, OSError) or type(error).__module__ == "botocore.exceptions":
        return f"Storage failed: {redact_secrets(str(error))}."
    return None


def _get_driver_error(error: BaseException) -> BaseException | None:
    """The DB-API error that a SQLAlchemy error wraps."""
    return getattr(error, "orig", None)


def _get_mysql_code(driver_error: BaseException) -> object:
    return getattr(driver_error, "errno", None) or next(iter(driver_error.args), None)


def _is_operational(error: BaseException) -> bool:
    return type(error).__name__ in ("OperationalError", "InterfaceError")  # the names of PEP 249

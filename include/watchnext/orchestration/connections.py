"""Resolves Airflow connections to plain data, which can be passed to the interpreter of `operations.python`."""

from typing import Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from watchnext.database_location import DatabaseLocation
from watchnext.errors import InputError
from watchnext.records import SinkConnection
from watchnext.settings.integrations import SinkSettings

# The engines of these hooks are built from a URL, which lacks options such as TLS that their connections have.
_DBAPI_CONNECTION_TYPES = ("postgres", "mysql", "trino")


def resolve_database_url(connection_id: str, setting: str) -> DatabaseLocation:
    connection = _get_connection(connection_id, setting)
    hook: Any = connection.get_hook()
    if not hasattr(hook, "get_sqlalchemy_engine"):
        raise InputError(f"Connection {connection_id} is not a SQL database. Replace {setting} by a URL.")
    url = _build_postgres_url(hook) if connection.conn_type == "postgres" else hook.get_uri()
    mask_secret(url)
    options = {"creator": hook.get_conn} if connection.conn_type in _DBAPI_CONNECTION_TYPES else {}
    return DatabaseLocation(url, lambda: hook.get_sqlalchemy_engine(options))


def resolve_sink_connection(name: str, settings: SinkSettings) -> SinkConnection | None:
    if settings.connection_id is None:
        return None
    setting = f"sinks.{name}.connection_id"
    if settings.type == "sql":
        return SinkConnection(url=str(resolve_database_url(settings.connection_id, setting)))
    connection = _get_connection(settings.connection_id, setting)
    if settings.type == "redis":
        return _build_redis_connection(connection)
    # For other connection types, the extra holds the fsspec storage options.
    options = _build_s3_options(connection) if connection.conn_type == "aws" else connection.extra_dejson
    return SinkConnection(url=str(settings.url), options=options)


def _get_connection(connection_id: str, setting: str) -> Connection:
    try:
        return BaseHook.get_connection(connection_id)
    except AirflowNotFoundException:
        raise InputError(f"Airflow has no connection {connection_id}. Add it, or change {setting}.") from None


def _build_redis_connection(connection: Connection) -> SinkConnection:
    """Reads the fields that the Redis provider defines."""
    extra = connection.extra_dejson
    if _is_true(extra.get("cluster")):
        raise InputError(
            f"Connection {connection.conn_id} is a Redis Cluster. A sink needs a single primary or a proxy."
        )
    scheme = "rediss" if _is_true(extra.get("ssl")) else "redis"
    options = {name: value for name, value in extra.items() if name.startswith("ssl_") and scheme == "rediss"}
    return SinkConnection(
        url=f"{scheme}://{connection.host}:{connection.port or 6379}/{extra.get('db') or 0}",
        options=options | {"username": connection.login or None, "password": connection.password or None},
    )


def _build_s3_options(connection: Connection) -> dict[str, Any]:
    """Reads the fields that the Amazon provider defines. Without keys, s3fs uses the worker's own credentials."""
    extra = connection.extra_dejson
    if extra.get("role_arn"):
        raise InputError(
            f"Connection {connection.conn_id} assumes a role, which a sink cannot. Put role_arn in an AWS profile on "
            "the workers, and name that in the connection's profile_name."
        )
    options = {
        "key": connection.login or extra.get("aws_access_key_id"),
        "secret": connection.password or extra.get("aws_secret_access_key"),
        "token": extra.get("aws_session_token"),
        "profile": extra.get("profile_name"),
        "endpoint_url": extra.get("endpoint_url"),
        "config_kwargs": extra.get("config_kwargs"),
        "client_kwargs": {name: extra[name] for name in ("region_name", "verify") if name in extra},
    }
    return {name: value for name, value in options.items() if value}


def _is_true(value: object) -> bool:
    return str(value).lower() == "true"


def _build_postgres_url(hook: Any) -> str:
    """With the hook's libpq parameters, and the driver that watchnext installs."""
    extras = hook.connection.extra_dejson
    parameters = {name: str(value) for name, value in extras.items() if name not in hook.ignored_extra_options}
    url = hook.sqlalchemy_url.set(drivername="postgresql+psycopg2").update_query_dict(parameters)
    return url.render_as_string(hide_password=False)

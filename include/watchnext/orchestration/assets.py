"""The assets of a feed's source and sinks, and the conversion of all its assets to OpenLineage datasets.

All have `watchnext://` URIs: Airflow fails a task whose asset has the URI of another asset with a different name, so
declaring a bucket or a table directly could collide with a team's own assets. The physical dataset is in `extra`.
"""

from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from airflow.sdk import Asset

from watchnext.settings import Settings
from watchnext.workspace import Workspace

_OBJECT_STORE_SCHEMES = ("s3", "gs", "abfs", "abfss", "hdfs")


def get_source_asset(workspace: Workspace) -> Asset:
    source = workspace.settings.source
    location = workspace.source_override or source.location
    return _create_asset(workspace.settings, "source", _name_dataset(location, source.events.table or "events"))


def get_sink_asset(settings: Settings, name: str) -> Asset:
    sink = settings.sinks[name]
    item = (sink.key or f"watchnext:{settings.feed}") if sink.type == "redis" else sink.table
    return _create_asset(settings, f"sinks/{name}", _name_dataset(sink.url, item))


def sanitize_uri(uri: SplitResult) -> SplitResult:
    """Airflow converts only assets whose scheme has a handler."""
    return uri


def convert_to_openlineage(asset: Asset, lineage_context: Any) -> Any:
    from openlineage.client.event_v2 import Dataset

    uri = urlsplit(asset.uri)
    default = {"namespace": f"watchnext://{uri.netloc}", "name": uri.path.lstrip("/")}
    dataset: Any = asset.extra.get("dataset") or default
    return Dataset(**dataset)


def _create_asset(settings: Settings, path: str, dataset: dict[str, str] | None = None) -> Asset:
    return Asset(
        name=f"watchnext_{path.replace('/', '.')}_{settings.feed}",
        uri=f"watchnext://{settings.feed}/{path}",
        extra={"dataset": dict(dataset)} if dataset else {},
    )


def _name_dataset(location: str | None, item: str) -> dict[str, str] | None:
    """OpenLineage's namespace and name of a path, or of `item` in a database. Credentials are left out."""
    if not location:
        return None
    if "://" not in location:
        return {"namespace": "file", "name": str(Path(location).expanduser().absolute())}
    # Split by hand, since a password may contain characters that end the authority for `urlsplit`.
    scheme, _, remainder = location.partition("://")
    host, _, path = remainder.rpartition("@")[2].partition("?")[0].partition("/")
    if scheme == "file":
        return {"namespace": "file", "name": f"/{path}"}
    if scheme in _OBJECT_STORE_SCHEMES:
        return {"namespace": f"{scheme}://{host}", "name": path}
    if "=" in host or "=" in path or "@" in remainder.partition("?")[2]:  # a connection string, which may hold a secret
        return None
    scheme = scheme.partition("+")[0].replace("postgresql", "postgres")
    return {"namespace": f"{scheme}://{host}", "name": f"{path}.{item}".lstrip(".")}

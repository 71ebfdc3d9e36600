"""Probes each dependency of a run, for `watchnext doctor`."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from watchnext.errors import SourceUnavailableError, WatchnextError, describe_outage
from watchnext.registry.schema import get_stored_revision
from watchnext.tasks import stages
from watchnext.workspace import Workspace


@dataclass(frozen=True)
class DiagnosticResult:
    part: str
    healthy: bool
    detail: str


def run_diagnostics(workspace: Workspace) -> Iterator[DiagnosticResult]:
    """Continues after a failure, so that one call reports all of them."""
    for part, probe in {
        "settings": _probe_settings,
        "source": _probe_source,
        "registry": _probe_registry,
        "storage": _probe_storage,
    }.items():
        try:
            yield DiagnosticResult(part, True, probe(workspace))
        except (WatchnextError, SourceUnavailableError) as error:
            yield DiagnosticResult(part, False, str(error))
        except Exception as error:
            if (outage := describe_outage(error)) is None:
                raise
            yield DiagnosticResult(part, False, outage)


def _probe_settings(workspace: Workspace) -> str:
    settings = workspace.settings
    stages.compatibility.validate_model_settings(settings.model_settings)
    channels = " and ".join(settings.operations.alerts.channels) or "the task logs only; see operations.alerts"
    return f"feed {settings.feed}, ranker {settings.ranker}, days in {settings.timezone}, alerts to {channels}"


def _probe_source(workspace: Workspace) -> str:
    if workspace.settings.source.connection_id and not workspace.source_override:
        return "not tried, since only the DAGs can read source.connection_id; give its URL with --source"
    return stages.completeness.probe_source(workspace.source, workspace.settings)


def _probe_registry(workspace: Workspace) -> str:
    engine = workspace.registry.engine
    with workspace.registry.locked():
        pass
    location = "/".join(part for part in (engine.url.host, engine.url.database) if part)
    return f"{engine.dialect.name} at {location}, revision {get_stored_revision(engine)}, writable"


def _probe_storage(workspace: Workspace) -> str:
    store, key = workspace.store, f"doctor-{uuid.uuid4().hex}"
    store.write_bytes(key, key.encode())
    store.read_bytes(key)
    store.delete(key)
    return f"{store.root}, writable, deletion verified"

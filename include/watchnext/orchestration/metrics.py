"""Sends a feed's gauges to Airflow's metrics backend, StatsD or OpenTelemetry."""

from airflow.sdk.observability.stats import Stats

from watchnext.reporting.metrics import collect_gauges
from watchnext.workspace import Workspace


def emit_metrics(workspace: Workspace) -> None:
    for gauge in collect_gauges(workspace):
        Stats.gauge(gauge.format_dotted_name(workspace.settings.feed), gauge.value)

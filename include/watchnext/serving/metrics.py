"""What Prometheus may scrape."""

import os
import time
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from watchnext.data.days import get_day_end
from watchnext.serving.handlers import get_health
from watchnext.serving.poller import RegistryPoller

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # where several workers share their request counts
_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 1)


class StateCollector(Collector):
    def __init__(self, poller: RegistryPoller) -> None:
        self._poller = poller

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now, zone = get_health(self._poller), self._poller.workspace.settings.timezone
        version = GaugeMetricFamily("watchnext_model_version", "The model being served.", labels=["arm"])
        age = GaugeMetricFamily("watchnext_lists_age_seconds", "Time since the lists' day ended.", labels=["arm"])
        instant = GaugeMetricFamily("watchnext_instant_ready", "1 once the model has loaded.", labels=["arm"])
        for arm, served in now["arms"].items():
            version.add_metric([arm], served["model_version"])
            age.add_metric([arm], time.time() - get_day_end(served["day"], zone))
            instant.add_metric([arm], served["instant"])
        yield from (version, age, instant)
        silence = now["registry_seen_seconds_ago"]
        yield GaugeMetricFamily("watchnext_registry_silence_seconds", "Time since the registry answered.", silence)
        yield GaugeMetricFamily("watchnext_exposures_waiting", "Exposures not yet written.", now["exposures_waiting"])


def create_collectors(poller: RegistryPoller) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(StateCollector(poller))
    ProcessCollector(registry=registry)
    return registry


class MetricsMiddleware:
    """Counts requests by the `kind` that their route sets, never by path, so that labels stay few."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        description = "Time taken to answer."
        seconds = Histogram(
            "watchnext_request_seconds", description, ["kind", "status"], registry=None, buckets=_BUCKETS
        )
        if METRICS_DIRECTORY_VARIABLE in os.environ:
            MultiProcessCollector(registry)
        else:
            registry.register(seconds)
        self._app, self._series = app, cache(seconds.labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, record_status)
        finally:
            self._series(scope.get("kind", "other"), status).observe(time.perf_counter() - start)

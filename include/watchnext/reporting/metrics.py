"""A feed's quality, verdicts, freshness and step times as gauges, for Prometheus and Airflow's metrics backend."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, get_args

from watchnext.records import Verdict
from watchnext.reporting.report import Report, build_report
from watchnext.reporting.status import build_status
from watchnext.workspace import Workspace

DESCRIPTIONS = {
    "live_model_version": "Version of the model behind the live lists.",
    "live_users": "Users with a live list.",
    "live_age_seconds": "Time since the end of the live lists' day.",
    "pinned": "1 while a model is pinned.",
    "problems": "Problems that `watchnext status` lists.",
    "sink_lag_seconds": "Time since the first change that the sink lacks.",
    "verdict": "1 for the latest day's verdict, 0 for the others.",
    "run_finished_timestamp_seconds": "Unix time of the latest day's verdict.",
    "failed_checks": "Checks that failed or warned in the latest run.",
    "ndcg20": "NDCG@20 on the latest holdout.",
    "recall100": "Recall@100 on the latest holdout.",
    "randomized_rate": "Mean outcome per randomized impression of a listed video.",
    "step_seconds": "Duration of a step in the latest run, summed over its mapped tasks.",
    "step_peak_bytes": "Peak memory of a step in the latest run.",
}


class Gauge(NamedTuple):
    name: str
    value: float
    labels: tuple[tuple[str, str], ...] = ()

    def format_dotted_name(self, feed: str) -> str:
        """With the label values in the name, since plain StatsD has no tags."""
        return ".".join(["watchnext", feed, self.name, *(value for _, value in self.labels)])


def collect_gauges(workspace: Workspace) -> list[Gauge]:
    status = build_status(workspace)
    gauges = [Gauge("problems", len(status.problems))]
    if live := status.live:
        gauges += [
            Gauge("live_model_version", live.version),
            Gauge("live_users", live.users),
            Gauge("live_age_seconds", live.age_hours * 3600),
            Gauge("pinned", float(live.pinned_at is not None)),
        ]
    gauges += [Gauge("sink_lag_seconds", sink.lag_seconds, (("sink", sink.name),)) for sink in status.sinks]
    if status.runs:
        with workspace.registry.read() as db:
            gauges += collect_run_gauges(build_report(db))
    return gauges


def collect_run_gauges(report: Report) -> Iterator[Gauge]:
    for verdict in get_args(Verdict):
        yield Gauge("verdict", float(verdict == report.verdict), (("verdict", verdict),))
    yield Gauge("run_finished_timestamp_seconds", report.finished_at.timestamp())
    yield Gauge("failed_checks", sum(not check.passed for check in report.checks))
    for system, segments in (report.evaluation.metrics if report.evaluation else {}).items():
        for segment, metrics in segments.items():
            labels = ("system", system), ("segment", segment)
            yield Gauge("ndcg20", metrics.ndcg20, labels)
            yield Gauge("recall100", metrics.recall100, labels)
    for system, estimate in (report.evaluation.randomized if report.evaluation else {}).items():
        for outcome, rate in estimate.rates.items():
            yield Gauge("randomized_rate", rate.mean, (("system", system), ("outcome", outcome)))
    costs_by_step = defaultdict(list)
    for cost in report.steps:
        costs_by_step[re.sub(r"\W+", "_", re.sub(r" \d+$", "", cost.step))].append(cost)
    for step, costs in costs_by_step.items():
        yield Gauge("step_seconds", sum(cost.seconds for cost in costs), (("step", step),))
        yield Gauge("step_peak_bytes", max(cost.peak_megabytes for cost in costs) * 2**20, (("step", step),))


def format_prometheus_text(workspace: Workspace) -> str:
    import prometheus_client as prometheus

    registry, families = prometheus.CollectorRegistry(), {}
    for gauge in collect_gauges(workspace):
        labels = {"feed": workspace.settings.feed, **dict(gauge.labels)}
        if gauge.name not in families:
            description = DESCRIPTIONS[gauge.name]
            families[gauge.name] = prometheus.Gauge(
                gauge.name, description, list(labels), "watchnext", registry=registry
            )
        families[gauge.name].labels(**labels).set(gauge.value)
    return prometheus.generate_latest(registry).decode()

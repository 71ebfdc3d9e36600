"""Experiments as text, for a terminal or a task's log."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from watchnext.experiments.report import METRICS, ExperimentPhase, Lift
from watchnext.reporting.report_text import build_table, to_plain_text

_HEADERS = ("Per user", "Control", "Arm", "Lift", "Interval", "Detectable", "CUPED removed", "Finding")


def format_phases(phases: list[ExperimentPhase]) -> RenderableType:
    if not phases:
        return to_plain_text("No experiment has run. docs/experiments.md shows how to set one up.")
    return Group(*(part for phase in phases for part in _format_phase(phase)))


def _format_phase(phase: ExperimentPhase) -> Iterator[RenderableType]:
    settings = phase.settings
    days = f"from {phase.first_day}, day {len(phase.looks)} of {settings.analysis.days}"
    yield to_plain_text(f"{settings.name}, read {phase.number}: {phase.state}, {days}", "bold")
    yield to_plain_text(phase.summary)
    if phase.caveat:
        yield to_plain_text(phase.caveat)
    if phase.state in ("ended", "stopped"):
        yield to_plain_text(phase.reason)
    for look in phase.looks[-1:]:
        arms = ", ".join(f"{arm} ({phase.rankers[arm]}) {users:,}" for arm, users in look.users.items())
        yield to_plain_text(f"Users: {arms}; sample ratio p = {look.sample_ratio_p:.2g}.")
        for arm, lifts in look.lifts.items():
            title = f"{arm} against {next(iter(settings.arms))}" + (" (void)" if phase.state == "void" else "")
            yield ""
            yield build_table(
                title, _HEADERS, [(METRICS[metric], *_format_lift_cells(lift)) for metric, lift in lifts.items()]
            )


def _format_lift_cells(lift: Lift) -> list[str]:
    figures = [""] * 4
    if lift.lift is not None:
        interval = f"{lift.low:+.1%} to {lift.high:+.1%}"
        figures = [f"{lift.lift:+.1%}", interval, f"{lift.detectable:.1%}", f"{lift.variance_removed:.0%}"]
    return [f"{lift.control_mean:.4g}", f"{lift.mean:.4g}", *figures, lift.finding.replace("_", " ")]

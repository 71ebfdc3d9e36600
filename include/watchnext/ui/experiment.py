"""The experiment's page: one read in full, and the others in a line each."""

from markupsafe import Markup

from watchnext.experiments.report import METRICS, ExperimentPhase
from watchnext.tasks.experiments import read_reports
from watchnext.ui.charts import render_lift_chart
from watchnext.ui.links import Links
from watchnext.ui.rendering import render_template
from watchnext.workspace import Workspace


def render_experiment_page(workspace: Workspace, links: Links, number: int | None = None) -> str:
    """The read with this number, or else the newest."""
    with workspace.registry.read() as db:
        reads = read_reports(db)
    read = next((one for one in reads if one.number == number), reads[0] if reads else None)
    charts = {arm: _render_arm_chart(read, arm) for arm in read.looks[-1].lifts} if read and read.looks else {}
    return render_template("experiment.html", links=links, reads=reads, read=read, charts=charts, metrics=METRICS)


def _render_arm_chart(read: ExperimentPhase, arm: str) -> Markup | None:
    """Of the metric that decides."""
    metric = next(iter(read.looks[-1].lifts[arm]))
    lifts = {
        look.day: (found.low, found.lift, found.high)
        for look in read.looks
        if (found := look.lifts.get(arm, {}).get(metric))
        and found.low is not None
        and found.lift is not None
        and found.high is not None
    }
    return render_lift_chart(lifts, read.end) if lifts else None

"""### Reads the A/B experiment

Runs whenever new lists go live, and measures each arm against the control on the same data. The log of `measure`
holds the report, as does the watchnext page. The intervals allow for a look every day, so act on any verdict.

| The report says | It means | Do |
|---|---|---|
| better, worse | The interval leaves out zero. | Make the winner's settings the feed's own. |
| flat | A lift that matters would have shown by now. | Stop the experiment. |
| too early | Such a lift could still be hiding. | Wait. |
| void | An arm changed, and a new read began. | Go by the new read. |
| withheld, and `check_split` is red | The arms' sizes do not fit their shares. | Find where users are lost. |

It changes nobody's lists: the daily DAG builds the arms, from `experiment` in the settings.
"""

from airflow.sdk import DAG, task

from watchnext.orchestration.alerts import StoppedByCheck
from watchnext.orchestration.execution import build_dag_options, run_task
from watchnext.orchestration.feeds import get_lists_asset, load_feeds
from watchnext.reporting.status import Problem


@task
def measure() -> list[str]:
    """The same as `watchnext experiment report`."""
    from watchnext.reporting.experiment_text import format_phases
    from watchnext.reporting.report_text import render_to_string
    from watchnext.tasks import experiments

    phases = run_task(experiments.analyze_experiment)
    print(render_to_string(format_phases(phases)))
    return [phase.summary for phase in phases if phase.state == "running" and "imbalanced" in phase.verdicts.values()]


@task
def check_split(problems: list[str]) -> None:
    """Fails while the running experiment has a sample ratio mismatch."""
    for cause in problems:
        title, next_step = "The experiment's split is off", "Stop it with `watchnext experiment stop`."
        raise StoppedByCheck(Problem(kind="unbalanced-split", title=title, cause=cause, next_step=next_step))


for settings in (workspace.settings for workspace in load_feeds(__file__)):
    with DAG(
        **build_dag_options("experiment", settings),
        schedule=[get_lists_asset(settings)],
        max_active_runs=1,
        doc_md=__doc__,
    ):
        check_split(measure())

"""### Searches the ranker's settings

Trigger it and fill in the form. It changes nothing that users get.

The search sees only holdouts before the last one. Its winner then meets the feed's own settings on that last holdout,
and the log of `confirm` says `better`, `worse` or `noise` and prints a settings file to copy from.

Each trial is stored as it ends. Clear a failed task to resume, or trigger the same day with more trials.
"""

from typing import Any

from airflow.sdk import Param, dag, task

from watchnext.orchestration.execution import build_dag_options, run_source_task, run_task
from watchnext.orchestration.feeds import load_feeds
from watchnext.tuning import dag_tasks

FORM = {
    "day": Param(None, type=["null", "string"], format="date", description="The last day; by default, yesterday."),
    "trials": Param(30, type="integer", minimum=1, description="Each trains one model for each split."),
    "splits": Param(3, type="integer", minimum=1, description="Holdouts to search on, before the last day's own."),
}


@task
def export(params: Any = None) -> str:
    """Takes a snapshot for each split, and one for the confirmation."""
    return run_source_task(dag_tasks.plan_study, params["splits"])


@task
def search(study: str, params: Any = None) -> None:
    """Runs the trials that are not stored yet. If it finds the log too short, trigger again with fewer splits."""
    run_task(dag_tasks.run_trials, study, params["trials"])


@task
def confirm(study: str, params: Any = None) -> str:
    """Measures the winner on the unseen holdout. Returns where the settings file is among the feed's artifacts."""
    text, settings_key = run_task(dag_tasks.confirm_best_trial, study, params["trials"])
    print(text)
    return settings_key


for settings in (workspace.settings for workspace in load_feeds(__file__)):

    @dag(**build_dag_options("tune", settings), schedule=None, max_active_runs=1, params=FORM, doc_md=__doc__)
    def watchnext_tune() -> None:
        study = export()
        search(study) >> confirm(study)

    watchnext_tune()

"""### Changes what users get, by hand

Trigger it and fill in the form. Your name and your reason go into the audit trail.

| Action | Fill in | What happens |
|---|---|---|
| `promote` | version | A held or rejected model goes live, and becomes the reference. |
| `rollback` | version, or leave it empty | That model, or the one before, is back with its lists, and is pinned. |
| `unpin` | | New models may go live again, from the next run. |
| `block`, `unblock` | videos | They leave every list at once, or return. |
| `accept` | checks, day | Those data checks may fail on that day and the next few, and the day runs again. |

If `apply` fails, nothing has changed, and its log says why.
"""

from datetime import date
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, Param, task
from airflow.sdk.log import redact

from watchnext.errors import InputError
from watchnext.orchestration.alerts import describe_failure
from watchnext.orchestration.execution import build_dag_options, open_task_workspace, run_task
from watchnext.orchestration.feeds import get_dag_id, get_lists_asset, load_feeds
from watchnext.registry.audit import AuditContext
from watchnext.tasks import admin, takedowns
from watchnext.tasks.announcements import record_announcement

FORM = {
    "action": Param("promote", enum=["promote", "rollback", "unpin", "block", "unblock", "accept"]),
    "reason": Param("", type="string", description="Why, for the audit trail. Required."),
    "version": Param(None, type=["null", "integer"], description="For promote, and to roll back to a version."),
    "videos": Param(None, type=["null", "array"], items={"type": "string"}, description="Ids, one on each line."),
    "checks": Param(None, type=["null", "array"], items={"type": "string"}, description="Names, one on each line."),
    "day": Param(None, type=["null", "string"], format="date", description="For accept; by default the latest."),
    "state_token": Param(
        None, type=["null", "string"], description="Leave empty. The pages' forms set it, to refuse a stale form."
    ),
}
MESSAGE_KEY = "message"  # the XCom that the pages' forms show


# A retry after a lost response would roll back two models.
@task(retries=0, multiple_outputs=False)
def apply(params: Any = None, dag_run: Any = None, ti: Any = None) -> dict[str, Any] | None:
    """Applies the action. Returns the configuration of the daily run that must follow, if any."""
    try:
        message, daily_conf = apply_action(params, dag_run.triggering_user_name or "airflow")
    except Exception as error:
        ti.xcom_push(MESSAGE_KEY, str(redact(describe_failure(error, "The action").cause)))
        raise
    print(message)
    ti.xcom_push(MESSAGE_KEY, message)
    return daily_conf


def apply_action(params: Any, user_name: str) -> tuple[str, dict[str, Any] | None]:
    with open_task_workspace() as workspace:
        audit_context, state_token = AuditContext(user_name, params["reason"]), params["state_token"]
        match params["action"]:
            case "promote" if params["version"] is None:
                raise InputError("Fill in the version to promote. The held run's log names it.")
            case "promote":
                return run_task(admin.promote, params["version"], audit_context, state_token), None
            case "rollback":
                return run_task(admin.roll_back, params["version"], audit_context, state_token), None
            case "unpin":
                return admin.unpin(workspace, audit_context, state_token), None
            case "block":
                return takedowns.block_videos(workspace, params["videos"] or [], audit_context), None
            case "unblock":
                return takedowns.unblock_videos(workspace, params["videos"] or [], audit_context), None
        day = date.fromisoformat(params["day"]) if params["day"] else None
        first_day, last_day = admin.accept(workspace, params["checks"] or [], day, audit_context, state_token)
        return f"Accepted from {first_day} until {last_day}.", {"day": str(first_day), "wait": False}


@task.branch
def follow_up(params: Any = None) -> str | None:
    """An accepted day must run again. Every other action but `unpin` has changed the lists."""
    return {"accept": "run_day_again", "unpin": None}.get(params["action"], "announce")


@task
def announce() -> None:
    """Updates the lists' asset."""
    with open_task_workspace() as workspace:
        record_announcement(workspace)


for settings in (workspace.settings for workspace in load_feeds(__file__)):
    with DAG(**build_dag_options("promote", settings), schedule=None, params=FORM, doc_md=__doc__):
        rerun = apply()
        again = TriggerDagRunOperator(
            task_id="run_day_again",
            trigger_dag_id=get_dag_id("daily", settings),
            trigger_run_id="accepted__{{ run_id }}",  # the accept form follows this run
            logical_date=None,
            conf=rerun,
            doc_md="Starts the daily DAG on the day whose checks were accepted.",
        )
        rerun >> follow_up() >> [announce.override(outlets=[get_lists_asset(settings)])(), again]

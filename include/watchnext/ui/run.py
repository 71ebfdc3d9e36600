"""One attempt at a day: its verdict and evidence, its progress, or its failure. In Airflow, or as a file."""

from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from watchnext.errors import InputError
from watchnext.registry import attempts, live, models
from watchnext.registry.database import Transaction
from watchnext.reporting.report import Report, StepCost, build_attempt_report
from watchnext.storage.store import Store
from watchnext.tasks import previews
from watchnext.ui.charts import render_learning_chart
from watchnext.ui.links import Links
from watchnext.ui.rendering import render_template
from watchnext.workspace import Workspace


def render_run_page(
    workspace: Workspace,
    links: Links,
    day: date | None = None,
    key: str | None = None,
    dag_run_id: str | None = None,
    active_dag_run_ids: Collection[str] | None = None,
) -> str:
    """The attempt `key`, the last one of `dag_run_id`, or the one that represents `day`, by default the latest."""
    with workspace.registry.read() as db:
        all_attempts = attempts.list_attempts(db, None, active_dag_run_ids)
        by_day = attempts.select_day_attempts(all_attempts)
        day = day or max(by_day, default=None)
        day_attempts = [attempt for attempt in all_attempts if attempt.day == day]
        if key or dag_run_id:
            matches = [a for a in day_attempts if (a.key == key if key else a.dag_run_id == dag_run_id)]
            attempt = matches[-1] if matches else None
        else:
            attempt = by_day.get(day) if day else None
        values: dict[str, Any] = {
            "links": links,
            "day": day,
            "attempt": attempt,
            "day_attempts": day_attempts,
            "earlier": max((other for other in by_day if day and other < day), default=None),
            "later": min((other for other in by_day if day and other > day), default=None),
        }
        result = attempts.find_result(db, key=attempt.key) if attempt else None
        if result is None:
            values |= {"dag_run_id": dag_run_id, "settings": workspace.settings, "live": live.get_live_state(db)}
            return render_template("run_unfinished.html", **values)
        report = build_attempt_report(db, result)
        actions, unavailable_reason = _list_actions(db, workspace, report)
    return _render_report(report, actions=actions, unavailable_reason=unavailable_reason, **values)


def write_run_page(report: Report, output_path: Path) -> None:
    if output_path.is_dir():
        raise InputError(f"{output_path} is a directory. Name a file, such as {output_path / 'report.html'}.")
    page = _render_report(report, attempt=report.attempt, day_attempts=report.attempts)
    Store(output_path.resolve().parent).write_bytes(output_path.name, page.encode())


def _list_actions(db: Transaction, workspace: Workspace, report: Report) -> tuple[set[str], str]:
    """The forms that can apply to this attempt now, and why the one that its verdict calls for cannot."""
    actions = set()
    try:
        if report.verdict == "bad_data":
            if attempts.get_latest_result(db, report.day).key == report.attempt_key:
                actions.add("run")
                names = [check.name for check in report.checks if check.status == "failed"]
                previews.preview_acceptance(db, workspace.settings, names, report.day)
                actions.add("accept")
        elif report.model and report.version and report.version != report.live_version:
            if report.verdict in ("held", "rejected"):
                previews.preview_promotion(db, report.version)
                actions.add("promote")
            elif models.has_served(db, report.model.key):
                previews.preview_rollback(db, report.version)
                actions.add("rollback")
    except InputError as error:
        return actions, str(error) if report.stopped_by_check else ""
    return actions, ""


def _render_report(report: Report, **values: Any) -> str:
    training, evaluation = report.model.training if report.model else {}, report.evaluation
    curve = training.get("learning_curve") or []
    unit = next((name for name in curve[0] if name != "ndcg20"), "") if curve else ""
    return render_template(
        "run.html",
        report=report,
        holdout_start=datetime.fromtimestamp(evaluation.holdout_start, UTC) if evaluation else None,
        holdout_end=datetime.fromtimestamp(evaluation.holdout_end, UTC) if evaluation else None,
        training=training,
        curve=render_learning_chart(curve, unit, training.get(unit)) if len(curve) > 1 else None,
        curve_unit=unit,
        steps=_group_step_costs(report.steps),
        **values,
    )


def _group_step_costs(costs: list[StepCost]) -> dict[str, list[StepCost]]:
    """Folds and shards, under their step's name."""
    steps = defaultdict(list)
    for cost in costs:
        steps[cost.step.rstrip("0123456789 ")].append(cost)
    return steps

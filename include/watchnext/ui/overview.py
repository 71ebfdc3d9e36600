"""The overview: what is live, how good it is, and the state of each day."""

from collections.abc import Collection
from datetime import date

from watchnext.data.days import get_day_of
from watchnext.registry import attempts
from watchnext.registry.tables import get_current_time
from watchnext.reporting.status import build_status
from watchnext.ui.charts import QualityPoint, render_quality_chart
from watchnext.ui.day_calendar import Calendar
from watchnext.ui.links import Links
from watchnext.ui.rendering import render_template
from watchnext.workspace import Workspace

WINDOW_DAY_COUNTS = 30, 90, 365


def render_overview_page(
    workspace: Workspace,
    links: Links,
    day_count: int = 90,
    until: date | None = None,
    active_dag_run_ids: Collection[str] | None = None,
) -> str:
    status = build_status(workspace, active_dag_run_ids=active_dag_run_ids)
    today = get_day_of(get_current_time().timestamp(), workspace.settings.timezone)
    with workspace.registry.read() as db:
        all_attempts = attempts.list_attempts(db, None, active_dag_run_ids)
        if not all_attempts:
            return render_template("overview_empty.html", links=links)
        calendar = Calendar.create(attempts.select_day_attempts(all_attempts), today, day_count, until)
        results = attempts.select_day_attempts([attempt for attempt in all_attempts if attempt.verdict])
        live_results = [attempt for attempt in all_attempts if status.live and attempt.version == status.live.version]
        live_attempt = next(iter(attempts.select_day_attempts(live_results).values()), None)
        evaluations = attempts.get_evaluations(db, calendar.days[0], calendar.days[-1])
        if live_attempt:
            evaluations |= attempts.get_evaluations(db, live_attempt.day, live_attempt.day)
    points = [
        QualityPoint.create(attempt, evaluations[attempt.key], links.get_run_url(day, attempt.key))
        for day in calendar.days
        if (attempt := results.get(day)) and attempt.key in evaluations
    ]
    realized_by_day = {result.day: result for evaluation in evaluations.values() for result in evaluation.realized}
    realized = tuple(realized_by_day[day] for day in sorted(realized_by_day))
    return render_template(
        "overview.html",
        links=links,
        status=status,
        settings=workspace.settings,
        latest_attempt=calendar.attempts[max(calendar.attempts)],
        live_attempt=live_attempt,
        live_evaluation=evaluations.get(live_attempt.key) if live_attempt else None,
        realized=realized[-1] if realized else None,
        chart=render_quality_chart(tuple(points), realized) if points else None,
        day_count=day_count,
        window_day_counts=WINDOW_DAY_COUNTS,
        calendar=calendar,
        recent_attempts=sorted(all_attempts, key=lambda attempt: attempt.started_at, reverse=True)[:10],
    )

"""Data checks on the number and timing of rows."""

import math
from datetime import timedelta
from statistics import median

from watchnext.checks.data.context import (
    EVENTS_PER_SESSION,
    MIN_EVENTS,
    MIN_REFERENCE_DAYS,
    RECENT_DAYS,
    REPAIR_ADVICE,
    STANDARD_ERRORS,
    DataCheckContext,
    skip_check,
)
from watchnext.records import Check

_TOO_FEW_DAYS = f"there are fewer than {MIN_REFERENCE_DAYS} earlier days to compare with"
_TOO_FEW_EVENTS = f"there are fewer than {MIN_REFERENCE_DAYS} earlier days of {MIN_EVENTS} events"
_EMPTY_HOUR_SHARE = 0.05  # of the events expected in it


def check_volume(context: DataCheckContext) -> Check:
    if len(context.earlier) < MIN_REFERENCE_DAYS:
        return skip_check("volume", _TOO_FEW_DAYS)
    rows, usual = context.today.counted, median(day.counted for day in context.earlier)
    high = max(usual, context.earlier[-1].counted)  # a log that grows fast outruns its median
    too_few = rows < context.limits.min_volume * usual and _do_counts_differ(rows, usual)
    bot_event_count = context.today.rows - rows
    bot_note = f", and {bot_event_count:,} more from one user, perhaps a bot" if bot_event_count else ""
    too_many = rows > context.limits.max_volume * high and _do_counts_differ(rows, high)
    return Check(
        name="volume",
        passed=not (too_few or too_many),
        figure=rows / usual,
        threshold=context.limits.max_volume if rows > usual else context.limits.min_volume,
        detail=f"{rows:,} events on {context.today.day}, {rows / usual:.2f} times the usual {usual:,.0f}{bot_note}.",
        next_step=f"Look for {'bots or a replayed load' if rows > usual else 'a load that failed'}. {REPAIR_ADVICE}",
        violations={"too many" if too_many else "too few": abs(math.log(rows / usual))} if too_few or too_many else {},
    )


def check_freshness(context: DataCheckContext) -> Check:
    if len(context.earlier) < MIN_REFERENCE_DAYS:
        return skip_check("freshness", _TOO_FEW_EVENTS)
    hours = context.today.hours
    earlier = [day.hours + [0] * (len(hours) - len(day.hours)) for day in context.earlier]
    usual = [median(day[hour] for day in earlier) for hour in range(len(hours))]
    if sum(usual) < MIN_EVENTS:
        return skip_check("freshness", _TOO_FEW_EVENTS)
    # A holiday lowers every hour, so an hour is judged against today's own level. A surge must not raise that.
    level = min(1.0, sum(hours) / sum(usual))
    empty = [hour for hour, count in enumerate(hours) if count < _EMPTY_HOUR_SHARE * level * usual[hour]]
    share = sum(usual[hour] for hour in empty) / sum(usual)
    expected = min(context.today.counted / (1 - share), sum(usual)) * share if share < 1 else sum(usual)
    listed = ", ".join(f"{hour:02}" for hour in empty)
    return Check(
        name="freshness",
        passed=share <= context.limits.max_missing_share or not _do_counts_differ(0, expected),
        figure=share,
        threshold=context.limits.max_missing_share,
        detail=f"Hours {listed} of {context.today.day} are nearly empty, but usually hold {share:.0%} of the events."
        if empty
        else "Every hour that is usually busy has events.",
        next_step=f"The day looks half-loaded. {REPAIR_ADVICE}",
        violations={_get_gap_subject(empty): share} if empty else {},
    )


def check_missing_days(context: DataCheckContext) -> Check:
    if len(context.earlier) < MIN_REFERENCE_DAYS or median(day.counted for day in context.earlier) < MIN_EVENTS:
        return skip_check("missing_days", _TOO_FEW_EVENTS)
    present = {file.day for file in context.export.snapshot.days[1:-1]}
    recent = (context.today.day - timedelta(days=back) for back in range(min(RECENT_DAYS, len(present)), 0, -1))
    missing = [str(day) for day in recent if day > context.earlier[0].day and day not in present]
    return Check(
        name="missing_days",
        passed=not missing,
        figure=len(missing),
        threshold=0,
        detail=f"No events on {', '.join(missing)}." if missing else "Every recent day has events.",
        next_step="Load those days at the source; the next export picks them up.",
        # Stopping here would keep the feed stale for a week after an outage that nobody can repair.
        blocking=False,
    )


def check_table_sizes(context: DataCheckContext) -> Check:
    """Without its row in `videos`, a removed video would be served again."""
    counts, limit = context.export.snapshot.counts, context.limits.min_table_share
    earlier = {table: rows for table, rows in context.export.earlier_counts.items() if rows}
    share, table = min(((counts[table] / rows, table) for table, rows in earlier.items()), default=(None, ""))
    shrunk = share is not None and share < limit
    if context.export.empty_tables and not shrunk:
        detail = f"The source's {' and '.join(context.export.empty_tables)} table has no rows."
    elif share is None:
        return skip_check("table_sizes", "no earlier snapshot has a videos or users table")
    else:
        detail = f"{table} has {counts[table]:,} rows, and had {earlier[table]:,} in the last days' snapshots."
    return Check(
        name="table_sizes",
        passed=not (shrunk or context.export.empty_tables),
        figure=share,
        threshold=limit,
        detail=detail,
        next_step="See whether that table was being reloaded, and run again; or accept this check by name.",
        blocking=shrunk,
        violations={
            name: math.log(rows / max(counts[name], 1)) for name, rows in earlier.items() if counts[name] < limit * rows
        },
    )


def check_partial_columns(context: DataCheckContext) -> Check:
    descriptions = context.export.partial_columns
    return Check(
        name="partial_columns",
        passed=not descriptions,
        figure=len(descriptions),
        threshold=0,
        detail=f"{'; '.join(descriptions)}." if descriptions else "All files of each table have the same columns.",
        next_step="Rows of those files have no value in that column. Rewrite the files, or leave the column out.",
        blocking=False,
    )


def check_rows_set_aside(context: DataCheckContext) -> Check:
    descriptions = [f"{f.rows:,} in {f.table} where {f.reason} ({f.samples[0]})" for f in context.export.set_aside]
    return Check(
        name="rows_set_aside",
        passed=not descriptions,
        figure=context.export.rows_set_aside,
        threshold=0,
        detail=f"Rows set aside: {'; '.join(descriptions)}." if descriptions else "Every row could be used.",
        next_step="Correct those rows at the source; the next export picks them up.",
        blocking=False,
    )


def check_late_rows(context: DataCheckContext) -> Check:
    """Only a report: late events are in the snapshot, and many sources have them every day."""
    late, read = context.export.late_by_day, len(context.export.days_reread)
    days = ", ".join(f"{rows:,} on {day}" for day, rows in sorted(late.items())[-RECENT_DAYS:])
    found = (
        f"{context.export.late_rows:,} events came after their day was exported: {days}"
        if late
        else "No event came late"
    )
    return Check(
        name="late_rows",
        passed=True,
        figure=context.export.late_rows,
        threshold=None,
        detail=f"{found}. Read {read:,} of {len(context.export.snapshot.days):,} days from the source.",
    )


def check_excluded_days(context: DataCheckContext) -> Check:
    excluded = context.export.snapshot.excluded_days
    listed = ", ".join(f"{entry.day} ({', '.join(entry.checks)})" for entry in excluded)
    return Check(
        name="excluded_days",
        passed=not excluded,
        figure=len(excluded),
        threshold=0,
        detail=f"Left out of the label windows and the holdout, as unrepaired and unaccepted bad_data: {listed}."
        if excluded
        else "No day is left out of the label windows or the holdout.",
        next_step="Repair those days at the source, or accept their checks by name; the next export includes them.",
        blocking=False,
    )


def _get_gap_subject(empty_hours: list[int]) -> str:
    return "empty morning hours" if median(empty_hours) < 12 else "empty hours after noon"


def _do_counts_differ(first: float, second: float) -> bool:
    """Whether chance cannot explain the gap. The square root of a Poisson count has a standard error of a half."""
    return 2 * abs(math.sqrt(first) - math.sqrt(second)) > STANDARD_ERRORS * math.sqrt(EVENTS_PER_SESSION)

"""Data checks on the distribution of values."""

import math
from collections.abc import Mapping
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
from watchnext.data.snapshots.manifest import DayFile
from watchnext.data.sources.schema import WATCH_COLUMNS
from watchnext.records import Check

_MAX_MEDIAN_WATCH_SECONDS = 6 * 3_600
_MAX_HEARTBEAT_SHARE = 0.5
_MIN_REMOVALS = 3  # fewer may well have been restored
_LOW_VOLUME_SHARE = 0.65  # of the usual volume


def check_watch_time_unit(context: DataCheckContext) -> Check:
    excluded = {entry.day for entry in context.export.snapshot.excluded_days}
    files = [file for file in context.export.snapshot.days if file.day not in excluded]
    medians = [(file.day, file.median_watch_seconds) for file in files if _has_watches(file)]
    if context.today.median_watch_seconds is None:
        return skip_check("watch_time_unit", "there are too few watch times to compare")
    limit, findings = context.limits.max_unit_ratio, []
    # The oldest days are the baseline: a trailing one would adopt the wrong unit within a week.
    if len(medians) > 1:
        before = median(value or 0 for _, value in medians[: min(RECENT_DAYS, len(medians) // 2)])
        for day, value in medians[-RECENT_DAYS:]:
            ratio = (value or 0) / before
            finding = f"The median watch on {day} is {ratio:.3g} times that of the log's first days."
            findings.append((max(ratio, 1 / ratio), finding, "longer" if ratio > 1 else "shorter"))
    if ratios := [profile.watch_to_duration for profile in context.export.profiles if profile.watch_to_duration]:
        ratio = median(ratios)
        # Few people may finish a long video, so only a far smaller share of it is suspect.
        finding = f"One watch in ten reaches {ratio:.3g} times the video's duration."
        findings.append((max(ratio, 0.1 / ratio), finding, "longer" if ratio > 1 else "shorter"))
    elif (usual := context.today.median_watch_seconds) > _MAX_MEDIAN_WATCH_SECONDS:
        findings.append(
            (limit * usual / _MAX_MEDIAN_WATCH_SECONDS, f"The median watch lasts {usual / 3_600:.0f} hours.", "longer")
        )
    if not findings:
        return skip_check("watch_time_unit", "there are too few watch times to compare")
    figure, finding, _ = max(findings)
    return Check(
        name="watch_time_unit",
        passed=figure <= limit,
        figure=figure,
        threshold=limit,
        detail=finding,
        next_step="See whether watch_seconds or duration_seconds is in milliseconds. If it is throughout, set "
        "source.watch_unit or source.duration_unit; if from one day on, repair those days and run again.",
        violations={direction: math.log(factor) for factor, _, direction in sorted(findings) if factor > limit},
    )


def check_nulls(context: DataCheckContext) -> Check:
    names = sorted({name for day in context.earlier for name in day.filled})

    def compute_null_shares(day: DayFile) -> dict[str, float]:
        return {name: 1 - day.filled.get(name, 0) / day.counted for name in names}

    empty = [name for name in WATCH_COLUMNS if name in context.export.empty_columns]
    if empty and context.today.filled.keys().isdisjoint(WATCH_COLUMNS):
        return Check(
            name="nulls",
            passed=False,
            figure=1,
            threshold=context.limits.max_null_rise,
            detail=f"{empty[0]} is missing from every event, so each would count as a qualified watch.",
            next_step=f'Fill the column, or leave it out with source.events.columns.{empty[0]}="".',
            violations={"empty watch_seconds": 1},
        )
    shifts = _compute_shifts(
        compute_null_shares(context.today), list(map(compute_null_shares, context.earlier)), increases_only=True
    )
    return _check_largest_shift("nulls", shifts, context, context.limits.max_null_rise, "events without {}")


def check_duplicates(context: DataCheckContext) -> Check:
    def compute_duplicate_share(file: DayFile) -> dict[str, float]:
        copies = context.export.duplicates_by_day.get(file.day, 0)
        return {"duplicates": copies / (copies + file.rows)}

    shifts = _compute_shifts(
        compute_duplicate_share(context.today), list(map(compute_duplicate_share, context.earlier)), increases_only=True
    )
    check = _check_largest_shift(
        "duplicates", shifts, context, context.limits.max_duplicate_rise, "rows that are exact {}"
    )
    # Copies count once, so a day loaded twice does no harm. Copies that took the place of other events do.
    displaced = bool(shifts) and context.today.counted < _LOW_VOLUME_SHARE * median(
        day.counted for day in context.earlier
    )
    return check.model_copy(update={"blocking": displaced})


def check_drift(context: DataCheckContext) -> Check:
    profiles = {profile.day: profile.rates for profile in context.export.profiles}

    def get_rates(file: DayFile) -> dict[str, float]:
        return file.rates | profiles.get(file.day, {})

    shifts = _compute_shifts(get_rates(context.today), list(map(get_rates, context.earlier)), increases_only=False)
    return _check_largest_shift("drift", shifts, context, context.limits.max_drift, 'events with "{}"')


def check_heartbeats(context: DataCheckContext) -> Check:
    if context.today.counted < MIN_EVENTS:
        return skip_check("heartbeats", f"the day has fewer than {MIN_EVENTS} events")
    share = context.export.profiles[-1].heartbeat_share
    passed = share <= _MAX_HEARTBEAT_SHARE
    detail = f"{share:.0%} of the events on {context.today.day} follow one of the same user and video within a minute."
    advice = " They are heartbeats, not viewings: set source.heartbeat_gap_seconds=120 to merge them."
    return Check(
        name="heartbeats",
        passed=passed,
        figure=share,
        threshold=_MAX_HEARTBEAT_SHARE,
        detail=detail if passed else detail + advice,
        next_step='If each row holds the playback position, also set source.heartbeat_values="positions".',
    )


def check_qualified_watches(context: DataCheckContext) -> Check:
    passed, labels = context.export.has_qualified_watch, context.export.snapshot.labels
    rule = f"{labels.min_watch_seconds:g} seconds, or {labels.min_watch_ratio:.0%} of the video"
    return Check(
        name="qualified_watches",
        passed=passed,
        figure=int(passed),
        threshold=1,
        detail="The log has qualified watches." if passed else f"No event is a qualified watch ({rule}).",
        next_step="Check source.watch_unit, source.watch_ratio_unit and the thresholds under labels.",
    )


def check_catalogue_match(context: DataCheckContext) -> Check:
    if context.export.snapshot.videos is None:
        return skip_check("catalogue_match", "the source has no videos table")
    profile, limit = context.export.profiles[-1], context.limits.min_catalogue_match
    rate = profile.rates["video in the catalogue"]
    detail = f"{rate:.1%} of the events on {context.today.day} match a row of videos."
    if rate < limit:
        event_id, catalogue_id = profile.unmatched_video_id, context.export.catalogue_video_id
        detail += f" For example, events has {event_id!r} and videos has {catalogue_id!r}."
    return Check(
        name="catalogue_match",
        passed=rate >= limit,
        figure=rate,
        threshold=limit,
        detail=detail,
        next_step="A video without a row in videos is never recommended. Export the whole catalogue, with video_id "
        "in the same format as in events, or accept this check by name.",
        violations={"unmatched events": 1 - rate} if rate < limit else {},
    )


def check_listable_videos(context: DataCheckContext) -> Check:
    snapshot = context.export.snapshot
    if snapshot.videos is None:
        return skip_check("listable_videos", "the source has no videos table")
    return Check(
        name="listable_videos",
        passed=snapshot.listable_videos > 0,
        figure=snapshot.listable_videos,
        threshold=1,
        detail=f"Of {snapshot.videos.rows:,} videos, {snapshot.listable_videos:,} are published and not removed.",
        next_step="Look at published_at, and at removed_at, which must be empty for a video that may be shown. "
        "A stand-in such as 1970-01-01 removes it.",
    )


def check_removals(context: DataCheckContext) -> Check:
    """If the column is renamed or emptied at the source, every takedown would be served again."""
    removed, earlier = context.export.snapshot.removed_videos, context.export.earlier_removed
    return Check(
        name="removals",
        passed=removed > 0 or earlier < _MIN_REMOVALS,
        figure=removed,
        threshold=1 if earlier >= _MIN_REMOVALS else None,
        detail=f"{removed:,} videos are marked as removed, and {earlier:,} were in the last days' snapshots.",
        next_step=f"See whether `videos` still has removed_at, and its removed rows. {REPAIR_ADVICE}",
    )


def _has_watches(file: DayFile) -> bool:
    return file.median_watch_seconds is not None and file.filled["watch_seconds"] >= MIN_EVENTS


def _compute_shifts(
    today: Mapping[str, float], earlier: list[dict[str, float]], increases_only: bool
) -> list[tuple[float, str, float, float]]:
    """For each share with a history: how far it moved, its name, its usual value and today's."""
    shifts = []
    for name, share in today.items():
        if len(history := [day[name] for day in earlier if name in day]) >= MIN_REFERENCE_DAYS:
            usual = median(history)
            shifts.append((max(share - usual, 0.0) if increases_only else abs(share - usual), name, usual, share))
    return shifts


def _check_largest_shift(
    name: str, shifts: list[tuple[float, str, float, float]], context: DataCheckContext, limit: float, subject: str
) -> Check:
    if not shifts:
        return skip_check(name, f"no column has {MIN_REFERENCE_DAYS} earlier days to compare with")
    size, what, usual, share = max(shifts)
    sessions = min(context.today.counted, sum(day.counted for day in context.earlier)) / EVENTS_PER_SESSION
    violations = {
        f"{rate} {'up' if after > before else 'down'}": shift
        for shift, rate, before, after in shifts
        # On the arcsine scale a share's standard error does not depend on the share.
        if shift > limit
        and 2 * abs(math.asin(math.sqrt(after)) - math.asin(math.sqrt(before))) * math.sqrt(sessions) > STANDARD_ERRORS
    }
    return Check(
        name=name,
        passed=not violations,
        figure=size,
        threshold=limit,
        detail=f"The share of {subject.format(what)} is {share:.1%} on {context.today.day}, and usually {usual:.1%}.",
        next_step=REPAIR_ADVICE,
        violations=violations,
    )

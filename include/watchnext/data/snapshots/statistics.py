"""The statistics of each day that the data checks compare."""

from collections.abc import Iterable
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import combine_chunks, hash_ids, to_mask, to_microseconds, to_numpy
from watchnext.data.days import MICROS, get_day_end, get_day_start
from watchnext.data.snapshots.encoding import find_qualified
from watchnext.data.snapshots.manifest import DayFile, ExcludedDay, Export, Profile
from watchnext.data.sources.schema import EVENT_OPTIONS, FLAGS, WATCH_COLUMNS
from watchnext.dataset.interactions import HOUR
from watchnext.numerics.types import Array
from watchnext.settings.labels import LabelSettings
from watchnext.storage.store import Store

PROFILED_DAYS = 8
MAX_HEARTBEAT_SECONDS = 65
_PROFILED_ROWS = 20_000
_MIN_BOT_EVENTS = 1_000


def describe_day(all_events: pa.Table, key: str, day: date, timezone: str) -> DayFile:
    events = _drop_bot_events(all_events)
    start, end, columns = get_day_start(day, timezone), get_day_end(day, timezone), events.column_names
    hours = np.bincount((to_microseconds(events["ts"]) // MICROS - start) // HOUR, minlength=-((start - end) // HOUR))
    rates = {name: combine_chunks(events[name]).true_count / len(events) for name in FLAGS if name in columns}
    median = None
    if "watch_seconds" in columns:
        watched = to_numpy(events["watch_seconds"])
        rates["zero watch time"], median = float(np.mean(watched == 0)), _compute_quantile(watched[watched > 0], 0.5)
    filled = {name: len(events) - events[name].null_count for name in EVENT_OPTIONS if name in columns}
    return DayFile(
        key=key,
        rows=len(all_events),
        day=day,
        hours=hours.tolist(),
        filled=filled,
        rates=rates,
        median_watch_seconds=median,
    )


def profile_recent_days(
    store: Store, files: list[DayFile], videos: pa.Table | None, labels: LabelSettings
) -> list[Profile]:
    return profile_days(((file.day, store.read_table(file.key)) for file in files[-PROFILED_DAYS:]), videos, labels)


def profile_days(
    days: Iterable[tuple[date, pa.Table]], videos: pa.Table | None, labels: LabelSettings
) -> list[Profile]:
    """One profile a day, from a sample of its events."""
    profiles: list[Profile] = []
    previous: pa.Table | None = None
    for day, all_events in days:
        events = _drop_bot_events(all_events)
        sample = events.take(np.arange(0, len(events), len(events) // _PROFILED_ROWS + 1))
        # A video that everyone watches says nothing about the export.
        video_hashes = hash_ids(combine_chunks(sample["video_id"]))
        distinct_hashes, counts = np.unique(video_hashes, return_counts=True)
        if len(distinct_hashes) > 1:
            sample = sample.filter(video_hashes != distinct_hashes[counts.argmax()])
        rates, ratio = _compute_catalogue_rates(sample, videos, labels)
        unmatched_id = None if videos is None else _find_unmatched_id(sample, videos)
        # After a thin day most ids look new, through no fault of this one.
        if previous is not None and 2 * len(previous) >= len(events):
            for name in ("user_id", "video_id"):
                rates[f"{name} seen the day before"] = _compute_known_share(sample[name], previous[name])
        previous = events
        profiles.append(
            Profile(
                day=day,
                rates=rates,
                watch_to_duration=ratio,
                unmatched_video_id=unmatched_id,
                heartbeat_share=_compute_heartbeat_share(events),
            )
        )
    return profiles


def truncate_export(export: Export, day: date, excluded_days: list[ExcludedDay], store: Store) -> Export:
    """The statistics of `export` up to `day`, for checking that day's events again."""
    snapshot = export.snapshot
    files = [file for file in snapshot.days if file.day <= day]
    videos = store.read_table(snapshot.videos.key) if snapshot.videos else None
    profiles = profile_recent_days(store, files, videos, snapshot.labels)
    snapshot = snapshot.model_copy(update={"days": files, "excluded_days": excluded_days})
    return export.model_copy(update={"snapshot": snapshot, "profiles": profiles})


def has_qualified_watch(events: pa.Table, videos: pa.Table | None, labels: LabelSettings) -> bool:
    return _compute_catalogue_rates(events, videos, labels)[0].get("qualified", 1) > 0


def _compute_known_share(sampled_ids: pa.ChunkedArray, known_ids: pa.ChunkedArray) -> float:
    """Both hash tables hold only sampled ids, since one of all `known_ids` is slow to build."""
    shared_ids = known_ids.filter(pc.is_in(known_ids, sampled_ids))
    return float(to_mask(pc.is_in(sampled_ids, shared_ids)).mean())


def _compute_heartbeat_share(events: pa.Table) -> float:
    """The share of events that closely follow one of the same user and video, on a sample of the users."""
    if set(WATCH_COLUMNS).isdisjoint(events.column_names):
        return 0
    user_hashes = hash_ids(combine_chunks(events["user_id"]))
    rows = np.flatnonzero(user_hashes % np.uint64(len(events) // _PROFILED_ROWS + 1) == 0)
    pairs = user_hashes[rows] * np.uint64(3) + hash_ids(combine_chunks(events["video_id"].take(rows)))
    order = np.argsort(pairs, kind="stable")
    gaps = np.diff(to_microseconds(events["ts"].take(rows))[order]) / MICROS
    follows = (np.diff(pairs[order]) == 0) & (gaps > 0) & (gaps <= MAX_HEARTBEAT_SECONDS)
    return float(follows.sum() / max(len(rows), 1))


def _find_unmatched_id(events: pa.Table, videos: pa.Table) -> str | None:
    return pc.min(
        events["video_id"].filter(pc.invert(pc.is_in(events["video_id"], combine_chunks(videos["video_id"]))))
    ).as_py()


def _drop_bot_events(events: pa.Table) -> pa.Table:
    """Keep just one event of a user who has very many, so that a bot does not dominate the statistics."""
    if len(events) < _MIN_BOT_EVENTS:
        return events
    sample = pc.value_counts(events["user_id"].take(np.arange(0, len(events), len(events) // _MIN_BOT_EVENTS)))
    heaviest = sample.field("values")[int(to_numpy(sample.field("counts")).argmax())]
    bot_rows = np.flatnonzero(to_mask(pc.equal(events["user_id"], heaviest)))
    if len(bot_rows) < max(_MIN_BOT_EVENTS, len(events) / 10):
        return events
    return events.take(np.delete(np.arange(len(events)), bot_rows[1:]))


def _compute_catalogue_rates(
    events: pa.Table, videos: pa.Table | None, labels: LabelSettings
) -> tuple[dict[str, float], float | None]:
    rates, durations = {}, np.full(len(events), np.nan)
    if videos is not None:
        rows = pc.index_in(events["video_id"], combine_chunks(videos["video_id"]))
        rates["video in the catalogue"] = float(to_mask(rows.is_valid()).mean())
        if "duration_seconds" in videos.column_names:
            durations = to_numpy(videos["duration_seconds"].take(rows))
    if not set(WATCH_COLUMNS).isdisjoint(events.column_names):
        rates["qualified"] = float(find_qualified(events, durations, labels).mean())
    if "watch_seconds" not in events.column_names:
        return rates, None
    watched = to_numpy(events["watch_seconds"])
    known = (watched > 0) & (durations > 0)
    return rates, _compute_quantile(watched[known] / durations[known], 0.9)


def _compute_quantile(values: Array, share: float) -> float | None:
    return float(np.quantile(values, share)) if len(values) else None

"""Whether a day is complete at the source, and whether the source can be read at all."""

import contextlib
import time
from collections import Counter
from datetime import date, timedelta

from pydantic import BaseModel, TypeAdapter, ValidationError

from watchnext.data.days import MICROS, get_day_end, get_day_of
from watchnext.data.snapshots.state import compute_reader_digest, read_current_state
from watchnext.data.sources.base import Source, open_source
from watchnext.data.sources.formats import AmbiguousFormatError, decide_formats
from watchnext.data.sources.rejections import check_rejected_share, summarize_rejections
from watchnext.data.sources.schema import UNMAPPED
from watchnext.data.sources.staging import StagedTable, check_columns
from watchnext.data.sources.tables import read_keyed_table, stage_table
from watchnext.errors import InputError
from watchnext.settings import Settings
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.prefixes import EXPORTS_PREFIX
from watchnext.storage.store import Store

_CLOCK_SKEW_SECONDS = 300
_MAX_COUNT_CHANGE = 0.001  # per poll, as a share of the day's rows: late events never stop arriving


class _FileSummary(BaseModel):
    latest: int | None  # of the past events, in microseconds since the epoch
    upcoming: int | None  # the earliest future event
    rows_by_day: dict[date, int]


class _SensorCache(BaseModel):
    reader_digest: str = ""
    files: dict[str, _FileSummary] = {}  # by fingerprint


class _DayCount(BaseModel):
    row_count: int
    counted_at: float  # when the source first had about that many rows


_DAY_COUNTS = TypeAdapter(dict[date, _DayCount])


def is_day_complete(location: str, day: date, settings: Settings, store: Store) -> bool:
    """By `source.marker_file` or `source.complete_query` if set, and otherwise by a later event and a stable count."""
    with open_source(location, settings) as source:
        if marker := settings.source.marker_file:
            return source.has_marker(marker.replace("{day}", day.isoformat()))
        if query := settings.source.complete_query:
            return source.run_complete_query(query, day)
        end = get_day_end(day, settings.timezone)
        # The load of a day whose scheduled run has stopped waiting is long over, so a backfill needs no second poll.
        is_recent = time.time() - end < 3600 * settings.operations.wait_hours
        summaries = _summarize_files(source, day, settings, store, read_whole_day=is_recent)
    if not any((summary.latest or 0) >= end * MICROS for summary in summaries):
        return False
    row_count = sum(summary.rows_by_day.get(day, 0) for summary in summaries)
    return not is_recent or _is_count_stable(row_count, day, settings, store)


def probe_source(location: str, settings: Settings) -> str:
    """Read a sample of `events` and all of `videos` and `users` as an export does, and describe their columns."""
    with open_source(location, settings) as source:
        events = stage_table(source.engine, source.specs["events"], source.read_sample(), settings)
        check_columns(events.spec, events.partitions.values())
        _check_sampled_rows(events, source.name)
        others = (
            read_keyed_table(source.engine, source.specs[name], source.read_table(name), settings).staged
            for name in ("videos", "users")
        )
        return f"{source.name}: {'; '.join(map(_describe_columns, (events, *others)))}"


def _check_sampled_rows(events: StagedTable, source_name: str) -> None:
    """Applies the export's limits on rejected rows: overall, and on the latest day that has ended."""
    row_counts = sum((Counter(partition.rows_by_day) for partition in events.partitions.values()), Counter[date]())
    rejections, max_share = events.list_rejections(), events.settings.source.max_bad_share
    check_rejected_share(summarize_rejections("events", rejections), row_counts.total(), max_share, " sampled")
    if not row_counts:
        raise InputError(f"{source_name} has no events. Load some, or check source.events.table.")
    today = get_day_of(time.time(), events.settings.timezone)
    days = [*row_counts, *(rejection.day for rejection in rejections)]
    if last_day := max((day for day in days if day and day < today), default=None):
        rejected = summarize_rejections("events", (rejection for rejection in rejections if rejection.day == last_day))
        check_rejected_share(rejected, row_counts[last_day], max_share, f" sampled on {last_day}")


def _is_count_stable(row_count: int, day: date, settings: Settings, store: Store) -> bool:
    """False while a load is still writing the day, although it has already written a later event."""
    key, now, counts = f"{EXPORTS_PREFIX}/{settings.feed}.counts.json", time.time(), dict[date, _DayCount]()
    with contextlib.suppress(FileNotFoundError, CorruptArtifactError):
        counts = _DAY_COUNTS.validate_json(store.read_bytes(key))
    if day in counts and abs(row_count - counts[day].row_count) <= _MAX_COUNT_CHANGE * row_count:
        return now - counts[day].counted_at >= settings.operations.poll_seconds
    oldest = now - 3600 * settings.operations.wait_hours
    counts = {counted_day: count for counted_day, count in counts.items() if count.counted_at > oldest}
    store.write_bytes(key, _DAY_COUNTS.dump_json(counts | {day: _DayCount(row_count=row_count, counted_at=now)}))
    return False


def _summarize_files(
    source: Source, day: date, settings: Settings, store: Store, read_whole_day: bool
) -> list[_FileSummary]:
    """Without `read_whole_day`, it stops at the first event after `day`.

    A file is read once, and then answered from a cache while its fingerprint stays the same.
    """
    key, digest = f"{EXPORTS_PREFIX}/{settings.feed}.sensor.json", compute_reader_digest(source.name, settings)
    stored, cache = _SensorCache(), _SensorCache(reader_digest=digest)
    with contextlib.suppress(FileNotFoundError, CorruptArtifactError, ValidationError):
        stored = _SensorCache.model_validate_json(store.read_bytes(key))
    known_files = stored.files if stored.reader_digest == digest else {}
    evidence = [part.summary.evidence for part in read_current_state(store, settings.feed, digest).partitions.values()]
    # One device with its clock years ahead would otherwise mark every day as complete.
    end, now = get_day_end(day, settings.timezone) * MICROS, int(time.time() + _CLOCK_SKEW_SECONDS) * MICROS
    staged, fingerprints = StagedTable(source.engine, source.specs["events"], settings), {}
    summaries: list[_FileSummary] = []
    ambiguity = None
    for index, (fingerprint, chunks) in enumerate(source.read_later_times(day - timedelta(days=read_whole_day))):
        first_new = len(summaries)
        if fingerprint in known_files and (known_files[fingerprint].upcoming or now + 1) > now:
            summaries.append(known_files[fingerprint])
            cache.files[fingerprint] = summaries[-1]
        else:
            fingerprints[index] = fingerprint
            staged.load(chunks)
            try:
                loaded = (partition.evidence for partition in staged.partitions.values())
                staged.convert(decide_formats([*evidence, *loaded], staged.spec, settings.source))
            except AmbiguousFormatError as error:
                ambiguity = error  # another file may settle it
                continue
            ambiguity = None
            for partition, latest, upcoming in _pop_time_ranges(staged, now):
                rows_by_day = staged.partitions[partition].rows_by_day
                summaries.append(_FileSummary(latest=latest, upcoming=upcoming, rows_by_day=rows_by_day))
                if partition_fingerprint := fingerprints[partition]:
                    cache.files[partition_fingerprint] = summaries[-1]
        if not read_whole_day and any((summary.latest or 0) >= end for summary in summaries[first_new:]):
            cache.files, ambiguity = known_files | cache.files, None
            break
    if ambiguity:
        raise ambiguity
    if cache.files != known_files:
        store.write_bytes(key, cache.model_dump_json().encode())
    return summaries


def _pop_time_ranges(staged: StagedTable, now: int) -> list[tuple[int, int | None, int | None]]:
    if not staged.columns:
        return []
    query = f"SELECT partition, max(ts) FILTER (ts <= {now}), min(ts) FILTER (ts > {now}) FROM {staged.name} GROUP BY 1"
    time_ranges = staged.connection.execute(query).fetchall()
    staged.connection.execute(f"TRUNCATE {staged.name}")
    return time_ranges


def _describe_columns(staged: StagedTable) -> str:
    if not staged.columns:
        return f"no {staged.name}"
    ignored: dict[str, None] = {}
    for partition in staged.partitions.values():
        matched = staged.spec.match_headers(partition.headers, partition.origin)
        read = {index for name, index in matched.items() if not name.startswith(UNMAPPED)}
        ignored |= dict.fromkeys(header for index, header in enumerate(partition.headers) if index not in read)
    condition = " unless named in features.user_columns" if staged.name == "users" else ""
    suffix = f"; ignored{condition}: {', '.join(ignored)}" if ignored else ""
    return f"{staged.name} ({', '.join(staged.columns)}{suffix})"

"""The watch log: arrays, memory-mapped when large, indexed by int32 positions in the sorted external ids."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from propcache.api import cached_property

from watchnext.dataset.paging import read_rows, release_pages
from watchnext.dataset.series import SeriesOrder
from watchnext.numerics.disk_arrays import SpilledArray
from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array
from watchnext.settings.labels import LabelSettings

HOUR, DAY = 3_600, 86_400
_ROWS_PER_CHUNK = 1 << 20


def is_qualified(watch_seconds: Array, watch_ratio: Array, duration_seconds: Array, labels: LabelSettings) -> Array:
    """Pass float64, with NaN where missing: rounding would move watches across a threshold."""
    ratio_seconds = np.where(duration_seconds > 0, labels.min_watch_ratio * duration_seconds, np.nan)
    return (watch_seconds >= np.fmin(labels.min_watch_seconds, ratio_seconds)) | (watch_ratio >= labels.min_watch_ratio)


@dataclass(frozen=True)
class Categories:
    """A text column as int32 positions in its sorted distinct values; -1 is missing."""

    codes: Array
    names: list[str]


@dataclass(frozen=True)
class Events:
    """Distinct events, sorted by user and time, with ties shuffled. A column that the source lacks is None."""

    user: Array  # int32
    video: Array  # int32; for an episode, the first episode of its series
    ts: Array  # seconds since the epoch, rounded down; int32 where that suffices
    qualified: Array  # bool
    watch_seconds: Array | None = None  # float32, NaN where missing
    liked: Array | None = None  # bool
    disliked: Array | None = None  # bool
    shared: Array | None = None  # bool
    surface: Array | None = None  # int16 or int32 index into Dataset.surfaces, -1 where missing
    watch_ratio: Array | None = None  # float32 from 0 to 1, NaN where missing
    episode: Array | None = None  # int32, the video of the event itself; None if the catalogue has no series

    def __len__(self) -> int:
        return len(self.user)

    @property
    def watched_video(self) -> Array:
        return self.video if self.episode is None else self.episode

    @property
    def positive(self) -> Array:
        """Qualified watches without a dislike."""
        return self.qualified if self.disliked is None else self.qualified & ~self.disliked

    def take(self, rows: Array | slice) -> "Events":
        return Events(**{name: read_rows(values, rows) for name, values in vars(self).items() if values is not None})

    def release_pages(self) -> None:
        """Call this after a scan of whole columns, so that a large log does not stay in resident memory."""
        for values in vars(self).values():
            if isinstance(values, np.ndarray):
                release_pages(values)


class Histories(NamedTuple):
    """User u has rows firsts[u]:stops[u] of `events`. Other rows may be after the cutoff, and must not be read."""

    events: Events
    firsts: Array
    stops: Array

    def truncate(self, cutoff: int) -> "Histories":
        """Without the events at or after `cutoff`."""
        counts = count_events_before(self.firsts, self.stops, self.events.ts, cutoff)
        release_pages(self.events.ts)
        return Histories(self.events, self.firsts, self.firsts + counts)


@kernel
def count_events_before(firsts: Array, stops: Array, ts: Array, cutoff: int) -> Array:
    counts = np.empty(len(firsts), np.int64)
    for user in range(len(counts)):
        counts[user] = np.searchsorted(ts[firsts[user] : stops[user]], cutoff)
    return counts


class _TruncatedEvents(Events):
    """The events before a cutoff. A column is copied to a temporary file when it is first read, and only then."""

    def __init__(self, histories: Histories, cutoff: int) -> None:
        self.histories, self._cutoff, self._columns = histories, cutoff, dict[str, Array]()
        self.starts = np.append(0, np.cumsum(histories.stops - histories.firsts))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getattribute__(self, name: str) -> Any:
        return self._copy_column(name) if name in _EVENT_COLUMNS else super().__getattribute__(name)

    def take(self, rows: Array | slice) -> Events:
        return Events(**{name: values[rows] for name in _EVENT_COLUMNS if (values := getattr(self, name)) is not None})

    def _copy_column(self, name: str) -> Array | None:
        source = self.histories.events
        if name not in self._columns and (values := getattr(source, name)) is not None:
            column = SpilledArray(values.dtype)
            for start in range(0, len(source), _ROWS_PER_CHUNK):
                rows = slice(start, start + _ROWS_PER_CHUNK)
                column.append(read_rows(values, rows)[read_rows(source.ts, rows) < self._cutoff])
            self._columns[name] = column.map_array()
        return self._columns.get(name)


_EVENT_COLUMNS = frozenset(column.name for column in fields(Events))


@dataclass(frozen=True)
class Videos:
    """Every video in the catalogue or in an event. Numbers are float64, NaN where unknown."""

    ids: pa.Array  # text, sorted
    hashes: Array  # uint64 of the id alone, so the same in every snapshot
    in_catalogue: Array  # bool
    # bool: never listed, because the video is blocked, has no row in `videos`, or was removed after the cutoff.
    # This is the state at export time, so `Dataset.truncate` clears it.
    excluded: Array
    published_at: Array  # seconds since the epoch
    removed_at: Array
    duration_seconds: Array
    uploader: Categories
    tag_starts: Array  # int64; video v has tags[tag_starts[v]:tag_starts[v + 1]], distinct and sorted
    tags: Array  # int32 positions in tag_names
    tag_names: list[str]
    columns: dict[str, Array | Categories] = field(default_factory=dict)  # Recipe.extra_video_columns
    # Each is None if the catalogue lacks the column.
    series: Categories | None = None
    season_number: Array | None = None
    episode_number: Array | None = None
    series_order: SeriesOrder | None = None
    rewatchable: Array | None = None  # 1, 0 or NaN
    titles: pa.Array | None = None  # empty where missing
    embeddings: Array | None = None  # float32, a row per video; zeros where missing

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class AttributeChanges:
    """Earlier values of one column, oldest first: before `until[i]`, user `user[i]` had the value `codes[i]`."""

    until: Array  # int64 seconds since the epoch
    user: Array  # int32
    codes: Array  # int32; -1 is missing


@dataclass(frozen=True)
class Users:
    """Every user in `events` or `users`."""

    ids: pa.Array  # text, sorted
    hashes: Array  # uint64 of the id alone
    attributes: dict[str, Categories] = field(default_factory=dict)
    changes: dict[str, AttributeChanges] = field(default_factory=dict)  # from earlier snapshots

    def __len__(self) -> int:
        return len(self.ids)

    def select_at(self, cutoff: int) -> "Users":
        """With the values of the latest snapshot up to `cutoff`, or else of the oldest one that is kept."""
        attributes, remaining = dict(self.attributes), {}
        for name, changes in self.changes.items():
            split = np.searchsorted(changes.until, cutoff, side="right")
            users, first_rows = np.unique(changes.user[split:], return_index=True)
            codes = attributes[name].codes.copy()
            codes[users] = changes.codes[split:][first_rows]
            attributes[name] = Categories(codes, attributes[name].names)
            remaining[name] = AttributeChanges(changes.until[:split], changes.user[:split], changes.codes[:split])
        return replace(self, attributes=attributes, changes=remaining)


@dataclass(frozen=True)
class Dataset:
    """All that happened before `cutoff`, in seconds since the epoch."""

    cutoff: int
    events: Events
    videos: Videos
    users: Users
    surfaces: list[str] = field(default_factory=list)
    excluded_intervals: list[list[int]] = field(default_factory=list)  # [start, end) of each unrepaired bad_data day

    @cached_property
    def starts(self) -> Array:
        """User u has events starts[u]:starts[u + 1]."""
        if isinstance(self.events, _TruncatedEvents):
            return self.events.starts
        return np.searchsorted(self.events.user, np.arange(len(self.users) + 1, dtype=self.events.user.dtype))

    @cached_property
    def training_cutoffs_cache(self) -> dict[tuple[int, int | None], list[int]]:
        """Results of `list_training_cutoffs`, which scans all users, by horizon and `training.cutoffs`."""
        return {}

    @property
    def histories(self) -> Histories:
        """The same events as `events` and `starts`. After `truncate`, reading them this way copies nothing."""
        if isinstance(self.events, _TruncatedEvents):
            return self.events.histories
        return Histories(self.events, self.starts[:-1], self.starts[1:])

    def with_events(self, events: Events, starts: Array) -> "Dataset":
        """Takes `starts` as given, since computing it would page in the whole `user` column."""
        dataset = replace(self, events=events)
        vars(dataset)["starts"] = starts
        return dataset

    def truncate(self, cutoff: int) -> "Dataset":
        """The log as it stood earlier. Indices of users and videos stay as they are."""
        if cutoff >= self.cutoff:
            return self
        videos = replace(self.videos, excluded=np.zeros(len(self.videos), bool))
        events = _TruncatedEvents(self.histories.truncate(cutoff), cutoff)
        return replace(self, cutoff=cutoff, events=events, videos=videos, users=self.users.select_at(cutoff))

    def iterate_chunks(self) -> Iterator[Events]:
        """All events, in order, for a scan whose memory does not grow with the log. Yields at least one chunk."""
        source = self.histories.events
        for start in range(0, max(len(source), 1), _ROWS_PER_CHUNK):
            chunk = source.take(slice(start, start + _ROWS_PER_CHUNK))
            yield chunk if source is self.events else chunk.take(chunk.ts < self.cutoff)

    def count_user_events(self, cutoff: int) -> Array:
        """Per user, the number of events before `cutoff`."""
        histories = self.histories.truncate(cutoff)
        return histories.stops - histories.firsts

    def is_excluded(self, ts: Array) -> Array:
        """Whether each time is on an excluded day, whose events are history but never labels."""
        excluded = np.zeros(len(ts), bool)
        for start, end in self.excluded_intervals:
            excluded |= (ts >= start) & (ts < end)
        return excluded

    def find_label_rows(self, start: int, end: int) -> Array:
        """Indices of the qualified events in [start, end) that may serve as labels."""
        parts, offset = [], 0
        for chunk in self.iterate_chunks():
            parts.append(offset + self.find_labels(chunk, start, end))
            offset += len(chunk)
        return np.concatenate(parts)

    def find_labels(self, events: Events, start: int, end: int) -> Array:
        """As `find_label_rows`, but indices into `events`, which holds some of this dataset's events."""
        rows = np.flatnonzero(events.qualified & (events.ts >= start) & (events.ts < end))
        return rows[~self.is_excluded(events.ts[rows])]

    def select_user_columns(self, names: Collection[str]) -> "Dataset":
        """A snapshot holds the columns of every experiment arm, and each model may read only its own."""
        users = self.users
        if all(name in names for name in users.attributes):
            return self
        attributes = {name: column for name, column in users.attributes.items() if name in names}
        changes = {name: column for name, column in users.changes.items() if name in names}
        dataset = replace(self, users=replace(users, attributes=attributes, changes=changes))
        return dataset.with_events(self.events, self.starts)

"""What an export leaves behind. Plain data, light to import."""

import contextlib
from datetime import date

from pydantic import BaseModel

from watchnext.data.days import get_day_end, get_day_start
from watchnext.errors import InputError
from watchnext.settings.labels import LabelSettings
from watchnext.storage.prefixes import (
    SNAPSHOTS_PREFIX,
)
from watchnext.storage.store import Store


class TableFile(BaseModel, frozen=True):
    key: str
    rows: int


class DayFile(TableFile, frozen=True):
    """One day's distinct events. The figures, which the data checks compare, leave out a user who floods the day."""

    day: date
    hours: list[int]  # events in each hour since the day began
    filled: dict[str, int]  # values present in each optional column that has any
    rates: dict[str, float]  # share of the day's events with each flag set, and with no time watched
    median_watch_seconds: float | None  # of those above zero

    @property
    def counted(self) -> int:
        """The events behind the figures."""
        return sum(self.hours)


class ExcludedDay(BaseModel, frozen=True):
    """A `bad_data` day that is neither repaired nor accepted. Its events are history, but never labels."""

    day: date
    start: int  # seconds since the epoch
    end: int
    checks: list[str]

    @classmethod
    def create(cls, day: date, timezone: str, checks: list[str]) -> "ExcludedDay":
        return cls(day=day, start=get_day_start(day, timezone), end=get_day_end(day, timezone), checks=checks)


class UsersVersion(TableFile, frozen=True):
    """The `users` table of an earlier snapshot, which applies to cutoffs before `until`."""

    until: int


class Snapshot(BaseModel, frozen=True):
    """The log up to the end of `day`. The id hashes the content and the cutoff, and nothing about the source."""

    id: str
    day: date
    cutoff: int  # seconds since the epoch
    days: list[DayFile]  # oldest first; a day without events has no file
    videos: TableFile | None
    users: TableFile | None
    last_removal: int | None = None  # the latest `removed_at` after the cutoff that applied at export time
    blocked_video_ids: list[str] = []  # by an operator, at export time
    removed_videos: int  # rows of `videos`, at export time
    listable_videos: int  # the rows that are published and not removed
    labels: LabelSettings = LabelSettings()
    excluded_days: list[ExcludedDay] = []
    earlier_users: list[UsersVersion] = []  # oldest first

    @property
    def key(self) -> str:
        return get_snapshot_key(self.day, self.id)

    @property
    def files(self) -> list[str]:
        """Every key that the snapshot needs, its own included. Other snapshots share those under data/."""
        return [self.key, *(file.key for file in (*self.days, self.videos, self.users, *self.earlier_users) if file)]

    @property
    def counts(self) -> dict[str, int]:
        """Rows in each table, as exported."""
        tables = {"videos": self.videos, "users": self.users}
        rows = {name: file.rows if file else 0 for name, file in tables.items()}
        return {"events": sum(file.rows for file in self.days), **rows}


class RejectedRows(BaseModel, frozen=True):
    """Rows with one kind of fault. Samples give the place and the value, and never a user's id."""

    table: str
    reason: str
    rows: int
    samples: list[str]


class Profile(BaseModel, frozen=True):
    """How one day's events fit the catalogue and the days before."""

    day: date
    rates: dict[str, float]
    watch_to_duration: float | None  # the 90th percentile: most watches may be skips, but not the longest
    unmatched_video_id: str | None = None  # of an event, and not in `videos`
    heartbeat_share: float = 0


class Export(BaseModel, frozen=True):
    """A snapshot, and what was particular to this reading of the source."""

    snapshot: Snapshot
    duplicates_by_day: dict[date, int] = {}
    set_aside: list[RejectedRows] = []
    late_by_day: dict[date, int] = {}  # events that a day has gained since it was last exported
    days_reread: list[date] = []
    empty_columns: list[str] = []  # in `events` at the source, but without one value; read as if absent
    empty_tables: list[str] = []  # at the source, but without one row
    partial_columns: list[str] = []  # a description of each column that only some files have
    earlier_counts: dict[str, int] = {}  # each table's most rows, over the last days and the last day served
    earlier_removed: int = 0  # the most removed videos in those
    profiles: list[Profile] = []  # of the latest days, oldest first
    catalogue_video_id: str | None = None  # an example
    has_qualified_watch: bool = True

    @property
    def late_rows(self) -> int:
        return sum(self.late_by_day.values())

    @property
    def rows_set_aside(self) -> int:
        return sum(fault.rows for fault in self.set_aside)


def get_snapshot_key(day: date, snapshot_id: str) -> str:
    return f"{SNAPSHOTS_PREFIX}/{day}/{snapshot_id}.json"


def read_snapshot(store: Store, day: date, snapshot_id: str) -> Snapshot:
    try:
        return Snapshot.model_validate_json(store.read_bytes(get_snapshot_key(day, snapshot_id)))
    except FileNotFoundError:
        raise InputError(f"Snapshot {snapshot_id} of {day} is no longer stored. Run that day again.") from None


def list_stored_snapshots(store: Store, day: date | None = None) -> list[Snapshot]:
    """Of one day or of all, oldest day first."""
    snapshots = []
    for key in store.find(f"{SNAPSHOTS_PREFIX}/{day}" if day else SNAPSHOTS_PREFIX):
        if key.endswith(".json"):
            with contextlib.suppress(FileNotFoundError):  # a cleanup was quicker
                snapshots.append(Snapshot.model_validate_json(store.read_bytes(key)))
    return snapshots

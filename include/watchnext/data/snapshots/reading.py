"""Decides which days have changed at the source, and reads the partitions that hold them."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection
from datetime import date, timedelta

from watchnext.data.days import EARLIEST_DAY
from watchnext.data.snapshots.manifest import RejectedRows
from watchnext.data.snapshots.staged_events import StagedEvents
from watchnext.data.snapshots.state import ExportedPartition, ExportState
from watchnext.data.sources.base import Source
from watchnext.data.sources.formats import decide_formats
from watchnext.data.sources.listing import PartitionSummary
from watchnext.data.sources.rejections import Rejection, check_rejected_share, summarize_rejections
from watchnext.data.sources.staging import check_columns
from watchnext.errors import InputError
from watchnext.hashing import compute_digest
from watchnext.settings import Settings
from watchnext.storage.store import Store

_DAY = timedelta(days=1)


class EventReader:
    """After `read_changes`, the rows of `changed_days` are staged, and every other day is in `previous`."""

    def __init__(self, source: Source, day: date, settings: Settings, previous: ExportState) -> None:
        self.source, self.day, self.settings, self.previous = source, day, settings, previous
        history_days = settings.source.history_days
        self.first_day = max(EARLIEST_DAY, day - (history_days - 1) * _DAY) if history_days else EARLIEST_DAY
        self.staged = StagedEvents(source.engine, source.specs["events"], settings, self.first_day, day)
        self.listing = source.list_partitions(self.first_day, day, previous.listing)
        self.formats = previous.formats
        self.partitions: dict[str, ExportedPartition] = {}
        self.day_fingerprints: dict[date, str] = {}
        self.changed_days: list[date] = []
        self._indices: dict[str, int] = {}

    def read_changes(self, store: Store) -> None:
        keys = self.listing.fingerprints.keys() - self.listing.unneeded
        reusable_keys = keys - self.listing.volatile
        self.partitions = {
            key: partition
            for key, partition in sorted(self.previous.partitions.items())
            if key in reusable_keys and partition.fingerprint == self.listing.fingerprints[key]
        }
        self._load(keys - self.partitions.keys())
        summaries = [*(partition.summary for partition in self.partitions.values()), *self.staged.partitions.values()]
        self.formats = decide_formats((part.evidence for part in summaries), self.staged.spec, self.settings.source)
        if self.formats != self.previous.formats:
            self._load([key for key, partition in self.partitions.items() if partition.summary.evidence])
        self._convert()
        # A partition may have changed since it was listed, and then hold other days.
        while pending := self._find_changed_days(store) - self._indices.keys():
            self._load(pending)
            self._convert()

    def check_rejections(self) -> list[RejectedRows]:
        """Raises InputError for too many rejected rows over all the days that were read."""
        rejected = summarize_rejections("events", self._list_rejections())
        check_rejected_share(rejected, self._count_rows().total(), self.settings.source.max_bad_share)
        return rejected

    def validate(self) -> list[RejectedRows]:
        """Raises InputError for too many rejected rows, or for a last day without events."""
        rejected, rejections, row_counts = self.check_rejections(), self._list_rejections(), self._count_rows()
        max_share = self.settings.source.max_bad_share
        # Against a long history, even a wholly invalid day would be a small share.
        last_rejected = summarize_rejections("events", (part for part in rejections if part.day == self.day))
        check_rejected_share(last_rejected, row_counts[self.day], max_share, f" on {self.day}")
        if not row_counts[self.day]:
            hint = f"the latest earlier day with any is {max(row_counts)}" if row_counts else "nor any before it"
            if rejected:
                hint += f"; {sum(part.rows for part in rejected):,} rows were set aside ({rejected[0].samples[0]})"
            raise InputError(
                f"{self.source.name} has no events on {self.day} ({self.settings.timezone}); {hint}. "
                "Load that day at the source, or run another day."
            )
        return rejected

    def list_partial_columns(self) -> list[str]:
        return check_columns(self.staged.spec, self._list_summaries())

    def list_columns(self) -> set[str]:
        return {name for summary in self._list_summaries() for name in summary.columns}

    def create_state(self) -> ExportState:
        update = {"listing": self.listing, "formats": self.formats, "partitions": self.partitions, "days": {}}
        return self.previous.model_copy(update=update)

    def _load(self, keys: Collection[str]) -> None:
        indices = {key: index for index, key in enumerate(sorted(keys), len(self._indices))}
        self._indices |= indices
        if indices:
            self.staged.load(self.source.read_partitions(indices))

    def _convert(self) -> None:
        self.staged.convert(self.formats)
        for key, index in self._indices.items():
            fingerprint, summary = self.listing.fingerprints[key], self.staged.partitions[index]
            known = self.partitions.get(key)
            if known and known.summary.rows_by_day == summary.rows_by_day:
                version = known.version  # read again for one day, which does not invalidate its other days
            else:
                version = (
                    uuid.uuid4().hex if known or key in self.listing.volatile else compute_digest([key, fingerprint])
                )
            self.partitions[key] = ExportedPartition(fingerprint=fingerprint, version=version, summary=summary)

    def _find_changed_days(self, store: Store) -> set[str]:
        """Returns the keys of the partitions that those days need."""
        keys_by_day: dict[date, set[str]] = defaultdict(set)
        for key, partition in self.partitions.items():
            for day in partition.summary.rows_by_day:
                if self.first_day <= day <= self.day:
                    keys_by_day[day].add(key)
        # A viewing of merged heartbeats may cross midnight.
        offsets = (-1, 0, 1) if self.settings.source.heartbeat_gap_seconds else (0,)
        needed: set[str] = set()
        self.changed_days, self.day_fingerprints = [], {}
        for day in sorted(keys_by_day):
            keys = [sorted(keys_by_day.get(day + offset * _DAY, ())) for offset in offsets]
            versions = [[self.partitions[key].version for key in group] for group in keys]
            self.day_fingerprints[day] = compute_digest([self.formats, versions])
            entry = self.previous.days.get(day)
            if not (entry and entry.fingerprint == self.day_fingerprints[day] and store.exists(entry.file.key)):
                self.changed_days.append(day)
                needed.update(*keys)
        return needed

    def _list_summaries(self) -> list[PartitionSummary]:
        """Of the partitions that hold one of the exported days, or no valid row."""
        summaries = (partition.summary for _, partition in sorted(self.partitions.items()))
        return [
            part for part in summaries if any(self.first_day <= d <= self.day for d in part.rows_by_day or [self.day])
        ]

    def _list_rejections(self) -> list[Rejection]:
        rejections = (rejection for summary in self._list_summaries() for rejection in summary.rejections)
        return [rejection for rejection in rejections if self.first_day <= (rejection.day or self.day) <= self.day]

    def _count_rows(self) -> Counter[date]:
        row_counts: Counter[date] = Counter()
        for summary in self._list_summaries():
            row_counts.update({day: n for day, n in summary.rows_by_day.items() if self.first_day <= day <= self.day})
        return row_counts

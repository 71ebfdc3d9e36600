"""What the source held at the latest export, so that the next one reads only what has changed."""

from datetime import date

from pydantic import BaseModel, ValidationError

from watchnext.data.snapshots.manifest import DayFile
from watchnext.data.sources.formats import TableFormats
from watchnext.data.sources.listing import Listing, PartitionSummary
from watchnext.hashing import compute_digest
from watchnext.settings import Settings
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.prefixes import EXPORTS_PREFIX
from watchnext.storage.store import Store

# Raise it when the same source rows would be stored differently, so that no day is taken from an earlier export.
_FORMAT_VERSION = 3
_READER_SETTINGS = {
    *("events", "watch_unit", "watch_ratio_unit", "encoding", "decimal_mark", "date_order"),
    *("watermark_column", "heartbeat_gap_seconds", "heartbeat_values"),
}


class ExportedPartition(BaseModel, frozen=True):
    fingerprint: str  # at the source
    version: str  # changes whenever the rows that were read may have
    summary: PartitionSummary


class ExportedDay(BaseModel, frozen=True):
    file: DayFile
    fingerprint: str | None  # of the versions of the partitions that hold the day
    erased_users_fingerprint: str = ""
    duplicates: int


class ExportState(BaseModel, frozen=True):
    """Only a cache: each entry is checked against the source and the store, so racing writers cost a reread at most."""

    reader_digest: str = ""
    listing: Listing = Listing()
    formats: TableFormats = {}
    partitions: dict[str, ExportedPartition] = {}
    days: dict[date, ExportedDay] = {}


def compute_reader_digest(source_name: str, settings: Settings) -> str:
    """Of the source, and of the settings that decide how its events are read."""
    reader_settings = settings.source.model_dump(include=_READER_SETTINGS)
    return compute_digest([_FORMAT_VERSION, source_name, settings.timezone, reader_settings])


def read_state(store: Store, key: str) -> ExportState:
    try:
        return ExportState.model_validate_json(store.read_bytes(key))
    except (FileNotFoundError, CorruptArtifactError, ValidationError):
        return ExportState()


def read_current_state(store: Store, feed: str, reader_digest: str) -> ExportState:
    state = read_state(store, _get_state_key(feed))
    return state if state.reader_digest == reader_digest else ExportState(reader_digest=reader_digest)


def write_state(store: Store, feed: str, state: ExportState, day: date) -> None:
    """Keeps what an export of a day after `day` has stored."""
    stored = read_current_state(store, feed, state.reader_digest)
    later_days = {later: entry for later, entry in stored.days.items() if later > day}
    later_partitions = {
        key: partition
        for key, partition in stored.partitions.items()
        if stored.formats == state.formats and max(partition.summary.rows_by_day, default=day) > day
    }
    update = {"days": later_days | state.days, "partitions": later_partitions | state.partitions}
    store.write_bytes(_get_state_key(feed), state.model_copy(update=update).model_dump_json().encode())


def _get_state_key(feed: str) -> str:
    return f"{EXPORTS_PREFIX}/{feed}.json"

"""Reads the events that the source has received for the time after a snapshot. Nothing is stored."""

import time
from datetime import date

import pyarrow as pa

from watchnext.data.days import get_day_of
from watchnext.data.snapshots.erased_rows import drop_user_rows, find_erased_ids
from watchnext.data.snapshots.reading import EventReader
from watchnext.data.snapshots.state import compute_reader_digest, read_current_state
from watchnext.data.sources.base import open_source
from watchnext.erased_users import ErasedUsers
from watchnext.settings import Settings
from watchnext.storage.store import Store


def read_later_events(
    location: str, day: date, settings: Settings, store: Store, erased_users: ErasedUsers
) -> pa.Table | None:
    """The distinct events after `day`, in order of time, or None if there are none.

    A partition that the latest export found to hold only earlier days is not read, unless it has changed.
    """
    today = get_day_of(time.time(), settings.timezone)
    if today <= day:
        return None
    source_settings = settings.source.model_copy(update={"history_days": (today - day).days})
    with open_source(location, settings) as source:
        state = read_current_state(store, settings.feed, compute_reader_digest(source.name, settings))
        later_settings = settings.model_copy(update={"source": source_settings})
        reader = EventReader(source, today, later_settings, state.model_copy(update={"days": {}}))
        reader.read_changes(store)
        reader.check_rejections()
        days = [reader.staged.read_day(later_day)[0] for later_day in reader.changed_days]
    if not days:
        return None
    events = pa.concat_tables(days)
    return drop_user_rows(events, find_erased_ids([events], erased_users))

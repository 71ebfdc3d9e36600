"""Creates small datasets and source directories from DataFrames or dicts of columns."""

from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.days import get_day_end
from watchnext.data.simulation import simulate
from watchnext.data.snapshots.encoding import create_dataset_from_tables
from watchnext.data.snapshots.export import export_snapshot
from watchnext.data.snapshots.loading import load_dataset
from watchnext.data.sources.engine import open_engine
from watchnext.data.sources.readers import normalize_types
from watchnext.data.sources.schema import Chunk, create_table_specs
from watchnext.data.sources.tables import read_keyed_table, stage_table
from watchnext.erased_users import NO_ERASED_USERS, ErasedUsers
from watchnext.settings import Settings, load_settings
from watchnext.storage.store import Store


def make_dataset(events, videos=None, users=None, day=None, settings=None):
    """The log at the end of `day` (a date or ISO text), by default the day of the last event."""
    settings = settings or Settings()
    specs = create_table_specs(settings)

    def create_chunks(name, frame):
        if frame is None:
            return []
        table = normalize_types(pa.Table.from_pandas(pd.DataFrame(frame), preserve_index=False))
        matched = specs[name].match_headers(table.column_names, name)
        return [Chunk(pa.table({column: table[index] for column, index in matched.items()}), name, table.column_names)]

    with open_engine(settings) as engine:
        staged = stage_table(engine, specs["events"], create_chunks("events", events), settings)
        events = staged.fetch(f"SELECT DISTINCT {', '.join(staged.columns)} FROM events ORDER BY ALL")
        tables = [
            read_keyed_table(engine, specs[name], create_chunks(name, frame), settings)
            for name, frame in (("videos", videos), ("users", users))
        ]
    assert not [*staged.list_rejections(), *tables[0].rejected, *tables[1].rejected]
    videos, users = (table.rows for table in tables)
    day = date.fromisoformat(str(day)) if day else pc.max(events["ts"]).as_py().date()
    cutoff = get_day_end(day, settings.timezone)
    events_before_cutoff = events.filter(pc.less(events["ts"], pd.Timestamp(cutoff, unit="s", tz="UTC")))
    return create_dataset_from_tables(events_before_cutoff, videos, users, cutoff, settings.labels)


def write_source(directory, events, videos=None, users=None, suffix="parquet"):
    """Write the tables as parquet, csv, tsv or jsonl, optionally with .gz, and return the directory as a string."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, frame in {"events": events, "videos": videos, "users": users}.items():
        if frame is None:
            continue
        frame, path = pd.DataFrame(frame), Path(directory) / f"{name}.{suffix}"
        if suffix == "parquet":
            frame.to_parquet(path, index=False)
        elif suffix.startswith("jsonl"):
            frame.to_json(path, orient="records", lines=True, date_format="iso", date_unit="us")
        else:
            frame.to_csv(path, index=False, sep="\t" if suffix.startswith("tsv") else ",")
    return str(directory)


def create_erased_users(*user_ids):
    return ErasedUsers(b"key", frozenset(map(ErasedUsers(b"key").hash_id, user_ids)))


def export(source, home, day, *overrides, forgotten=NO_ERASED_USERS):
    """Export under the settings given as KEY=VALUE."""
    settings = load_settings(overrides=overrides)
    return export_snapshot(str(source), date.fromisoformat(str(day)), settings, Store(home), forgotten)


def export_and_load_dataset(source, home, day, *overrides):
    snapshot = export(source, home, day, *overrides).snapshot
    return load_dataset(Store(home), snapshot.day, snapshot.id)


def simulate_dataset(directory, **size):
    """The simulated platform's log on its last day; `size` goes to `simulate`."""
    day = simulate(Path(directory) / "source", **size)
    return export_and_load_dataset(Path(directory) / "source", Path(directory) / "store", day)

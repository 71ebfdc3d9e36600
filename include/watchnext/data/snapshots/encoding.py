"""Normalised tables to arrays indexed by rank in the sorted ids."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from watchnext.data.arrays import (
    TEXT,
    TIME,
    combine_chunks,
    compute_sorted_codes,
    hash_ids,
    to_mask,
    to_microseconds,
    to_numpy,
)
from watchnext.data.days import MICROS
from watchnext.data.snapshots.segments import Segment, SegmentMerger
from watchnext.data.sources.schema import EXTRA, WATCH_COLUMNS
from watchnext.dataset.interactions import AttributeChanges, Categories, Dataset, Events, Users, Videos, is_qualified
from watchnext.dataset.series import SeriesOrder
from watchnext.numerics.disk_arrays import SpilledArray
from watchnext.numerics.types import Array
from watchnext.settings.labels import LabelSettings

# Each leaves headroom for the arithmetic that models do on the column.
_MAX_INT32_CUTOFF = 2**31 - 2**26
_MAX_INT16_SURFACES = 2**14


@dataclass(frozen=True)
class EncodedLog:
    """A dataset whose event columns are in temporary files."""

    dataset: Dataset  # without events
    starts: Array
    columns: dict[str, SpilledArray]  # by field of Events

    def map_dataset(self) -> Dataset:
        events = Events(**{name: column.map_array() for name, column in self.columns.items()})
        return self.dataset.with_events(events, self.starts)


def encode_dataset(
    segments: Iterable[Segment], videos: pa.Table | None, users: pa.Table | None, cutoff: int, labels: LabelSettings
) -> EncodedLog:
    """`segments` are in order of time, and hold distinct events before `cutoff`."""
    has_catalogue, merger = videos is not None, SegmentMerger()
    videos = pa.table({"video_id": pa.array([], TEXT)}) if videos is None else videos
    users = pa.table({"user_id": pa.array([], TEXT)}) if users is None else users
    for segment in segments:
        merger.add_segment(segment)
    ids, row_indices = merger.merge_dictionaries(
        {"user_id": combine_chunks(users["user_id"]), "video_id": combine_chunks(videos["video_id"])}
    )
    user_ids, video_ids = ids["user_id"], ids["video_id"]
    catalogue = _encode_videos(video_ids, _scatter_rows(videos, row_indices["video_id"], len(video_ids)), has_catalogue)
    user_table = _scatter_rows(users.drop_columns("user_id"), row_indices["user_id"], len(user_ids))
    attributes = {name: _encode_categories(user_table[name]) for name in user_table.column_names}
    surfaces = ids["surface"].to_pylist() if "surface" in ids else []

    dtypes: dict[str, DTypeLike] = dict.fromkeys(WATCH_COLUMNS, np.float32)
    dtypes["ts"] = np.int32 if cutoff < _MAX_INT32_CUTOFF else np.int64
    dtypes["surface"] = np.int16 if len(surfaces) < _MAX_INT16_SURFACES else np.int32
    columns: dict[str, SpilledArray] = {}
    for bucket in merger.iterate_buckets():
        bucket["user"], bucket["video"] = bucket.pop("user_id"), bucket.pop("video_id")
        bucket["qualified"] = find_qualified(pa.table(bucket), catalogue.duration_seconds[bucket["video"]], labels)
        if (order := catalogue.series_order) is not None:
            bucket["episode"], bucket["video"] = bucket["video"], order.first_episodes[bucket["video"]]
        for name in (field.name for field in fields(Events) if field.name in bucket):
            if name not in columns:
                columns[name] = SpilledArray(dtypes.get(name, bucket[name].dtype))
            columns[name].append(bucket[name])
    no_events = Events(**{name: np.empty(0, column.dtype) for name, column in columns.items()})
    dataset = Dataset(cutoff, no_events, catalogue, Users(user_ids, hash_ids(user_ids), attributes), surfaces)
    return EncodedLog(dataset, merger.starts, columns)


def create_dataset_from_tables(
    events: pa.Table, videos: pa.Table | None, users: pa.Table | None, cutoff: int, labels: LabelSettings
) -> Dataset:
    """Tables as a snapshot holds them: the events distinct, in order of time, and before the cutoff."""
    return encode_dataset([Segment.encode(events)], videos, users, cutoff, labels).map_dataset()


def find_qualified(events: pa.Table, duration_seconds: Array, labels: LabelSettings) -> Array:
    """One flag per event. In a log without a watch column, every event is qualified."""
    if set(WATCH_COLUMNS).isdisjoint(events.column_names):
        return np.ones(len(events), bool)
    seconds, ratio = (
        to_numpy(events[name]) if name in events.column_names else np.array(np.nan) for name in WATCH_COLUMNS
    )
    return is_qualified(seconds, ratio, duration_seconds, labels)


def add_attribute_changes(users: Users, earlier_tables: Iterable[tuple[int, pa.Table]]) -> Users:
    """`earlier_tables` holds each earlier `users` table with the time until which it applies, newest first."""
    current = {
        name: pa.array(column.names, TEXT).take(pa.array(column.codes, mask=column.codes < 0))
        for name, column in users.attributes.items()
    }
    later, differences = dict(current), {name: list[pa.Table]() for name in current}
    for until, table in earlier_tables:
        rows = pc.index_in(users.ids, combine_chunks(table["user_id"]))
        for name in current.keys() & set(table.column_names):
            values = combine_chunks(table[name]).take(rows)
            changed = np.flatnonzero(to_mask(pc.not_equal(values.fill_null(""), later[name].fill_null(""))))
            columns = {"until": np.full(len(changed), until), "user": changed.astype(np.int32)}
            differences[name].insert(0, pa.table({**columns, "value": values.take(changed)}))
            later[name] = values
    attributes, changes = dict(users.attributes), {}
    for name, parts in differences.items():
        if parts and len(table := pa.concat_tables(parts)):
            names, (codes, earlier_codes) = compute_sorted_codes(current[name], table["value"])
            attributes[name] = Categories(codes, names.to_pylist())
            changes[name] = AttributeChanges(to_numpy(table["until"]), to_numpy(table["user"]), earlier_codes)
    return replace(users, attributes=attributes, changes=changes)


def _scatter_rows(table: pa.Table, indices: Array, size: int) -> pa.Table:
    """Move each row to its index, with nulls in the rows between."""
    rows = np.full(size, -1)
    rows[indices] = np.arange(len(indices))
    return table.take(pa.array(rows, mask=rows < 0))


def _encode_categories(column: pa.Array | pa.ChunkedArray) -> Categories:
    names, (codes,) = compute_sorted_codes(column)
    return Categories(codes, names.to_pylist())


def _encode_embeddings(column: pa.Array) -> Array | None:
    if not (count := len(column) - column.null_count):
        return None
    values = to_numpy(column.flatten()).reshape(count, -1)
    embeddings = np.zeros((len(column), values.shape[1]), np.float32)
    embeddings[to_mask(column.is_valid())] = values
    return embeddings


def _encode_videos(ids: pa.Array, table: pa.Table, has_catalogue: bool) -> Videos:
    def get_column(name: str, kind: pa.DataType) -> pa.Array:
        return combine_chunks(table[name]) if name in table.column_names else pa.nulls(len(ids), kind)

    def get_seconds(name: str) -> Array:
        return to_microseconds(get_column(name, TIME)).astype(np.float64) / MICROS

    def get_optional_numbers(name: str) -> Array | None:
        return np.array(to_numpy(table[name].cast(pa.float64()))) if name in table.column_names else None

    tag_lists = pc.split_pattern(get_column("tags", TEXT), "|")
    tags = _encode_categories(tag_lists.flatten())
    extras = {name.removeprefix(EXTRA): table[name] for name in table.column_names if name.startswith(EXTRA)}
    series = _encode_categories(table["series_id"]) if "series_id" in table.column_names else None
    seasons, episodes = get_optional_numbers("season_number"), get_optional_numbers("episode_number")
    return Videos(
        ids=ids,
        hashes=hash_ids(ids),
        in_catalogue=to_mask(table["video_id"].is_valid()),
        excluded=to_mask(table["video_id"].is_null()) & has_catalogue,
        published_at=get_seconds("published_at"),
        removed_at=get_seconds("removed_at"),
        duration_seconds=np.array(to_numpy(get_column("duration_seconds", pa.float64()))),
        uploader=_encode_categories(get_column("uploader_id", TEXT)),
        tag_starts=np.concatenate([[0], np.cumsum(to_numpy(pc.list_value_length(tag_lists).fill_null(0)))]),
        tags=tags.codes,
        tag_names=tags.names,
        series=series,
        season_number=seasons,
        episode_number=episodes,
        series_order=None
        if series is None or episodes is None
        else SeriesOrder.create(series.codes, seasons, episodes),
        rewatchable=get_optional_numbers("rewatchable"),
        titles=combine_chunks(table["title"]).fill_null("") if "title" in table.column_names else None,
        embeddings=_encode_embeddings(combine_chunks(table["embedding"]))
        if "embedding" in table.column_names
        else None,
        columns={
            name: _encode_categories(values) if values.type == TEXT else np.array(to_numpy(values))
            for name, values in extras.items()
        },
    )

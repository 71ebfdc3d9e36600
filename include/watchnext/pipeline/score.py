"""Makes every known user's list and rows, a shard at a time, and every video's similar videos."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from watchnext.data.snapshots.loading import load_dataset_shard, load_dataset_without_events
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.progress import log_progress
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.pipeline.list_encoding import ListEncoder
from watchnext.records import ModelCard, TrainingSpec
from watchnext.storage.store import Store

_ROW_GROUP = 25_000
_SEEDS_PER_BATCH = 1000
_PARQUET_OPTIONS = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


def prepare_scoring(store: Store, spec: TrainingSpec, card: ModelCard) -> None:
    ensure_fitted_pipeline(store, artifacts.build_model_spec(card, spec), "serving")


def list_videos(store: Store, spec: TrainingSpec, card: ModelCard) -> list[str]:
    """The video id that each code of the shards stands for."""
    dataset, pipeline = _load_catalogue_inputs(store, spec, card)
    return dataset.videos.ids.take(ListEncoder(pipeline).videos).to_pylist()


def score_shard(store: Store, spec: TrainingSpec, card: ModelCard, shard: int, shards: int) -> str:
    """Writes a consecutive range of users. Shard 0 starts with the fallback, under an empty id."""
    key = f"{spec.directory}/lists-{card.key}/{shard}-of-{shards}.parquet"
    if store.exists(key):
        return key
    scoring_spec = artifacts.build_model_spec(card, spec)
    dataset, user_range = load_dataset_shard(store, spec.day, spec.snapshot_id, shard, shards)
    dataset = dataset.select_user_columns(scoring_spec.model_settings.user_columns)
    pipeline = artifacts.read_fitted_pipeline(store, scoring_spec, "serving")
    encoder, scorer = ListEncoder(pipeline), artifacts.read_ranker(store, card).create_scorer(pipeline)
    schema = pa.schema({"user_id": pa.string()} | dict.fromkeys(encoder.columns, pa.binary()))

    def score_users(users: Array) -> pa.RecordBatch:
        return encoder.score_users(scorer, UserBatch.from_indices(dataset, users))

    def write(file: IO[bytes]) -> None:
        with pq.ParquetWriter(file, schema, **_PARQUET_OPTIONS) as out:
            if shard == 0:
                fallback = encoder.score_users(scorer, UserBatch.create_anonymous(dataset))
                out.write_table(pa.table([[""], *fallback.columns], schema=schema))
            starts = user_range[::_ROW_GROUP]
            for start in log_progress(starts, len(starts), f"Scoring batches of shard {shard}"):
                size = min(_ROW_GROUP, user_range.stop - start)
                batches = parallel_map(score_users, (start + block for block in pipeline.split_batches(size)))
                columns = pa.Table.from_batches(batches).columns
                out.write_table(pa.table([dataset.users.ids.slice(start, size), *columns], schema=schema))

    store.write(key, write)
    return key


def write_similar_videos(store: Store, spec: TrainingSpec, card: ModelCard) -> str:
    """Writes `video_id` and `codes` for every listable video, and returns the file's key."""
    key = f"{spec.directory}/lists-{card.key}/similar.parquet"
    if store.exists(key):
        return key
    dataset, pipeline = _load_catalogue_inputs(store, spec, card)
    encoder, anonymous = ListEncoder(pipeline), UserBatch.create_anonymous(dataset)
    schema = pa.schema({"video_id": pa.string(), "codes": pa.binary()})

    def write(file: IO[bytes]) -> None:
        with pq.ParquetWriter(file, schema, **_PARQUET_OPTIONS) as out:
            starts = range(0, len(encoder.videos), _ROW_GROUP)
            for start in log_progress(starts, len(starts), "Batches of similar videos"):
                seeds = encoder.videos[start : start + _ROW_GROUP]
                blocks = np.array_split(seeds, -(-len(seeds) // _SEEDS_PER_BATCH))
                codes = pa.concat_arrays(parallel_map(lambda block: encoder.encode_similar(block, anonymous), blocks))
                out.write_table(pa.table([dataset.videos.ids.take(seeds), codes], schema=schema))

    store.write(key, write)
    return key


def read_shards(store: Store, shard_keys: list[str]) -> Iterator[pa.RecordBatch]:
    for key in shard_keys:
        with store.open_parquet(key) as parquet:
            yield from parquet.iter_batches(_ROW_GROUP)


def _load_catalogue_inputs(store: Store, spec: TrainingSpec, card: ModelCard) -> tuple[Dataset, FittedPipeline]:
    """The dataset may lack its events."""
    scoring_spec, dataset = (
        artifacts.build_model_spec(card, spec),
        load_dataset_without_events(store, spec.day, spec.snapshot_id),
    )
    return dataset.select_user_columns(scoring_spec.model_settings.user_columns), artifacts.read_fitted_pipeline(
        store, scoring_spec, "serving"
    )

"""Reads a holdout's randomized impressions, and estimates each system's outcomes from them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from watchnext.data.arrays import to_mask, to_microseconds, to_numpy
from watchnext.data.days import MICROS
from watchnext.data.snapshots.encoding import find_qualified
from watchnext.data.snapshots.manifest import read_snapshot
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.user_batch import UserBatch
from watchnext.evaluation.external_lists import IndexedLists, find_indices
from watchnext.evaluation.randomized import Impressions, estimate_outcomes
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.choices import get_ranker_class
from watchnext.model.ranking.protocol import Ranker
from watchnext.numerics.kernels import sample
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.records import ModelCard, RandomizedEstimate, TrainingSpec
from watchnext.storage.store import Store

_MAX_USERS = 100_000


def estimate_randomized_outcomes(
    store: Store, spec: TrainingSpec, systems: Mapping[str, ModelCard | IndexedLists]
) -> dict[str, RandomizedEstimate]:
    """For `systems`, `popularity` and `random`, with the first system's leads. Empty without such impressions."""
    if (impressions := _read_impressions(store, spec)) is None:
        return {}
    lists = {}
    for name, system in systems.items():
        if isinstance(system, IndexedLists):
            lists[name] = system.get_lists(impressions.users)
        else:
            own_spec, horizon_days = artifacts.build_model_spec(system, spec), spec.model_settings.horizon_days
            model_settings = own_spec.model_settings.model_copy(update={"horizon_days": horizon_days})
            own_spec = own_spec.model_copy(update={"model_settings": model_settings})
            lists[name] = _build_lists(store, own_spec, artifacts.read_ranker(store, system), impressions.users)
    lists["popularity"] = _build_lists(store, spec, get_ranker_class("popularity")(), impressions.users)
    return estimate_outcomes(impressions, lists, lead_system=next(iter(systems)))


def _build_lists(store: Store, spec: TrainingSpec, ranker: Ranker, user_indices: Array) -> Array:
    """As of the holdout's start."""
    ensure_fitted_pipeline(store, spec, "holdout")
    dataset = artifacts.load_spec_dataset(store, spec)
    pipeline: FittedPipeline = artifacts.read_fitted_pipeline(store, spec, "holdout")
    scorer, users = ranker.create_scorer(pipeline), UserBatch.from_indices(dataset, user_indices, pipeline.cutoff)

    def build_batch_lists(rows: Array) -> Array:
        batch = pipeline.create_batch(users.take(rows))
        return pipeline.rules.build_lists(batch, *scorer(batch))

    return np.concatenate(parallel_map(build_batch_lists, pipeline.split_batches(len(user_indices))))


def _read_impressions(store: Store, spec: TrainingSpec) -> Impressions | None:
    """Those of the holdout whose video the user's earlier events do not exclude from a list."""
    snapshot, tables = read_snapshot(store, spec.day, spec.snapshot_id), []
    for file in snapshot.days[-spec.model_settings.horizon_days - 1 :]:
        with store.open_parquet(file.key) as parquet:
            if "randomized" in parquet.schema_arrow.names:
                table = parquet.read()
                tables.append(table.filter(to_mask(table["randomized"])))
    if not tables:
        return None
    events, dataset = pa.concat_tables(tables, promote_options="default"), artifacts.load_spec_dataset(store, spec)
    start, times = dataset.cutoff - spec.model_settings.horizon, to_microseconds(events["ts"]) // MICROS
    users, videos = (
        find_indices(events["user_id"], dataset.users.ids),
        find_indices(events["video_id"], dataset.videos.ids),
    )
    is_kept = (times >= start) & ~dataset.is_excluded(times)
    sampled_users = sample(np.unique(users[is_kept]), dataset.users.hashes, _MAX_USERS, dataset.cutoff)
    history = UserBatch.from_indices(dataset, sampled_users, start)
    is_excluding = ExclusionPolicy.from_settings(dataset, spec.model_settings.rules).get_excluding_events(
        history.events, start
    )
    video_count = np.int64(len(dataset.videos))
    excluded_pairs = (sampled_users[history.rows] * video_count + history.events.video)[is_excluding]
    is_kept &= np.isin(users, sampled_users) & ~np.isin(users * video_count + videos, excluded_pairs)
    if not is_kept.any():
        return None

    events, videos = events.filter(is_kept), videos[is_kept]
    outcomes = {"qualified": find_qualified(events, dataset.videos.duration_seconds[videos], snapshot.labels)}
    for name, read_column in {
        "watch_seconds": to_numpy,
        "watch_ratio": to_numpy,
        "liked": to_mask,
        "disliked": to_mask,
    }.items():
        if name in events.column_names:
            outcomes[name] = read_column(events[name])
    user_indices, user_rows = np.unique(users[is_kept], return_inverse=True)
    return Impressions(
        user_indices, user_rows, videos, {name: values.astype(float) for name, values in outcomes.items()}
    )

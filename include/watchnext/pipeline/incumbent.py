"""The lists of the recommender that a team already runs, as a daily baseline and as an experiment arm."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from watchnext.data.days import get_day_end
from watchnext.data.snapshots.erased_rows import drop_user_rows, find_erased_ids
from watchnext.data.sources.external_lists import open_incumbent_lists
from watchnext.dataset.user_batch import UserBatch
from watchnext.erased_users import ErasedUsers
from watchnext.errors import InputError, SourceUnavailableError, WatchnextError
from watchnext.evaluation.external_lists import IndexedLists, count_late_lists
from watchnext.hashing import compute_digest
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.pipeline.list_encoding import ListEncoder
from watchnext.records import INCUMBENT, Check, ModelCard, TrainingSpec
from watchnext.registry import bulk
from watchnext.storage.prefixes import INCUMBENT_PREFIX
from watchnext.storage.store import Store
from watchnext.workspace import Workspace


def export_incumbent_lists(workspace: Workspace, day: date, erased_users: ErasedUsers) -> Check:
    """Stores the lists for this day's holdout and for the holdout that begins tomorrow, since a table may keep no
    history. An unreadable table only warns, unless an experiment serves it.
    """
    settings, store = workspace.settings, workspace.store
    has_arm = any(arm.incumbent for arm in settings.experiment.arms.values())

    def write_lists(key: str, table: pa.Table) -> None:
        store.write_table(key, drop_user_rows(table, find_erased_ids([table], erased_users)), compression="zstd")

    try:
        with open_incumbent_lists(workspace.source, settings) as lists:
            for last_day in (day - timedelta(days=settings.horizon_days), day):
                key, cutoff = _get_baseline_key(last_day), get_day_end(last_day, settings.timezone)
                table = lists.select_lists(cutoff)
                if not store.exists(key) or _is_improvement(table, store.read_table(key), cutoff):
                    write_lists(key, table)
            if has_arm:
                write_lists(_get_arm_key(day), lists.select_lists())
    except (InputError, SourceUnavailableError) as error:
        if has_arm:
            raise
        next_step = "Correct the table, or remove source.incumbent. Earlier copies of it remain in use."
        return _create_check(0, str(error), next_step)
    return _create_check(len(table), f"source.incumbent has {len(table):,} lists.")


def read_baseline_lists(store: Store, spec: TrainingSpec) -> pa.Table | None:
    key = _get_baseline_key(spec.day - timedelta(days=spec.model_settings.horizon_days))
    return store.read_table(key) if store.exists(key) else None


def load_arm_lists(workspace: Workspace, spec: TrainingSpec, arm: str) -> tuple[ModelCard, int]:
    """The set's card and id. The feed's filters and caps apply to these lists too, and popular videos fill them up."""
    store = workspace.store
    if not store.exists(_get_arm_key(spec.day)):
        raise WatchnextError(f"The export of {spec.day} did not read source.incumbent. Run the whole day again.")
    ensure_fitted_pipeline(store, spec, "serving")
    dataset, pipeline = artifacts.load_spec_dataset(store, spec), artifacts.read_fitted_pipeline(store, spec, "serving")
    lists = IndexedLists(store.read_table(_get_arm_key(spec.day)), dataset)
    encoder, rules = ListEncoder(pipeline), replace(pipeline.rules, boosts=None, exploration=None)

    def build_batch(user_ids: pa.Array, user_indices: Array, users: UserBatch) -> pa.RecordBatch:
        batch, videos = pipeline.create_batch(users), lists.get_lists(user_indices)
        if (order := dataset.videos.series_order) is not None:
            videos = _drop_repeats(np.where(videos >= 0, order.first_episodes[videos], np.int32(-1)))
        is_eligible = batch.query.eligibility.compute_mask(videos)
        scores = np.where(is_eligible, -np.arange(videos.shape[1]), -np.inf).astype(np.float32)
        ranked = rules.build_lists(batch, np.where(is_eligible, videos, np.int32(-1)), scores)
        return pa.record_batch({"user_id": user_ids.cast(pa.string()), "codes": encoder.encode(ranked)})

    def iterate_batches() -> Iterator[pa.RecordBatch]:
        yield build_batch(pa.array([""]), np.array([-1]), UserBatch.create_anonymous(dataset))
        for indices in pipeline.split_batches(len(dataset.users)):
            yield build_batch(dataset.users.ids.take(indices), indices, UserBatch.from_indices(dataset, indices))

    card = ModelCard(
        key=compute_digest([INCUMBENT, spec.key, lists.compute_hash()]),
        day=spec.day,
        ranker=INCUMBENT,
        snapshot_id=spec.snapshot_id,
        settings_hash=spec.model_settings.hash,
        code_hash=spec.code_hash,
        feature_version=0,
        recipe=spec.model_settings.model_dump(mode="json"),
        trained=False,
    )
    video_ids = dataset.videos.ids.take(encoder.videos)
    return card, bulk.load_list_set(workspace.registry, spec, card, video_ids, iterate_batches, arm=arm)


def _drop_repeats(lists: Array) -> Array:
    """Replaces all but the first occurrence of a video in each row by -1."""
    order = np.argsort(lists, axis=1, kind="stable")
    is_repeat = np.zeros(lists.shape, bool)
    np.put_along_axis(is_repeat, order[:, 1:], np.diff(np.take_along_axis(lists, order, axis=1)) == 0, axis=1)
    return np.where(is_repeat, np.int32(-1), lists)


def _is_improvement(table: pa.Table, stored_table: pa.Table, cutoff: int) -> bool:
    """Otherwise the stored copy stays, since it was read closer to `cutoff`."""
    late_count = count_late_lists(table, cutoff)
    return late_count < count_late_lists(stored_table, cutoff) and late_count < len(table)


def _create_check(list_count: int, detail: str, next_step: str = "") -> Check:
    return Check(
        name="incumbent_lists",
        passed=list_count > 0,
        figure=list_count,
        threshold=1,
        detail=detail,
        next_step=next_step,
        blocking=False,
    )


def _get_baseline_key(last_day: date) -> str:
    return f"{INCUMBENT_PREFIX}/{last_day}.parquet"


def _get_arm_key(day: date) -> str:
    return f"{INCUMBENT_PREFIX}/{day}-arm.parquet"

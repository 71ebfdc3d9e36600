"""Keeps a sample of each day's published lists, and measures it on the watches of the following horizon."""

from datetime import date, timedelta
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from watchnext.data.days import get_day_end
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import Dataset
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.numerics.types import Array
from watchnext.pipeline.artifacts import load_spec_dataset
from watchnext.records import RealizedQuality, TrainingSpec
from watchnext.registry import experiments, lists, runs
from watchnext.registry.tables import FALLBACK_USER
from watchnext.storage.prefixes import LIST_SAMPLES_PREFIX
from watchnext.workspace import Workspace

SAMPLE_USERS = 5_000
_TOP_K = 20


def record_list_sample(workspace: Workspace, spec: TrainingSpec) -> None:
    """Read through the `recommendations` view, so the sample holds what applications get, arms and blocks included."""
    users = load_spec_dataset(workspace.store, spec).users
    sample_rate = min(1.0, SAMPLE_USERS / max(len(users), 1))
    user_ids = users.ids.filter(_is_sampled(users.hashes, sample_rate)).to_pylist()
    view = lists.recommendations
    with workspace.registry.read() as db:
        if any(live_set.revision for live_set in experiments.get_live_sets(db).values()):
            return  # refreshed lists have seen events of the horizon that would measure them
        rows = [
            row
            for batch in lists.split_id_batches([FALLBACK_USER, *user_ids])
            for row in db.all(db.select(view).where(view.c.user_id.in_(batch)))
        ]
    sample = {
        "user_id": [row.user_id for row in rows],
        "videos": pa.array([row.videos[:_TOP_K] for row in rows], pa.list_(pa.string())),
        "version": [row.model_version for row in rows],
        "sample_rate": [sample_rate] * len(rows),
    }
    store, key, table = (
        workspace.store,
        f"{LIST_SAMPLES_PREFIX}/{spec.day}.parquet",
        pa.table(sample).sort_by("user_id"),
    )
    if not (store.exists(key) and store.read_table(key).equals(table)):
        store.write_table(key, table)


def compute_realized_quality(workspace: Workspace, spec: TrainingSpec) -> list[RealizedQuality]:
    """One result for each sample whose horizon has ended since the previous evaluated day."""
    store, results = workspace.store, []
    with workspace.registry.read() as db:
        previous_day = runs.find_previous_evaluated_day(db, spec.day) or date.min
    for path in (PurePosixPath(key) for key in store.find(LIST_SAMPLES_PREFIX) if key.endswith(".parquet")):
        day = date.fromisoformat(path.stem)
        last_day = day + timedelta(days=spec.model_settings.horizon_days)
        if previous_day < last_day <= spec.day:
            start, end = (get_day_end(boundary, workspace.settings.timezone) for boundary in (day, last_day))
            if result := _measure_sample(
                store.read_table(str(path)), load_spec_dataset(store, spec), spec, day, start, end
            ):
                results.append(result)
    return results


def _measure_sample(
    sample: pa.Table, dataset: Dataset, spec: TrainingSpec, day: date, start: int, end: int
) -> RealizedQuality | None:
    rows = {row["user_id"]: row for row in sample.to_pylist()}
    fallback, policy = rows[FALLBACK_USER], ExclusionPolicy.from_settings(dataset, spec.model_settings.rules)
    users = np.flatnonzero(_is_sampled(dataset.users.hashes, fallback["sample_rate"]))
    truth = GroundTruth.from_users(dataset, users, start, end, policy)
    if not len(truth):
        return None
    watched_ids = dataset.videos.ids.take(truth.videos).to_pylist()
    relevant = np.zeros((len(truth), _TOP_K), bool)
    for index, user_id in enumerate(dataset.users.ids.take(truth.users).to_pylist()):
        watched = set(watched_ids[truth.starts[index] : truth.starts[index + 1]])
        videos = rows.get(user_id, fallback)["videos"]
        relevant[index, : len(videos)] = [video_id in watched for video_id in videos]
    scores = np.broadcast_to(-np.arange(_TOP_K), relevant.shape)
    ndcg = compute_paired_difference(compute_ranking_metrics(scores, relevant, truth.counts, _TOP_K)[0])
    return RealizedQuality(
        day=day, version=fallback["version"], users=len(truth), ndcg20=ndcg.mean, low=max(ndcg.low, 0), high=ndcg.high
    )


def _is_sampled(user_hashes: Array, sample_rate: float) -> Array:
    """Depends on the id alone, so users who arrive later, and get the fallback list, are sampled at the same rate."""
    return user_hashes / 2.0**64 <= sample_rate

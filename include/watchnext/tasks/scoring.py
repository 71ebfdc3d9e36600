"""Scores one model on one snapshot and loads the lists into the registry, for a run, promotion or rollback."""

import math
from functools import partial

from watchnext.errors import WatchnextError
from watchnext.records import ModelCard, TrainingSpec
from watchnext.registry import list_sets
from watchnext.settings.experiments import MAIN_ARM
from watchnext.tasks import stages
from watchnext.workspace import Workspace

MAX_SHARD_COUNT = 1024  # Airflow's default limit on mapped tasks


def prepare_shards(workspace: Workspace, spec: TrainingSpec, card: ModelCard, arm: str = MAIN_ARM) -> int:
    """The number of shards to score, which is none when the lists are loaded already."""
    if _find_loaded_set(workspace, spec, card, arm) is not None:
        return 0
    stages.score.prepare_scoring(workspace.store, spec, card)
    users = len(stages.loading.load_dataset_without_events(workspace.store, spec.day, spec.snapshot_id).users)
    return min(max(1, math.ceil(users / workspace.settings.operations.users_per_shard)), MAX_SHARD_COUNT)


def score_and_load_shard(
    workspace: Workspace, spec: TrainingSpec, card: ModelCard, shard: int, shard_count: int
) -> str:
    """Copies the shard into its set's partition. Returns the key of its file, which `load_shards` takes."""
    key = stages.score.score_shard(workspace.store, spec, card, shard, shard_count)
    if shard == 0:  # here it overlaps with the other shards, and does not delay `publish`
        stages.score.write_similar_videos(workspace.store, spec, card)
    if _find_loaded_set(workspace, spec, card, MAIN_ARM) is None:
        set_id = list_sets.open_pending_set(workspace.registry, spec, card, MAIN_ARM, shard_count)
        stages.bulk.load_shard(
            workspace.registry, set_id, shard, partial(stages.score.read_shards, workspace.store, [key])
        )
    return key


def load_shards(
    workspace: Workspace, spec: TrainingSpec, card: ModelCard, shard_keys: list[str], arm: str = MAIN_ARM
) -> int:
    """Returns the id of the set, which is not live yet."""
    if (set_id := _find_loaded_set(workspace, spec, card, arm)) is not None:
        return set_id
    if not shard_keys:
        raise WatchnextError(
            f"Cleanup removed the lists of {spec.day} while they were being reused. Run the day again."
        )
    store = workspace.store
    readers = [partial(stages.score.read_shards, store, [key]) for key in shard_keys]
    video_ids = stages.score.list_videos(store, spec, card)
    similar_keys = [stages.score.write_similar_videos(store, spec, card)] if arm == MAIN_ARM else []
    read_similar = partial(stages.score.read_shards, store, similar_keys)
    return stages.bulk.load_list_set(
        workspace.registry, spec, card, video_ids, *readers, arm=arm, read_similar=read_similar
    )


def score_and_load(workspace: Workspace, spec: TrainingSpec, card: ModelCard, arm: str = MAIN_ARM) -> int:
    with stages.leases.hold_lease(workspace, spec.day):
        shards = prepare_shards(workspace, spec, card, arm)
        shard_keys = [stages.score.score_shard(workspace.store, spec, card, shard, shards) for shard in range(shards)]
        return load_shards(workspace, spec, card, shard_keys, arm)


def _find_loaded_set(workspace: Workspace, spec: TrainingSpec, card: ModelCard, arm: str) -> int | None:
    with workspace.registry.read() as db:
        return list_sets.find(db, spec, card, arm)

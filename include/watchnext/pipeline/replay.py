"""Detects what a code change does to quality, against results that the new code cannot alter.

Each measured model's NDCG@20 is recorded per user id. After a code change, that model's own day is replayed: once
retrained, to test the new code, and once rescored, to test whether the stored model still works under it.
"""

from datetime import timedelta

import pyarrow as pa
from pydantic import ValidationError

from watchnext.checks.gate import classify_difference, compute_noise_floor
from watchnext.data.snapshots.manifest import get_snapshot_key
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.pipeline.compatibility import can_reproduce
from watchnext.pipeline.ensure_model import ensure_model
from watchnext.pipeline.evaluate import compute_model_metrics, create_spec_holdout
from watchnext.pipeline.leases import hold_lease
from watchnext.records import ModelCard, Replay, TrainingSpec
from watchnext.registry import models
from watchnext.settings.model import ModelSettings
from watchnext.storage.prefixes import HOLDOUT_RESULTS_PREFIX
from watchnext.storage.store import Store
from watchnext.workspace import Workspace


def record_holdout_results(store: Store, spec: TrainingSpec, card: ModelCard) -> None:
    """Store the per-user NDCG@20 of `card`, which `job` trained."""
    if not store.exists(_get_results_key(card)):
        store.write_table(_get_results_key(card), _compute_results(store, spec, card))


def replay_training(workspace: Workspace, spec: TrainingSpec) -> Replay | None:
    """Retrain the newest passed model's day with `job`'s code. None if the code is unchanged or nothing is stored."""
    with workspace.registry.read() as db:
        # A rerun of a published day after a deploy has that day's own model as its baseline.
        history = models.get_model_history(db, spec.day + timedelta(days=1))[:1] + models.get_model_history(
            db, spec.day
        )
    baseline = next((card for card, evaluation in history if card.key != spec.key and evaluation.metrics), None)
    return _replay_day(workspace, spec, baseline, retrain=True) if baseline else None


def can_score(workspace: Workspace, spec: TrainingSpec, card: ModelCard) -> bool:
    """Whether `job`'s code computes the model's features and, on the model's own day, matches its recorded quality."""
    if not can_reproduce(card):
        return False
    replay = _replay_day(workspace, spec, card, retrain=False)
    if replay is None:
        return True
    floor = compute_noise_floor(workspace.settings.checks, replay.recorded_ndcg20)
    return classify_difference(replay.difference, floor) != "worse"


def _replay_day(workspace: Workspace, spec: TrainingSpec, card: ModelCard, *, retrain: bool) -> Replay | None:
    store = workspace.store
    if card.code_hash == spec.code_hash or not store.exists(get_snapshot_key(card.day, card.snapshot_id)):
        return None
    with workspace.registry.read() as db:
        evaluation = models.find_evaluation(db, card.key)
    if evaluation is None or not evaluation.metrics:
        return None
    model_settings = _select_model_settings(spec, card)
    replay_spec = TrainingSpec(
        day=card.day, snapshot_id=card.snapshot_id, model_settings=model_settings, code_hash=spec.code_hash
    )
    with hold_lease(workspace, card.day):
        if not len(create_spec_holdout(store, replay_spec).truth):
            return None
        results = _compute_results(store, replay_spec, ensure_model(store, replay_spec) if retrain else card)
    is_paired = False
    if store.exists(_get_results_key(card)):
        joined = results.join(store.read_table(_get_results_key(card)), "user_id", None, "inner", None, "_recorded")
        is_paired = len(joined) > 0
    if is_paired:
        results = joined.sort_by("user_id")  # the join's row order is undefined, and the bootstrap depends on it
        recorded = results["ndcg20_recorded"].to_numpy()
    else:
        recorded = pa.repeat(evaluation.metrics["model"]["all"].ndcg20, len(results)).to_numpy()
    return Replay(
        model_key=card.key,
        day=card.day,
        trained=card.trained,
        users=len(results),
        recorded_ndcg20=recorded.mean(),
        difference=compute_paired_difference(results["ndcg20"].to_numpy() - recorded),
        paired=is_paired,
    )


def _select_model_settings(spec: TrainingSpec, card: ModelCard) -> ModelSettings:
    """The model's own settings if this code still gives them their meaning, otherwise `job`'s on the model's task."""
    if can_reproduce(card):
        return ModelSettings.model_validate(card.recipe)
    # These define the holdout and the eligible videos, so the recorded results are comparable only under them.
    # The model's snapshot also lacks any column that only later `rules`, `rows` or `features.video_columns` name.
    names = ("horizon_days", "rules", "rows", "objective", "objective_weight")
    values = spec.model_settings.model_settings.model_dump(exclude=set(names))
    values["features"]["video_columns"] = card.recipe.get("features", {}).get("video_columns", ())
    try:
        return ModelSettings.model_validate(values | {name: card.recipe[name] for name in names if name in card.recipe})
    except ValidationError:
        rules = spec.model_settings.rules.model_dump(exclude={"filters", "boosts", "countries_column"})
        return ModelSettings.model_validate(values | {"horizon_days": card.recipe["horizon_days"], "rules": rules})


def _compute_results(store: Store, spec: TrainingSpec, card: ModelCard) -> pa.Table:
    holdout = create_spec_holdout(store, spec)
    user_ids = holdout.dataset.users.ids.take(holdout.truth.users).cast(pa.string())
    return pa.table({"user_id": user_ids, "ndcg20": compute_model_metrics(store, spec, card, holdout).ndcg20})


def _get_results_key(card: ModelCard) -> str:
    return f"{HOLDOUT_RESULTS_PREFIX}/{card.snapshot_id}/{card.key}.parquet"

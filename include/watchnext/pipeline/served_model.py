"""Reconstructs the specification under which a published set of lists is scored."""

from typing import Any

from watchnext.data.snapshots.loading import is_dataset_mapped
from watchnext.hashing import get_code_hash
from watchnext.pipeline import artifacts
from watchnext.pipeline.compatibility import can_reproduce
from watchnext.records import ModelCard, TrainingSpec
from watchnext.registry import live, models
from watchnext.registry.database import Transaction
from watchnext.registry.tables import snapshots
from watchnext.settings.model import ModelSettings
from watchnext.storage.store import Store


def build_latest_scoring_spec(db: Transaction, card: ModelCard) -> TrainingSpec:
    """Uses the model's own snapshot if it is newer than the served one, which may lack columns that the model reads."""
    served = live.get_latest_served_set(db)
    query = db.select(snapshots, snapshots.c.id).where(snapshots.c.id.in_([served.snapshot_id, card.snapshot_id]))
    snapshot_ids = db.column(query.order_by(snapshots.c.day, snapshots.c.exported_at))
    if snapshot_ids[1:] != [card.snapshot_id]:
        return build_scoring_spec(db, served, card)
    model_settings = ModelSettings.model_validate(card.recipe)
    return TrainingSpec(
        day=card.day, snapshot_id=card.snapshot_id, model_settings=model_settings, code_hash=get_code_hash()
    )


def build_scoring_spec(db: Transaction, served: Any, card: ModelCard) -> TrainingSpec:
    """The spec under which this code scores a model on the snapshot behind a set of lists."""
    # A model scores under its own settings, except that the day's settings say where a video may be shown.
    newest = models.find_newest_model_for_snapshot(db, served.snapshot_id)
    model_settings = ModelSettings.model_validate((newest if newest and can_reproduce(newest) else card).recipe)
    if served.daily_rules:
        model_settings = model_settings.with_daily_rules(served.daily_rules)
    return TrainingSpec(
        day=served.day, snapshot_id=served.snapshot_id, model_settings=model_settings, code_hash=get_code_hash()
    )


def build_serving_spec(db: Transaction, served: Any, card: ModelCard) -> TrainingSpec:
    """Names the dataset and the fitted pipeline with which the model of `card` ranks for the set `served`."""
    return artifacts.build_model_spec(card, build_scoring_spec(db, served, card))


def has_serving_files(store: Store, spec: TrainingSpec) -> bool:
    has_pipeline = store.exists(artifacts.get_pipeline_key(spec, "serving"))
    return has_pipeline and is_dataset_mapped(store, spec.day, spec.snapshot_id)

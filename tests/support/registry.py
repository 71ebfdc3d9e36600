"""Fills a registry with synthetic models and lists, without training."""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from watchnext.records import Decision, Evaluation, ModelCard, PublishPlan, TrainingSpec
from watchnext.registry import bulk, lists, live, runs
from watchnext.registry.audit import AuditContext
from watchnext.settings.model import ModelSettings
from watchnext.tasks import publishing

AUDIT_CONTEXT = AuditContext("on-call", "a test")


def get_day(number):
    return date(2024, 1, 1) + timedelta(days=number - 1)


def create_spec(number, export="first"):
    return TrainingSpec(
        day=get_day(number), snapshot_id=f"{number}-{export}", model_settings=ModelSettings(), code_hash="code"
    )


def create_card(spec):
    hashes = {"snapshot_id": spec.snapshot_id, "settings_hash": spec.model_settings.hash, "code_hash": spec.code_hash}
    return ModelCard(
        key=spec.key, day=spec.day, ranker="lightgbm", feature_version=1, recipe={}, trained=True, **hashes
    )


def load_lists(registry, spec, card, by_user=None):
    """By default, each video id encodes the model's day and the lists' day."""
    name = f"m{card.day.day}d{spec.day.day}"
    by_user = by_user or {"": [f"{name}-a", f"{name}-b"], "ann": [f"{name}-b", f"{name}-c"], "bob": [f"{name}-c"]}
    videos = sorted({video for ranked in by_user.values() for video in ranked})
    codes_by_video = {video: index for index, video in enumerate(videos)}
    codes = [np.array([codes_by_video[video] for video in ranked], "<u4").tobytes() for ranked in by_user.values()]
    batch = pa.record_batch({"user_id": list(by_user), "codes": codes})
    return bulk.load_list_set(registry, spec, card, videos, lambda: [batch.slice(0, 1), batch.slice(1)])


def create_plan(registry, spec, outcome="passed", serving=None):
    with registry.write() as db:
        runs.start(db, spec, [])
        state = live.get_live_state(db)
    return PublishPlan(
        card=create_card(spec),
        evaluation=Evaluation(holdout_start=0, holdout_end=1),
        decision=Decision(outcome=outcome, summary=f"It was {outcome}.", checks=[]),
        serving=serving or create_card(spec),
        live_set_id=state.set_id if state else None,
    )


def finalize_run(registry, spec, plan, by_user=None):
    set_id = load_lists(registry, spec, plan.serving, by_user)
    with registry.locked() as db:
        publishing.finalize_run(db, spec, plan, set_id)
        return runs.get(db, spec.key).verdict


def publish(registry, number, outcome="passed", serving=None, by_user=None, export="first"):
    spec = create_spec(number, export)
    return finalize_run(registry, spec, create_plan(registry, spec, outcome, serving), by_user)


def get_served_videos(registry, user="ann"):
    with registry.read() as db:
        return lists.recommend(db, user)["videos"]


def roll_back(registry):
    with registry.locked() as db:
        model = live.get_previous_model(db)
        live.roll_back(db, model, live.get_last_served_set(db, model).id, AUDIT_CONTEXT)

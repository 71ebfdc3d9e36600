"""Models, their version numbers, and which of them a new day is measured against."""

from dataclasses import dataclass
from datetime import date
from typing import Any

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.records import Evaluation, ModelCard
from watchnext.registry.database import Transaction
from watchnext.registry.tables import MAIN_ARM, attempts, feeds, get_current_time, live, models, runs

History = list[tuple[ModelCard, Evaluation]]

HISTORY_DAYS = 14
_MAX_VERSION = 2**31 - 1


@dataclass(frozen=True)
class Model:
    version: int
    card: ModelCard
    passed: bool
    promoted: bool
    expired: bool
    live_change: int | None
    is_reference: bool  # False for a passed model that was rolled back, or that passed while another was pinned


def register(db: Transaction, card: ModelCard) -> int:
    """The model's version, new only if the model is. Needs the feed's lock."""
    known = find_by_key(db, card.key)
    if known:
        db.update(models, models.c.key == card.key, expired=False)
        return known.version
    db.update(feeds, last_version=feeds.c.last_version + 1)
    (version,) = db.column(db.select(feeds, feeds.c.last_version))
    db.insert(
        models,
        version=version,
        key=card.key,
        day=card.day,
        ranker=card.ranker,
        card=card,
        created_at=get_current_time(),
    )
    return version


def find_by_key(db: Transaction, key: str) -> Model | None:
    row = db.first(db.select(models).where(models.c.key == key))
    return _build_model(row) if row else None


def get(db: Transaction, version: int) -> Model:
    row = db.first(db.select(models).where(models.c.version == version)) if 0 < version <= _MAX_VERSION else None
    if row is None:
        raise InputError(f"Feed {db.feed} has no model version {version}. `watchnext models` lists them.")
    return _build_model(row)


def find_ranker_name(db: Transaction, version: int | None) -> str | None:
    row = db.first(db.select(models, models.c.ranker).where(models.c.version == version))
    return row.ranker if row else None


def find_evaluation(db: Transaction, key: str) -> Evaluation | None:
    row = db.first(db.select(runs, runs.c.evaluation).where(runs.c.job_key == key, runs.c.evaluation.is_not(None)))
    return Evaluation.model_validate(row.evaluation) if row else None


def list_released_arm_models(db: Transaction, settings_hash: str) -> list[ModelCard]:
    """Experiment arms' models with these settings that were held and then promoted, newest first."""
    query = db.select(models).where(models.c.promoted, models.c.passed_day.is_(None), ~models.c.expired)
    cards = [_build_model(row).card for row in db.all(query.order_by(models.c.version.desc()))]
    return [card for card in cards if card.settings_hash == settings_hash]


def is_held_arm_model(db: Transaction, model: Model) -> bool:
    query = db.select(runs, runs.c.evaluation).where(runs.c.day == model.card.day, runs.c.evaluation.is_not(None))
    return any(model.version in evaluation.get("held_arms", {}).values() for evaluation in db.column(query))


def record_outcome(db: Transaction, version: int, day: date, *, passed: bool, served: bool, pinned: bool) -> None:
    """Record whether the model passed, and make it a reference unless a rollback stands against it."""
    model = get(db, version)
    is_reference = passed and (served or model.is_reference or not (pinned or model.passed))
    values = {"passed_day": day if passed else None, "passed_change": db.change if is_reference else None}
    db.update(models, models.c.version == version, promoted=False, **values)


def withdraw_successors(db: Transaction, model: Model) -> None:
    """Make `model` the reference: later ones stop being references and rollback targets, and lose their waivers."""
    (row,) = db.all(db.select(models).where(models.c.version == model.version))
    day = row.passed_day or row.day
    is_later = (models.c.passed_day >= day) & (
        (models.c.passed_day > day) | (models.c.passed_change > (row.passed_change or 0))
    )
    if row.live_change is not None:
        is_later |= models.c.live_change > row.live_change
    withdraw(db, is_later & (models.c.version != model.version))
    if model.passed:
        db.update(models, models.c.version == model.version, passed_change=db.change)


def withdraw(db: Transaction, condition: sa.ColumnElement[bool]) -> None:
    db.update(models, condition, live_change=None, passed_change=None, promoted=False)


def has_served(db: Transaction, key: str) -> bool:
    version = db.select(models, models.c.version).where(models.c.key == key)
    return db.first(db.select(attempts, attempts.c.day).where(attempts.c.served_version.in_(version))) is not None


def find_newest_model_for_snapshot(db: Transaction, snapshot_id: str) -> ModelCard | None:
    query = db.select(runs, runs.c.version).where(runs.c.snapshot_id == snapshot_id, runs.c.version.is_not(None))
    row = db.first(query.order_by(runs.c.finished_change.desc()))
    return get(db, row.version).card if row else None


def get_model_history(db: Transaction, day: date) -> History:
    """Earlier days' passed models, newest first and one a day, back to the latest that a person promoted."""
    row_number = sa.func.row_number().over(partition_by=models.c.passed_day, order_by=models.c.passed_change.desc())
    is_reference = (models.c.passed_day < day) & models.c.passed_change.is_not(None)
    passed = db.select(models, models.c.version, row_number.label("row_number")).where(is_reference).subquery()
    query = (
        db.select(models, models.c.card, models.c.promoted, runs.c.evaluation)
        .join(passed, (passed.c.version == models.c.version) & (passed.c.row_number == 1))
        .join(runs, (runs.c.feed == models.c.feed) & (runs.c.job_key == models.c.key))
        .where(runs.c.evaluation.is_not(None))
        .order_by(models.c.passed_day.desc())
        .limit(HISTORY_DAYS)
    )
    found = []
    for row in db.all(query):
        found.append((ModelCard.model_validate(row.card), Evaluation.model_validate(row.evaluation)))
        if row.promoted:
            break
    return found


def list_models(db: Transaction) -> list[dict[str, Any]]:
    """Every model, by version. A rerun does not undo `published`. A stand-in or an arm's model has no verdict."""
    live_versions = db.select(live, live.c.version).where(live.c.arm == MAIN_ARM)
    published_versions = db.select(attempts, attempts.c.version).where(attempts.c.verdict == "published")
    pinned_versions = db.select(feeds, feeds.c.pinned_version).where(feeds.c.pinned_version.is_not(None))
    query = (
        db.select(
            models,
            models.c.version,
            models.c.day,
            models.c.version.in_(live_versions).label("live"),
            models.c.version.in_(pinned_versions).label("pinned"),
            models.c.ranker,
            sa.case((models.c.version.in_(published_versions), "published"), else_=runs.c.verdict).label("verdict"),
            models.c.promoted,
            models.c.expired,
            runs.c.evaluation["metrics", "model", "all", "ndcg20"].as_float().label("ndcg20"),
            runs.c.evaluation["metrics", "popularity", "all", "ndcg20"].as_float().label("popularity_ndcg20"),
            models.c.key,
            models.c.created_at,
        )
        .outerjoin(runs, (runs.c.feed == models.c.feed) & (runs.c.job_key == models.c.key))
        .order_by(models.c.version)
    )
    return [row._asdict() for row in db.all(query)]


def _build_model(row: sa.Row) -> Model:
    card = ModelCard.model_validate(row.card)
    return Model(
        row.version,
        card,
        row.passed_day is not None,
        row.promoted,
        row.expired,
        row.live_change,
        row.passed_change is not None,
    )

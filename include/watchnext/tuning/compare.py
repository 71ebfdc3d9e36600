"""Train variants of the settings on one snapshot a day, and measure them on the same users. Publishes nothing."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from pydantic import BaseModel

from watchnext.checks.gate import Move, classify_difference, compute_noise_floor
from watchnext.errors import InputError
from watchnext.evaluation.holdout import PerUserMetrics
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.hashing import get_code_hash
from watchnext.numerics.types import Array
from watchnext.pipeline.compatibility import validate_model_settings
from watchnext.pipeline.evaluate import compute_model_metrics, create_spec_holdout
from watchnext.pipeline.export import export_day
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline, select_candidates
from watchnext.pipeline.leases import guard_export, hold_lease
from watchnext.pipeline.train import train
from watchnext.pipeline.validate import find_leaks
from watchnext.records import Check, Difference, ListsProvenance, ModelCard, RandomizedEstimate, TrainingSpec
from watchnext.settings import Settings, with_overrides
from watchnext.settings.checks import CheckSettings
from watchnext.settings.model import ModelSettings
from watchnext.workspace import Workspace

BASE = "base"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DayMeasurement:
    """One variant on one day's holdout."""

    spec: TrainingSpec
    card: ModelCard
    outcome: PerUserMetrics
    users: Array  # the hash of each row's user


@dataclass(frozen=True)
class Variant:
    days: list[DayMeasurement]

    def get_per_user_values(self, metric: str = "ndcg20") -> Array:
        """A column of `PerUserMetrics`, concatenated over the days."""
        return np.concatenate([getattr(day.outcome, metric) for day in self.days])

    def mean(self, metric: str = "ndcg20") -> float:
        return float(self.get_per_user_values(metric).mean())

    def compute_difference(self, other: "Variant", metric: str = "ndcg20") -> Difference:
        users = np.concatenate([day.users for day in self.days])
        return compute_paired_difference(self.get_per_user_values(metric) - other.get_per_user_values(metric), users)

    def classify_against(self, other: "Variant", check_settings: CheckSettings) -> Move:
        return classify_difference(self.compute_difference(other), compute_noise_floor(check_settings, other.mean()))


class ComparisonRow(BaseModel, frozen=True):
    name: str
    ndcg20: float
    recall100: float
    difference: Difference | None = None  # in NDCG@20, from the base
    recall_difference: Difference | None = None
    verdict: Move | None = None
    leaks: list[Check] = []  # the failed checks that would hold this model in a daily run
    provenance: ListsProvenance | None = None  # of lists made elsewhere


class Comparison(BaseModel, frozen=True):
    days: list[date]
    users: int  # counted once on each day
    noise_floor: float
    rows: list[ComparisonRow]  # the base comes first
    randomized: dict[str, RandomizedEstimate] = {}  # by row name, where the holdout has randomized impressions


def compare_variants(workspace: Workspace, variants: Mapping[str, Sequence[str]], days: Sequence[date]) -> Comparison:
    """Each variant, given as KEY=VALUE overrides, against the workspace's own settings."""
    for name, overrides in variants.items():
        if build_variant_settings(workspace.settings, overrides) == workspace.settings.model_settings:
            raise InputError(f"{name} changes nothing. Give --set a value that differs from the base's.")
    with ExitStack() as stack:
        for day in days:  # paired results must cover the same users
            stack.enter_context(hold_lease(workspace, day))
        measured = measure_variants(workspace, {BASE: (), **variants}, days)
        return build_comparison(workspace, measured.pop(BASE), measured)


def build_comparison(
    workspace: Workspace, base: Variant, variants: Mapping[str, Variant], check_leakage: bool = True
) -> Comparison:
    check_settings = workspace.settings.checks
    rows = [ComparisonRow(name=BASE, ndcg20=base.mean(), recall100=base.mean("recall100"))]
    for name, variant in variants.items():
        verdict, latest = variant.classify_against(base, check_settings), variant.days[-1]
        rows.append(
            ComparisonRow(
                name=name,
                ndcg20=variant.mean(),
                recall100=variant.mean("recall100"),
                difference=variant.compute_difference(base),
                recall_difference=variant.compute_difference(base, "recall100"),
                verdict=verdict,
                leaks=find_leaks(workspace.store, latest.spec, workspace.settings, latest.card)
                if check_leakage
                else [],
            )
        )
    days, noise_floor = [measured.spec.day for measured in base.days], compute_noise_floor(check_settings, base.mean())
    return Comparison(days=days, users=len(base.get_per_user_values()), noise_floor=noise_floor, rows=rows)


def measure_variants(
    workspace: Workspace, variants: Mapping[str, Sequence[str]], days: Iterable[date]
) -> dict[str, Variant]:
    """Variants share every artifact that their settings allow, with each other and with earlier calls."""
    all_model_settings = {
        name: build_variant_settings(workspace.settings, overrides) for name, overrides in variants.items()
    }
    measured = {name: Variant([]) for name in all_model_settings}
    for day in sorted(set(days)):
        split = Split.export(workspace, day, all_model_settings.values())
        for name, model_settings in all_model_settings.items():
            logger.info("Measuring %s on %s", name, day)
            measured[name].days.append(split.measure(workspace, model_settings))
    return measured


def list_holdout_days(last: date, count: int, horizon_days: int) -> list[date]:
    """Oldest first, and a horizon apart, so that no two holdouts share a watch."""
    if (count - 1) * horizon_days >= last.toordinal():
        raise InputError(f"No log has {count} holdouts before {last}. Ask for fewer.")
    return [last - timedelta(days=offset * horizon_days) for offset in reversed(range(count))]


class Split(BaseModel, frozen=True):
    """One day's snapshot, on whose holdout any model settings can be evaluated."""

    day: date
    snapshot_id: str

    @classmethod
    def export(cls, workspace: Workspace, day: date, all_model_settings: Iterable[ModelSettings]) -> "Split":
        """With every `videos` and `users` column that one of the recipes reads."""
        settings = workspace.settings
        all_model_settings = list(all_model_settings)
        columns = {
            "video_columns": tuple(
                sorted(
                    {column for model_settings in all_model_settings for column in model_settings.extra_video_columns}
                )
            ),
            "user_columns": tuple(
                sorted({column for model_settings in all_model_settings for column in model_settings.user_columns})
            ),
        }
        export_settings = settings.model_copy(update={"features": settings.features.model_copy(update=columns)})
        with hold_lease(workspace, day), guard_export(workspace) as erased_users:
            exported = export_day(workspace, day, export_settings, erased_users)
        return cls(day=day, snapshot_id=exported.snapshot.id)

    def measure(self, workspace: Workspace, model_settings: ModelSettings) -> DayMeasurement:
        store = workspace.store
        spec = TrainingSpec(
            day=self.day, snapshot_id=self.snapshot_id, model_settings=model_settings, code_hash=get_code_hash()
        )
        with hold_lease(workspace, self.day):
            holdout = create_spec_holdout(store, spec)
            if not len(holdout.truth) or holdout.dataset.events.ts.min() >= holdout.start:
                raise InputError(
                    f"Nothing can be measured on {self.day}: the log needs qualified watches in its last "
                    f"{model_settings.horizon_days} days, and events before them. Give a later day, "
                    "or a shorter horizon_days."
                )
            ensure_fitted_pipeline(store, spec, "holdout")
            select_candidates(store, spec, stages=())
            card = train(store, spec)
            if card.note:
                raise InputError(f"Nothing can be measured on {self.day}. {card.note} Give a later day, or fewer.")
            outcome = compute_model_metrics(store, spec, card, holdout)
        return DayMeasurement(spec, card, outcome, holdout.dataset.users.hashes[holdout.truth.users])


def build_variant_settings(settings: Settings, overrides: Sequence[str]) -> ModelSettings:
    variant = with_overrides(settings, overrides)
    shared_setting_names = [
        "horizon_days",
        *(name for name in Settings.model_fields if name not in ModelSettings.model_fields),
    ]
    if changed := [name for name in shared_setting_names if getattr(variant, name) != getattr(settings, name)]:
        raise InputError(
            f"Variants share one snapshot and one holdout, so {changed[0]} cannot differ between them. "
            "Set it for all of them, with --base or in the settings file."
        )
    validate_model_settings(variant.model_settings)
    return variant.model_settings

"""Runs the model checks on a trained model, with the waivers of earlier promotions."""

from collections.abc import Sequence
from functools import partial

from watchnext.checks.gate import select_holding_checks
from watchnext.checks.model.context import History, ModelCheckContext
from watchnext.checks.model.rewrites import compute_rewritten_share
from watchnext.checks.model.runner import create_skipped_check, list_check_names, run_checks
from watchnext.data.snapshots.manifest import read_snapshot
from watchnext.errors import InputError
from watchnext.pipeline import artifacts
from watchnext.pipeline.evaluate import compute_model_metrics, create_spec_holdout, evaluate
from watchnext.pipeline.train import create_training_data
from watchnext.records import Check, Evaluation, ModelCard, TrainingSpec
from watchnext.settings import Settings
from watchnext.storage.prefixes import MODELS_PREFIX
from watchnext.storage.store import Store


def check_leakage(
    store: Store,
    spec: TrainingSpec,
    settings: Settings,
    card: ModelCard,
    reference: ModelCard | None,
    evaluation: Evaluation,
    history: History,
    promoted: Sequence[ModelCard] = (),
) -> list[Check]:
    """`history` holds earlier days' passed models, newest first, back to the latest that a person promoted.

    The findings of these models and of those in `promoted` are waived.
    """
    if not (card.trained and evaluation.metrics):
        reason = "the holdout has no qualified watches" if card.trained else f"{card.ranker} is a fixed rule"
        return [create_skipped_check(name, reason) for name in list_check_names()]
    # A model with a violation passes only by promotion, so each violation in the history was waived by an operator.
    earlier_cards = [*promoted, *(earlier for earlier, _ in history)]
    keys = [key for earlier in earlier_cards if store.exists(key := _get_violations_key(earlier))]
    waived_violations = {violation for key in keys for violation in store.read_json(key)}
    checks, violations = run_checks(
        build_check_context(store, spec, settings, card, reference, evaluation, history), waived_violations
    )
    store.write_json(_get_violations_key(card), violations)
    return checks


def find_leaks(store: Store, spec: TrainingSpec, settings: Settings, card: ModelCard) -> list[Check]:
    """The checks that would hold this model on a first run."""
    if not card.trained:
        return []
    context = build_check_context(store, spec, settings, card, None, evaluate(store, spec, card, None), [])
    return select_holding_checks(run_checks(context, ())[0])


def build_check_context(
    store: Store,
    spec: TrainingSpec,
    settings: Settings,
    card: ModelCard,
    reference: ModelCard | None,
    evaluation: Evaluation,
    history: History,
) -> ModelCheckContext:
    holdout = create_spec_holdout(store, spec)
    return ModelCheckContext(
        limits=settings.checks,
        model_settings=spec.model_settings,
        card=card,
        ranker=artifacts.read_ranker(store, card),
        training_data=create_training_data(store, spec),
        fitted_pipeline=artifacts.read_fitted_pipeline(store, spec, "holdout"),
        holdout=holdout,
        outcome=compute_model_metrics(store, spec, card, holdout),
        evaluation=evaluation,
        reference=reference,
        reference_outcome=compute_model_metrics(store, spec, reference, holdout) if reference else None,
        history=history,
        compute_rewritten_share=partial(_compute_rewritten_share_since, store, spec),
    )


def _compute_rewritten_share_since(store: Store, spec: TrainingSpec, earlier: ModelCard) -> float:
    try:
        before, after = (read_snapshot(store, one.day, one.snapshot_id) for one in (earlier, spec))
    except InputError:  # cleanup has removed it, so nothing can be vouched for
        return 1
    shares = [0.0]
    for old, new, key in ((before.videos, after.videos, "video_id"), (before.users, after.users, "user_id")):
        if new and new != old:
            shares.append(
                compute_rewritten_share(store.read_table(old.key), store.read_table(new.key), key) if old else 1
            )
    return max(shares)


def _get_violations_key(card: ModelCard) -> str:
    return f"{MODELS_PREFIX}/{card.key}/charges.json"

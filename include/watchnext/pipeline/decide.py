"""Applies the checks and the gate to the day's model, and selects the model that makes the day's lists."""

from itertools import takewhile

from watchnext.checks import gate
from watchnext.pipeline import replay
from watchnext.pipeline.artifacts import read_card
from watchnext.pipeline.baselines import add_baselines
from watchnext.pipeline.evaluate import evaluate
from watchnext.pipeline.list_length import run_list_length_check
from watchnext.pipeline.realized_quality import compute_realized_quality
from watchnext.pipeline.train import create_popularity_card
from watchnext.pipeline.validate import check_leakage
from watchnext.records import (
    LIVE_CANNOT_SCORE,
    PIN_CANNOT_SCORE,
    Decision,
    Evaluation,
    ModelCard,
    PublishPlan,
    TrainingSpec,
)
from watchnext.registry import live, models
from watchnext.workspace import Workspace


def create_plan(workspace: Workspace, spec: TrainingSpec) -> PublishPlan:
    store, settings = workspace.store, workspace.settings
    card = read_card(store, spec.key)
    reference, history = get_reference(workspace, spec)
    # Already stored, unless a concurrent run has added a newer reference.
    evaluation = evaluate(store, spec, card, reference)
    evaluation = add_baselines(workspace, spec, card, reference, evaluation)
    if evaluation.metrics:
        replay.record_holdout_results(store, spec, card)
    replayed = replay.replay_training(workspace, spec) if card.trained else None
    realized = compute_realized_quality(workspace, spec)
    floors = {
        system: gate.compute_noise_floor(settings.checks, evaluation.metrics[system]["all"].ndcg20)
        for system in evaluation.differences
    }
    evaluation = evaluation.model_copy(update={"replay": replayed, "realized": realized, "noise_floors": floors})
    checks = check_leakage(store, spec, settings, card, reference, evaluation, history)
    checks.append(run_list_length_check(store, spec, card, reference))
    with workspace.registry.read() as db:
        state, known = live.get_live_state(db), models.find_by_key(db, card.key)
    if state and not live.is_superseded(state, spec):
        checks += gate.check_fallback(card, reference, state.model.card)
    decision = gate.decide(settings, card, evaluation, checks)
    passed = decision.outcome == "passed" or bool(known and known.promoted and known.passed)
    serving, notes = _select_serving_model(workspace, spec, card if passed else None, reference, state)
    is_manual = state and (state.pinned_at or state.model.promoted)
    if LIVE_CANNOT_SCORE in notes:
        # Lists go stale until a person acts, so this must alert like any held day.
        decision = decision.model_copy(update={"outcome": "held"})
    elif serving and serving == reference and not is_manual and _is_reference_below_popularity(decision, evaluation):
        serving = create_popularity_card(store, spec)
        notes = ["The live model is also worse than popularity, so users get popularity."]
    return PublishPlan(
        card=card,
        evaluation=evaluation,
        decision=decision,
        serving=serving,
        live_set_id=state.set_id if state else None,
        notes=notes,
        experiment=settings.experiment,
    )


def get_reference(workspace: Workspace, spec: TrainingSpec) -> tuple[ModelCard | None, models.History]:
    """The reference, or None if this code cannot score with it, and the passed models of the trailing days."""
    with workspace.registry.read() as db:
        history = models.get_model_history(db, spec.day)
        history = list(takewhile(lambda entry: entry[0].has_objective_of(spec.model_settings), history))
        newest = models.find_by_key(db, history[0][0].key) if history else None
    is_usable = newest is not None and not newest.expired and replay.can_score(workspace, spec, newest.card)
    return history[0][0] if is_usable else None, history


def _is_reference_below_popularity(decision: Decision, evaluation: Evaluation) -> bool:
    is_below = any(check.name == "beats_popularity" and not check.passed for check in decision.checks)
    return is_below and evaluation.differences["reference"]["all"].mean >= 0


def _select_serving_model(
    workspace: Workspace,
    spec: TrainingSpec,
    passed: ModelCard | None,
    reference: ModelCard | None,
    state: live.LiveState | None,
) -> tuple[ModelCard | None, list[str]]:
    if live.is_superseded(state, spec):
        return None, []
    if state and state.pinned_at:
        if not replay.can_score(workspace, spec, state.model.card):
            return None, [PIN_CANNOT_SCORE]
        return state.model.card, [f"Version {state.model.version} is pinned, and scores each day until it is unpinned."]
    if passed:
        return passed, []
    if reference and not (state and state.model.passed):
        with workspace.registry.read() as db:
            # A reference that has served was replaced deliberately.
            if not models.has_served(db, reference.key):
                return reference, [f"The model of {reference.day} passed in a backfill, and replaces the stand-in."]
    if state is None:
        return create_popularity_card(workspace.store, spec), [
            "No live model can score this day, so users get popularity."
        ]
    if replay.can_score(workspace, spec, state.model.card):
        return state.model.card, []
    return None, [LIVE_CANNOT_SCORE]

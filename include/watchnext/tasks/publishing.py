"""Finalizes a run in one transaction: the model's version, its verdict and the swap of the live lists."""

from collections.abc import Sequence
from typing import NamedTuple

from watchnext.records import AttemptId, Check, ModelCard, PublishPlan, TrainingSpec, Verdict
from watchnext.registry import experiments, live, models, runs
from watchnext.registry.database import Transaction
from watchnext.registry.live import is_superseded


class ArmLists(NamedTuple):
    arm: str
    card: ModelCard
    set_id: int


class HeldArm(NamedTuple):
    arm: str
    card: ModelCard
    failed_checks: list[Check]


def record_bad_data(
    db: Transaction, spec: TrainingSpec, failed: list[Check], attempt_id: AttemptId | None = None
) -> None:
    state = live.get_live_state(db)
    runs.finish(
        db,
        spec.key,
        "bad_data",
        "The export failed its checks. " + " ".join(f"{check.name}: {check.detail}" for check in failed),
        attempt_id,
        superseded=is_superseded(state, spec),
        served_version=state.model.version if state else None,
        notes=[],
    )


def finalize_run(
    db: Transaction,
    spec: TrainingSpec,
    plan: PublishPlan,
    set_id: int | None,
    arms: Sequence[ArmLists] = (),
    held_arms: Sequence[HeldArm] = (),
    attempt_id: AttemptId | None = None,
) -> bool:
    """Whether the day's lists are now live. Needs the feed's lock, under which the plan is checked again."""
    state = live.get_live_state(db)
    version = models.register(db, plan.card)
    model = models.get(db, version)
    promoted = model.promoted and model.passed
    passed = promoted or plan.decision.outcome == "passed"
    notes = list(plan.notes)

    conflict = _find_publish_conflict(state, spec, plan)
    served = False
    if conflict:
        notes.append(conflict)
    elif plan.serving and set_id is not None:
        live.swap_live_set(db, set_id, models.register(db, plan.serving))
        for arm_lists in arms:
            models.register(db, arm_lists.card)
        notes += experiments.serve(db, plan.experiment, {arm_lists.arm: arm_lists.set_id for arm_lists in arms})
        served = True

    after = live.get_live_state(db)
    served_version = after.model.version if after else None
    if not promoted:
        pinned = bool(after and after.pinned_at)
        models.record_outcome(db, version, spec.day, passed=passed, served=served_version == version, pinned=pinned)
    held_versions, checks = {}, list(plan.decision.checks)
    for held in held_arms:
        held_versions[held.arm] = models.register(db, held.card)
        checks += [check.model_copy(update={"name": f"arm {held.arm}: {check.name}"}) for check in held.failed_checks]
        notes.append(f"Version {held_versions[held.arm]} of arm {held.arm} was held, and makes no lists.")
    verdict: Verdict
    if passed:
        verdict = "published" if served and served_version == version else "archived"
    else:
        verdict = "held" if plan.decision.outcome == "held" else "rejected"
    runs.finish(
        db,
        spec.key,
        verdict,
        runs.get(db, spec.key).summary if promoted else plan.decision.summary,
        attempt_id,
        notes=notes,
        superseded=is_superseded(state, spec),
        version=version,
        served_version=served_version,
        model_checks=checks,
        evaluation=plan.evaluation.model_copy(update={"held_arms": held_versions}),
    )
    return served


def _find_publish_conflict(state: live.LiveState | None, spec: TrainingSpec, plan: PublishPlan) -> str | None:
    if state is None:
        return None
    if is_superseded(state, spec):
        return (
            f"{state.latest_day} is already live, so this day's lists were not published. "
            "The videos and users tables hold their values of the export, not those of that day."
        )
    if plan.serving is None or plan.serving.key == state.model.card.key:
        return None
    if state.pinned_at:
        return f"Version {state.model.version} was pinned while this day ran. Run the day again to refresh its lists."
    if plan.serving.key != plan.card.key and state.set_id != plan.live_set_id:
        if state.day == spec.day:
            return f"Version {state.model.version} went live for this day while it ran, and stays."
        if state.model.promoted:
            return f"Version {state.model.version} was promoted while this day ran. Run it again to refresh the lists."
    return None

"""What each manual action would do to the feed's current state. Raises InputError for one that cannot apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from watchnext.checks.acceptance import apply_acceptances
from watchnext.errors import InputError
from watchnext.records import Check
from watchnext.registry import acceptances, experiments, lists, live, models
from watchnext.registry.database import Transaction
from watchnext.settings import Settings
from watchnext.tasks import admin


@dataclass(frozen=True)
class Preview:
    title: str
    effects: list[str]


def preview_promotion(db: Transaction, version: int) -> Preview:
    model, title = models.get(db, version), f"Release version {version}"
    if admin.is_arm_release(db, model):
        if model.promoted:
            raise InputError(f"Version {version} is already released for its experiment arm.")
        return Preview(title, ["Its findings are waived for its experiment arm, whose lists change at the next run."])
    state = admin.require_promotable(db, model)
    if model.passed and state.model.version == version:
        raise InputError(f"Version {version} is live already.")
    effects = [
        f"It scores {state.latest_day}, and those lists replace the lists of version {state.model.version}.",
        "It becomes the reference for later days, and the findings that held it only warn from then on.",
    ]
    return Preview(title, effects + _describe_experiment_effect(db, live.get_latest_served_set(db).snapshot_id))


def preview_rollback(db: Transaction, version: int | None) -> Preview:
    state = live.require_live_state(db)
    model, stored_set = admin.select_rollback_target(db, version)
    if state.pinned_at and state.model.version == model.version:
        raise InputError(f"Version {model.version} is live and pinned already.")
    if stored_set:
        lists_effect = f"Its stored lists of {stored_set.day} return at once, in place of the lists of {state.day}."
    else:
        lists_effect = f"It has no stored lists under the current filters, so it first scores {state.latest_day}."
    effects = [
        lists_effect,
        "It is pinned: it scores each new day, and no new model goes live until you unpin it.",
        "Later models stop being references, and lose their promotions. Blocks and erasures stay in force.",
    ]
    snapshot_id = (stored_set or live.get_latest_served_set(db)).snapshot_id
    return Preview(f"Roll back to version {model.version}", effects + _describe_experiment_effect(db, snapshot_id))


def preview_unpin(db: Transaction) -> Preview:
    version = live.require_pinned_state(db).model.version
    return Preview(f"Unpin version {version}", ["It stays live until the next run's model passes."])


def preview_acceptance(db: Transaction, settings: Settings, check_names: Sequence[str], day: date | None) -> Preview:
    day, failed = acceptances.get_failed_checks(db, check_names, day)
    checks = apply_acceptances(map(Check.model_validate, failed.values()), acceptances.list_active(db, day))
    if not any(check.blocking for check in checks if check.name in check_names):
        raise InputError(f"These checks are accepted for {day} already. The day only has to run again.")
    last_day = day + timedelta(days=settings.operations.accept_days - 1)
    effects = [
        f"This failure of {', '.join(check_names)} is accepted from {day} until {last_day}, "
        "or until the check passes again. A different or worse failure still stops a day.",
        f"{day} then runs again, and this page follows that run. Do not clear the failed run as well.",
    ]
    return Preview(f"Accept the data of {day}", effects)


def preview_block(db: Transaction, video_ids: Sequence[str]) -> Preview:
    if not video_ids:
        raise InputError("Name the video to block.")
    if set(video_ids) <= set(lists.list_blocked_videos(db)):
        raise InputError(f"{', '.join(video_ids)} is blocked already.")
    effect = (
        "It leaves every user's list at once, and stays out through later runs and rollbacks until it is unblocked."
    )
    return Preview(f"Block {', '.join(video_ids)}", [effect])


def preview_run(db: Transaction, day: date, wait: bool) -> Preview:
    state = live.get_live_state(db)
    if state and day < state.latest_day:
        effects = [f"Its model is trained and measured. The live lists stay, because {state.latest_day} is later."]
    elif state and state.pinned_at:
        effects = [f"Its model is trained and measured, but the pinned version {state.model.version} makes the lists."]
    else:
        effects = ["Its model is trained, and its lists go live if it passes the checks."]
    if wait:
        effects.append("The run first waits until the source holds the whole day.")
    else:
        effects.append("The run does not wait: events that reach the source later are missing from it.")
    return Preview(f"Run {day}", [*effects, "Finished work is reused."])


def _describe_experiment_effect(db: Transaction, snapshot_id: str) -> list[str]:
    if (phase := experiments.get_running_phase(db)) is None:
        return []
    subject = f"the running read of experiment {phase.experiment}"
    if experiments.find_arm_sets(db, snapshot_id) is None:
        return [f"This ends {subject}, because an arm has no lists for that day. Everyone gets the main lists."]
    return [f"The arms move to their lists of the same day. This ends {subject} if an arm's settings or code differ."]

"""Manual changes to a feed, from the CLI or the promote DAG. Most return a sentence that describes the result.

`state_token` is what `compute_state_token` returned when a form was shown. If it is outdated, nothing changes.
"""

from collections.abc import Sequence
from datetime import date

import sqlalchemy as sa

from watchnext.errors import InputError, WatchnextError
from watchnext.hashing import compute_digest
from watchnext.registry import acceptances, attempts, audit, list_sets, live, models
from watchnext.registry.audit import AuditContext
from watchnext.registry.database import Transaction
from watchnext.tasks import stages
from watchnext.tasks.scoring import score_and_load
from watchnext.workspace import Workspace

STALE_FORM_MESSAGE = "The feed has changed since this form was opened, so nothing was done. Open the form again."


def promote(workspace: Workspace, version: int, audit_context: AuditContext, state_token: str | None = None) -> str:
    with workspace.registry.locked() as db:
        _require_state(db, state_token)
        model = models.get(db, version)
        if is_arm_release(db, model):
            live.release_arm_model(db, model, audit_context)
            return f"Version {version} is released for its experiment arm. The arm's lists change at the next run."
        state = require_promotable(db, model)
    if model.passed and state.model.version == version:
        return f"Version {version} is live already."
    set_id = _score_latest_day(workspace, model)
    with workspace.registry.locked() as db:
        _require_state(db, state_token)
        if require_promotable(db, model).latest_day != state.latest_day:
            raise WatchnextError("A later day went live meanwhile, and nothing was changed. Promote again.")
        live.promote(db, model, set_id, audit_context)
        day = live.require_live_state(db).day
    return f"Version {version} is live with lists of {day}, and is the reference for the days after."


def accept(
    workspace: Workspace,
    checks: Sequence[str],
    day: date | None,
    audit_context: AuditContext,
    state_token: str | None = None,
) -> tuple[date, date]:
    """Returns the first and the last day on which the checks may fail."""
    with workspace.registry.locked() as db:
        _require_state(db, state_token, day)
        return acceptances.accept_checks(db, checks, day, workspace.settings.operations.accept_days, audit_context)


def roll_back(
    workspace: Workspace, version: int | None, audit_context: AuditContext, state_token: str | None = None
) -> str:
    """Immediate if the model's lists are still stored. Otherwise it scores the latest day first."""
    with workspace.registry.read() as db:
        _require_state(db, state_token)
        model, stored_set = select_rollback_target(db, version)
    set_id = stored_set.id if stored_set else _score_latest_day(workspace, model)
    with workspace.registry.locked() as db:
        _require_state(db, state_token)
        live.roll_back(db, model, set_id, audit_context)
        day = live.require_live_state(db).day
    return f"Version {model.version} is live with lists of {day}. It scores each new day until `watchnext unpin`."


def unpin(workspace: Workspace, audit_context: AuditContext, state_token: str | None = None) -> str:
    with workspace.registry.locked() as db:
        _require_state(db, state_token)
        return f"Version {live.unpin(db, audit_context)} is no longer pinned. It stays live until a run's model passes."


def compute_state_token(db: Transaction, day: date | None = None) -> str:
    """Changes with the live lists and with every promotion or pin; given `day`, with its verdict and any acceptance."""
    if day:
        result = attempts.find_result(db, day=day)
        return compute_digest([result and result.key, audit.count_entries(db, ["accept"])])
    state = live.get_live_state(db)
    return compute_digest([state and state.set_id, audit.count_entries(db, ["promote", "rollback", "unpin"])])


def is_arm_release(db: Transaction, model: models.Model) -> bool:
    return not model.passed and models.is_held_arm_model(db, model)


def require_promotable(db: Transaction, model: models.Model) -> live.LiveState:
    state = live.require_live_state(db)
    if state.pinned_at:
        raise InputError(f"Version {state.model.version} is pinned. Lift that first with `watchnext unpin`.")
    attempts.get_latest_result(db, version=model.version)
    _require_files(model)
    return state


def select_rollback_target(db: Transaction, version: int | None) -> tuple[models.Model, sa.Row | None]:
    """The model, by default the previous one, and its stored set of lists if it still has one."""
    state = live.require_live_state(db)
    model = live.get_previous_model(db) if version is None else models.get(db, version)
    if model is None:
        raise InputError(
            f"No model was live before version {state.model.version}. Name one of `watchnext models` with --to."
        )
    stored_set = live.get_last_served_set(db, model)
    if not (model.passed or stored_set):
        raise InputError(f"Version {model.version} never passed its checks. To release it, use `watchnext promote`.")
    if stored_set and not list_sets.has_same_filters(db, stored_set, live.get_latest_served_set(db)):
        stored_set = None  # it may hold videos that the current filters forbid
    if not stored_set:
        _require_files(model)
    return model, stored_set


def _require_state(db: Transaction, state_token: str | None, day: date | None = None) -> None:
    if state_token and state_token != compute_state_token(db, day):
        raise InputError(STALE_FORM_MESSAGE)


def _require_files(model: models.Model) -> None:
    if model.expired:
        raise _create_scoring_error(model, "cleanup has removed its files")


def _create_scoring_error(model: models.Model, reason: str) -> InputError:
    return InputError(f"Version {model.version} cannot score: {reason}. Choose a later one from `watchnext models`.")


def _score_latest_day(workspace: Workspace, model: models.Model) -> int:
    if reason := stages.compatibility.find_incompatibility(model.card):
        raise _create_scoring_error(model, reason)
    with workspace.registry.read() as db:
        spec = stages.served_model.build_latest_scoring_spec(db, model.card)
    if not stages.replay.can_score(workspace, spec, model.card):
        raise InputError(
            f"Version {model.version} cannot score: under this code it is worse on {model.card.day} than was recorded. "
            "Deploy the earlier code first."
        )
    return score_and_load(workspace, spec, model.card)

"""The experiment's part of the daily run: building each arm's lists, and enrolling users."""

from datetime import timedelta

from watchnext.checks.gate import select_holding_checks
from watchnext.erased_users import ErasedUsers
from watchnext.errors import WatchnextError
from watchnext.hashing import compute_digest
from watchnext.records import Check, ModelCard, PublishPlan, TrainingSpec
from watchnext.registry import assignments, experiments, models
from watchnext.settings.experiments import ExperimentSettings
from watchnext.tasks import scoring, stages
from watchnext.tasks.publishing import ArmLists, HeldArm
from watchnext.workspace import Workspace


def export_assignments(workspace: Workspace, spec: TrainingSpec, forgotten: ErasedUsers) -> None:
    experiment = workspace.settings.experiment
    if experiment.assignments and _is_active(workspace, experiment):
        table = stages.source_assignments.read_assignments(workspace.source, workspace.settings, forgotten)
        workspace.store.write_table(_get_assignments_key(spec), table)


def list_arms_to_build(workspace: Workspace, spec: TrainingSpec, plan: PublishPlan) -> list[str]:
    """The other arms get the main lists, which may come from an older model than the feed's settings describe."""
    if plan.serving is None or not _is_active(workspace, plan.experiment):
        return []
    differing, served = plan.experiment.build_model_settings_by_arm(spec.model_settings), plan.serving.recipe
    return [
        name
        for name, arm in plan.experiment.arms.items()
        if arm.incumbent or name in differing or not arm.is_met_by(served)
    ]


def build_arm_lists(
    workspace: Workspace, spec: TrainingSpec, plan: PublishPlan, arm: str
) -> tuple[ArmLists | None, HeldArm | None]:
    """Train, check, score and load. A held arm keeps its live model, or gets the main lists if it has none."""
    if plan.experiment.arms[arm].incumbent:
        return ArmLists(arm, *stages.incumbent.load_arm_lists(workspace, spec, arm)), None
    live_card, held = _find_live_model(workspace, spec, plan, arm), None
    # When the main model is not served, the arms keep their models too: the cause may be common to all.
    card = live_card if plan.serving != plan.card else None
    if card is None:
        new_card, failed_checks = _train_and_check(workspace, spec, plan, arm, live_card)
        card, held = (live_card, HeldArm(arm, new_card, failed_checks)) if failed_checks else (new_card, None)
    arm_spec = spec.model_copy(
        update={"model_settings": plan.experiment.arms[arm].apply_to(spec.model_settings)}
    )  # for its daily rules
    return ArmLists(arm, card, scoring.score_and_load(workspace, arm_spec, card, arm)) if card else None, held


def enroll_new_users(workspace: Workspace, spec: TrainingSpec, plan: PublishPlan) -> None:
    """Assign the users who are new to the experiment."""
    if not _is_active(workspace, plan.experiment):
        return
    experiment, store = plan.experiment, workspace.store
    with workspace.registry.read() as db:
        enrolled = {row.user_id for rows in assignments.iterate_members(db, experiment.split) for row in rows}
    if experiment.assignments is None:
        user_ids = [
            user_id
            for user_id in stages.artifacts.load_spec_dataset(store, spec).users.ids.to_pylist()
            if user_id not in enrolled
        ]
        arms_by_user = dict(zip(user_ids, stages.arm_assignment.assign(experiment, user_ids), strict=True))
    elif store.exists(_get_assignments_key(spec)):
        table = store.read_table(_get_assignments_key(spec)).to_pydict()
        arms_by_user = {
            user_id: arm for user_id, arm in zip(table["user_id"], table["arm"], strict=True) if user_id not in enrolled
        }
    else:
        raise WatchnextError(f"The export of {spec.day} did not read experiment.assignments. Run the whole day again.")
    assignments.enroll_users(workspace.registry, experiment.split, spec.day + timedelta(days=1), arms_by_user)


def _is_active(workspace: Workspace, experiment: ExperimentSettings) -> bool:
    if experiment.name is None:
        return False
    with workspace.registry.read() as db:
        return not experiments.is_stopped(db, experiment.name)


def _find_live_model(workspace: Workspace, spec: TrainingSpec, plan: PublishPlan, arm: str) -> ModelCard | None:
    """The arm's live model, if it has the arm's current settings and this code can score with it."""
    with workspace.registry.read() as db:
        served, phase = experiments.get_live_sets(db).get(arm), experiments.get_running_phase(db)
    if served is None or phase is None:
        return None
    card, requested = ModelCard.model_validate(served.card), plan.experiment.arms[arm]
    # A rollback can bring back a model from before the read's settings.
    unchanged = phase.settings["arms"][arm]["settings"] == requested.settings and requested.is_met_by(card.recipe)
    return card if unchanged and stages.replay.can_score(workspace, spec, card) else None


def _train_and_check(
    workspace: Workspace, spec: TrainingSpec, plan: PublishPlan, arm: str, live_card: ModelCard | None
) -> tuple[ModelCard, list[Check]]:
    """The arm's new model and the checks that hold it. The experiment itself is the quality comparison."""
    store = workspace.store
    arm_spec = spec.model_copy(update={"model_settings": plan.experiment.arms[arm].apply_to(spec.model_settings)})
    card = stages.ensure_model.ensure_model(store, arm_spec)
    with workspace.registry.read() as db:
        released = models.list_released_arm_models(db, card.settings_hash)
    if card in released or card == live_card:
        return card, []
    earlier = [other for other in (live_card, *released[:1]) if other and stages.compatibility.can_reproduce(other)]
    reference = max(earlier, key=lambda other: other.day, default=plan.serving)
    reference = reference if reference and reference.has_objective_of(arm_spec.model_settings) else None
    # Stored, because `publish` repeats the call that `build_arm` made.
    checks_key = f"{arm_spec.directory}/arm-checks-{compute_digest([reference and reference.key, len(released)])}.json"
    if not store.exists(checks_key):
        checks = []
        if card.trained:
            evaluation = stages.evaluate.evaluate(store, arm_spec, card, reference)
            checks = stages.validate.check_leakage(
                store, arm_spec, workspace.settings, card, reference, evaluation, [], [*earlier, *released]
            )
        checks.append(stages.list_length.run_list_length_check(store, arm_spec, card, reference))
        store.write_json(checks_key, [check.model_dump(mode="json") for check in select_holding_checks(checks)])
    return card, [Check.model_validate(check) for check in store.read_json(checks_key)]


def _get_assignments_key(spec: TrainingSpec) -> str:
    return f"{spec.directory}/assignments.parquet"

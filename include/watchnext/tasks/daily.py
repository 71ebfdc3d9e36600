"""One function for each task of the daily DAG. Each is idempotent, so it can be killed and retried."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from watchnext.checks.acceptance import apply_acceptances
from watchnext.errors import WatchnextError, describe_outage
from watchnext.hashing import compute_digest, get_code_hash
from watchnext.records import Check, PublishPlan, TrainingSpec
from watchnext.registry import acceptances, experiments, live, retention, runs
from watchnext.tasks import arms, publishing, resource_usage, scoring, stages
from watchnext.tasks.serving_files import try_restore_serving_files
from watchnext.tasks.takedowns import apply_removals
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)


def is_complete(workspace: Workspace, day: date) -> bool:
    return stages.completeness.is_day_complete(workspace.source, day, workspace.settings, workspace.store)


def export(workspace: Workspace, day: date) -> TrainingSpec:
    settings = workspace.settings
    for model_settings in (
        settings.model_settings,
        *settings.experiment.build_model_settings_by_arm(settings).values(),
    ):
        stages.compatibility.validate_model_settings(model_settings)
    with workspace.registry.read() as db:
        state = live.get_live_state(db)
        last_served = state.latest_day if state and runs.has_runs(db, workspace.simulated) else None
    with resource_usage.track_resource_usage() as usage, stages.leases.hold_lease(workspace, day):
        with stages.leases.guard_export(workspace) as erased_users:
            exported = stages.export.export_day(workspace, day, settings, erased_users, last_served)
            checks = stages.data_checks.check_export(exported, settings)
            spec = TrainingSpec(
                day=day,
                snapshot_id=exported.snapshot.id,
                model_settings=settings.model_settings,
                code_hash=get_code_hash(),
            )
            arms.export_assignments(workspace, spec, erased_users)
            if settings.source.incumbent:
                checks.append(stages.incumbent.export_incumbent_lists(workspace, day, erased_users))
        with workspace.registry.locked() as db:
            retention.keep_simulation_apart(db, workspace.simulated)
            runs.start(db, spec, checks, workspace.simulated, len(erased_users))
        apply_removals(workspace, spec, {check.name for check in checks if check.blocking and not check.passed})
        stages.leases.acquire_run_lease(workspace, spec)
    resource_usage.record_resource_usage(workspace, spec, "export", usage)
    return spec


def check_data(workspace: Workspace, spec: TrainingSpec) -> list[dict[str, int]]:
    """The arguments of each `factorize` task. Empty if the run has ended with the verdict `bad_data`."""
    with workspace.registry.locked() as db:
        stored = map(Check.model_validate, runs.get(db, spec.key).data_checks)
        checks = apply_acceptances(stored, acceptances.list_active(db, spec.day))
        runs.replace_data_checks(db, spec.key, checks)
        failed = [check for check in checks if check.blocking and not check.passed]
        if failed:
            publishing.record_bad_data(db, spec, failed, workspace.attempt_id)
    if failed:
        stages.leases.release_run_lease(workspace, spec)
    return [] if failed else [{"fold": fold} for fold in range(spec.model_settings.factorization.folds)]


def factorize(workspace: Workspace, spec: TrainingSpec, fold: int) -> None:
    with _run_as_step(workspace, spec, f"factorize {fold}"):
        stages.factorize.factorize(workspace.store, spec, fold)


def plan_fits(workspace: Workspace, spec: TrainingSpec) -> list[dict[str, int]]:
    """The arguments of each `fit_retrievers` task."""
    with _run_as_step(workspace, spec, "plan fits"):
        cutoffs = stages.fit_retrievers.list_cutoffs(workspace.store, spec)
    return [{"fit": index, "cutoff": cutoff} for index, cutoff in enumerate(cutoffs)]


def fit_retrievers(workspace: Workspace, spec: TrainingSpec, fit: int, cutoff: int) -> None:
    with _run_as_step(workspace, spec, f"fit retrievers {fit}"):
        stages.fit_retrievers.fit_at_cutoff(workspace.store, spec, cutoff)


def select_candidates(workspace: Workspace, spec: TrainingSpec) -> None:
    with _run_as_step(workspace, spec, "select candidates"):
        stages.fit_retrievers.select_candidates(workspace.store, spec)


def train(workspace: Workspace, spec: TrainingSpec) -> None:
    with _run_as_step(workspace, spec, "train"):
        stages.train.train(workspace.store, spec)


def evaluate(workspace: Workspace, spec: TrainingSpec) -> None:
    with _run_as_step(workspace, spec, "evaluate"):
        reference = stages.decide.get_reference(workspace, spec)[0]
        stages.evaluate.evaluate(
            workspace.store, spec, stages.artifacts.read_card(workspace.store, spec.key), reference
        )


def decide(workspace: Workspace, spec: TrainingSpec) -> str:
    """Check the model and choose whose lists the day gets. Returns the key of the stored plan."""
    with _run_as_step(workspace, spec, "decide"):
        plan = stages.decide.create_plan(workspace, spec)
        content = plan.model_dump_json().encode()
        key = f"{spec.directory}/plans/{compute_digest(content)}.json"
        workspace.store.write_bytes(key, content)
    return key


def prepare_scoring(workspace: Workspace, spec: TrainingSpec, plan_key: str) -> list[dict[str, int]]:
    """The arguments of each `score` task: none if the day gets no lists, or if they are in the registry already."""
    with _run_as_step(workspace, spec, "prepare scoring"):
        card = _read_plan(workspace, plan_key).serving
        shard_count = scoring.prepare_shards(workspace, spec, card) if card else 0
    return [{"shard": shard, "shards": shard_count} for shard in range(shard_count)]


def score(workspace: Workspace, spec: TrainingSpec, plan_key: str, shard: int, shards: int) -> str:
    with _run_as_step(workspace, spec, f"score {shard}"):
        card = _read_plan(workspace, plan_key).serving
        assert card is not None
        return scoring.score_and_load_shard(workspace, spec, card, shard, shards)


def build_arm(workspace: Workspace, spec: TrainingSpec, plan_key: str, arm: str) -> None:
    """Make and load the lists of one arm of the experiment. They go live with the main ones."""
    with _run_as_step(workspace, spec, f"arm {arm}"):
        plan = _read_plan(workspace, plan_key)
        if arm in arms.list_arms_to_build(workspace, spec, plan):
            arms.build_arm_lists(workspace, spec, plan, arm)


def publish(
    workspace: Workspace, spec: TrainingSpec, plan_key: str, shards: list[dict[str, int]], shard_keys: list[str]
) -> bool:
    """Record the verdict. Returns whether this day's lists are live."""
    # After a run is cleared to fewer shards, Airflow still passes the results of the removed task instances.
    shard_keys = shard_keys[: len(shards)]
    with _run_as_step(workspace, spec, "publish"):
        plan = _read_plan(workspace, plan_key)
        with workspace.registry.read() as db:
            should_publish = not live.is_superseded(live.get_live_state(db), spec)
        set_id, arm_results = None, []
        if plan.serving and should_publish:
            set_id = scoring.load_shards(workspace, spec, plan.serving, shard_keys)
            arm_results = [
                arms.build_arm_lists(workspace, spec, plan, arm)
                for arm in arms.list_arms_to_build(workspace, spec, plan)
            ]
            arms.enroll_new_users(workspace, spec, plan)
        apply_removals(workspace, spec, failed_checks=set(), restore=True)
    with workspace.registry.locked() as db:
        if not live.is_superseded(live.get_live_state(db), spec):
            experiments.catch_up(db, spec.day, workspace.settings.timezone)
        arm_lists, held_arms = (
            [loaded for loaded, _ in arm_results if loaded],
            [held for _, held in arm_results if held],
        )
        is_live = publishing.finalize_run(db, spec, plan, set_id, arm_lists, held_arms, workspace.attempt_id)
    if is_live:
        _sample_published_lists(workspace, spec)
    has_new_erasures = stages.leases.release_run_lease(workspace, spec)
    if is_live and has_new_erasures:
        try_restore_serving_files(workspace)
    return is_live


def _sample_published_lists(workspace: Workspace, spec: TrainingSpec) -> None:
    """The lists are live by now, so an outage here must not report the run as failed."""
    try:
        with _run_as_step(workspace, spec, "sample lists"):
            stages.realized_quality.record_list_sample(workspace, spec)
    except Exception as error:
        if (outage := describe_outage(error)) is None:
            raise
        logger.warning("The lists of %s are live, but will have no realized NDCG. %s", spec.day, outage)


@contextmanager
def _run_as_step(workspace: Workspace, spec: TrainingSpec, name: str) -> Iterator[None]:
    if spec.code_hash != get_code_hash():
        raise WatchnextError(
            f"The model code has changed since {spec.day} was exported, and one run must not mix the two. "
            "Once every worker has the same version, clear the whole DAG run."
        )
    stages.leases.renew_run_lease(workspace, spec)
    with resource_usage.track_resource_usage() as usage:
        yield
    resource_usage.record_resource_usage(workspace, spec, name, usage)


def _read_plan(workspace: Workspace, key: str) -> PublishPlan:
    return PublishPlan.model_validate_json(workspace.store.read_bytes(key))

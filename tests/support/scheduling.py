"""Calls into Airflow's scheduling code. Run them in the `airflow` fixture's process, which imports Airflow."""

from types import SimpleNamespace
from unittest import mock

from watchnext.settings import load_settings


def _create_scheduler_dag(timezone):
    from airflow.sdk import DAG
    from airflow.serialization.serialized_objects import DagSerialization

    from watchnext.orchestration.timetable import FeedDayTimetable

    dag = DAG("daily", schedule=FeedDayTimetable("0 0 * * *", timezone=timezone))
    return DagSerialization.from_dict(DagSerialization.to_dict(dag))


def _get_interval_day(interval, timezone):
    from watchnext.orchestration.feeds import get_run_day

    run = SimpleNamespace(conf={}, data_interval_start=interval.start)
    return str(get_run_day(run, load_settings(overrides=[f"timezone={timezone}"])))


def list_backfill_days(timezone, from_date, to_date):
    runs = _create_scheduler_dag(timezone).iter_dagrun_infos_between(from_date, to_date)
    return [_get_interval_day(run.data_interval, timezone) for run in runs]


def get_triggered_day(timezone, logical_date):
    interval = _create_scheduler_dag(timezone).timetable.infer_manual_data_interval(run_after=logical_date)
    return _get_interval_day(interval, timezone)


def get_priority_weight(run_id):
    from watchnext.orchestration.priority import BackfillsLast

    return BackfillsLast().get_weight(SimpleNamespace(run_id=run_id, task=SimpleNamespace(priority_weight=1)))


def reprocess_scheduled_run(dag_directory, dag_id):
    """Backfills a finished scheduled run of a versioned bundle after a new commit, in Airflow's metadata database."""
    import pendulum
    from airflow.dag_processing.bundles.manager import DagBundlesManager
    from airflow.dag_processing.dagbag import DagBag, sync_bag_to_db
    from airflow.executors.workloads import ExecuteTask
    from airflow.models import DagRun
    from airflow.models.backfill import ReprocessBehavior, _create_backfill
    from airflow.models.serialized_dag import SerializedDagModel
    from airflow.utils.db import upgradedb
    from airflow.utils.session import create_session
    from airflow.utils.types import DagRunTriggeredByType, DagRunType

    def describe_export_task():
        with create_session() as session:
            (run,) = DagRun.find(dag_id, session=session)
            task = run.get_task_instance("export", session=session)
            return {
                "run_id": run.run_id,
                "run_type": run.run_type,
                "priority": task.priority_weight,
                "deployed_version": task.dag_model.bundle_version,
                "worker_version": ExecuteTask.make(task).bundle_info.version,
            }

    upgradedb()
    DagBundlesManager().sync_bundles_to_db()
    bag = DagBag(dag_directory, bundle_path=dag_directory, bundle_name="dags-folder")
    sync_bag_to_db(bag, "dags-folder", "first-commit")
    start, end = pendulum.datetime(2024, 1, 10), pendulum.datetime(2024, 1, 11)
    # The run gets the priority that it had on the night when it was scheduled.
    with (
        mock.patch("watchnext.orchestration.priority._is_older_than_a_day", return_value=False),
        create_session() as session,
    ):
        run = SerializedDagModel.get_dag(dag_id, session=session).create_dagrun(
            run_id=DagRunType.SCHEDULED.generate_run_id(suffix=end.isoformat()),
            logical_date=start,
            data_interval=(start, end),
            run_after=end,
            run_type=DagRunType.SCHEDULED,
            triggered_by=DagRunTriggeredByType.TIMETABLE,
            state="success",
            session=session,
        )
        for task in run.get_task_instances(session=session):
            task.state = "success"
    before = describe_export_task()
    sync_bag_to_db(bag, "dags-folder", "second-commit")
    _create_backfill(
        dag_id=dag_id,
        from_date=start,
        to_date=start,
        max_active_runs=1,
        reverse=False,
        dag_run_conf=None,
        triggering_user_name=None,
        reprocess_behavior=ReprocessBehavior.COMPLETED,
    )
    return before, describe_export_task()


def find_feed_timezone(dag_file, settings):
    """The time zone that this host reads for a DAG that was parsed with `settings`."""
    from watchnext.orchestration.feeds import build_dag_tags, find_workspace

    return find_workspace(dag_file, build_dag_tags(settings)).settings.timezone

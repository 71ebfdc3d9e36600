"""Each attempt at a day keeps its own record."""

from datetime import timedelta

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.support.registry import AUDIT_CONTEXT, create_card, create_spec, get_day, load_lists, publish
from watchnext.errors import InputError
from watchnext.records import AttemptId, Check
from watchnext.registry import attempts, live, models, retention, runs, schema, tables
from watchnext.registry.database import Registry, Transaction, create_engine
from watchnext.reporting.report import build_report
from watchnext.settings.operations import RetentionSettings
from watchnext.tasks.publishing import record_bad_data

DAG_RUN = AttemptId("dag", "first", "manual__1")


def list_states(registry, day_number, active_dag_run_ids=None):
    with registry.read() as db:
        return [attempt.state for attempt in attempts.list_attempts(db, get_day(day_number), active_dag_run_ids)]


def get_day_state(registry, day_number):
    with registry.read() as db:
        return attempts.select_day_attempts(attempts.list_attempts(db))[get_day(day_number)].state


def start_task(registry, task_id, attempt_id=DAG_RUN):
    with registry.write() as db:
        attempts.record_progress(db, attempt_id, get_day(1), task_id, simulated=False)


def fail_task(registry, task_id, error):
    with registry.write() as db:
        attempts.record_failure(db, DAG_RUN, get_day(1), task_id, error)


def test_attempts_backfill_of_published_day_keeps_the_publication(registry):
    for day_number in (1, 2, 1):
        publish(registry, day_number)

    assert (list_states(registry, 1), get_day_state(registry, 1)) == (["published", "archived"], "published")
    with registry.read() as db:
        report = build_report(db, get_day(1))
        assert [model["verdict"] for model in models.list_models(db)] == ["published", "published"]
    assert report.verdict == "archived" and report.earlier_publication == report.attempts[0]


def test_attempts_rerun_on_same_inputs_keeps_the_bad_data_verdict(registry):
    failed_check = Check(name="volume", passed=False, figure=0.1, threshold=0.5, detail="Too few events.")
    with registry.locked() as db:
        runs.start(db, create_spec(1), [failed_check])
        record_bad_data(db, create_spec(1), [failed_check])
    publish(registry, 1)

    assert (list_states(registry, 1), get_day_state(registry, 1)) == (["bad_data", "published"], "published")
    with registry.read() as db:
        assert attempts.find_result(db, verdict="bad_data").data_checks[0]["detail"] == "Too few events."


def test_attempts_promotion_keeps_the_held_verdict(registry):
    publish(registry, 1)
    publish(registry, 2, "held", serving=create_card(create_spec(1)))
    set_id = load_lists(registry, create_spec(2), create_card(create_spec(2)))
    with registry.locked() as db:
        live.promote(db, models.get(db, 2), set_id, AUDIT_CONTEXT)

    assert list_states(registry, 2) == ["held", "published"]


def test_attempts_failure_keeps_first_cause_until_that_task_restarts(registry):
    start_task(registry, "factorize")
    fail_task(registry, "factorize", "Out of memory.")
    fail_task(registry, None, "The DAG run failed.")
    start_task(registry, "score")
    with registry.read() as db, pytest.raises(InputError, match="failed in task factorize: Out of memory"):
        build_report(db, get_day(1))

    start_task(registry, "factorize")
    assert list_states(registry, 1) == ["running"]


def test_attempts_without_result_are_interrupted_once_their_run_has_ended(registry):
    start_task(registry, "wait_for_day")
    assert list_states(registry, 1, {"manual__1"}) == ["waiting"]
    assert list_states(registry, 1, set()) == ["interrupted"]

    start_task(registry, "export", AttemptId("dag", "cleared", "manual__1"))
    assert list_states(registry, 1) == ["interrupted", "running"]
    with registry.write() as db:
        db.update(tables.attempts, updated_at=tables.get_current_time() - timedelta(days=2))
    assert list_states(registry, 1) == ["interrupted", "interrupted"]


def test_attempts_expire_with_their_day(registry):
    fail_task(registry, "export", "No such table.")
    publish(registry, 5)
    with registry.locked() as db:
        retention.expire(db, RetentionSettings(run_days=2))

    assert (list_states(registry, 1), list_states(registry, 5)) == ([], ["published"])


def test_upgrade_turns_each_stored_verdict_into_an_attempt(url):
    engine = create_engine(url)
    schema_name = schema.get_schema_name(engine)
    with engine.begin() as connection:
        if schema_name:
            connection.execute(sa.schema.CreateSchema(schema_name))
        config = Config(attributes={"connection": connection, "schema": schema_name})
        config.set_main_option("script_location", str(schema.MIGRATIONS))
        command.upgrade(config, "0001")
        db = Transaction(connection, "default")
        for day_number in (1, 2):
            runs.start(db, create_spec(day_number), [])
        result = {"summary": "Passed.", "notes": [], "superseded": False, "finished_at": tables.get_current_time()}
        db.update(tables.runs, tables.runs.c.day == get_day(1), verdict="published", finished_change=1, **result)

    schema.upgrade(engine)

    with Registry(url, "default").read() as db:
        report = build_report(db)
    assert (report.day, report.summary, report.attempt_key) == (get_day(1), "Passed.", create_spec(1).key)

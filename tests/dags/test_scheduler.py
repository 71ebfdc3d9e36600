"""One night under a real scheduler."""

from urllib.parse import urlencode

import httpx

from tests.support.airflow import run_airflow, wait_until
from tests.support.feed import DAY1, DAY2, DAY3, FIXED_RULE

DAILY = "watchnext_daily"


def read_log(airflow, run_id, task_id):
    log = airflow.get(f"dags/{DAILY}/dagRuns/{run_id}/taskInstances/{task_id}/logs/1")
    return [entry["event"] for entry in log["content"]]


def find_log_ending(entries):
    return next((entries[index - 1 :] for index, entry in enumerate(entries) if "Details: " in entry), None)


def test_scheduled_run_waits_for_its_day_then_publishes_the_same_lists_as_the_cli(two_days, unused_feed, tmp_path):
    feed = unused_feed.copy(tmp_path / "feed")
    # Retries, because Airflow fails a sensor whose executor event arrives after its next poke is due.
    retries = "operations.retries=3", "operations.retry_seconds=0"
    feed.configure(
        "source.marker_file=done-{day}", "operations.poll_seconds=10", "operations.users_per_shard=800", *retries
    )
    variables = feed.variables | {"AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false"}
    with run_airflow(tmp_path / "airflow", **variables) as airflow:
        assert httpx.get(f"{airflow.local.url}/api/v2/dags", trust_env=False).status_code == 401
        run_id = airflow.trigger(DAILY, day=DAY2)
        wait_until(lambda: airflow.states(DAILY, run_id).get("wait_for_day") == "up_for_reschedule")
        wait_until(lambda: f"{DAY2} is not complete" in " ".join(read_log(airflow, run_id, "wait_for_day")))
        assert f"marker file done-{DAY2}" in " ".join(read_log(airflow, run_id, "wait_for_day"))
        waiting_run_ids = [airflow.trigger(DAILY, day=day) for day in (DAY1, DAY3)]

        # Three waiting runs do not block one with `wait` off. Its log ends with the cause, outside any collapsed group.
        failing_run_id = airflow.trigger(DAILY, day="2001-01-01", wait=False)
        assert airflow.finish(DAILY, failing_run_id)["export"] == "failed"
        entries = wait_until(lambda: find_log_ending(read_log(airflow, failing_run_id, "export")))
        assert entries[0] == "::endgroup::" and "2001-01-01" in entries[1]
        assert entries[1].endswith(
            f"{airflow.local.url}/watchnext/dags/{DAILY}?{urlencode({'run_id': failing_run_id})}"
        )
        for waiting_run_id in waiting_run_ids:
            airflow.api.patch(f"/api/v2/dags/{DAILY}/dagRuns/{waiting_run_id}", json={"state": "failed"})

        (feed.source / f"done-{DAY2}").touch()
        assert airflow.finish(DAILY, run_id)["published"] == "success"
        (event,) = airflow.get("assets/events")["asset_events"]
        assert (event["uri"], event["extra"]) == ("watchnext://default/lists", {"day": DAY2})

        assert feed.lists() == two_days.copy(tmp_path / "cli").lists()

        # Clearing the run to fewer shards leaves a `removed` task instance, which must not block `publish`.
        feed.configure(FIXED_RULE, *retries)
        airflow.post(f"dags/{DAILY}/dagRuns/{run_id}/clear", dry_run=False)
        assert airflow.finish(DAILY, run_id)["publish"] == "success"
        shards = airflow.get(f"dags/{DAILY}/dagRuns/{run_id}/taskInstances", task_id="score")["task_instances"]
        assert [shard["state"] for shard in shards].count("success") == 1

        # A backfill's tasks have a lower priority than those of other runs.
        airflow.post("backfills", dag_id=DAILY, from_date="2024-01-10T00:00:00Z", to_date="2024-01-10T00:00:00Z")
        tasks = airflow.get(f"dags/{DAILY}/dagRuns/~/taskInstances", task_id="export")["task_instances"]
        weights = {task["dag_run_id"].partition("__")[0]: task["priority_weight"] for task in tasks}
        assert weights["backfill"] < weights["manual"]

"""The pages and forms around reruns and failures, on PostgreSQL."""

import json
from datetime import date

import pytest

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE
from tests.support.registry import AUDIT_CONTEXT
from tests.ui.pages import LINKS, MARKUP, Page, get_day_states, open_feed_workspace, read_overview, read_run_page
from watchnext.data.days import list_days_between
from watchnext.errors import InputError
from watchnext.records import AttemptId, Difference, Evaluation, Metrics
from watchnext.registry import attempts
from watchnext.tasks import admin
from watchnext.tasks.progress import record_task_failure, record_task_start
from watchnext.ui.form import FormRequest, render_form_page
from watchnext.ui.rendering import _create_environment


@pytest.fixture
def feed(unused_feed, tmp_path, postgres_url):
    """Version 1, of DAY1, is live."""
    feed = unused_feed.copy(tmp_path / "feed")
    feed.extra_variables["WATCHNEXT_DATABASE_URL"] = postgres_url
    feed.configure(FIXED_RULE)
    feed.run(DAY1)
    return feed


def read_form(feed, action, **fields):
    return Page(render_form_page(open_feed_workspace(feed), LINKS, FormRequest(action=action, **fields)))


def get_conf(form_page):
    return json.loads(form_page.find("form")[0]["data-conf"])


def test_run_page_after_backfill_says_published_and_ran_again(feed):
    feed.run(DAY2)
    assert feed.run(DAY1) == "archived"

    text = read_run_page(feed, DAY1).text
    assert "Version 1 went live." in text and "This day ran again later" in text
    assert "Version 2 is live now." in text and "Users get the lists of version 1" not in text
    assert get_day_states(read_overview(feed))[DAY1] == "published"
    rerun_text = read_run_page(feed, DAY1, feed.json("report", "--day", DAY1)["attempt_key"]).text
    assert "published earlier" in rerun_text and "did not go live" not in rerun_text


def test_pages_after_failed_export_of_published_day_show_the_failure(feed):
    feed.edit_events(lambda events: events.drop(columns="video_id"))
    assert feed.attempt("run", "--day", DAY1).code == 2

    text = read_run_page(feed, DAY1).text
    assert "This run failed at export." in text and "video_id" in text and "Version 1 is live" in text
    overview = read_overview(feed)
    assert get_day_states(overview)[DAY1] == "failed" and f"The run of {DAY1} failed at export" in overview.text
    assert "The last attempt failed at export" in feed.cli("report")


@pytest.mark.parametrize("task_id", ["announce", "log_to_mlflow"])
def test_clearing_a_task_that_failed_after_the_verdict_ends_the_problem(feed, task_id):
    workspace, day = open_feed_workspace(feed), date.fromisoformat(DAY1)
    first_try, first_clearing, second_clearing = (AttemptId("dag", key, "run") for key in "abc")
    record_task_start(workspace, first_try, day, "export")
    with workspace.registry.write() as db:
        attempts.record_result(db, first_try, attempts.get_latest_result(db, day).job_key)
    for attempt_id in (first_try, first_clearing):
        record_task_start(workspace, attempt_id, day, task_id)
        record_task_failure(workspace, attempt_id, day, task_id, "The server is down.")
        assert f"The run of {DAY1} failed at {task_id}" in read_overview(feed).text
        assert f"failed at {task_id}, after its verdict" in read_run_page(feed, DAY1).text

    record_task_start(workspace, second_clearing, day, task_id)

    overview = read_overview(feed, active_dag_run_ids=set())
    assert get_day_states(overview)[DAY1] == "published" and "failed at" not in overview.text
    assert len(feed.json("report")["attempts"]) == 2  # the command and the DAG run


def test_overview_during_a_backfill_shows_the_waiting_day(feed):
    for day in list_days_between(date(2024, 1, 5), date(2024, 1, 9)):
        record_task_start(open_feed_workspace(feed), AttemptId("dag", str(day), str(day)), day, "train")
    record_task_start(open_feed_workspace(feed), AttemptId("dag", DAY2, DAY2), date.fromisoformat(DAY2), "wait_for_day")

    assert f"{DAY2} is waiting for" in read_overview(feed).text
    assert "The waiting run continues" in read_form(feed, "run", day=DAY2, wait=False).text


def test_overview_with_lagging_sink_links_to_the_deliver_dag(feed, tmp_path):
    sink = f'sinks.lake={{type="parquet", url="{tmp_path}/lists.parquet"}}'
    feed.configure(sink, "operations.alerts.sink_lag_minutes=1e-9")

    page = read_overview(feed)

    assert "Sink lake lags" in page.text and LINKS.get_dag_url("deliver") in page.links


def test_run_page_of_model_that_never_served_offers_no_rollback(feed):
    feed.run(DAY3)
    assert feed.run(DAY2) == "archived"
    feed.run(DAY3, "seed=1")

    assert not [link for link in read_run_page(feed, DAY2).links if "rollback" in link]
    assert LINKS.get_form_url("rollback", version=1) in read_run_page(feed, DAY1).links
    text = read_run_page(feed, DAY3).text
    assert "Against version 3" in text and "the live model" not in text


def test_calendar_shows_unfinished_days_and_reaches_outside_the_history(feed):
    for day, task_id in ((DAY2, "train"), (DAY3, "wait_for_day"), (DAY4, "train")):
        record_task_start(open_feed_workspace(feed), AttemptId("dag", day, day), date.fromisoformat(day), task_id)

    page = read_overview(feed, active_dag_run_ids={DAY2, DAY3})

    assert get_day_states(page) == {DAY1: "published", DAY2: "running", DAY3: "waiting", DAY4: "interrupted"}
    assert f"{DAY3} is waiting for an event after the end of that day" in page.text
    assert f"{DAY4} stopped at train without a verdict" in page.text
    assert get_conf(read_form(feed, "run", day=DAY3, wait=False)) == {"day": DAY3, "wait": False}
    assert not read_form(feed, "run", day=DAY2).find("form")
    assert {LINKS.get_run_url("2024-01-01"), LINKS.get_run_url("2024-01-31")} <= set(page.links)
    assert "?days=90&until=2023-12-31" in page.links and "Mo Tu We Th Fr Sa Su" in page.text
    assert LINKS.get_run_url("2023-12-05") in read_overview(feed, until=date(2023, 12, 31)).links


def test_chart_draws_no_line_across_a_missing_day(feed):
    feed.run(DAY2)
    read_overview(feed)  # caches a chart that the next run outdates
    feed.run(DAY4)

    page = read_overview(feed)

    lines = [path for path in page.find("path") if "reactive" in path.get("class", "")]
    # Two ranges of days for the band and each baseline; the model's second range is one dot; one realized day.
    assert len(lines) == 2 + 2 + 2 + 1 + 1
    assert f"Realized NDCG@20, lists of {DAY1}" in page.text


def test_run_page_does_not_count_skipped_checks_as_passed(feed):
    checks = feed.json("report")["checks"]
    skipped_count = sum(check["figure"] is None for check in checks)
    summary = f"{len(checks) - skipped_count} of {len(checks) - skipped_count} checks passed, {skipped_count} skipped"

    assert skipped_count > 15 and summary in read_run_page(feed, DAY1).text


def read_difference_tile(difference):
    metrics = Metrics(users=9000, ndcg20=0.1, ndcg100=0.2, recall100=0.3, catalogue_coverage=0.5)
    evaluation = Evaluation(
        holdout_start=0,
        holdout_end=1,
        metrics={"reference": {"all": metrics}},
        differences={"reference": {"all": difference}},
        noise_floors={"reference": 0.005},
    )
    return Page(_create_environment().get_template("parts.html").module.lead(evaluation, "reference"))


@pytest.mark.parametrize(
    ("mean", "expected"), [(0.11, "2.1× 95%: 1.9× to 2.3×"), (0.095, "+95.0% 95%: +90.0% to +130.0%")]
)
def test_difference_tile_uses_one_unit(mean, expected):
    assert read_difference_tile(Difference(mean=mean, low=0.09, high=0.13)).text == expected


def test_difference_tile_below_the_noise_floor_says_so():
    page = read_difference_tile(Difference(mean=0.003, low=0.001, high=0.005))

    assert "below the noise floor of 5.0%" in page.text and page.find("p")[0]["class"] == "figure even"


@pytest.mark.parametrize(
    ("action", "fields", "reason"),
    [
        ("unpin", {}, "No model is pinned"),
        ("rollback", {}, "No model was live before"),
        ("rollback", {"version": 9}, "no model version 9"),
        ("promote", {"version": 1}, "live already"),
        ("accept", {"day": DAY1, "checks": [MARKUP]}, "Those are: none"),
    ],
)
def test_form_that_cannot_apply_is_not_offered(two_days, tmp_path, action, fields, reason):
    feed = two_days.copy(tmp_path / "feed")
    feed.cli("rollback", "--reason", "a test")
    feed.cli("unpin")

    page = read_form(feed, action, **fields)

    assert reason in page.text and not page.find("form")


def test_rollback_form_names_the_returning_lists_and_the_ending_experiment(feed):
    arms = ["experiment.name=trial", "experiment.arms.a.share=0.5", "experiment.arms.b.share=0.5"]
    feed.configure(FIXED_RULE, *arms, "experiment.arms.b.settings.ranker=popularity")
    feed.run(DAY2)

    page = read_form(feed, "rollback")

    assert f"lists of {DAY1} return at once" in page.text
    assert "This ends the running read of experiment trial, because" in page.text


def test_rollback_with_outdated_state_token_changes_nothing(feed):
    feed.run(DAY2)
    feed.run(DAY3)
    first_tab, second_tab = (get_conf(read_form(feed, "rollback", version=version)) for version in (2, 1))
    admin.roll_back(open_feed_workspace(feed), 2, AUDIT_CONTEXT, first_tab["state_token"])

    with pytest.raises(InputError, match="changed since this form was opened"):
        admin.roll_back(open_feed_workspace(feed), 1, AUDIT_CONTEXT, second_tab["state_token"])
    assert feed.live() == (2, DAY2)


def test_accept_form_shows_the_end_and_is_offered_once(feed):
    feed.lose_most_of(DAY2)
    feed.run(DAY2)
    report = feed.json("report")
    names = [check["name"] for check in report["checks"] if check["status"] == "failed"]
    assert "until 2024-01-23" in read_form(feed, "accept", day=DAY2, checks=names).text

    feed.cli("accept", *names, "--reason", "a holiday")
    assert not read_form(feed, "accept", day=DAY2, checks=names).find("form")
    assert feed.run(DAY2) == "published"

    assert "is accepted until 2024-01-23" in read_overview(feed).text
    old_page = read_run_page(feed, DAY2, report["attempt_key"])
    assert "The export looks broken" in old_page.text and not [link for link in old_page.links if "/form" in link]

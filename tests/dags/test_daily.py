import email
import shutil

from tests.support.feed import DAY1, DAY2, DAY3, FIXED_RULE

HOOK = "operations.alerts.webhook_connection_id=hook"


def test_daily_dag_with_held_model_fails_alerts_once_and_promote_releases_it(feed, webhook):
    feed.configure(feed.plant_leak(DAY3), HOOK)
    result, _ = feed.dag("daily", day=DAY3)
    assert (result.states["held"], result.states["announce"]) == ("failed", "success")
    assert feed.live() == (2, DAY3)
    (alert,) = webhook
    assert alert["kind"] == "held" and "watchnext promote 3" in alert["next_step"]

    result, _ = feed.dag("promote", action="promote", version=3, reason="a real gain")
    assert result.states["announce"] == "success"
    assert feed.live() == (3, DAY3)


def test_daily_dag_with_bad_data_stops_until_accepted(feed, webhook):
    feed.configure(FIXED_RULE, HOOK)
    feed.lose_most_of(DAY3)
    before = feed.lists()
    result, started = feed.dag("daily", day=DAY3)
    assert result.problems["check_data"].kind == "bad_data" and started[-1] == "check_data"
    assert feed.lists() == before
    assert [alert["kind"] for alert in webhook] == ["bad_data"]

    failed = [check["name"] for check in feed.json("report")["checks"] if check["blocking"] and not check["passed"]]
    result, _ = feed.dag("promote", action="accept", checks=failed, reason="an outage")
    assert result.states["run_day_again"] == "success"
    assert feed.run(DAY3) == "published"


def test_daily_dag_on_old_day_skips_scoring_asset_and_alert(feed, webhook):
    feed.configure(feed.plant_leak(DAY1), HOOK)
    result, started = feed.dag("daily", day=DAY1)
    assert "score" not in started and result.states["announce"] == "skipped"
    assert result.states["held"] == "failed" and webhook == []
    assert feed.live() == (2, DAY2)
    assert "videos and users" in " ".join(feed.json("report", "--day", DAY1)["notes"])


def test_daily_dag_with_bad_input_fails_without_retry_and_escapes_alert_text(feed, webhook, mailbox):
    feed.configure(HOOK, 'operations.alerts.email_to=["on-call@example.com"]', "operations.retries=2")
    feed.edit_events(lambda events: events.rename(columns={"video_id": "<b>{{ 6 * 7 }}"}))
    _, started = feed.dag("daily", day=DAY3, wait=False)
    assert started == ["wait_for_day", "export"]
    (alert,), (mail,) = webhook, mailbox
    assert "video_id" in alert["cause"] and "clear the failed task" in alert["next_step"]
    assert "&lt;b&gt;{{ 6 * 7 }}" in alert["text"]
    parts = email.message_from_bytes(mail).walk()
    assert any(b"&lt;b&gt;{{ 6 * 7 }}" in (part.get_payload(decode=True) or b"") for part in parts)


def test_daily_dag_with_storage_error_retries_and_alerts_once(feed, webhook):
    feed.configure(HOOK, "operations.retries=2", "operations.retry_seconds=0")
    shutil.rmtree(feed.home / "artifacts")
    (feed.home / "artifacts").write_text("a file in place of the directory")
    _, started = feed.dag("daily", day=DAY3, wait=False)
    assert started.count("export") == 3
    (alert,) = webhook
    assert alert["cause"].startswith("Storage failed")


def test_daily_dag_with_incomplete_day_times_out_and_alerts(feed, webhook):
    feed.configure(HOOK, "source.marker_file=done", "operations.wait_hours=1e-9")
    _, started = feed.dag("daily", day=DAY3)
    assert set(started) == {"wait_for_day"}
    assert "not complete" in webhook[0]["cause"]

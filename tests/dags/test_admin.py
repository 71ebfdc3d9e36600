from datetime import date

from tests.support.feed import DAY1, DAY2, DAY3
from tests.support.registry import AUDIT_CONTEXT
from tests.support.serving import Api, open_feed_workspace
from watchnext.tasks import daily
from watchnext.tasks.erasure import forget


def test_promote_dag_rollback_unpin_and_block_are_applied_and_audited(feed):
    feed.dag("promote", action="rollback", reason="clicks fell")
    assert feed.live() == (1, DAY1)
    result, _ = feed.dag("promote", action="unpin", reason="a false alarm")
    assert result.states["announce"] == "skipped"
    video = feed.lists()[""][0]
    feed.dag("promote", action="block", videos=[video], reason="a takedown")
    assert not any(video in videos for videos in feed.lists().values())
    feed.dag("promote", action="unblock", videos=[video], reason="an appeal")
    assert feed.lists()[""][0] == video

    actions = [(entry["action"], entry["who"], entry["reason"]) for entry in reversed(feed.json("status")["actions"])]
    assert actions[:2] == [("rollback", "dag_test", "clicks fell"), ("unpin", "dag_test", "a false alarm")]
    assert len(actions) == 4


def test_promote_dag_without_reason_changes_nothing(feed):
    result, _ = feed.dag("promote", action="rollback")
    assert "reason is empty" in result.problems["apply"].cause
    assert feed.live() == (2, DAY2)


def test_watchdog_sends_each_alert_once_and_retries_undelivered_ones(feed, webhook):
    feed.cli("rollback", "--reason", "a test")
    feed.configure("operations.alerts.webhook_connection_id=missing", "operations.alerts.pin_days=1e-9")
    for _ in range(2):
        assert feed.dag("watchdog")[0].states["look"] == "failed"
    feed.configure("operations.alerts.webhook_connection_id=hook", "operations.alerts.pin_days=1e-9")
    for _ in range(2):
        assert feed.dag("watchdog")[0].states["look"] == "success"
    assert sorted(alert["kind"] for alert in webhook) == ["failure", "long-pin", "missed-deadline", "stale-lists"]


def test_watchdog_resends_alert_only_to_the_failed_channel(feed, webhook, mailbox):
    mail = 'operations.alerts.email_to=["on-call@example.com"]'
    feed.configure(mail, "operations.alerts.webhook_connection_id=missing")
    feed.dag("promote", action="rollback")
    assert (len(webhook), len(mailbox)) == (0, 1)
    feed.configure(mail, "operations.alerts.webhook_connection_id=hook")
    assert feed.dag("watchdog")[0].states["look"] == "success"
    assert "reason is empty" in webhook[0]["cause"] and len(webhook) == len(mailbox) == 3


def test_watchdog_announces_each_command_line_change_once(feed):
    def get_announce_state():
        return feed.dag("watchdog")[0].states["announce"]

    feed.dag("promote", action="rollback", reason="announced by its own DAG")
    assert get_announce_state() == "skipped"
    feed.cli("block", feed.lists()[""][0])
    assert [get_announce_state(), get_announce_state()] == ["success", "skipped"]


def test_watchdog_after_failed_daily_run_deletes_its_files_and_restores_the_live_ones(feed):
    def list_work_keys(day):
        return [key for key in feed.artifacts() if key.startswith(f"work/{day}/")]

    workspace = open_feed_workspace(feed)
    daily.export(workspace, date.fromisoformat(DAY3))  # takes the lease of a run on DAY3
    feed.configure("source.marker_file=done", "operations.wait_hours=1e-9")
    forget(workspace, ["u1"], AUDIT_CONTEXT)
    assert list_work_keys(DAY3) and not list_work_keys(DAY2)

    assert feed.dag("daily", day=DAY3)[0].states["wait_for_day"] == "failed"
    assert feed.dag("watchdog")[0].states["restore_serving_files"] == "success"
    assert not list_work_keys(DAY3)
    assert Api(feed).ask("u7", instant=True)["instant"]


def test_cleanup_dag_removes_partial_files(feed):
    feed.configure("operations.retention.in_use_hours=0")
    (partial_file := feed.home / "artifacts/default/data/one.partial").touch()
    assert feed.dag("cleanup")[0].states == {"clean_up": "success"}
    assert not partial_file.exists()

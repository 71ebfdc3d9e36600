from datetime import timedelta

from watchnext.registry import alerts
from watchnext.registry.tables import get_current_time

FIRST, SECOND = {"cause": "first"}, {"cause": "second"}


def list_pending_channels(db):
    return [alert.channel for alert in alerts.list_pending_alerts(db, get_current_time() - timedelta(days=1))]


def test_claim_after_failed_delivery_returns_first_message_for_that_channel_only(registry):
    with registry.write() as db:
        assert [alerts.claim(db, "key", channel, FIRST) for channel in ("mail", "webhook")] == [FIRST, FIRST]
        alerts.release(db, "key", "mail", delivered=True)
        alerts.release(db, "key", "webhook", delivered=False)
        assert list_pending_channels(db) == ["webhook"]
        assert [alerts.claim(db, "key", channel, SECOND) for channel in ("mail", "webhook")] == [None, FIRST]


def test_claim_by_killed_sender_stays_pending_and_expires(registry, monkeypatch):
    with registry.write() as db:
        alerts.claim(db, "key", "mail", FIRST)
        assert list_pending_channels(db) == ["mail"]
        assert alerts.claim(db, "key", "mail", SECOND) is None
        monkeypatch.setattr(alerts, "get_current_time", lambda: get_current_time() + alerts.LEASE_DURATION)
        assert alerts.claim(db, "key", "mail", SECOND) == FIRST

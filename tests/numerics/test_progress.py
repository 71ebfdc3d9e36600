import itertools
import logging
from types import SimpleNamespace

from watchnext.numerics import progress


def test_log_progress_logs_once_per_interval_with_remaining_time(monkeypatch, caplog):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(0, 10).__next__))
    with caplog.at_level(logging.INFO, "watchnext"):
        assert list(progress.log_progress(range(6), 6, "Scoring")) == list(range(6))
    assert caplog.messages == ["Scoring: 2 of 6, about 40 s left", "Scoring: 4 of 6, about 20 s left"]

"""Defects other than leaks, each through the whole daily pipeline."""

import re
import shlex

import numpy as np
import pytest

from tests.support.faults import NO_QUOTAS, RANDOM_POOL
from tests.support.simulated_feed import DAYS, get_blocking_checks, get_failed_checks
from watchnext.evaluation import holdout
from watchnext.model.metrics import compute_graded_metrics
from watchnext.model.ranking import boosting
from watchnext.model.ranking.protocol import ScoredCandidates

pytestmark = pytest.mark.usefixtures("replication_plugins")


@pytest.fixture
def constant_scores(monkeypatch):
    def create_scorer(self, pipeline):
        return lambda batch: ScoredCandidates(batch.pool, np.where(batch.pool >= 0, 0, -np.inf).astype(np.float32))

    monkeypatch.setattr(boosting.BoostedTrees, "create_scorer", create_scorer)


def test_constant_scores_are_reported_and_rejected(empty_feed, constant_scores):
    report = empty_feed.run_and_report(DAYS[0])

    assert (report.verdict, report.served_by) == ("rejected", "popularity")
    assert get_failed_checks(report)["tied_scores"].figure == 1
    assert "beats_popularity" in get_failed_checks(report)


def test_metric_that_ranks_every_tie_first_is_held(empty_feed, constant_scores, monkeypatch):
    monkeypatch.setattr(
        holdout, "compute_graded_metrics", lambda *ranking, **_: compute_graded_metrics(*ranking, optimistic=True)
    )

    report = empty_feed.run_and_report(DAYS[0])

    assert report.evaluation.differences["popularity"]["all"].low > 0.1
    assert (report.verdict, set(get_blocking_checks(report))) == ("held", {"metric_audit"})


def test_backfilled_model_replaces_popularity_on_a_rejected_day(empty_feed):
    assert empty_feed.run_and_report(DAYS[1], *RANDOM_POOL).served_by == "popularity"
    earlier = empty_feed.run_and_report(DAYS[0])

    again = empty_feed.run_and_report(DAYS[1], *RANDOM_POOL)

    assert (earlier.verdict, again.verdict, again.served_version) == ("archived", "rejected", earlier.version)


def test_few_trees_and_maximum_learning_rate_warn(live_feed, monkeypatch):
    monkeypatch.setattr(boosting, "_EVALUATION_INTERVAL", 3)
    monkeypatch.setattr(boosting, "select_tree_count", min)

    warnings = get_failed_checks(live_feed.run_and_report(DAYS[0], "training.learning_rate=0.4"))

    assert warnings["early_stopping"].figure == 3
    assert "training.learning_rate" in warnings["tuned_range"].detail


def test_attribution_of_two_changes_prints_a_command_that_separates_them(live_feed):
    report = live_feed.run_and_report(DAYS[1], "training.leaves=8")

    check = get_failed_checks(report)["attribution"]
    assert report.verdict == "published"
    assert re.search(r"the data, training.leaves \(\d+ to 8\).*unattributed", check.detail)
    _, *command = shlex.split(re.search("`(.*?)`", check.next_step)[1])
    base, variant = live_feed.json(*command)["rows"]
    assert variant["ndcg20"] == pytest.approx(report.evaluation.metrics["model"]["all"].ndcg20)
    assert base["ndcg20"] != variant["ndcg20"]


def test_random_pool_is_reported_and_rejected(live_feed):
    report = live_feed.run_and_report(DAYS[1], *RANDOM_POOL)

    assert (report.verdict, report.served_version) == ("rejected", 1)
    assert {"pool_coverage", "list_churn"} <= set(get_failed_checks(report))


def test_unpersonalized_model_warns(live_feed):
    report = live_feed.run_and_report(
        DAYS[1], 'features.groups=["popularity"]', "candidates.fill=popular_recent", *NO_QUOTAS
    )

    assert {"personalization", "list_overlap"} <= set(get_failed_checks(report))
    assert report.verdict != "held"

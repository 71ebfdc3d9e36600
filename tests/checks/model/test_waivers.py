"""Leakage checks apply to experiment arms, and a waiver lasts only as long as its promotion."""

import pytest

from tests.support.simulated_feed import DAYS, get_blocking_checks, get_tables
from watchnext.registry import experiments
from watchnext.reporting.status import build_status


@pytest.fixture
def leak_override(live_feed):
    return live_feed.add_counter("view_count", get_tables()["events"])


def get_arm_versions(feed):
    with feed.open_workspace().registry.read() as db:
        return {arm: row.version for arm, row in experiments.get_live_sets(db).items() if arm == "b"}


def test_leaking_arm_is_held_until_promoted(live_feed, leak_override):
    experiment = (
        "experiment.name=counter",
        "experiment.arms.a.share=0.5",
        f"experiment.arms.b={{share=0.5,settings={{{leak_override}}}}}",
    )

    report = live_feed.run_and_report(DAYS[1], *experiment)

    assert (report.verdict, get_arm_versions(live_feed)) == ("published", {})
    assert "arm b: catalogue_foresight" in get_blocking_checks(report)
    assert "held-arm" in [problem.kind for problem in build_status(live_feed.open_workspace()).problems]

    live_feed.cli("promote", report.evaluation.held_arms["b"], "--reason", "the counter is known in advance")
    assert live_feed.live()[0] == report.version
    report = live_feed.run_and_report(DAYS[2], *experiment)
    assert get_blocking_checks(report) == {} and get_arm_versions(live_feed)["b"] > report.version


def test_rollback_of_promoted_leak_holds_the_same_leak_again(live_feed, leak_override):
    assert live_feed.run_and_report(DAYS[1], leak_override).verdict == "held"
    live_feed.cli("promote", 2, "--reason", "a mistake")
    live_feed.cli("rollback", "--reason", "it leaks")
    live_feed.cli("unpin", "--reason", "a test")

    report = live_feed.run_and_report(DAYS[2], leak_override)

    assert "catalogue_foresight" in get_blocking_checks(report) and report.lineage.reference_version == 1


def test_arm_with_short_lists_is_held(live_feed):
    experiment = (
        "experiment.name=caps",
        "experiment.arms.a.share=0.5",
        "experiment.arms.b={share=0.5,settings={ranker='popularity',rules={max_per_tag=1}}}",
    )

    report = live_feed.run_and_report(DAYS[0], *experiment)

    assert "arm b: list_length" in get_blocking_checks(report) and get_arm_versions(live_feed) == {}

"""Runs without a defect. A false hold on a first run serves popularity, so it is as bad as a missed leak."""

import numpy as np
import pandas as pd
import pytest

from tests.support.faults import add_feature_groups
from tests.support.simulated_feed import DAYS, SIMULATOR, get_blocking_checks, get_failed_checks, get_tables
from watchnext.checks.model.runner import CHECKS


def test_first_run_passes_every_check(first_run):
    _, report = first_run

    assert (report.verdict, report.served_by, get_failed_checks(report)) == ("published", "lightgbm", {})
    assert "Better than popularity" in report.summary


def test_routine_retrain_is_published_without_claiming_a_gain(live_feed):
    reports = [live_feed.run_and_report(day) for day in DAYS[1:3]]

    assert [(report.verdict, get_failed_checks(report)) for report in reports] == [("published", {})] * 2
    assert "Within noise of the reference model" in reports[0].summary
    measured = {check.name for check in reports[-1].checks if None not in (check.figure, check.threshold)}
    assert set(CHECKS) - measured == {"catalogue_foresight", "user_foresight", "code_regression", "feature_precision"}


def test_catalogue_columns_without_leakage_pass(empty_feed):
    events, videos = get_tables()["events"], get_tables()["videos"]
    first_week = events[events.ts < events.ts.min() + pd.Timedelta(days=7)].video_id.value_counts()
    columns = {
        "appeal": SIMULATOR.appeal,
        "budget": (1e4 * SIMULATOR.appeal).round(),
        "stars": pd.qcut(SIMULATOR.appeal, 5, labels=False),
        "topic": [f"topic{topic}" for topic in SIMULATOR.topic],
        "first_week_views": videos.video_id.map(first_week),
        "noise": np.random.default_rng(0).normal(size=len(videos)),
        "constant": 1,
    }
    empty_feed.write(videos=videos.assign(**columns))

    report = empty_feed.run_and_report(DAYS[0], f"features.video_columns={list(columns)}")

    assert (report.verdict, get_blocking_checks(report)) == ("published", {})
    assert next(check for check in report.checks if check.name == "catalogue_foresight").figure is not None


def test_optional_feature_groups_and_short_lists_pass(empty_feed, replication_plugins):
    report = empty_feed.run_and_report(DAYS[0], add_feature_groups("video_id", "reactions"), "list_size=5")

    assert (report.verdict, get_blocking_checks(report)) == ("published", {})


def create_clustered_tables(new_user_count):
    """Each user watches only the six videos of one cluster, in order, so the next watch is nearly certain."""
    rng, user_count, cluster_count, cluster_size = np.random.default_rng(0), 2500, 50, 6
    user, step = np.divmod(np.arange(user_count * cluster_size), cluster_size)
    video = user % cluster_count * cluster_size + (step + user // cluster_count) % cluster_size
    watches = pd.DataFrame({"user_id": user, "video_id": video, "day": rng.uniform(-14, 13, user_count)[user]})
    watches["day"] += 2.5 * step
    videos = np.arange(cluster_count * cluster_size)
    first_watches = {
        "user_id": user_count + np.arange(new_user_count),
        "video_id": rng.integers(len(videos), size=new_user_count),
        "day": rng.uniform(10, 12, new_user_count),
    }
    watches = pd.concat([watches, pd.DataFrame(first_watches)]).query("day >= 0")
    events = watches.assign(ts=pd.Timestamp(SIMULATOR.first_day) + pd.to_timedelta(watches.pop("day"), "D"))
    return {
        "events": events,
        "videos": pd.DataFrame({"video_id": videos, "tags": [f"cluster{v // cluster_size}" for v in videos]}),
    }


@pytest.mark.parametrize("new_user_count", [0, 900], ids=["strong tastes", "many new users"])
def test_first_run_with_large_legitimate_lift_is_published(empty_feed, new_user_count):
    empty_feed.write(**create_clustered_tables(new_user_count))

    report = empty_feed.run_and_report(DAYS[0])

    metrics = report.evaluation.metrics
    assert metrics["model"]["all"].ndcg20 > 5 * metrics["popularity"]["all"].ndcg20
    assert (report.verdict, report.served_by) == ("published", "lightgbm")
    assert "feature_gap" not in get_failed_checks(report)


def test_fixed_rule_skips_the_gate_and_is_no_baseline_for_a_jump(live_feed):
    rule = live_feed.run_and_report(DAYS[1], "ranker=tag_rule")
    assert (rule.verdict, rule.served_by) == ("published", "tag_rule")

    model = live_feed.run_and_report(DAYS[2])
    assert (model.verdict, model.served_by) == ("published", "lightgbm")
    assert "Better than the reference model" in model.summary

"""Legitimate jumps. Holding one would hold every later day too, since the reference model stays the same."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.simulated_feed import DAYS, SIMULATOR, CheckedFeed, get_blocking_checks, get_failed_checks
from watchnext.checks.model.rewrites import compute_rewritten_share

USER_COUNT, CLUSTER_COUNT, CLUSTER_SIZE = 1500, 15, 25
EARLY_DAY = SIMULATOR.first_day.replace(day=5)


def create_taste_tables(hit_share=0):
    """Users keep mostly to one cluster's videos. Until day 12 ends, five videos take `hit_share` of the watches."""
    rng, size = np.random.default_rng(0), 6000
    user, day = rng.integers(USER_COUNT, size=size), rng.uniform(0, 16, size)
    cluster = np.where(rng.random(size) < 0.8, user % CLUSTER_COUNT, rng.integers(CLUSTER_COUNT, size=size))
    video = cluster * CLUSTER_SIZE + rng.integers(CLUSTER_SIZE, size=size)
    video = np.where((day < 12) & (rng.random(size) < hit_share), rng.integers(-5, 0, size), video)
    ts = pd.Timestamp(SIMULATOR.first_day) + pd.to_timedelta(day, "D")
    return {
        "events": pd.DataFrame({"user_id": user, "video_id": video, "ts": ts}),
        "videos": pd.DataFrame({"video_id": np.arange(CLUSTER_COUNT * CLUSTER_SIZE)}),
        "users": pd.DataFrame({"user_id": np.arange(USER_COUNT), "device": 0}),
    }


def compute_lift(report):
    metrics = report.evaluation.metrics
    return metrics["model"]["all"].ndcg20 / metrics["popularity"]["all"].ndcg20


@pytest.fixture(scope="module")
def young_feed(tmp_path_factory):
    feed = CheckedFeed.create(tmp_path_factory.mktemp("young"))
    feed.write(**create_taste_tables())
    assert feed.run_and_report(EARLY_DAY).served_by == "lightgbm"
    return feed


def test_jump_from_log_growth_only_warns(young_feed, tmp_path):
    report = young_feed.copy(tmp_path / "feed").run_and_report(DAYS[4])

    assert report.verdict == "published"
    assert all(
        "nothing else changed" in get_failed_checks(report)[name].detail for name in ("metric_jump", "lift_jump")
    )


def test_jump_with_rewritten_users_table_is_held(young_feed, tmp_path):
    feed, tables = young_feed.copy(tmp_path / "feed"), create_taste_tables()
    last_cluster = tables["events"].sort_values("ts").groupby("user_id").video_id.last() // CLUSTER_SIZE
    feed.write(**tables | {"users": last_cluster.rename("device").reset_index()})

    report = feed.run_and_report(DAYS[4])

    assert (report.verdict, report.served_version) == ("held", 1)
    assert "lift_jump" in get_blocking_checks(report)


def test_decline_of_popular_videos_is_no_jump(empty_feed):
    tables = create_taste_tables(hit_share=0.4)
    empty_feed.write(
        **tables | {"videos": tables["videos"].assign(uploader_id=tables["videos"].video_id // CLUSTER_SIZE)}
    )

    before, after = empty_feed.run_and_report(DAYS[0]), empty_feed.run_and_report(DAYS[4])

    assert compute_lift(after) > 3 * compute_lift(before)
    assert after.verdict == "published" and "lift_jump" not in get_failed_checks(after)


@pytest.mark.parametrize(
    ("after", "share"),
    [
        ({"id": ["new", "b", "a"], "age": [9, None, 1]}, 0),
        ({"id": ["a", "b"], "age": [1, 2]}, 0.5),
        ({"id": ["a", "b"], "age": [1, None], "country": ["DE", "FR"]}, 1),
        ({"id": ["new"], "age": [1]}, 1),
    ],
    ids=["new rows", "a filled value", "a new column", "other ids"],
)
def test_rewritten_share_counts_changed_rows(after, share):
    assert compute_rewritten_share(pa.table({"id": ["a", "b"], "age": [1, None]}), pa.table(after), "id") == share

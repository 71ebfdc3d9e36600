import os
import re
import subprocess
import sys
from unittest import mock

import pandas as pd
import pytest

import watchnext
from tests.support.airflow import PROJECT
from tests.support.feed import DAY1, DAY2, DAY3
from watchnext.errors import InputError


@pytest.fixture
def cli_feed(two_days, tmp_path):
    return two_days.copy(tmp_path / "feed")


@pytest.fixture
def feed(cli_feed):
    with mock.patch.dict(os.environ, cli_feed.variables):
        return watchnext.open_feed()


def group_videos(frame):
    return frame.groupby("user_id").video_id.agg(list).to_dict()


def test_recommend_with_live_model_matches_published_lists(feed, cli_feed):
    published = cli_feed.lists()
    cli_feed.cli("block", published["u1"][0])
    frame = feed.load_model().recommend(["u2", "stranger", "u1"], count=5)
    expected = group_videos(feed.get_live_lists())
    assert group_videos(frame) == {"u1": published["u1"][1:6], "u2": expected["u2"][:5], "stranger": expected[""][:5]}
    assert frame["rank"].tolist() == [1, 2, 3, 4, 5] * 3
    assert set(frame.user_id[frame.fallback]) == {"stranger"}
    assert feed.load_model().recommend([]).empty


def test_explain_matches_the_command_line(feed, cli_feed):
    frame, videos = (
        feed.load_model(2).explain("u1", 3),
        cli_feed.json("recommend", "u1", "-k", 3, "--explain")["videos"],
    )
    assert frame.video_id.tolist() == [video["video_id"] for video in videos]
    assert frame.lift.tolist() == pytest.approx([video["why"]["lift"] for video in videos])


def test_earlier_model_frames_agree_with_its_report(feed):
    model, report = feed.load_model(1), feed.get_report(DAY1)
    metrics, reported = model.get_user_metrics(), report.evaluation.metrics["model"]
    assert metrics.ndcg20.mean() == pytest.approx(reported["all"].ndcg20)
    assert (metrics.segment == "rare").sum() == reported["rare"].users
    rows = model.get_training_rows()
    assert rows[rows.split == "train"].groupby("group").label.any().all() and rows.shape[1] > 10
    holdout_start = pd.Timestamp(report.evaluation.holdout_start, unit="s", tz="UTC")
    assert model.get_events(before_holdout=True).ts.max() < holdout_start <= model.get_events().ts.max()
    assert feed.list_models().version.tolist() == [1, 2]


def test_model_after_erasure_omits_the_user(feed, cli_feed):
    model = feed.load_model()
    user_id = model.get_user_metrics().user_id[0]
    cli_feed.cli("forget", user_id)
    assert model.recommend(user_id).fallback.all()
    assert user_id not in {*model.get_user_metrics().user_id, *model.get_events().user_id}


def test_open_feed_with_home_ignores_the_environments_registry(cli_feed, tmp_path):
    settings = {"ranker": "tag_rule", "features": {"user_columns": []}, "factorization.folds": 2}
    with mock.patch.dict(os.environ, {"WATCHNEXT_DATABASE_URL": f"sqlite:///{cli_feed.home}/registry.db"}):
        feed = watchnext.open_feed(source=cli_feed.source, home=tmp_path / "own", settings=settings)
    report = feed.run(pd.Timestamp(DAY3))
    assert (report.verdict, report.version, report.model.ranker) == ("published", 1, "tag_rule")
    assert cli_feed.live() == (2, DAY2)
    with pytest.raises(InputError, match="no training rows"):
        feed.load_model().get_training_rows()
    with pytest.raises(InputError, match="YYYY-MM-DD"):
        feed.run("yesterday")


def test_example_compares_with_implicit_on_a_public_log(real_data):
    command = [
        sys.executable,
        PROJECT / "examples/compare_with_implicit.py",
        real_data / "movietweetings",
        "2013-09-16",
    ]
    output = subprocess.check_output(command, text=True)
    own_ndcg, als_ndcg = map(float, re.search(r"watchnext (\S+), ALS (\S+)", output).groups())
    assert own_ndcg > als_ndcg > 0.05
    assert "made before the holdout began" in output

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.support.feed import DAY2
from tests.support.serving import Api, get_video_ids, open_feed_workspace
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.components import RANKERS
from watchnext.pipeline import artifacts, served_model
from watchnext.records import ModelCard
from watchnext.registry import experiments
from watchnext.serving.instant import InstantRanker, Session

BRIEF = ("neural.epochs=1", "neural.attention=false", "neural.cross=none", "training.max_users=300")
FIRST_REQUESTS = """
import sys
from pathlib import Path
from numba.core.event import install_recorder
from tests.support.feed import Feed
from tests.support.serving import Api

api = Api(Feed(Path(sys.argv[1])))
with install_recorder("numba:compiler_lock") as compiles:
    for user_id in ("stranger", *(f"u{number}" for number in range(100))):
        for session in ({}, {"watched": ["v1", "v2"]}, {"skipped": "v3"}):
            api.ask(user_id, instant=True, **session)
        api.similar("v1", user_id=user_id)
print(len(compiles.buffer))
"""


def assert_instant_equals_published(api, published, step):
    for user_id in list(published)[::step]:
        answer = api.ask(user_id, instant=True)
        assert (answer["instant"], get_video_ids(answer)) == (True, published[user_id])


def test_with_no_new_watches_instant_ranking_is_the_published_list(api, published):
    assert_instant_equals_published(api, published, step=10)
    answer = api.ask("u7", watched="never seen")
    assert (get_video_ids(answer), answer["unknown_videos"]) == (published["u7"], ["never seen"])


@pytest.mark.parametrize(
    "choice", [*(f"ranker={name}" for name in RANKERS if name != "lightgbm"), "coarse=two_tower", "rules.max_per_tag=4"]
)
def test_instant_ranking_supports_every_ranker(feed, choice):
    feed.configure("serving.surfaces.shorts.watch_time=50")
    # Some rankers are worse than the live model, and the gate is not under test.
    feed.run(DAY2, choice, *BRIEF, "checks.noise_floor=1", "checks.max_floor_share=1")
    assert feed.live() == (feed.json("report")["version"], DAY2) != (2, DAY2)
    api, published = Api(feed), feed.lists()
    assert_instant_equals_published(api, published, step=100)
    watched = published["u7"][:2]
    videos = api.videos("u7", watched=watched)
    assert len(videos) == 20 and not set(videos) & set(watched)
    assert len(get_video_ids(api.similar(watched[0]))) == 20

    shorts, overridden = api.ask("u7", surface="shorts"), api.ask("u7", surface="shorts", watch_time=0)
    has_heads = choice == "ranker=neural"
    assert shorts["weights"] == ({"watch_time": 50} if has_heads else {})
    assert (get_video_ids(shorts) != published["u7"]) == has_heads
    assert (overridden["weights"], get_video_ids(overridden)) == ({}, published["u7"])


def test_no_request_waits_for_a_kernel_to_compile(two_days, request):
    command = [sys.executable, "-c", FIRST_REQUESTS, two_days.directory]
    assert subprocess.check_output(command, cwd=request.config.rootpath, text=True).strip() == "0"


def test_session_watch_equals_logged_watch(two_days):
    workspace = open_feed_workspace(two_days)
    with workspace.registry.read() as db:
        served = experiments.get_live_sets(db)["main"]
        card = ModelCard.model_validate(served.card)
        spec = served_model.build_scoring_spec(db, served, card)
    dataset, fitted_pipeline = (
        artifacts.load_spec_dataset(workspace.store, spec),
        artifacts.read_fitted_pipeline(workspace.store, spec, "serving"),
    )
    ranker = artifacts.read_ranker(workspace.store, card)
    rows = dataset.starts[1:][np.diff(dataset.starts) > 1][:40] - 1  # users' last events
    ts = dataset.events.ts.copy()
    ts[rows] = dataset.cutoff + 5000
    later = replace(dataset, events=replace(dataset.events, ts=ts, disliked=np.zeros(len(ts), bool)))
    instant = InstantRanker(
        replace(later, events=later.events.take(np.flatnonzero(ts < dataset.cutoff))), fitted_pipeline, ranker
    )

    batch = fitted_pipeline.create_batch(UserBatch.from_indices(later, dataset.events.user[rows]))
    for row, codes in zip(
        rows, fitted_pipeline.rules.build_lists(batch, *ranker.create_scorer(fitted_pipeline)(batch)), strict=True
    ):
        kind = "watched" if dataset.events.qualified[row] else "skipped"
        session = Session(**{kind: [dataset.videos.ids[dataset.events.video[row]].as_py()]}, now=ts[row])
        expected = dataset.videos.ids.take(codes).to_pylist()
        assert list(instant.rank(dataset.users.ids[dataset.events.user[row]].as_py(), session)) == expected


def test_first_watch_of_new_user_changes_list(api, published):
    first = published[""][0]
    answer = api.ask("newcomer", watched=first)
    assert (answer["instant"], answer["fallback"]) == (True, False)
    assert first not in get_video_ids(answer) and get_video_ids(answer)[:19] != published[""][1:]


def test_similar_videos_share_the_genre_and_leave_out_what_the_user_has_met(api, published, two_days):
    genre = pd.read_parquet(two_days.source / "videos.parquet").set_index("video_id").tags.str.split("|").str[0]
    shares = [(genre[get_video_ids(api.similar(one, k=5))] == genre[one]).mean() for one in published[""]]
    assert np.mean(shares) > 0.5  # there are twelve genres

    events = pd.read_parquet(two_days.source / "events.parquet")
    events = events[events.ts < DAY2]
    user_id = events.user_id.mode()[0]
    met = set(events.video_id[events.user_id == user_id])
    assert any(met & set(get_video_ids(api.similar(one))) for one in met)
    assert not any(met & set(get_video_ids(api.similar(one, user_id=user_id))) for one in met)
    assert api.similar("never seen")["fallback"]

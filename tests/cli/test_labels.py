"""What dislikes and repeated events do to the published lists."""

import numpy as np
import pandas as pd
import pytest

from tests.support.feed import Feed
from tests.support.logs import write_source

GENRE_COUNT, VIDEO_COUNT, EVENT_COUNT = 6, 240, 6000
START, LAST_DAY = pd.Timestamp("2024-03-01", tz="UTC"), "2024-03-10"
FLOODED_VIDEO = f"v{VIDEO_COUNT - 1}"


def create_events(user_id, videos, **columns):
    """Evenly spaced within `LAST_DAY`."""
    times = pd.date_range(LAST_DAY, periods=len(videos), freq="5s", tz="UTC")
    return pd.DataFrame({"user_id": user_id, "video_id": videos, "ts": times, **columns})


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    """Each background user prefers the videos whose number has the same remainder by `GENRE_COUNT`."""
    rng = np.random.default_rng(0)
    users = rng.integers(400, size=EVENT_COUNT)
    is_preferred = rng.random(EVENT_COUNT) < 0.8
    genres = np.where(is_preferred, users, rng.integers(GENRE_COUNT, size=EVENT_COUNT)) % GENRE_COUNT
    videos = (VIDEO_COUNT // GENRE_COUNT * rng.random(EVENT_COUNT) ** 2).astype(int) * GENRE_COUNT + genres
    background = {
        "user_id": [f"u{user}" for user in users],
        "video_id": [f"v{video}" for video in videos],
        "ts": START + pd.to_timedelta(rng.integers(10 * 86_400, size=EVENT_COUNT), "s"),
        "watch_seconds": np.where(is_preferred, 120, 2),
        "disliked": ~is_preferred & (rng.random(EVENT_COUNT) < 0.3),
    }
    genre_videos = [f"v{GENRE_COUNT * index}" for index in range(2, 7)]
    events = [
        pd.DataFrame(background),
        create_events("likes", genre_videos, watch_seconds=120, disliked=False),
        create_events("skips_and_dislikes", genre_videos, watch_seconds=2, disliked=True),
        create_events("watches_and_dislikes", genre_videos, watch_seconds=120, disliked=True),
        create_events("bot", [FLOODED_VIDEO] * 11_000, watch_seconds=120, disliked=False),
    ]
    catalogue = [{"video_id": f"v{index}", "tags": f"g{index % GENRE_COUNT}"} for index in range(VIDEO_COUNT)]
    feed = Feed(tmp_path_factory.mktemp("labels"))
    write_source(feed.source, pd.concat(events), catalogue)
    feed.configure()
    assert feed.run(LAST_DAY) == "published"
    return feed.lists()


@pytest.mark.parametrize("user_id", ["skips_and_dislikes", "watches_and_dislikes"])
def test_list_after_dislikes_has_no_more_of_that_genre_than_fallback(lists, user_id):
    counts = {user: sum(int(video[1:]) % GENRE_COUNT == 0 for video in lists[user]) for user in ("", "likes", user_id)}
    assert counts[user_id] <= counts[""] + 2 < counts["likes"]


def test_fallback_with_one_account_flooding_a_video_omits_it(lists):
    assert FLOODED_VIDEO not in lists[""]

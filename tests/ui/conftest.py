import pandas as pd
import pytest

from tests.support.feed import DAY1, Feed
from tests.ui.pages import MARKUP


@pytest.fixture(scope="session")
def markup_feed(tmp_path_factory):
    """Shared: copy it. Version 1, of DAY1, is live. Every title, tag and video id holds markup, as does a user's id."""
    feed = Feed.create(tmp_path_factory.mktemp("markup_feed"))
    videos = pd.read_parquet(feed.source / "videos.parquet")
    videos = videos.assign(
        title=MARKUP + "title " + videos.video_id, tags=MARKUP + "tag", video_id=MARKUP + videos.video_id
    )
    videos.to_parquet(feed.source / "videos.parquet")

    def mark(events):
        busiest = events.user_id[events.ts.dt.strftime("%F") <= DAY1].mode()[0]
        return events.assign(video_id=MARKUP + events.video_id, user_id=events.user_id.replace(busiest, MARKUP))

    feed.edit_events(mark)
    assert feed.run(DAY1) == "published"
    return feed


@pytest.fixture
def feed(markup_feed, tmp_path):
    return markup_feed.copy(tmp_path / "feed")

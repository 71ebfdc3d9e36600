"""`recommend --explain` names the watches behind each recommendation."""

import numpy as np
import pandas as pd

from tests.checks.model.test_jumps import CLUSTER_SIZE, create_taste_tables
from tests.support.simulated_feed import DAYS


def test_explain_names_qualified_watches_from_the_videos_own_cluster(empty_feed):
    tables, time = create_taste_tables(), pd.Timestamp(DAYS[4])
    watched, skipped = [0, 1, CLUSTER_SIZE, CLUSTER_SIZE + 1], [2, CLUSTER_SIZE + 2]
    history = {"user_id": 9999, "video_id": watched + skipped, "ts": time, "watch_seconds": [60] * 4 + [1] * 2}
    events = pd.concat([tables["events"].assign(watch_seconds=60), pd.DataFrame(history)])
    empty_feed.write(
        events=events, videos=tables["videos"].assign(title=lambda rows: "Title" + rows.video_id.astype(str))
    )
    assert empty_feed.run(DAYS[4]) == "published"

    videos = empty_feed.json("recommend", 9999, "-k", 10, "--explain")["videos"]

    pairs = [
        (int(video["video_id"]), int(watch["video_id"]))
        for video in videos
        for watch in video["why"]["because_you_watched"]
    ]
    assert len({video for video, _ in pairs}) >= 8
    assert {watch for _, watch in pairs} <= set(watched)
    assert np.mean([video // CLUSTER_SIZE == watch // CLUSTER_SIZE for video, watch in pairs]) > 0.8
    assert f"Title{pairs[0][1]}" in empty_feed.cli("recommend", 9999, "--explain")
    assert not any(
        video["why"]["because_you_watched"] for video in empty_feed.json("recommend", "unknown", "--explain")["videos"]
    )

import numpy as np
import pandas as pd
import pytest

from tests.support.model import build_dataset, fit_pipeline, get_tables
from watchnext.data.simulation import Simulator
from watchnext.dataset.user_batch import UserBatch


@pytest.mark.parametrize(("signal", "min_precision"), [("watches", 0.3), ("tags", 0.6), ("embedding", 0.8)])
def test_similar_videos_share_hidden_topic_and_include_no_universal_hit(signal, min_precision):
    """There are 48 topics. Every user also watches one hit, which is similar to nothing."""
    tables, topics = get_tables(), Simulator(seed=5, users=4000, videos=400, days=14).topic
    hit_events = tables["events"].drop_duplicates("user_id").assign(video_id="v0", watch_seconds=1000.0)
    videos = {
        "watches": tables["videos"][["video_id"]],
        "tags": tables["videos"],
        "embedding": tables["videos"][["video_id"]].assign(embedding=np.eye(48)[topics].tolist()),
    }[signal]
    dataset = build_dataset(events=pd.concat([tables["events"], hit_events]), videos=videos)
    topics = topics[[int(video_id[1:]) for video_id in dataset.videos.ids.to_pylist()]]
    seeds = np.flatnonzero(np.bincount(dataset.events.video) >= 20)
    viewers = UserBatch.create_anonymous(dataset).take(np.zeros(len(seeds), int))
    similar = fit_pipeline(dataset).find_similar(seeds, viewers, 6)
    assert (similar >= 0).all() and (topics[similar] == topics[seeds, None]).mean() > min_precision
    assert np.bincount(similar.ravel()).max() < 0.2 * len(seeds)

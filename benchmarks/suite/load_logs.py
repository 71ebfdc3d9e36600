"""Generates large simulated logs for time and memory measurements. Their tastes are planted: do not report quality."""

from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

DAY_COUNT = 60
LAST_DAY = date(2024, 2, 29)
_START = pd.Timestamp(LAST_DAY - timedelta(days=DAY_COUNT - 1), tz="UTC")
_OFF_TOPIC_SHARE = 0.3


@dataclass(frozen=True)
class LoadShape:
    user_count: int
    video_count: int
    event_count: int
    videos_per_topic: int
    topics_per_user: int
    activity_sigma: float  # of the log-normal distribution of events per user


LOAD_SHAPES = {
    "sparse": LoadShape(800_000, 3_000, 2_000_000, videos_per_topic=250, topics_per_user=1, activity_sigma=2.0),
    "dense": LoadShape(200_000, 100_000, 20_000_000, videos_per_topic=200, topics_per_user=3, activity_sigma=1.2),
}


def write_load_log(shape: LoadShape, output_directory: Path, scale: float = 1, seed: int = 0) -> None:
    """Writes `videos.parquet` and one events file a day. `scale` multiplies users, videos and events."""
    rng = np.random.default_rng(seed)
    user_count, event_count = round(shape.user_count * scale), round(shape.event_count * scale)
    topic_count = max(2, round(shape.video_count * scale / shape.videos_per_topic))
    # Row t holds the videos of topic t. Ids are shuffled so that an id says nothing about its topic.
    video_ids = rng.permutation(topic_count * shape.videos_per_topic).reshape(topic_count, -1)
    upload_days = rng.integers(-240, DAY_COUNT, video_ids.shape)
    upload_days[:, 0] = -240  # every topic has a video on the first day
    quality = rng.lognormal(sigma=1.5, size=video_ids.shape)
    durations = np.ceil(rng.lognormal(5.5, 1, video_ids.size))
    interests = rng.integers(topic_count, size=(user_count, shape.topics_per_user))
    activity = rng.lognormal(sigma=shape.activity_sigma, size=user_count)
    activity = activity.clip(max=np.quantile(activity, 0.9995))
    remaining_events = 1 + rng.multinomial(event_count - user_count, activity / activity.sum())

    (output_directory / "events").mkdir(parents=True, exist_ok=True)
    for day in range(DAY_COUNT):
        daily_events = rng.binomial(remaining_events, 1 / (DAY_COUNT - day))
        remaining_events -= daily_events
        users = rng.permutation(np.repeat(np.arange(user_count), daily_events))
        age_days = day - upload_days
        demand = np.where(age_days < 0, 0, quality * (1 + 12 * np.exp(-age_days.clip(min=0) / 4)))
        # Adding the topic index to each row's CDF gives one sorted array, so one search samples within any topic.
        cdf = demand.cumsum(axis=1)
        cdf = cdf / cdf[:, -1:] + np.arange(topic_count)[:, None]
        topics = interests[users, rng.integers(shape.topics_per_user, size=len(users))]
        positions = np.searchsorted(cdf.ravel(), topics + rng.random(len(users)), side="right")
        is_off_topic = rng.random(len(users)) < _OFF_TOPIC_SHARE
        hit_demand = demand.ravel() ** 1.5
        positions[is_off_topic] = rng.choice(demand.size, is_off_topic.sum(), p=hit_demand / hit_demand.sum())
        videos = video_ids.ravel()[positions]
        is_skipped = rng.random(len(users)) < np.where(is_off_topic, 0.45, 0.2)
        watch_ratios = rng.beta(np.where(is_skipped, 1, 3), np.where(is_skipped, 60, 2))
        seconds = np.sort(rng.integers(86_400, size=len(users))) + day * 86_400
        events = {
            "user_id": users,
            "video_id": videos,
            "ts": _START + pd.to_timedelta(seconds, unit="s"),
            "watch_seconds": np.round(watch_ratios * durations[videos], 1),
            "liked": watch_ratios > 0.9,
        }
        pd.DataFrame(events).to_parquet(output_directory / "events" / f"part-{day:02}.parquet", index=False)

    video_topics = np.repeat(np.arange(topic_count), shape.videos_per_topic)
    catalogue = {
        "video_id": video_ids.ravel(),
        "published_at": _START + pd.to_timedelta(upload_days.ravel(), unit="D"),
        "duration_seconds": durations[video_ids.ravel()],
        "uploader_id": np.arange(video_ids.size) // 20,
        "tags": np.char.add("genre-", (video_topics % 20).astype(str)),
    }
    pd.DataFrame(catalogue).to_parquet(output_directory / "videos.parquet", index=False)

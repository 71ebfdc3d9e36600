import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def tables():
    """Ten days of events ending on 2024-03-10, with a catalogue and users."""
    rng, size = np.random.default_rng(0), 600
    offsets = pd.to_timedelta(rng.integers(10 * 86_400_000, size=size), unit="ms")
    events = pd.DataFrame(
        {
            "user_id": rng.integers(40, size=size),
            "video_id": [f"{video:03}" for video in rng.integers(32, size=size)],
            "ts": pd.Timestamp("2024-03-01", tz="UTC") + offsets,
            "watch_seconds": rng.exponential(30, size).round(3),
            "liked": rng.random(size) < 0.2,
            "surface": rng.choice(["home", "search"], size),
        }
    )
    videos = pd.DataFrame(
        {
            "video_id": [f"{video:03}" for video in range(30)],
            "published_at": pd.date_range("2024-01-01", periods=30, tz="UTC"),
            "duration_seconds": [np.nan, 0, *rng.uniform(5, 90, 28).round(1)],
            "uploader_id": rng.integers(5, size=30),
            "tags": rng.choice(["a|b", "b", None], 30),
            "title": [f'Vidéo "{video}", again' for video in range(30)],
        }
    )
    users = pd.DataFrame({"user_id": range(45), "age": [np.nan, *range(20, 64)], "country": ["NA", "DE", "US"] * 15})
    return {"events": events, "videos": videos, "users": users}

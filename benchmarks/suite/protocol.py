"""The temporal split and the metrics. Imports nothing from the product, so a fault there cannot raise its own score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from math import log2
from pathlib import Path

import pandas as pd

LIST_LENGTH = 100
_DISCOUNTS = [1 / log2(rank + 1) for rank in range(1, 21)]

# Video ids by user id. The key None holds the fallback list, for users without a list.
Lists = Mapping[str | None, Sequence[str]]


@dataclass(frozen=True)
class TemporalSplit:
    cutoff: pd.Timestamp
    horizon_days: int
    train: pd.DataFrame  # the events before `cutoff`, in time order
    relevant: dict[str, set[str]]  # by user: unseen videos with a qualified watch in the horizon


def load_events(directory: Path) -> pd.DataFrame:
    """`user_id`, `video_id`, `ts` and `qualified`: 30 s or 90% watched, or any event if the log has no watch time."""
    events = pd.read_parquet(next(directory.glob("events*")))
    qualified = pd.Series(True, events.index)
    if "watch_seconds" in events:
        durations = pd.read_parquet(directory / "videos.parquet").set_index("video_id").duration_seconds
        duration = events.video_id.map(durations)
        qualified = (events.watch_seconds >= 30) | ((duration > 0) & (events.watch_seconds >= 0.9 * duration))
    events = events[["user_id", "video_id"]].astype(str).assign(ts=events.ts, qualified=qualified)
    return events.sort_values("ts", kind="stable", ignore_index=True)


def split_events(events: pd.DataFrame, day: date, horizon_days: int) -> TemporalSplit:
    """Splits at the end of the UTC day `day`. `events` must be in time order."""
    cutoff = pd.Timestamp(day + timedelta(days=1), tz="UTC")
    first, stop = events.ts.searchsorted([cutoff, cutoff + timedelta(days=horizon_days)])
    train, test = events.iloc[:first], events.iloc[first:stop]
    test = test[test.qualified]
    seen = train[train.user_id.isin(test.user_id.unique())]
    new_pairs = set(zip(test.user_id, test.video_id, strict=True)) - set(zip(seen.user_id, seen.video_id, strict=True))
    relevant: dict[str, set[str]] = {}
    for user_id, video_id in sorted(new_pairs):
        relevant.setdefault(user_id, set()).add(video_id)
    return TemporalSplit(cutoff, horizon_days, train, relevant)


def score_lists(lists: Lists, relevant: Mapping[str, set[str]]) -> pd.DataFrame:
    """NDCG@20 and Recall@100 with binary gains, in one row for each user in `relevant`."""
    rows = []
    for user_id, expected in relevant.items():
        video_ids = lists.get(user_id, lists.get(None, ()))[:LIST_LENGTH]
        if len(set(video_ids)) < len(video_ids):
            raise ValueError(f"The list of user {user_id!r} contains a duplicate video.")
        hits = [video_id in expected for video_id in video_ids]
        gain = sum(discount for discount, is_hit in zip(_DISCOUNTS, hits, strict=False) if is_hit)
        rows.append((gain / sum(_DISCOUNTS[: len(expected)]), sum(hits) / len(expected)))
    return pd.DataFrame(rows, index=list(relevant), columns=["ndcg20", "recall100"])


def format_scores(daily_scores: Iterable[pd.DataFrame]) -> str:
    """Means over all user-days, with a 95% interval on NDCG@20."""
    scores = pd.concat(daily_scores)
    return (
        f"NDCG@20 {scores.ndcg20.mean():.4f} ±{1.96 * scores.ndcg20.sem():.4f}  "
        f"Recall@100 {scores.recall100.mean():.4f}  {len(scores):,} user-days"
    )

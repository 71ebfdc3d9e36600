"""Converts the publishers' files of KuaiRand-Pure, MovieLens and MovieTweetings to the product's input tables."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

Tables = dict[str, pd.DataFrame]

_KUAIRAND_LOGS = "log_standard_4_08_to_4_21_pure.csv", "log_standard_4_22_to_5_08_pure.csv"
_KUAIRAND_ATTRIBUTES = {f"onehot_feat{index}": f"attribute_{index}" for index in (0, 1, 2, 4, 5, 6)}
_KUAIRAND_END = "2022-05-06"
_KUAIRAND_SHORT_START = "2022-04-24 15:05:41"


def _select_period(events: pd.DataFrame, start: str, end: str) -> pd.DataFrame:
    """The events in [`start`, `end`), both UTC, in time order."""
    selected = events[events.ts.between(pd.Timestamp(start, tz="UTC"), pd.Timestamp(end, tz="UTC"), inclusive="left")]
    return selected.sort_values("ts", kind="stable", ignore_index=True)


def convert_kuairand_full(directory: Path) -> Tables:
    log = pd.concat([pd.read_csv(directory / name) for name in _KUAIRAND_LOGS], ignore_index=True)
    events = log[["user_id", "video_id"]].assign(
        ts=pd.to_datetime(log.time_ms, unit="ms", utc=True),
        watch_seconds=log.play_time_ms / 1000,
        liked=log.is_like == 1,
        disliked=log.is_hate == 1,
        shared=log.is_forward == 1,
        surface="tab" + log.tab.astype(str),
    )
    features = pd.read_csv(directory / "video_features_basic_pure.csv", dtype={"tag": "string"})
    videos = features[["video_id"]].assign(
        # `upload_dt` is a date in the platform's time zone.
        published_at=pd.to_datetime(features.upload_dt).dt.tz_localize("Asia/Shanghai").dt.tz_convert("UTC"),
        duration_seconds=features.video_duration / 1000,
        uploader_id=features.author_id,
        tags=features.tag.str.replace(",", "|"),
    )
    return {"events": _select_period(events, "2022-04-01", _KUAIRAND_END), "videos": videos}


def convert_kuairand(directory: Path) -> Tables:
    """The last 12 days of `convert_kuairand_full`, with user attributes."""
    tables = convert_kuairand_full(directory)
    features = pd.read_csv(directory / "user_features_pure.csv")
    attributes = features[list(_KUAIRAND_ATTRIBUTES)].astype("Int64").astype("string")
    return tables | {
        "events": _select_period(tables["events"], _KUAIRAND_SHORT_START, _KUAIRAND_END),
        "users": features[["user_id", "user_active_degree", "register_days_range"]].join(
            attributes.rename(columns=_KUAIRAND_ATTRIBUTES)
        ),
    }


def convert_movielens(directory: Path) -> Tables:
    """Ratings since 2019, with times truncated to the day."""
    ratings = pd.read_csv(directory / "ratings.csv").rename(columns={"userId": "user_id", "movieId": "video_id"})
    events = ratings[["user_id", "video_id"]].assign(
        ts=pd.to_datetime(ratings.timestamp, unit="s", utc=True).dt.floor("D"),
        liked=ratings.rating >= 4,
        disliked=ratings.rating <= 2,
    )
    events = _select_period(events, "2019-01-01", "2022-11-23")
    videos = pd.read_csv(directory / "movies.csv", na_values={"genres": "(no genres listed)"})
    videos = videos.rename(columns={"movieId": "video_id", "genres": "tags"})
    return {"events": events, "videos": videos[videos.video_id.isin(events.video_id)]}


def convert_movietweetings(directory: Path) -> Tables:
    def read_columns(name: str, columns: list[str]) -> pd.DataFrame:
        # Ids are text, because IMDb's have leading zeros.
        return pd.read_csv(directory / name, sep="::", engine="python", names=columns, dtype=str)

    ratings = read_columns("ratings.dat", ["user_id", "video_id", "rating", "timestamp"])
    events = ratings[["user_id", "video_id"]].assign(
        ts=pd.to_datetime(ratings.timestamp.astype(int), unit="s", utc=True),
        liked=ratings.rating.astype(int) >= 9,
        disliked=ratings.rating.astype(int) <= 4,
    )
    videos = read_columns("movies.dat", ["video_id", "title", "tags"]).drop_duplicates("video_id")
    return {"events": _select_period(events, "2013-01-01", "2013-10-01"), "videos": videos}


# By log name: the subdirectory that holds the publisher's files, and their converter.
CONVERTERS: dict[str, tuple[str, Callable[[Path], Tables]]] = {
    "kuairand-full": ("kuairand", convert_kuairand_full),
    "kuairand": ("kuairand", convert_kuairand),
    "movielens": ("movielens", convert_movielens),
    "movietweetings": ("movietweetings", convert_movietweetings),
}


def write_tables(tables: Tables, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.to_parquet(output_directory / f"{name}.parquet", index=False)

"""A seeded video platform: tastes, trends, new uploads, and viewers who skip or stay. Nothing in it is real."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from watchnext.data.days import get_day_start
from watchnext.dataset.interactions import DAY, HOUR
from watchnext.numerics.types import Array

FIRST_DAY = date(2024, 1, 1)
GENRES = (
    "anime", "comedy", "cooking", "crafts", "drama", "gaming", "music", "news", "science", "sports", "travel", "nature"
)  # fmt: skip
_TOPICS_PER_GENRE = 4
_COUNTRIES, _DEVICES = ("BR", "DE", "IN", "JP", "US"), ("phone", "tablet", "tv", "web")
_ADJECTIVES = ("Hidden", "Last", "Little", "Midnight", "Perfect", "Quiet", "Strange", "Wild", "Golden", "Endless")
_NOUNS = ("Journey", "Kitchen", "Match", "Machine", "River", "Secret", "Session", "Summer", "Workshop", "City")
_HOURLY = 1.2 + np.cos((np.arange(24) - 20) * 2 * np.pi / 24)
_WEEKLY = np.array([0.9, 0.9, 0.9, 0.95, 1.05, 1.2, 1.1])
_COLD_SHARE, _EVENTS_PER_USER_DAY, _SESSION_EVENTS = 0.5, 0.45, 2.0
_SLOTS_SEEN = 20
_SEASONS, _SEASON_EPISODES = 2, 3
_SERIES_EPISODES = _SEASONS * _SEASON_EPISODES
_CONTINUE_SHARE, _OUT_OF_ORDER_SHARE = 0.4, 0.05  # of a user's events, and of the episodes that a user opens
_MIN_AGES, _MISSING_SHARE = (0, 7, 13, 18), 0.03
_REWATCHED_GENRES = ("anime", "music")
_PULL_OF_LEAVING = 100.0  # against the summed pull of a feed's videos: about 10 if they are drawn at random


class Simulator:
    """The hidden truth, and how users respond to what they are shown. Users and videos are positions from 0.

    Each video has one topic, of a genre. A user likes a few genres, which age and country make more or less likely,
    and within each one topic most. Tags give away the genre but not the topic, which only co-watching reveals.

    Three shares turn on a streaming catalogue: of videos that are episodes, of users who are children (with a
    `min_age` per video, and some ages missing), and of events that replay a `rewatchable` video.
    """

    age: Array

    def __init__(
        self,
        seed: int = 0,
        users: int = 20_000,
        videos: int = 6_600,
        days: int = 35,
        first_day: date = FIRST_DAY,
        *,
        series_share: float = 0,
        children_share: float = 0,
        rewatch_share: float = 0,
    ) -> None:
        self.seed, self.days, self.first_day, self.start = seed, days, first_day, get_day_start(first_day, "UTC")
        rng = np.random.default_rng([seed, 0])
        self._draw_videos(rng, videos)
        self._draw_users(rng, users)
        self.children_share, self.rewatch_share = children_share, rewatch_share
        self._draw_streaming_catalogue(np.random.default_rng([seed, 3]), series_share)
        self._browsed_days: list[pa.Table] = []
        self._progress: dict[tuple[int, int], int] = {}  # by user and series: the number of episodes opened
        self._current_series: dict[int, int] = {}
        self._replayed_videos: dict[int, int] = {}

    @property
    def last_day(self) -> date:
        return self.first_day + timedelta(days=self.days - 1)

    def user_ids(self, users: Array) -> pa.Array:
        return _format_ids("u", users)

    def video_ids(self, videos: Array) -> pa.Array:
        return _format_ids("v", videos)

    def compute_stay_probability(self, users: Array, videos: Array) -> Array:
        """The true chance that each user, shown each video, stays instead of skipping."""
        misfit = np.abs(np.log(self.duration[videos]) - self.log_length[users])
        odds = -1.0 + 0.7 * np.log1p(self.taste[users, self.topic[videos]]) + 0.7 * self.quality[videos] - 0.3 * misfit
        return 1 / (1 + np.exp(-odds))

    def watch(self, users: Array, videos: Array, ts: Array, rng: np.random.Generator) -> pa.Table:
        """The events that follow when each user is shown each video at `ts`, in seconds since the epoch."""
        chance, size = self.compute_stay_probability(users, videos), len(users)
        stays = rng.random(size) < chance
        skipped_after = np.minimum(rng.exponential(4, size), 0.5 * self.duration[videos])
        watched = np.where(stays, self.duration[videos] * rng.beta(4, 1.2, size), skipped_after)
        liked = stays & (rng.random(size) < 0.15 * chance)
        return pa.table(
            {
                "user_id": self.user_ids(users),
                "video_id": self.video_ids(videos),
                "ts": _to_timestamps(ts),
                "watch_seconds": watched.round(1),
                "liked": liked,
                "disliked": ~stays & (rng.random(size) < 0.03 * (1 - chance)),
                "shared": stays & (rng.random(size) < np.where(liked, 0.2, 0.01)),
            }
        )

    def draw_visits(self, day: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Who looks at a video on a day counted from 0, and when: one entry per video looked at."""
        weekday = (self.first_day.weekday() + day) % 7
        sessions = rng.poisson(self.activity * (self.joined <= day) * _WEEKLY[weekday] / _SESSION_EVENTS)
        users = np.repeat(np.arange(len(sessions)), sessions)
        begins = rng.choice(24, len(users), p=_HOURLY / _HOURLY.sum()) * HOUR + rng.integers(HOUR, size=len(users))
        session = np.repeat(np.arange(len(users)), rng.geometric(1 / _SESSION_EVENTS, len(users)))
        clock = np.minimum(begins[session] + rng.integers(900, size=len(session)), DAY - 1)
        return users[session], self.start + day * DAY + clock

    def browse(self, day: int) -> pa.Table:
        """A day on which users find videos by themselves: a topic by taste, then a video by its pull that day."""
        if not (self.episode_count or self.rewatch_share):
            return self._draw_day(day)
        while len(self._browsed_days) <= day:  # a user's choices depend on the earlier days
            self._browsed_days.append(self._draw_day(len(self._browsed_days)))
        return self._browsed_days[day]

    def _draw_day(self, day: int) -> pa.Table:
        rng = np.random.default_rng([self.seed, 1, day])
        users, ts = self.draw_visits(day, rng)
        pull = self._pull(day)
        topic_pull = np.bincount(self.topic, pull, self.taste.shape[1])
        cumulative = np.cumsum((0.4 + self.taste[users]) * topic_pull, axis=1)
        topics = (cumulative <= rng.random((len(users), 1)) * cumulative[:, -1:]).sum(axis=1)
        by_topic = np.argsort(self.topic, kind="stable")
        point = np.cumsum(topic_pull)[topics] - rng.random(len(users)) * topic_pull[topics]
        videos = by_topic[np.minimum(np.searchsorted(np.cumsum(pull[by_topic]), point), len(pull) - 1)]
        if self.episode_count or self.rewatch_share:
            draws = rng.random((len(users), 3))
            for row in np.argsort(ts, kind="stable"):
                videos[row] = self._choose_from_history(users[row], videos[row], ts[row], draws[row])
        rows = np.flatnonzero(self.min_age[videos] <= self.age[users])
        return self.watch(users[rows], videos[rows], ts[rows], rng).sort_by("ts")

    def _choose_from_history(self, user: int, video: int, ts: int, draws: Array) -> int:
        """What a user opens in place of `video`: a replay, or the next episode of a series."""
        if draws[0] < self.rewatch_share and user in self._replayed_videos:
            return self._replayed_videos[user]
        series = video // _SERIES_EPISODES if video < self.episode_count and draws[1] > _OUT_OF_ORDER_SHARE else -1
        if draws[2] < _CONTINUE_SHARE:
            series = self._current_series.get(user, series)
        if series >= 0 and (progress := self._progress.get((user, series), 0)) < _SERIES_EPISODES:
            episode = series * _SERIES_EPISODES + progress
            if self.published_at[episode] <= ts:
                self._progress[user, series], self._current_series[user] = progress + 1, series
                return episode
        if self.is_rewatchable[video]:
            self._replayed_videos.setdefault(user, video)
        return video

    def react(self, day: int, recommend: Callable[[list[str]], Sequence[Sequence[str]]]) -> pa.Table:
        """The watches that a feed adds to a day. `recommend` takes the visitors' ids, and gives a list for each.

        At each look a visitor opens one video or leaves, led by taste, the videos' pull and their place in the list.
        """
        rng = np.random.default_rng([self.seed, 2, day])
        users, ts = self.draw_visits(day, rng)
        visitors, row = np.unique(users, return_inverse=True)
        lists = np.full((len(visitors), _SLOTS_SEEN), -1)
        for slots, listed in zip(lists, recommend(self.user_ids(visitors).to_pylist()), strict=True):
            slots[: len(listed)] = [int(video.removeprefix("v")) for video in listed[:_SLOTS_SEEN]]
        shown, pull = lists[row], self._pull(day)
        weight = (0.4 + self.taste[users[:, None], self.topic[shown]]) * np.sqrt(pull / pull.mean())[shown]
        cumulative = np.cumsum(weight * (shown >= 0) / np.log2(np.arange(_SLOTS_SEEN) + 2), axis=1)
        slot = (cumulative <= rng.random((len(users), 1)) * (cumulative[:, -1:] + _PULL_OF_LEAVING)).sum(axis=1)
        opened = np.flatnonzero(slot < _SLOTS_SEEN)
        return self.watch(users[opened], shown[opened, slot[opened]], ts[opened], rng).sort_by("ts")

    def build_videos_table(self) -> pa.Table:
        videos = np.arange(len(self.topic))
        genres = [GENRES[topic // _TOPICS_PER_GENRE] for topic in self.topic]
        titles = [f"The {_ADJECTIVES[v % 10]} {_NOUNS[v // 10 % 10]} {v // 100 + 1} ({genres[v]})" for v in videos]
        return pa.table(
            {
                "video_id": self.video_ids(videos),
                "published_at": _to_timestamps(self.published_at),
                "duration_seconds": self.duration,
                "uploader_id": [f"channel{uploader}" for uploader in self.uploader],
                "tags": [f"{genre}|style{style}" for genre, style in zip(genres, self.style, strict=True)],
                "title": titles,
                **self._get_streaming_columns(),
            }
        )

    def _get_streaming_columns(self) -> dict[str, pa.Array]:
        videos, columns = np.arange(len(self.topic)), {}
        if self.episode_count:
            series, position = np.divmod(videos, _SERIES_EPISODES)
            is_standalone, (season, episode) = videos >= self.episode_count, np.divmod(position, _SEASON_EPISODES)
            columns["series_id"] = pc.if_else(is_standalone, None, _format_ids("s", series))
            columns["season_number"] = pa.array(season + 1, mask=is_standalone)
            columns["episode_number"] = pa.array(episode + 1, mask=is_standalone)
        if self.children_share:
            columns["min_age"] = pa.array(self.min_age, mask=self.is_unrated)
        if self.rewatch_share:
            columns["rewatchable"] = pa.array(self.is_rewatchable)
        return columns

    def build_users_table(self) -> pa.Table:
        return pa.table(
            {
                "user_id": self.user_ids(np.arange(len(self.age))),
                "age": pa.array(self.age, mask=self.is_age_missing),
                "country": pa.array(_COUNTRIES).take(self.country),
                "device": pa.array(_DEVICES).take(self.device),
            }
        )

    def _pull(self, day: int) -> Array:
        """How strongly each video draws viewers on a day: nothing before its upload, most when new or trending."""
        age_days = (self.start + day * DAY - self.published_at) / DAY
        trend = 1 + self.trend_height * np.exp(-0.5 * ((day - self.trend_day) / 2.5) ** 2)
        return self.appeal * (age_days >= 0) * (1 + 12 * 0.5 ** (np.abs(age_days) / 3)) * trend

    def _draw_videos(self, rng: np.random.Generator, count: int) -> None:
        topics, uploaders = len(GENRES) * _TOPICS_PER_GENRE, max(count // 12, 1)
        self.uploader = rng.integers(uploaders, size=count)
        usual_topic = rng.integers(topics, size=uploaders)[self.uploader]
        self.topic = np.where(rng.random(count) < 0.7, usual_topic, rng.integers(topics, size=count))
        self.style = rng.integers(8, size=count)
        self.quality = 0.6 * rng.normal(size=uploaders)[self.uploader] + 0.8 * rng.normal(size=count)
        self.appeal = np.exp(0.5 * self.quality + 1.4 * rng.normal(size=count))
        self.duration = rng.lognormal(5, 1, count).round() + 8
        born = np.where(np.arange(count) % 5 == 4, rng.uniform(0, self.days, count), -rng.uniform(0, 365, count))
        self.published_at = self.start + (born * DAY).astype(np.int64)
        self.trend_day = rng.uniform(0, self.days, count)
        self.trend_height = np.where(rng.random(count) < 0.03, rng.uniform(5, 30, count), 0)

    def _draw_streaming_catalogue(self, rng: np.random.Generator, series_share: float) -> None:
        """The first `episode_count` videos are series, in order. A second season can be rated higher than the first."""
        video_count, user_count = len(self.topic), len(self.age)
        self.episode_count = int(series_share * video_count) // _SERIES_EPISODES * _SERIES_EPISODES
        episodes = np.arange(self.episode_count)
        for column in (self.topic, self.uploader, self.style, self.quality):
            column[episodes] = column[episodes - episodes % _SERIES_EPISODES]
        self.published_at[episodes] = np.sort(self.published_at[episodes].reshape(-1, _SERIES_EPISODES)).ravel()
        self.is_rewatchable = np.isin(np.array(GENRES)[self.topic // _TOPICS_PER_GENRE], _REWATCHED_GENRES)
        self.is_rewatchable[episodes] = False
        self.min_age, self.is_age_missing = np.zeros(video_count, np.int64), np.zeros(user_count, bool)
        if self.children_share:
            self.min_age = rng.choice(_MIN_AGES, video_count, p=[0.4, 0.2, 0.2, 0.2])
            season_ages = self.min_age[episodes[::_SEASON_EPISODES]].reshape(-1, _SEASONS)
            self.min_age[episodes] = np.sort(season_ages).repeat(_SEASON_EPISODES)
            self.age = np.where(rng.random(user_count) < self.children_share, rng.integers(4, 13, user_count), self.age)
            self.is_unrated, self.is_age_missing = (
                rng.random(size) < _MISSING_SHARE for size in (video_count, user_count)
            )

    def _draw_users(self, rng: np.random.Generator, count: int) -> None:
        self.age = (14 + rng.gamma(3, 7, count)).clip(max=85).astype(np.int64)
        self.country = rng.integers(len(_COUNTRIES), size=count)
        self.device = rng.choice(len(_DEVICES), count, p=[0.55, 0.1, 0.2, 0.15])
        self.log_length = np.array([4.5, 5.0, 6.0, 5.2])[self.device] + 0.5 * rng.normal(size=count)
        leaning = np.outer((self.age - 35) / 12, rng.normal(size=len(GENRES)))
        leaning += rng.normal(size=(len(_COUNTRIES), len(GENRES)))[self.country]
        favourites = np.argsort(-(leaning + rng.gumbel(size=leaning.shape)), axis=1)[:, :3]
        taste = np.zeros((count, len(GENRES), _TOPICS_PER_GENRE), np.float32)
        for genre, weight in zip(favourites.T, (4, 2, 1), strict=True):
            taste[np.arange(count), genre] = weight
            taste[np.arange(count), genre, rng.integers(_TOPICS_PER_GENRE, size=count)] = 6 * weight
        self.taste = taste.reshape(count, -1)
        # Cold users sign up at the very end, or later: they have attributes, and little or no history.
        cold = rng.random(count) < _COLD_SHARE
        self.joined = np.where(
            cold, self.days + rng.integers(-6, 60, count), rng.integers(-4 * self.days, self.days, count)
        )
        self.activity = _EVENTS_PER_USER_DAY * rng.lognormal(-0.5, 1, count).clip(max=25)


def simulate(
    directory: Path | str,
    seed: int = 0,
    users: int = 20_000,
    videos: int = 6_600,
    days: int = 35,
    first_day: date = FIRST_DAY,
    **shares: float,
) -> date:
    """Write a simulated source, of about one event per user every five days, and return its last day.

    `shares` are those of `Simulator`.
    """
    platform, directory = Simulator(seed, users, videos, days, first_day, **shares), Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    events = pa.concat_tables(platform.browse(day) for day in range(days))
    for name, table in {
        "videos": platform.build_videos_table(),
        "users": platform.build_users_table(),
        "events": events,
    }.items():
        pq.write_table(table, directory / f"{name}.parquet")
    return platform.last_day


def _format_ids(prefix: str, positions: Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(positions).cast(pa.string()), "")


def _to_timestamps(seconds: Array) -> pa.Array:
    return pa.array(seconds, pa.timestamp("s", "UTC"))

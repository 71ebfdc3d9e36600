"""An oracle for filters and series, written with plain Python on the source tables, and sharing no product code."""

from collections import defaultdict

import pandas as pd

SHARES = {"series_share": 0.4, "children_share": 0.25, "rewatch_share": 0.1}
AGE_FILTER = '{video_column="min_age", operator="<=", user_column="age"}'
STYLE_FILTER = '{video_column="tags", operator="not_contains", value="style3"}'
RULES = (
    f"rules.filters=[{AGE_FILTER}, {STYLE_FILTER}]",
    'rows.comedy={size=8, filters=[{video_column="tags", operator="contains", value="comedy"}]}',
    'rows.new={size=5, filters=[{video_column="published_at", operator=">=", days_ago=7}]}',
    "rows.because={size=6, because_you_watched=1}",
)


class Catalogue:
    """What may be listed under RULES at the end of `day`, or after a refresh that has read all later events."""

    def __init__(self, events, videos, users, day, is_refreshed=False):
        self.cutoff = pd.Timestamp(day, tz="UTC") + pd.Timedelta(days=1)
        self.videos = {video.video_id: video for video in videos.itertuples()}
        self.ages = users.dropna(subset="age").set_index("user_id").age.to_dict()
        self.lowest_age, self.episodes = users.age.min(), defaultdict(list)
        for video in videos.dropna(subset="series_id").sort_values(["season_number", "episode_number"]).itertuples():
            self.episodes[video.series_id].append(video.video_id)
        self.watched, self.seen = defaultdict(list), defaultdict(set)
        for event in events[(events.ts < self.cutoff) | is_refreshed].sort_values("ts").itertuples():
            self.seen[event.user_id].add(event.video_id)
            if event.watch_seconds >= min(30, 0.9 * self.videos[event.video_id].duration_seconds):
                self.watched[event.user_id].append(event.video_id)

    @classmethod
    def read(cls, directory, day, is_refreshed=False):
        return cls(
            *(pd.read_parquet(directory / f"{name}.parquet") for name in ("events", "videos", "users")),
            day,
            is_refreshed,
        )

    def get_tags(self, video_id):
        return self.videos[video_id].tags.split("|")

    def get_series(self, video_id):
        return self.episodes.get(self.videos[video_id].series_id, [])

    def passes_filters(self, user_id, video_id):
        video, age = self.videos[video_id], self.ages.get(user_id, self.lowest_age)
        return video.min_age <= age and "style3" not in self.get_tags(video_id) and video.published_at < self.cutoff

    def is_in_row(self, row, video_id):
        if row == "comedy":
            return "comedy" in self.get_tags(video_id)
        return row != "new" or self.videos[video_id].published_at >= self.cutoff - pd.Timedelta(days=7)

    def find_next_episode(self, user_id, episodes, session=()):
        watched = {*self.watched[user_id], *session}
        position = max((index + 1 for index, episode in enumerate(episodes) if episode in watched), default=0)
        return episodes[position] if position < len(episodes) else None

    def assert_valid(self, user_id, video_ids, row=None, session=()):
        assert len(set(video_ids)) == len(video_ids)
        for video_id in video_ids:
            assert self.passes_filters(user_id, video_id) and self.is_in_row(row, video_id), (user_id, video_id)
            assert self.videos[video_id].rewatchable or video_id not in self.seen[user_id], (user_id, video_id)
            if episodes := self.get_series(video_id):
                assert video_id == self.find_next_episode(user_id, episodes, session), (user_id, video_id)

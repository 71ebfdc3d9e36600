"""A user's list and its explanation, for the CLI and the user page. Imports no numeric library."""

from datetime import date, datetime

from pydantic import BaseModel

from watchnext.reporting.feature_labels import sum_by_label

_POPULAR_PREFIX = "popular_"
_MIN_SHOWN_CONTRIBUTION = 0.005  # rounds to 0.01


class Video(BaseModel):
    video_id: str
    title: str | None = None


class Watch(Video):
    tags: list[str]
    at: datetime
    seconds: float | None
    qualified: bool
    reactions: list[str]

    @property
    def outcome(self) -> str:
        length = "" if self.seconds is None else f" {self.seconds:,.0f} s"
        watched = f"watched{length}" if self.qualified else "skipped" + (length and f" after{length}")
        return ", ".join([watched, *self.reactions])


class Reasons(BaseModel):
    tags: list[str]
    sources: list[str] = []
    because_you_watched: list[Video] = []  # the watches that add most to its retrieval scores
    lift: float | None = None  # its score minus that of the user's average candidate
    parts: dict[str, float] = {}  # they add up to `lift`; largest first

    @property
    def proposed_by(self) -> list[str]:
        """The sources, with the several kinds of popularity as one, at the end."""
        kinds = [name.removeprefix(_POPULAR_PREFIX) for name in self.sources if name.startswith(_POPULAR_PREFIX)]
        others = [name for name in self.sources if not name.startswith(_POPULAR_PREFIX)]
        return [*others, f"popular ({', '.join(kinds)})"] if kinds else others

    @property
    def main_contributions(self) -> dict[str, float]:
        """By label: the three largest positive contributions, then the most negative one."""
        totals = sum_by_label(self.parts).items()
        positive = [(label, total) for label, total in totals if total >= _MIN_SHOWN_CONTRIBUTION]
        negative = [(label, total) for label, total in totals if total <= -_MIN_SHOWN_CONTRIBUTION]
        return dict(positive[:3] + negative[-1:])


class Listed(Video):
    rank: int
    why: Reasons | None = None


class Explanation(BaseModel):
    ranker: str
    events: int  # all of the user's, of which `watches` are the latest
    watches: list[Watch]
    note: str = ""  # why there are no reasons


class NamedRow(BaseModel):
    name: str
    because_you_watched: Video | None
    videos: list[Listed]

    @property
    def heading(self) -> str:
        seed = self.because_you_watched
        return self.name + (f": because you watched {seed.title or seed.video_id}" if seed else "")


class SimilarVideos(Video):
    feed: str
    day: date
    model_version: int
    videos: list[Listed]


class UserList(BaseModel):
    feed: str
    user_id: str
    fallback: bool
    day: date
    model_version: int
    experiment: str | None
    arm: str | None
    videos: list[Listed]
    rows: list[NamedRow] = []
    explanation: Explanation | None = None

"""The questions that the server takes, with their limits, and its answers."""

from datetime import date
from typing import Annotated, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from watchnext.settings.neural import HeadWeights

MAX_QUERY_BYTES = 32_768
ID_LISTS = {"exclude", "watched", "skipped"}  # parameters that may be repeated

Id = Annotated[str, StringConstraints(max_length=256)]
Weight = Annotated[float, *HeadWeights.model_fields["like"].metadata]


class Page(BaseModel):
    # A misspelled `filter` that was ignored would return unfiltered videos.
    model_config = ConfigDict(extra="forbid")

    k: int = Field(20, ge=1, le=1000, description="Most videos to return.")
    offset: int = Field(0, ge=0, le=1000, description="Videos to pass over: the last answer's `next_offset`.")
    exclude: list[Id] = Field(default_factory=list, max_length=1000, description="Videos to leave out.")
    filter: Id | None = Field(None, description="The name of a row whose filters also apply, within retrieval.")


class RecommendationRequest(Page):
    user_id: Id = Field(description="An unknown or empty id gets the fallback list.")
    row: Id | None = Field(None, description="The name of a row of `[rows.NAME]`, in place of the main list.")
    watched: list[Id] = Field(
        default_factory=list, max_length=200, description="Videos watched since the daily run, oldest first."
    )
    skipped: list[Id] = Field(default_factory=list, max_length=200, description="Videos shown since then, and left.")
    surface: Id | None = Field(None, description="Where the user is, as in the log and in `serving.surfaces`.")
    like: Weight | None = Field(None, description="Weight of the neural ranker's like head, in place of the surface's.")
    dislike: Weight | None = Field(None, description="The same for its dislike head; below zero avoids dislikes.")
    watch_time: Weight | None = Field(None, description="The same for its watch-time head.")
    instant: bool = Field(False, description="Rank on the spot even with nothing new to go on.")


class SimilarVideosRequest(Page):
    video_id: Id = Field(description="An unknown id gets popular videos.")
    user_id: Id = Field("", description="Leaves out what this user has met, or may not be shown.")


class Video(TypedDict):
    video_id: str
    rank: Annotated[int, Field(description="From 1, counted across pages.")]


class PageOfVideos(TypedDict):
    videos: list[Video]
    next_offset: Annotated[int | None, Field(description="Null on the last page.")]
    model_version: int
    day: Annotated[date, Field(description="The last day whose events the model has read.")]


class Videos(PageOfVideos):
    fallback: Annotated[bool, Field(description="Whether this is the list for someone of whom nothing is known.")]
    unknown_videos: Annotated[list[str], Field(description="Ids in the request that the day's log does not have.")]


class Recommendations(Videos):
    user_id: str
    experiment: Annotated[str | None, Field(description="Null unless the user is in a running experiment.")]
    arm: Annotated[str | None, Field(description="The user's arm in it.")]
    instant: Annotated[bool, Field(description="Whether it was ranked for this request.")]
    weights: Annotated[dict[str, float], Field(description="The head weights that had an effect.")]
    because_you_watched: NotRequired[Annotated[str | None, Field(description="With `row`: the watch behind it.")]]


class ArmHealth(TypedDict):
    model_version: int
    day: date
    instant: Annotated[bool, Field(description="Whether its model has loaded, to rank on the spot.")]


class Health(TypedDict):
    status: Literal["ok", "degraded", "no_lists"]
    arms: dict[str, ArmHealth]
    registry_seen_seconds_ago: float
    exposures_waiting: int

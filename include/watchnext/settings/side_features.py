"""Settings of the factorization machine and of rare-user routing."""

from typing import Literal

from pydantic import Field

from watchnext.settings.section import Section

ContextFeature = Literal["attributes", "previous", "history", "user"]
CONTEXT_LETTERS: dict[str, ContextFeature] = {"A": "attributes", "P": "previous", "H": "history", "U": "user"}


class FmSettings(Section):
    context_features: tuple[ContextFeature, ...] = Field(
        ("attributes", "previous", "history"),
        description="What describes a user: any of `attributes`, `previous` (video), `history` and `user` (the id).",
    )
    video_features: tuple[Literal["id", "tags", "uploader"], ...] = Field(
        ("id", "tags", "uploader"), min_length=1, description="What describes a video: `id`, `tags`, `uploader`."
    )
    factors: int = Field(16, ge=4, le=256, multiple_of=4, description="Length of a vector, with its two bias terms.")
    sweeps: int = Field(6, ge=1, le=200, description="Passes of coordinate descent over all parameters.")
    regularization: float = Field(10, ge=1e-3, le=1e6, description="L2 penalty on the parameters.")
    unwatched_weight: float = Field(1, ge=1e-3, le=1e3, description="Weight of all videos together, against a watch.")
    history_length: int = Field(20, ge=1, le=200, description="Latest qualified watches that make up a history.")
    max_watches: int = Field(150_000, ge=100, description="Latest qualified watches that a fit learns from.")


class HybridSettings(Section):
    rare_below: int = Field(5, ge=1, description="A user with fewer events than this gets the ratio list.")
    min_viewers: int = Field(5, ge=1, description="A video that fewer users started is left out of the ratio list.")
    min_ratio: float = Field(0.1, ge=0, le=1, description="A watch of less of the video than this is left out.")
    viewers_power: float = Field(
        0.5, ge=0, le=2, description="The mean ratio is scaled by recent viewers to this power; 0 is the mean alone."
    )

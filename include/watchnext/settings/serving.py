"""Settings of the HTTP server."""

from pydantic import Field

from watchnext.settings.neural import HeadWeights
from watchnext.settings.section import Section


class ServingSettings(Section):
    poll_seconds: float = Field(
        0.5, ge=0.01, le=3600, description="Time between looks at the registry, and between writes of exposures."
    )
    surfaces: dict[str, HeadWeights] = Field(
        {}, description="By a request's `surface`, the neural ranker's `like`, `dislike` and `watch_time` weights."
    )

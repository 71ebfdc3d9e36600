"""What counts as a qualified watch. It applies to the whole feed, so that all its models share one metric."""

from pydantic import Field

from watchnext.settings.section import Section


class LabelSettings(Section):
    min_watch_seconds: float = Field(30, ge=0, description="A watch of at least this many seconds is qualified.")
    min_watch_ratio: float = Field(0.9, gt=0, le=1, description="So is a watch of at least this share of the video.")

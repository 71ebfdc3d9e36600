"""Thresholds of the checks on each day's export. docs/data.md gives the reasons for the defaults."""

from pydantic import Field

from watchnext.settings.section import Section


class DataCheckSettings(Section):
    reference_days: int = Field(14, ge=3, le=90, description="How many earlier days a day is compared with.")
    min_volume: float = Field(0.25, ge=0, le=1, description="Fewest events, as a share of the usual day's.")
    max_volume: float = Field(5.0, gt=1, description="Most events, as a multiple of the usual day's.")
    max_missing_share: float = Field(
        0.1, gt=0, le=1, description="Share of a usual day's events that may fall in hours that are now all but empty."
    )
    max_null_rise: float = Field(0.15, gt=0, le=1, description="Largest rise in a column's share of missing values.")
    max_duplicate_rise: float = Field(0.2, gt=0, le=1, description="Largest rise in the share of exact duplicates.")
    max_unit_ratio: float = Field(
        20.0, gt=1, description="Largest factor between watch time and its earlier values, or the videos' durations."
    )
    min_table_share: float = Field(
        0.5, ge=0, le=1, description="Fewest rows in videos or users, as a share of those in the last days' snapshots."
    )
    min_catalogue_match: float = Field(
        0.5, ge=0, le=1, description="Smallest share of the day's events whose video has a row in videos."
    )
    max_drift: float = Field(
        0.35, gt=0, le=1, description="Largest move in a rate, such as the share of events liked or of known users."
    )

"""The partitions of `events` at the source."""

from datetime import date

from pydantic import BaseModel

from watchnext.data.sources.formats import Evidence
from watchnext.data.sources.rejections import Rejection


class Listing(BaseModel, frozen=True):
    # By partition key. Taken before the rows are read, so that a change in between forces another read.
    fingerprints: dict[str, str] = {}
    volatile: set[str] = set()  # read at every export, since their fingerprints may miss a change
    unneeded: set[str] = set()  # known to hold no event of the requested days
    watermark: str | None = None  # the largest value of source.watermark_column, as JSON
    watermark_counts: dict[str, int] = {}  # rows with exactly that value, by partition key


class PartitionSummary(BaseModel):
    """What one file, or one day of a SQL table, contains. It is stored, so it holds no user id."""

    origin: str = ""
    headers: list[str] = []
    columns: list[str] = []  # the standard columns among them
    has_fixed_columns: bool = True
    evidence: Evidence = {}
    rows_by_day: dict[date, int] = {}  # of usable events
    rejections: list[Rejection] = []

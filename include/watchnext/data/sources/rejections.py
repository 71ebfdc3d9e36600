"""Rows that cannot be used are counted and reported. Too many stop the run."""

from collections.abc import Iterable
from datetime import date

from pydantic import BaseModel

from watchnext.data.snapshots.manifest import RejectedRows
from watchnext.errors import InputError

SAMPLE_COUNT = 3
MALFORMED_LINE = "the line is not a row of the table"
_SMALL_TABLE_ALLOWANCE = 3


class Rejection(BaseModel, frozen=True):
    day: date | None = None  # of events with a valid time
    reason: str
    row_count: int
    samples: list[str]


def summarize_rejections(table: str, rejections: Iterable[Rejection]) -> list[RejectedRows]:
    """One entry per reason, the most frequent first."""
    by_reason: dict[str, list[Rejection]] = {}
    for rejection in rejections:
        by_reason.setdefault(rejection.reason, []).append(rejection)
    summaries = [
        RejectedRows(
            table=table,
            reason=reason,
            rows=sum(part.row_count for part in parts),
            samples=[sample for part in parts for sample in part.samples][:SAMPLE_COUNT],
        )
        for reason, parts in by_reason.items()
    ]
    return sorted(summaries, key=lambda summary: -summary.rows)


def check_rejected_share(rejected: list[RejectedRows], usable_count: int, max_share: float, scope: str = "") -> None:
    rejected_count = sum(summary.rows for summary in rejected)
    total_count = rejected_count + usable_count
    allowance = min(_SMALL_TABLE_ALLOWANCE, usable_count // 10) if max_share else 0
    if rejected_count > max(max_share * total_count, allowance):
        causes = "; ".join(f"{part.rows:,} where {part.reason} ({part.samples[0]})" for part in rejected[:3])
        raise InputError(
            f"{rejected_count:,} of {total_count:,} rows of {rejected[0].table}{scope} cannot be used: {causes}. "
            "Correct the source, or raise source.max_bad_share to go on without them."
        )

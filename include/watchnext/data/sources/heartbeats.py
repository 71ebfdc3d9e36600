"""Merges heartbeat rows, which a player sends every few seconds, into one event per viewing."""

from collections.abc import Sequence

from watchnext.data.days import MICROS
from watchnext.data.sources.schema import EVENT_KEY
from watchnext.settings.source import SourceSettings


def build_merge_query(query: str, columns: Sequence[str], source: SourceSettings) -> str:
    """`query` selects distinct events with `columns`. A viewing has the time of its first heartbeat."""
    # A decimal sum does not depend on the order of the rows.
    total = "sum({name}::DECIMAL(28, 6))::DOUBLE" if source.heartbeat_values == "increments" else "max({name})"
    aggregates = {"watch_seconds": total, "watch_ratio": f"CASE WHEN {total} > 1 THEN 1 ELSE {total} END"}
    aggregates["surface"] = "first({name} ORDER BY ts, {name})"
    others = (
        f"{aggregates.get(name, 'bool_or({name})').format(name=name)} AS {name}"
        for name in columns
        if name not in EVENT_KEY
    )
    window = "OVER (PARTITION BY user_id, video_id ORDER BY ts)"
    gap_micros = round((source.heartbeat_gap_seconds or 0) * MICROS)
    return f"""SELECT {", ".join(["min(ts) AS ts", "user_id", "video_id", *others])} FROM (
        SELECT *, count(*) FILTER (starts_viewing) {window} AS viewing FROM (
            SELECT *, ts - lag(ts) {window} > {gap_micros} AS starts_viewing FROM ({query})
        )
    ) GROUP BY user_id, video_id, viewing"""

"""Reads a whole table, `videos` or `users`, to one row per id."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.snapshots.manifest import RejectedRows
from watchnext.data.sources.engine import Engine, quote_name
from watchnext.data.sources.formats import decide_formats
from watchnext.data.sources.rejections import (
    MALFORMED_LINE,
    SAMPLE_COUNT,
    Rejection,
    check_rejected_share,
    summarize_rejections,
)
from watchnext.data.sources.schema import EXTRA, Chunk, TableSpec
from watchnext.data.sources.staging import StagedTable, check_columns
from watchnext.errors import InputError
from watchnext.settings import Settings

_MAX_TAGS = 1_000
# The defaults of NOT NULL columns: 1970-01-01 in any zone, 1900-01-01 and the like. A `published_at` can be that old.
_IS_ZERO_REMOVAL_TIME = "removed_at < epoch_us(DATE '1970-01-02')"


@dataclass(frozen=True)
class KeyedTable:
    rows: pa.Table | None  # None if the table is absent or empty
    rejected: list[RejectedRows]
    partial_columns: list[str]
    staged: StagedTable


def stage_table(engine: Engine, spec: TableSpec, chunks: Iterable[Chunk], settings: Settings) -> StagedTable:
    staged = StagedTable(engine, spec, settings)
    staged.load(chunks)
    staged.convert(decide_formats((part.evidence for part in staged.partitions.values()), spec, settings.source))
    return staged


def read_keyed_table(engine: Engine, spec: TableSpec, chunks: Iterable[Chunk], settings: Settings) -> KeyedTable:
    """A row with an invalid cell keeps its other cells, since a video without a row is not in the catalogue."""
    staged = stage_table(engine, spec, chunks, settings)
    partial_columns = check_columns(spec, staged.partitions.values())
    rejections = staged.list_rejections()
    for rejection in rejections if "removed_at" in staged.columns else ():
        if rejection.reason == MALFORMED_LINE or rejection.reason.startswith("removed_at"):
            raise InputError(
                f"{rejection.samples[0]}. Cannot tell whether this video was removed: give it a whole row, "
                "with removed_at empty or a time such as 2024-03-04T10:00:00Z."
            )
    rows, usable_count = None, 0
    if "removed_at" in staged.columns:
        engine.connection.execute(f"UPDATE {staged.name} SET removed_at = NULL WHERE {_IS_ZERO_REMOVAL_TIME}")
    if staged.columns:
        rows, conflicts = _select_one_row_per_id(staged)
        valid_count = staged.fetch(f"SELECT count(*) FROM {staged.name} WHERE rejection IS NULL")[0][0].as_py()
        usable_count = max(valid_count - sum(conflict.row_count for conflict in conflicts), 0)
        rejections += conflicts
    rejected = summarize_rejections(spec.name, rejections)
    check_rejected_share(rejected, usable_count, settings.source.max_bad_share)
    engine.connection.execute(f"DROP TABLE {staged.name}")
    rows = _finalize_columns(drop_empty_columns(rows)) if rows else None
    return KeyedTable(rows, rejected, partial_columns, staged)


def drop_empty_columns(table: pa.Table) -> pa.Table:
    """JSON cannot distinguish an empty column from an absent one, so no format may. Also sorts the columns."""
    kept = [name for name in table.column_names if table[name].null_count < len(table) or name.startswith(EXTRA)]
    return table.select(sorted(kept))


def _select_one_row_per_id(staged: StagedTable) -> tuple[pa.Table, list[Rejection]]:
    """Of differing rows with one id, a removal is kept, or else the first by value, whatever the source's order."""
    (key,) = staged.spec.keys
    columns = ", ".join(
        map(quote_name, sorted(staged.columns, key=lambda name: (name != key, name != "removed_at", name)))
    )
    rows = staged.fetch(f"SELECT DISTINCT {columns} FROM {staged.name} WHERE {key} IS NOT NULL ORDER BY ALL")
    is_repeated = pc.equal(rows[key][1:], rows[key][:-1])
    repeated_ids = rows[key][1:].filter(is_repeated)
    if not len(repeated_ids):
        return rows, []
    samples = list(map(repr, repeated_ids[:SAMPLE_COUNT].to_pylist()))
    conflict = Rejection(
        reason=f"an earlier row has the same {key} and other values",
        row_count=len(repeated_ids),
        samples=samples if key == "video_id" else ["group the table by user_id to find them"],
    )
    return pa.concat_tables([rows[:1], rows[1:].filter(pc.invert(is_repeated))]), [conflict]


def _finalize_columns(table: pa.Table) -> pa.Table:
    """Applies the rules that depend on a whole column."""
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if name == "tags" and (tag_count := pc.max(pc.count_substring(column, "|")).as_py() + 1) > _MAX_TAGS:
            raise InputError(f"A video has {tag_count} tags; the limit is {_MAX_TAGS}. Export fewer.")
        if name == "embedding" and len(lengths := pc.list_value_length(column).drop_null().unique()) > 1:
            raise InputError(f"videos.embedding has vectors of length {lengths[0]} and {lengths[1]}. Use one length.")
        if name.startswith(EXTRA) and pc.all(pc.match_substring_regex(column, r"^-?\d+(\.\d+)?(e[+-]\d+)?$")).as_py():
            table = table.set_column(index, name, column.cast(pa.float64()))
    return table

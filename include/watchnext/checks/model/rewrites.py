"""`videos` and `users` have no history, so an edit to either is the one way in which data can bring in the future."""

import pyarrow as pa
import pyarrow.compute as pc


def compute_rewritten_share(before: pa.Table, after: pa.Table, key: str) -> float:
    """Of the rows in both tables, the largest share that differs in one column. A new column differs in all."""
    positions = pc.index_in(after[key], before[key])
    before, after = before.take(positions.drop_null()), after.filter(positions.is_valid())
    if not len(after) or not set(after.column_names) <= set(before.column_names):
        return 1
    same = (pc.equal(_cast_to_text(before[name]), _cast_to_text(after[name])) for name in after.column_names)
    return 1 - min(pc.mean(column).as_py() for column in same)


def _cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_large_list(column.type):
        column = pc.binary_join(column.cast(pa.large_list(pa.string())), ",")
    return column.cast(pa.string()).fill_null("")

"""Widen video codes from two bytes to four, and on PostgreSQL give each set of lists its own partition."""

import numpy as np
import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

# Every known user has a row in the main set. A user's arm may replace that set with its own.
# Neither LIMIT drops a row. They lower PostgreSQL's cost estimate, which would otherwise trigger JIT compilation.
# CROSS JOIN fixes the order of SQLite's loops, and with it the order of the videos.
VIEW = """
VIEW {schema}recommendations AS
SELECT live.feed, known.user_id, live.day, coalesce(own.version, live.version) AS model_version,
    CASE WHEN assigned.arm IS NOT NULL THEN reads.experiment END AS experiment, assigned.arm, (
        SELECT {videos} FROM {schema}lists
        WHERE lists.set_id = coalesce(own.set_id, live.set_id) AND lists.user_id = known.user_id LIMIT 1
    ) AS videos
FROM {schema}live CROSS JOIN {schema}lists known
LEFT JOIN {schema}reads ON reads.feed = live.feed AND reads.state = 'running'
LEFT JOIN {schema}assignments assigned
    ON assigned.feed = live.feed AND assigned.split = reads.split AND assigned.user_id = known.user_id
LEFT JOIN {schema}live own ON own.feed = live.feed AND own.arm = assigned.arm
WHERE live.arm = 'main' AND known.set_id = live.set_id
"""

# Each video is looked up by a scalar subquery: as a join, the planner may choose to scan the whole catalogue.
POSTGRESQL_VIDEOS = """array_remove(ARRAY(
    SELECT (
        SELECT v.video_id FROM watchnext.list_videos v
        WHERE v.set_id = lists.set_id AND v.code = substr(lists.codes, byte_offset, 4)
          AND (SELECT 1 FROM watchnext.blocks b WHERE b.feed = live.feed AND b.video_id = v.video_id) IS NULL
    )
    FROM generate_series(1, length(lists.codes), 4) byte_offset LIMIT length(lists.codes)
), NULL)"""

SQLITE_VIDEOS = """(
    WITH RECURSIVE offsets(byte_offset) AS (
        SELECT 1 UNION ALL SELECT byte_offset + 4 FROM offsets WHERE byte_offset + 4 < length(lists.codes)
    )
    SELECT json_group_array(v.video_id) FROM offsets CROSS JOIN list_videos v
    WHERE v.set_id = lists.set_id AND v.code = substr(lists.codes, byte_offset, 4)
      AND NOT EXISTS (SELECT 1 FROM blocks b WHERE b.feed = live.feed AND b.video_id = v.video_id)
)"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    op.create_table(
        "pending_sets",
        sa.Column("set_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("feed", sa.Text, nullable=False),
        sa.Column("load_key", sa.Text),
        sa.Column("used_at", sa.DateTime(timezone=True), nullable=False),
        sa.UniqueConstraint("feed", "load_key", name="pending_sets_load"),
        schema=schema,
    )
    op.create_table(
        "list_shards",
        sa.Column("set_id", sa.Integer, primary_key=True),
        sa.Column("shard", sa.Integer, primary_key=True),
        sa.Column("row_count", sa.BigInteger, nullable=False),
        schema=schema,
    )
    if schema:
        _upgrade_postgresql()
    else:
        _upgrade_sqlite()


def _upgrade_postgresql() -> None:
    """Readers use the old table during the copy."""
    op.execute("LOCK TABLE watchnext.list_sets, watchnext.lists IN SHARE MODE")
    # With user_id first, a lookup is one index probe per partition even in a plan that prunes none.
    op.execute(
        "CREATE TABLE watchnext.partitioned_lists (LIKE watchnext.lists, "
        "CONSTRAINT lists_key PRIMARY KEY (user_id, set_id)) PARTITION BY LIST (set_id)"
    )
    for set_id in op.get_bind().scalars(sa.text("SELECT id FROM watchnext.list_sets")).all():
        partition = f"watchnext.lists_{set_id}"
        op.execute(f"CREATE TABLE {partition} PARTITION OF watchnext.partitioned_lists FOR VALUES IN ({set_id})")
        op.execute(
            rf"INSERT INTO {partition} SELECT set_id, user_id, "
            r"decode(regexp_replace(encode(codes, 'hex'), '....', '\&0000', 'g'), 'hex') "
            f"FROM watchnext.lists WHERE set_id = {set_id}"
        )
        op.execute(f"ANALYZE {partition} (set_id, user_id)")
    op.execute("UPDATE watchnext.list_videos SET code = code || decode('0000', 'hex')")
    # Readers lock the view before its tables, so any other order could deadlock. Replacing it keeps its grants.
    op.execute("LOCK TABLE watchnext.recommendations IN ACCESS EXCLUSIVE MODE")
    op.execute("ALTER TABLE watchnext.lists RENAME TO unpartitioned_lists")
    op.execute("ALTER TABLE watchnext.partitioned_lists RENAME TO lists")
    op.execute("CREATE OR REPLACE" + VIEW.format(schema="watchnext.", videos=POSTGRESQL_VIDEOS))
    op.execute("DROP TABLE watchnext.unpartitioned_lists")


def _upgrade_sqlite() -> None:
    op.get_bind().connection.create_function("widen", 1, _widen_codes)
    op.execute("UPDATE lists SET codes = widen(codes)")
    op.execute("UPDATE list_videos SET code = widen(code)")
    op.execute("DROP VIEW recommendations")
    op.execute("CREATE" + VIEW.format(schema="", videos=SQLITE_VIDEOS))


def _widen_codes(codes: bytes) -> bytes:
    return np.frombuffer(codes, "<u2").astype("<u4").tobytes()

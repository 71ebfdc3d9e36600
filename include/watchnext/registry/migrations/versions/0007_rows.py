"""Add named rows and similar videos to each set, and make the day's rules a part of a set's identity."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

ROWS_VIEW = """
CREATE VIEW {schema}recommendation_rows AS
SELECT live.feed, lists.user_id, slot.name AS row_name, live.day, live.version AS model_version,
    {seed} AS because_you_watched, {videos} AS videos
FROM {schema}live CROSS JOIN {schema}list_rows slot CROSS JOIN {schema}lists
WHERE live.arm = 'main' AND slot.set_id = live.set_id AND lists.set_id = live.set_id
"""

SIMILAR_VIEW = """
CREATE VIEW {schema}similar_videos AS
SELECT live.feed, seed.video_id, live.day, live.version AS model_version, {videos} AS videos
FROM {schema}live CROSS JOIN {schema}similar_lists seed
WHERE live.arm = 'main' AND seed.set_id = live.set_id
  AND (SELECT 1 FROM {schema}blocks b WHERE b.feed = live.feed AND b.video_id = seed.video_id) IS NULL
"""

# NULL for padding, which is no video's code, and for a hidden video. Revision 0005 explains the form of these queries.
VIDEO = """(
    SELECT v.video_id FROM {schema}list_videos v
    WHERE v.set_id = live.set_id AND v.code = substr({codes}, {position}, 4)
      AND (SELECT 1 FROM {schema}blocks b WHERE b.feed = live.feed AND b.video_id = v.video_id) IS NULL
)"""

POSTGRESQL_VIDEOS = """array_remove(ARRAY(
    SELECT {video} FROM generate_series({first}, {last}, 4) byte_position LIMIT {last}
), NULL)"""

SQLITE_VIDEOS = """(
    WITH RECURSIVE positions(byte_position) AS (
        SELECT {first} UNION ALL SELECT byte_position + 4 FROM positions WHERE byte_position + 4 < {last}
    )
    SELECT json_group_array({video}) FILTER (WHERE {video} IS NOT NULL) FROM positions
)"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    _extend_list_sets(schema)
    op.add_column("lists", sa.Column("row_codes", sa.LargeBinary), schema=schema)
    op.create_table(
        "list_rows",
        sa.Column("set_id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("byte_offset", sa.Integer, nullable=False),
        sa.Column("byte_length", sa.Integer, nullable=False),
        schema=schema,
    )
    op.create_table(
        "similar_lists",
        sa.Column("set_id", sa.Integer, primary_key=True),
        sa.Column("video_id", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), primary_key=True),
        sa.Column("codes", sa.LargeBinary, nullable=False),
        schema=schema,
        sqlite_with_rowid=False,
    )
    _create_views(f"{schema}." if schema else "")


def _extend_list_sets(schema: str | None) -> None:
    # SQLite copies the table, which would reset its id sequence to the largest id that is still stored.
    last_id = (
        None if schema else op.get_bind().scalar(sa.text("SELECT seq FROM sqlite_sequence WHERE name = 'list_sets'"))
    )
    with op.batch_alter_table("list_sets", schema=schema, table_kwargs={"sqlite_autoincrement": True}) as table:
        table.add_column(sa.Column("daily_rules", sa.JSON))
        table.add_column(sa.Column("rules_hash", sa.Text, nullable=False, server_default=""))
        table.drop_constraint("list_sets_origin", type_="unique")
        table.create_unique_constraint(
            "list_sets_origin", ["feed", "arm", "model_key", "snapshot_id", "code_hash", "rules_hash"]
        )
    if last_id:
        op.execute("DELETE FROM sqlite_sequence WHERE name = 'list_sets'")
        op.execute(f"INSERT INTO sqlite_sequence VALUES ('list_sets', {last_id:d})")


def _create_views(schema: str) -> None:
    def select_videos(codes: str, first: str, last: str) -> str:
        video = VIDEO.format(schema=schema, codes=codes, position="byte_position")
        return (POSTGRESQL_VIDEOS if schema else SQLITE_VIDEOS).format(video=video, first=first, last=last)

    seed = VIDEO.format(schema=schema, codes="lists.row_codes", position="slot.byte_offset + 1")
    videos = select_videos("lists.row_codes", "slot.byte_offset + 5", "slot.byte_offset + slot.byte_length")
    op.execute(ROWS_VIEW.format(schema=schema, seed=seed, videos=videos))
    op.execute(SIMILAR_VIEW.format(schema=schema, videos=select_videos("seed.codes", "1", "length(seed.codes)")))

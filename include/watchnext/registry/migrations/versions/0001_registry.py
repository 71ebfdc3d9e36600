"""Create the registry and the view that applications read."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

# Everyone known has a row in the main set. A user's arm may put a set of its own in that one's place.
# Neither this LIMIT nor the next drops a row. They lower PostgreSQL's guess at the cost, which on a table that has no
# statistics yet, or for a few users at once, would have it spend half a second compiling each query.
# CROSS JOIN fixes the order of SQLite's loops, and with it the order of the videos.
VIEW = """
CREATE VIEW {schema}recommendations AS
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
        WHERE v.set_id = lists.set_id AND v.code = substr(lists.codes, place, 2)
          AND (SELECT 1 FROM watchnext.blocks b WHERE b.feed = live.feed AND b.video_id = v.video_id) IS NULL
    )
    FROM generate_series(1, length(lists.codes), 2) place LIMIT length(lists.codes)
), NULL)"""

SQLITE_VIDEOS = """(
    WITH RECURSIVE places(place) AS (
        SELECT 1 UNION ALL SELECT place + 2 FROM places WHERE place + 2 < length(lists.codes)
    )
    SELECT json_group_array(v.video_id) FROM places CROSS JOIN list_videos v
    WHERE v.set_id = lists.set_id AND v.code = substr(lists.codes, place, 2)
      AND NOT EXISTS (SELECT 1 FROM blocks b WHERE b.feed = live.feed AND b.video_id = v.video_id)
)"""


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    moment = sa.DateTime(timezone=True)
    external_id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

    op.create_table(
        "feeds",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("change", sa.BigInteger, nullable=False),
        sa.Column("last_version", sa.Integer, nullable=False),
        sa.Column("latest_day", sa.Date),
        sa.Column("pinned_version", sa.Integer),
        sa.Column("pinned_at", moment),
        sa.Column("enrolled_change", sa.BigInteger),
        schema=schema,
    )
    op.create_table(
        "snapshots",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("exported_at", moment, nullable=False),
        schema=schema,
    )
    op.create_table(
        "models",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("ranker", sa.Text, nullable=False),
        sa.Column("card", sa.JSON, nullable=False),
        sa.Column("created_at", moment, nullable=False),
        sa.Column("passed_day", sa.Date),
        sa.Column("passed_change", sa.BigInteger),
        sa.Column("live_change", sa.BigInteger),
        sa.Column("promoted", sa.Boolean, nullable=False),
        sa.Column("expired", sa.Boolean, nullable=False),
        sa.UniqueConstraint("feed", "key", name="models_key"),
        schema=schema,
    )
    op.create_table(
        "runs",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("job_key", sa.Text, primary_key=True),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("snapshot_id", sa.Text, nullable=False),
        sa.Column("settings_hash", sa.Text, nullable=False),
        sa.Column("code_hash", sa.Text, nullable=False),
        sa.Column("started_at", moment, nullable=False),
        sa.Column("running", sa.Boolean, nullable=False),
        sa.Column("simulated", sa.Boolean, nullable=False),
        sa.Column("forgotten_users", sa.Integer, nullable=False),
        sa.Column("data_checks", sa.JSON, nullable=False),
        sa.Column("finished_at", moment),
        sa.Column("finished_change", sa.BigInteger),
        sa.Column("verdict", sa.Text),
        sa.Column("summary", sa.Text),
        sa.Column("notes", sa.JSON),
        sa.Column("superseded", sa.Boolean),
        sa.Column("version", sa.Integer),
        sa.Column("served_version", sa.Integer),
        sa.Column("model_checks", sa.JSON),
        sa.Column("evaluation", sa.JSON),
        sa.Index("runs_by_day", "feed", "day"),
        schema=schema,
    )
    op.create_table(
        "step_costs",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("job_key", sa.Text, primary_key=True),
        sa.Column("step", sa.Text, primary_key=True),
        sa.Column("started_at", moment, nullable=False),
        sa.Column("seconds", sa.Float, nullable=False),
        sa.Column("peak_megabytes", sa.Integer, nullable=False),
        schema=schema,
    )
    list_sets = op.create_table(
        "list_sets",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("feed", sa.Text, nullable=False),
        sa.Column("arm", sa.Text, nullable=False),
        sa.Column("model_key", sa.Text, nullable=False),
        sa.Column("snapshot_id", sa.Text, nullable=False),
        sa.Column("code_hash", sa.Text, nullable=False),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("users", sa.BigInteger, nullable=False),
        sa.Column("loaded_at", moment, nullable=False),
        sa.Column("live_change", sa.BigInteger),
        sa.UniqueConstraint("feed", "arm", "model_key", "snapshot_id", "code_hash", name="list_sets_origin"),
        schema=schema,
        sqlite_autoincrement=True,
    )
    op.create_table(
        "lists",
        sa.Column("set_id", sa.Integer, primary_key=True),
        sa.Column("user_id", external_id, primary_key=True),
        sa.Column("codes", sa.LargeBinary, nullable=False),
        schema=schema,
        sqlite_with_rowid=False,
    )
    op.create_table(
        "list_videos",
        sa.Column("set_id", sa.Integer, primary_key=True),
        sa.Column("code", sa.LargeBinary, primary_key=True),
        sa.Column("video_id", external_id, nullable=False),
        schema=schema,
        sqlite_with_rowid=False,
    )
    op.create_table(
        "live",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("arm", sa.Text, primary_key=True),
        sa.Column("set_id", sa.Integer, sa.ForeignKey(list_sets.c.id, name="live_set"), nullable=False),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("since", moment, nullable=False),
        schema=schema,
    )
    op.create_table(
        "reads",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("experiment", sa.Text, nullable=False),
        sa.Column("split", sa.Text, nullable=False),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("treatments", sa.JSON, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("began_at", moment, nullable=False),
        sa.Column("first_day", sa.Date, nullable=False),
        sa.Column("last_day", sa.Date),
        sa.Column("result", sa.JSON),
        schema=schema,
    )
    op.create_table(
        "assignments",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("split", sa.Text, primary_key=True),
        sa.Column("user_id", external_id, primary_key=True),
        sa.Column("arm", sa.Text, nullable=False),
        sa.Column("first_day", sa.Date, nullable=False),
        sa.Column("exposed_at", moment),
        sa.Column("exposed_day", sa.Date),
        schema=schema,
        sqlite_with_rowid=False,
    )
    op.create_table(
        "blocks",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("video_id", external_id, primary_key=True),
        sa.Column("by_hand", sa.Boolean, nullable=False),
        sa.Column("removed", sa.Boolean, nullable=False),
        schema=schema,
    )
    op.create_table(
        "forgotten",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        schema=schema,
    )
    op.create_table(
        "accepted_checks",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("first_day", sa.Date, primary_key=True),
        sa.Column("last_day", sa.Date, nullable=False),
        sa.Column("who", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        schema=schema,
    )
    op.create_table(
        "alerts",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("channel", sa.Text, primary_key=True),
        sa.Column("at", moment, nullable=False),
        sa.Column("problem", sa.JSON, nullable=False),
        sa.Column("sent", sa.Boolean, nullable=False),
        schema=schema,
    )
    op.create_table(
        "audit",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("feed", sa.Text, nullable=False),
        sa.Column("at", moment, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("who", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        schema=schema,
    )
    prefix, videos = (f"{schema}.", POSTGRESQL_VIDEOS) if schema else ("", SQLITE_VIDEOS)
    op.execute(VIEW.format(schema=prefix, videos=videos))

"""The registry's tables. A change here needs a migration in migrations/versions/; a test compares the two."""

from datetime import UTC, datetime

import sqlalchemy as sa

from watchnext.settings.experiments import MAIN_ARM as MAIN_ARM

SCHEMA = "watchnext"  # SQLite has no schemas, so its engine translates this to none
FALLBACK_USER = ""

metadata = sa.MetaData(schema=SCHEMA)


class Moment(sa.TypeDecorator[datetime]):
    """A time in UTC, on SQLite too, which forgets the zone."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def get_current_time() -> datetime:
    return datetime.now(UTC)


# Byte order: lists arrive sorted that way, so each row lands at the end of the index.
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

feeds = sa.Table(
    "feeds",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    # Raising it takes the feed's lock. It also orders changes without trusting any machine's clock.
    sa.Column("change", sa.BigInteger, nullable=False),
    sa.Column("last_version", sa.Integer, nullable=False),
    sa.Column("latest_day", sa.Date),  # the latest day ever served; a rollback does not lower it
    sa.Column("pinned_version", sa.Integer),
    sa.Column("pinned_at", Moment),
    sa.Column("enrolled_change", sa.BigInteger),  # when users last joined an experiment
)

snapshots = sa.Table(
    "snapshots",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("exported_at", Moment, nullable=False),
)

models = sa.Table(
    "models",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("ranker", sa.Text, nullable=False),
    sa.Column("card", sa.JSON, nullable=False),
    sa.Column("created_at", Moment, nullable=False),
    sa.Column("passed_day", sa.Date),  # a reference for later days; after a promotion, the day then served
    sa.Column("passed_change", sa.BigInteger),
    sa.Column("live_change", sa.BigInteger),  # when it last went live; none after it was rolled back
    sa.Column("promoted", sa.Boolean, nullable=False, default=False),
    sa.Column("expired", sa.Boolean, nullable=False, default=False),  # cleanup has removed its files
    sa.UniqueConstraint("feed", "key", name="models_key"),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("job_key", sa.Text, primary_key=True),
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("snapshot_id", sa.Text, nullable=False),
    sa.Column("settings_hash", sa.Text, nullable=False),
    sa.Column("code_hash", sa.Text, nullable=False),
    sa.Column("started_at", Moment, nullable=False),
    sa.Column("running", sa.Boolean, nullable=False),
    sa.Column("simulated", sa.Boolean, nullable=False, default=False),
    sa.Column("forgotten_users", sa.Integer, nullable=False, default=0),  # how many its export left out
    sa.Column("data_checks", sa.JSON, nullable=False),
    sa.Column("finished_at", Moment),
    sa.Column("finished_change", sa.BigInteger),
    sa.Column("verdict", sa.Text),
    sa.Column("summary", sa.Text),
    sa.Column("notes", sa.JSON),
    sa.Column("superseded", sa.Boolean),  # a later day was live when it finished
    sa.Column("version", sa.Integer),
    sa.Column("served_version", sa.Integer),
    sa.Column("model_checks", sa.JSON),
    sa.Column("evaluation", sa.JSON(none_as_null=True)),
    sa.Index("runs_by_day", "feed", "day"),
)

# The columns from `job_key` on are copies of those in `runs`, made when the attempt reaches its verdict.
attempts = sa.Table(
    "attempts",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("origin", sa.Text, nullable=False),
    sa.Column("dag_run_id", sa.Text),
    sa.Column("simulated", sa.Boolean, nullable=False, default=False),
    sa.Column("started_at", Moment, nullable=False),
    sa.Column("updated_at", Moment, nullable=False),
    sa.Column("task_id", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("job_key", sa.Text),
    sa.Column("snapshot_id", sa.Text),
    sa.Column("settings_hash", sa.Text),
    sa.Column("code_hash", sa.Text),
    sa.Column("data_checks", sa.JSON),
    sa.Column("finished_at", Moment),
    sa.Column("finished_change", sa.BigInteger),
    sa.Column("verdict", sa.Text),
    sa.Column("summary", sa.Text),
    sa.Column("notes", sa.JSON),
    sa.Column("superseded", sa.Boolean),
    sa.Column("version", sa.Integer),
    sa.Column("served_version", sa.Integer),
    sa.Column("model_checks", sa.JSON),
    sa.Column("evaluation", sa.JSON(none_as_null=True)),
    sa.Index("attempts_by_day", "feed", "day"),
)

step_costs = sa.Table(
    "step_costs",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("job_key", sa.Text, primary_key=True),
    sa.Column("step", sa.Text, primary_key=True),
    sa.Column("started_at", Moment, nullable=False),
    sa.Column("seconds", sa.Float, nullable=False),
    sa.Column("peak_megabytes", sa.Integer, nullable=False),
)

list_sets = sa.Table(
    "list_sets",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("feed", sa.Text, nullable=False),
    sa.Column("arm", sa.Text, nullable=False),
    sa.Column("model_key", sa.Text, nullable=False),
    sa.Column("snapshot_id", sa.Text, nullable=False),
    sa.Column("code_hash", sa.Text, nullable=False),
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("users", sa.BigInteger, nullable=False),
    sa.Column("loaded_at", Moment, nullable=False),
    sa.Column("live_change", sa.BigInteger),
    sa.Column("daily_rules", sa.JSON),  # ModelSettings.daily_rules; NULL for a set from before revision 0007
    sa.Column("rules_hash", sa.Text, nullable=False, server_default=""),
    sa.Column("revision", sa.Integer, nullable=False, server_default="0"),  # raised by each refresh
    sa.Column("refreshed_at", Moment),
    sa.UniqueConstraint("feed", "arm", "model_key", "snapshot_id", "code_hash", "rules_hash", name="list_sets_origin"),
    sqlite_autoincrement=True,  # readers cache by id and revision, so an id is never given out twice
)

# Sets that have rows in `lists` but none in `list_sets`: their shards are loading, or they await deletion.
pending_sets = sa.Table(
    "pending_sets",
    metadata,
    sa.Column("set_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("feed", sa.Text, nullable=False),
    sa.Column("load_key", sa.Text),  # digest of the set's origin and shard count; NULL once it is retired
    sa.Column("used_at", Moment, nullable=False),
    sa.UniqueConstraint("feed", "load_key", name="pending_sets_load"),
)

# A row is committed together with its shard's lists.
list_shards = sa.Table(
    "list_shards",
    metadata,
    sa.Column("set_id", sa.Integer, primary_key=True),
    sa.Column("shard", sa.Integer, primary_key=True),
    sa.Column("row_count", sa.BigInteger, nullable=False),
)

# No foreign keys on these four: checking one for every row would double the time of a load.
# On PostgreSQL, `lists` is partitioned by set_id; see partitions.py.
lists = sa.Table(
    "lists",
    metadata,
    sa.Column("set_id", sa.Integer, primary_key=True),
    sa.Column("user_id", Id, primary_key=True),
    sa.Column("codes", sa.LargeBinary, nullable=False),  # a little-endian uint32 per video, best first
    sa.Column("row_codes", sa.LargeBinary),  # see rows.py; NULL if the set has no named row
    sqlite_with_rowid=False,
)

list_rows = sa.Table(
    "list_rows",
    metadata,
    sa.Column("set_id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("byte_offset", sa.Integer, nullable=False),  # in lists.row_codes
    sa.Column("byte_length", sa.Integer, nullable=False),
)

similar_lists = sa.Table(
    "similar_lists",
    metadata,
    sa.Column("set_id", sa.Integer, primary_key=True),
    sa.Column("video_id", Id, primary_key=True),
    sa.Column("codes", sa.LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)

list_videos = sa.Table(
    "list_videos",
    metadata,
    sa.Column("set_id", sa.Integer, primary_key=True),
    sa.Column("code", sa.LargeBinary, primary_key=True),
    sa.Column("video_id", Id, nullable=False),
    sqlite_with_rowid=False,
)

live = sa.Table(
    "live",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("arm", sa.Text, primary_key=True),
    sa.Column("set_id", sa.Integer, sa.ForeignKey(list_sets.c.id, name="live_set"), nullable=False),
    # Copied from the set and its model, so that the view has two joins fewer to plan.
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("since", Moment, nullable=False),
)

# A read is one stretch of an experiment during which no arm changed.
reads = sa.Table(
    "reads",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("experiment", sa.Text, nullable=False),
    sa.Column("split", sa.Text, nullable=False),
    sa.Column("settings", sa.JSON, nullable=False),  # as they were when it began
    sa.Column("treatments", sa.JSON, nullable=False),  # per arm, all that makes its lists but the data
    sa.Column("state", sa.Text, nullable=False),  # at most one of a feed's reads is running
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("began_at", Moment, nullable=False),
    sa.Column("first_day", sa.Date, nullable=False),
    sa.Column("last_day", sa.Date),
    sa.Column("result", sa.JSON(none_as_null=True)),
)

assignments = sa.Table(
    "assignments",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("split", sa.Text, primary_key=True),
    sa.Column("user_id", Id, primary_key=True),
    sa.Column("arm", sa.Text, nullable=False),
    sa.Column("first_day", sa.Date, nullable=False),
    sa.Column("exposed_at", Moment),  # when the server first gave the user a list
    sa.Column("exposed_day", sa.Date),  # the day that this list was made for
    sqlite_with_rowid=False,
)

blocks = sa.Table(
    "blocks",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("video_id", Id, primary_key=True),
    sa.Column("by_hand", sa.Boolean, nullable=False),
    sa.Column("removed", sa.Boolean, nullable=False),  # by the latest day's catalogue
)

forgotten = sa.Table(
    "forgotten",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),  # keyed hash of the user id, which is not stored
)

erasure_keys = sa.Table(
    "erasure_keys",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("key", sa.LargeBinary, nullable=False),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, primary_key=True),  # a run's job key, or a process's random id
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("renewed_at", Moment, nullable=False),
    sa.Column("expires_at", Moment, nullable=False),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("target", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),  # of the served lists that the target last received
    sa.Column("delivered_at", Moment, nullable=False),
)

accepted_checks = sa.Table(
    "accepted_checks",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("first_day", sa.Date, primary_key=True),
    sa.Column("last_day", sa.Date, nullable=False),
    sa.Column("who", sa.Text, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("violations", sa.JSON),
)

alerts = sa.Table(
    "alerts",
    metadata,
    sa.Column("feed", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),  # the same for the same trouble, which is then told once
    sa.Column("channel", sa.Text, primary_key=True),
    sa.Column("at", Moment, nullable=False),
    sa.Column("problem", sa.JSON, nullable=False),
    sa.Column("sent", sa.Boolean, nullable=False),
    sa.Column("claimed_at", Moment),  # set while a sender delivers it
)

audit = sa.Table(
    "audit",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("feed", sa.Text, nullable=False),
    sa.Column("at", Moment, nullable=False),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("subject", sa.Text, nullable=False),
    sa.Column("who", sa.Text, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
)

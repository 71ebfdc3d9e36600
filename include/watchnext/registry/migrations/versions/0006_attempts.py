"""Record each attempt at a day separately. Each stored verdict becomes one attempt."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    copied_columns: list[sa.Column] = [
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("simulated", sa.Boolean, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text) for name in ("job_key", "snapshot_id", "settings_hash", "code_hash")),
        *(sa.Column(name, sa.Text) for name in ("verdict", "summary")),
        *(sa.Column(name, sa.JSON) for name in ("data_checks", "notes", "model_checks", "evaluation")),
        *(sa.Column(name, sa.Integer) for name in ("version", "served_version")),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("finished_change", sa.BigInteger),
        sa.Column("superseded", sa.Boolean),
    ]
    names = [column.name for column in copied_columns]
    attempts = op.create_table(
        "attempts",
        *copied_columns,
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("origin", sa.Text, nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text) for name in ("dag_run_id", "task_id", "error")),
        schema=schema,
    )
    op.create_index("attempts_by_day", "attempts", ["feed", "day"], schema=schema)
    runs = sa.table("runs", *map(sa.column, names), schema=schema)
    # The job key becomes the attempt's key, so that links to run pages keep working.
    derived = runs.c.job_key.label("key"), sa.literal("unrecorded"), runs.c.finished_at.label("updated_at")
    query = sa.select(runs, *derived).where(runs.c.verdict.is_not(None))
    op.execute(attempts.insert().from_select([*names, "key", "origin", "updated_at"], query))

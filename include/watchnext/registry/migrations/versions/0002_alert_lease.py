"""Record when a sender claimed an alert, so that it is marked sent only after delivery."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    op.add_column("alerts", sa.Column("claimed_at", sa.DateTime(timezone=True)), schema=schema)

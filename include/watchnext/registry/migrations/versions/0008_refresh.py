"""Count the refreshes of each set of lists, so that servers and sinks notice them."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    op.add_column("list_sets", sa.Column("revision", sa.Integer, nullable=False, server_default="0"), schema=schema)
    op.add_column("list_sets", sa.Column("refreshed_at", sa.DateTime(timezone=True)), schema=schema)

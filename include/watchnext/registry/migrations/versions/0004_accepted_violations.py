"""Record what an accepted data check found, so that the acceptance does not cover a different or worse failure."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    schema = op.get_context().version_table_schema
    op.add_column("accepted_checks", sa.Column("violations", sa.JSON), schema=schema)

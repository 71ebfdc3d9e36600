"""Key the hashes of erased user ids, and add leases on working files and the record of downstream deliveries."""

import hmac
import secrets

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    schema, timestamp = op.get_context().version_table_schema, sa.DateTime(timezone=True)
    erasure_keys = op.create_table(
        "erasure_keys",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("key", sa.LargeBinary, nullable=False),
        schema=schema,
    )
    op.create_table(
        "leases",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("holder", sa.Text, primary_key=True),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("renewed_at", timestamp, nullable=False),
        sa.Column("expires_at", timestamp, nullable=False),
        schema=schema,
    )
    op.create_table(
        "deliveries",
        sa.Column("feed", sa.Text, primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("delivered_at", timestamp, nullable=False),
        schema=schema,
    )

    forgotten = sa.table("forgotten", sa.column("feed"), sa.column("digest"), schema=schema)
    rows = op.get_bind().execute(forgotten.select()).all()
    keys = {feed: secrets.token_bytes(32) for feed in {row.feed for row in rows}}
    op.bulk_insert(erasure_keys, [{"feed": feed, "key": key} for feed, key in keys.items()])
    op.execute(forgotten.delete())
    if rows:
        keyed_rows = [
            {"feed": feed, "digest": hmac.digest(keys[feed], digest.encode(), "sha256")[:16].hex()}
            for feed, digest in rows
        ]
        op.get_bind().execute(forgotten.insert(), keyed_rows)

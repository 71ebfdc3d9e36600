"""Example users for the user page."""

import sqlalchemy as sa

from watchnext.registry.database import Transaction
from watchnext.registry.tables import FALLBACK_USER, lists

_SCANNED_USER_COUNT = 200


def list_example_users(db: Transaction, set_id: int, count: int) -> list[str]:
    """From among the first few. Those whose list differs from the fallback come first."""
    query = sa.select(lists.c.user_id, lists.c.codes).where(lists.c.set_id == set_id).order_by(lists.c.user_id)
    codes = {row.user_id: row.codes for row in db.all(query.limit(_SCANNED_USER_COUNT))}
    fallback = codes.pop(FALLBACK_USER)
    return sorted(codes, key=lambda user_id: codes[user_id] == fallback)[:count]

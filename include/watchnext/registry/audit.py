"""Who changed what by hand, and why."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.registry.database import Transaction
from watchnext.registry.tables import audit, get_current_time


@dataclass(frozen=True)
class AuditContext:
    who: str
    reason: str

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise InputError("The reason is empty. Say why, for whoever reads the audit trail.")


def record(db: Transaction, action: str, subject: str, audit_context: AuditContext) -> None:
    db.insert(
        audit, at=get_current_time(), action=action, subject=subject, who=audit_context.who, reason=audit_context.reason
    )


def count_entries(db: Transaction, actions: list[str]) -> int:
    return db.column(db.select(audit, sa.func.count()).where(audit.c.action.in_(actions)))[0]


def list_audit_entries(db: Transaction, limit: int) -> list[dict[str, Any]]:
    """Newest first."""
    columns = audit.c.at, audit.c.action, audit.c.subject, audit.c.who, audit.c.reason
    return [row._asdict() for row in db.all(db.select(audit, *columns).order_by(audit.c.id.desc()).limit(limit))]

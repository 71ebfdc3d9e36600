"""Named rows and similar videos.

A user's `row_codes` holds one slot per row, in order of name: the code of the seed, then those of `size` videos.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.registry import live
from watchnext.registry.database import Transaction
from watchnext.registry.tables import FALLBACK_USER, SCHEMA, list_rows
from watchnext.settings.catalogue import RowSettings

CODE_BYTES = 4
PADDING_CODE = 0xFFFFFFFF


def _declare_view(name: str, *text_columns: str) -> sa.Table:
    return sa.Table(
        name,
        sa.MetaData(schema=SCHEMA),
        *(sa.Column(column, sa.Text) for column in ("feed", *text_columns)),
        sa.Column("day", sa.Date),
        sa.Column("model_version", sa.Integer),
        sa.Column("videos", sa.ARRAY(sa.Text).with_variant(sa.JSON, "sqlite")),
    )


recommendation_rows = _declare_view("recommendation_rows", "user_id", "row_name", "because_you_watched")
similar_videos = _declare_view("similar_videos", "video_id")


def insert_slots(db: Transaction, set_id: int, rows: Mapping[str, RowSettings]) -> None:
    offset = 0
    for name, row in sorted(rows.items()):
        length = CODE_BYTES * (1 + row.size)
        db.connection.execute(
            list_rows.insert().values(set_id=set_id, name=name, byte_offset=offset, byte_length=length)
        )
        offset += length


def read_slots(db: Transaction, set_id: int) -> dict[str, slice]:
    """By row name, its bytes in `row_codes`."""
    slots = db.all(sa.select(list_rows).filter_by(set_id=set_id).order_by(list_rows.c.byte_offset))
    return {slot.name: slice(slot.byte_offset, slot.byte_offset + slot.byte_length) for slot in slots}


def require_slot(slots: Mapping[str, slice], name: str) -> slice:
    if name not in slots:
        raise InputError(
            f"The live lists have no row {name!r}; their rows are: {', '.join(slots) or 'none'}. "
            "Declare it under [rows.NAME], then run the day again."
        )
    return slots[name]


def read_user_rows(db: Transaction, user_id: str) -> list[sa.Row]:
    """In order of name. An unknown user gets the fallback's rows."""
    view = recommendation_rows
    query = db.select(view).order_by(view.c.row_name)
    return db.all(query.where(view.c.user_id == user_id)) or db.all(query.where(view.c.user_id == FALLBACK_USER))


def read_similar(db: Transaction, video_id: str) -> dict[str, Any]:
    live.require_live_state(db)
    if (row := db.first(db.select(similar_videos).where(similar_videos.c.video_id == video_id))) is None:
        raise InputError(
            f"The live lists have no entry for video {video_id!r}: it is unknown, blocked, removed or filtered out, or "
            "the lists predate similar videos. Check the id, or run the day again."
        )
    return row._asdict()

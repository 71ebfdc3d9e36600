"""Filters, boosts and named rows."""

import math
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from watchnext.settings.section import Section

ORDER_OPERATORS = ("<", "<=", ">", ">=")
# Read from the encoded catalogue. A filter on any other column makes the export read it as an extra column.
ENCODED_VIDEO_COLUMNS = ("video_id", "tags", "uploader_id", "published_at", "removed_at", "duration_seconds")

ColumnName = Annotated[str, StringConstraints(min_length=1)]
RowName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,59}$")]


def parse_number(value: bool | float | str) -> float:
    """A boolean is 1 or 0, and an ISO time is seconds since the epoch, in UTC unless it has an offset. Else NaN."""
    try:
        return float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except ValueError:
        pass
    try:
        time = datetime.fromisoformat(str(value).upper())
    except ValueError:
        return math.nan
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


class Filter(Section):
    video_column: ColumnName
    operator: Literal["==", "!=", "<", "<=", ">", ">=", "contains", "not_contains"]
    value: bool | int | float | str | None = None
    days_ago: float | None = Field(None, ge=-36_500, le=36_500)
    user_column: ColumnName | None = None

    @field_validator("value", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any) -> Any:
        if isinstance(value, list | dict):
            raise ValueError('expected one value; for any of several, use contains with "a|b"')
        return value.isoformat() if isinstance(value, date) else value

    @model_validator(mode="after")
    def _validate_operand(self) -> Self:
        if [self.value, self.days_ago, self.user_column].count(None) != 2:
            raise ValueError("give exactly one of value, days_ago and user_column")
        if self.user_column == "user_id":
            raise ValueError("user_column cannot be user_id; export a copy of it under another name")
        if self.operator in ORDER_OPERATORS and self.value is not None and math.isnan(parse_number(self.value)):
            raise ValueError(f"{self.operator} needs a number, or a time such as 2024-03-04, as its value")
        return self


class Boost(Filter):
    factor: float = Field(gt=0, le=1_000_000)

    @model_validator(mode="after")
    def _reject_user_column(self) -> Self:
        if self.user_column:
            raise ValueError("a boost applies to every user; give value or days_ago, not user_column")
        return self


class RowSettings(Section):
    filters: tuple[Filter, ...] = ()
    size: int = Field(20, ge=1, le=200)
    because_you_watched: int = Field(0, ge=0, le=100)  # 1 is the latest watch, 2 the one before it; 0 is off

"""Builds the SQL that is sent to a source database, in any dialect."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from watchnext.data.days import EARLIEST_DAY, get_day_start
from watchnext.data.sources.schema import FLAGS, WATCH_COLUMNS, TableSpec

Column = sa.ColumnElement[Any]

UNDATED = -1  # the day index of rows without a valid time
DAY = timedelta(days=1)
_MAX_RANGES = 100  # databases limit the depth of an expression
_TRUE_WORDS = ("true", "t", "yes", "y", "1")


def build_relation(spec: TableSpec, headers: Sequence[str], dialect: sa.Dialect) -> sa.FromClause:
    """The columns are untyped, so that values arrive as the driver gives them."""
    columns: list[sa.ColumnClause[Any]] = [sa.column(_normalize_name(header, dialect)) for header in headers]
    if query := spec.settings.query:
        # A colon in the query is not a parameter. The newline ends a trailing comment.
        text = sa.text(re.sub(r"(?<![:\w\\]):(?=\w)", r"\\:", query.strip().rstrip(";")) + "\n")
        return text.columns(*columns).subquery(f"{spec.name}_query")
    # SQLAlchemy would quote `catalog.schema` as one identifier.
    parts = (dialect.identifier_preparer.quote(_normalize_name(part, dialect)) for part in spec.source_name.split("."))
    text = sa.text("SELECT * FROM " + ".".join(parts).replace(":", r"\:"))
    return text.columns(*columns).subquery(f"{spec.name}_table")


@dataclass(frozen=True)
class EventQueries:
    """Queries on `events` by day. The days follow the order of `ts`, and need not be exact: the export splits again."""

    columns: Mapping[str, Column]
    get_bound: Callable[[date], Column]  # the start of a day, typed as `ts` is

    def build_day_index(self, days: Sequence[date]) -> Column:
        """The index in `days` of the latest one that starts by `ts`. Bisects, as databases share no date function."""
        ts = self.columns["ts"]

        def bisect(low: int, high: int) -> Column:
            if high - low <= 1:
                return sa.literal_column(str(low))
            middle = (low + high) // 2
            return sa.case((ts < self.get_bound(days[middle]), bisect(low, middle)), else_=bisect(middle, high))

        return sa.case((self._is_undated(), sa.literal_column(str(UNDATED))), else_=bisect(0, len(days)))

    def build_filter(self, days: Sequence[date], includes_undated: bool) -> Column:
        """One condition, since without an index on `ts` each query would scan the whole table."""
        ranges: list[list[date]] = []
        for day in days:
            if ranges and ranges[-1][1] == day:
                ranges[-1][1] = day + DAY
            else:
                ranges.append([day, day + DAY])
        if merged := ranges[:-_MAX_RANGES]:
            ranges = [[merged[0][0], merged[-1][1]], *ranges[-_MAX_RANGES:]]
        ts = self.columns["ts"]
        conditions = [sa.and_(ts >= self.get_bound(start), ts < self.get_bound(end)) for start, end in ranges]
        return sa.or_(self._is_undated() if includes_undated else sa.false(), *conditions)

    def build_summary(
        self,
        days: Sequence[date],
        values: Sequence[Column],
        aggregate: Callable[[list[Column]], list[Column]],
        *where: Column,
    ) -> sa.Select[Any]:
        """Per day index, the aggregates of `values`."""
        labelled = [value.label(f"c{index}") for index, value in enumerate(values)]
        rows = sa.select(self.build_day_index(days).label("day_index"), *labelled)
        subquery = rows.where(self.build_filter(days, includes_undated=True), *where).subquery("days")
        day_index, *columns = subquery.c
        return sa.select(day_index, *aggregate(list(columns))).group_by(day_index)

    def build_checksums(self, columns: list[Column], dialect: sa.Dialect) -> list[Column]:
        if dialect.name == "postgresql" and not is_redshift(dialect):
            return [sa.func.count(), sa.func.sum(sa.func.hashtext(sa.cast(sa.func.row(*columns), sa.Text)))]
        if dialect.name in ("mysql", "mariadb"):
            row = sa.func.concat_ws("|", *(sa.func.coalesce(sa.cast(column, sa.BINARY), "") for column in columns))
            return [sa.func.count(), sa.func.sum(sa.func.crc32(row))]
        # Other databases share no hash function, so these miss an edit that keeps all of them.
        checksums: list[Column] = [sa.func.count()]
        for name, column in zip(self.columns, columns, strict=True):
            text = sa.cast(column, sa.String)
            checksums += [sa.func.count(column), sa.func.count(text.distinct()), sa.func.min(text), sa.func.max(text)]
            if name in WATCH_COLUMNS:
                checksums.append(sa.func.sum(sa.cast(column, sa.Float)))
            elif name in FLAGS:
                checksums.append(sa.func.sum(sa.case((sa.func.lower(text).in_(_TRUE_WORDS), 1), else_=0)))
        return checksums

    def _is_undated(self) -> Column:
        return sa.or_(self.columns["ts"].is_(None), self.columns["ts"] < self.get_bound(EARLIEST_DAY))


def bind_like(value: Any) -> Column:
    """A parameter whose SQL type is that of a column from which `value` was read."""
    if isinstance(value, datetime):
        return sa.literal(value, sa.TIMESTAMP(timezone=True) if value.tzinfo else sa.DateTime())
    return sa.literal(value)


def create_bound_function(sample: Any, timezone: str) -> Callable[[date], Column] | None:
    """For a column with values like `sample`. None if their order is not chronological."""
    if isinstance(sample, datetime) and sample.tzinfo:
        return lambda day: bind_like(datetime.fromtimestamp(get_day_start(day, timezone), UTC))
    if isinstance(sample, datetime):
        return lambda day: bind_like(datetime.combine(day, time()))
    if isinstance(sample, date):
        return bind_like
    if isinstance(sample, int | float | Decimal) and (ticks := get_ticks_per_second(sample)):
        return lambda day: sa.literal(get_day_start(day, timezone) * ticks, sa.BigInteger)
    if isinstance(sample, str) and re.match(r"\d{4}-\d\d-\d\d", sample):
        return lambda day: bind_like(day.isoformat())
    return None


def get_ticks_per_second(count: float | Decimal) -> int | None:
    """Of the unit in which `count` is a plausible Unix timestamp."""
    return next((ticks for ticks in (1, 10**3, 10**6, 10**9) if 10**8 * ticks <= count < 10**10 * ticks), None)


def _normalize_name(name: str, dialect: sa.Dialect) -> str:
    """Snowflake and Oracle report an unquoted name in upper case, which SQLAlchemy writes in lower case."""
    return dialect.normalize_name(name) if dialect.requires_name_normalize else name


def is_redshift(dialect: sa.Dialect) -> bool:
    """Its Airflow hook uses the PostgreSQL dialect, and it reports version 8."""
    return (dialect.server_version_info or (9,)) < (9,)

"""Where the watch log is and how to read it."""

import codecs
from typing import Literal

from pydantic import Field, field_validator, model_validator

from watchnext.settings.section import Section

TimeUnit = Literal["microseconds", "milliseconds", "seconds", "minutes"]


class TableSettings(Section):
    table: str | None = Field(None, description="Its name, if not the standard one: a file, subdirectory or SQL table.")
    query: str | None = Field(None, description="A SELECT to read in place of a SQL table.")
    columns: dict[str, str] = Field(
        {}, description='Standard column name to the name at the source; "" leaves an optional column out.'
    )

    format: Literal["parquet", "csv", "json"] | None = Field(None, description="Of its files, whatever their names.")
    header: tuple[str, ...] = Field((), description="Column names of delimited files that have no header line.")
    quote: str | None = Field(None, max_length=1, description='Quote character of delimited files; "" is none.')
    escape: str | None = Field(None, max_length=1, description="Character that escapes a quote inside a quoted cell.")
    time_format: str | None = Field(None, description="strptime format of times in text, such as %d/%m/%y %H:%M.")
    version: int | None = Field(None, ge=0, description="Delta version or Iceberg snapshot id; the latest by default.")

    @model_validator(mode="after")
    def _check_table_or_query(self) -> "TableSettings":
        if self.table and self.query:
            raise ValueError("give table or query, not both")
        return self


class SourceSettings(Section):
    location: str | None = Field(None, repr=False, description="A directory (any fsspec URL) or a SQLAlchemy URL.")
    connection_id: str | None = Field(None, description="An Airflow connection to the warehouse, in place of location.")
    events: TableSettings = TableSettings()
    videos: TableSettings = TableSettings()
    users: TableSettings = TableSettings()
    incumbent: TableSettings | None = Field(
        None, description="A table of your current recommender's lists, as a baseline. See docs/experiments.md."
    )
    watch_unit: TimeUnit = Field("seconds", description="Unit of watch_seconds at the source.")
    duration_unit: TimeUnit = Field("seconds", description="Unit of duration_seconds at the source.")
    watch_ratio_unit: Literal["fraction", "percent"] = Field(
        "fraction", description="Unit of watch_ratio at the source."
    )
    encoding: str = Field("utf-8", description="Encoding of CSV, TSV and JSON Lines files, such as cp1252 or utf-16.")
    decimal_mark: Literal[".", ","] | None = Field(None, description="Settles numbers such as 1,234 or 1.234.")
    date_order: Literal["dmy", "mdy"] | None = Field(None, description="Settles dates such as 03/04/2024.")
    history_days: int | None = Field(
        None, ge=1, le=36_500, description="Days of events to keep; all by default. Older watches can be served again."
    )
    reread_days: int = Field(3, ge=1, le=36_500, description="Latest days that a SQL export always reads again.")
    watermark_column: str | None = Field(
        None, description="Load time or partition column of SQL events. Only rows from its last value on are examined."
    )
    heartbeat_gap_seconds: float | None = Field(
        None, gt=0, le=3600, description="Merge events of one user and video that are at most this far apart."
    )
    heartbeat_values: Literal["increments", "positions"] = Field(
        "increments", description="Whether the watch times of merged events are summed, or the largest is taken."
    )
    memory_megabytes: int = Field(1024, ge=128, description="DuckDB's memory limit in an export; the rest spills.")
    spill_directory: str | None = Field(None, description="Local directory for that; by default the temporary one.")
    max_bad_share: float = Field(
        0.01, ge=0, le=1, description="Share of a table's rows, or of the day's events, that may be set aside."
    )
    marker_file: str | None = Field(
        None, description="A day is complete once this file exists, such as done/{day}; relative to a source directory."
    )
    complete_query: str | None = Field(
        None, description="A day is complete once this SELECT gives a true value. It may use :day, :start and :end."
    )

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("expected a text encoding, such as utf-8, utf-16 or cp1252") from None

    @model_validator(mode="after")
    def _check_exclusive_settings(self) -> "SourceSettings":
        for first, second in (("location", "connection_id"), ("marker_file", "complete_query")):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"give {first} or {second}, not both")
        return self

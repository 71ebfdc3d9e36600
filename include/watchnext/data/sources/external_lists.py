"""Reads lists that another system has made: a file for `compare --lists`, or the source's incumbent table.

A list table has one row per user: `user_id`, empty for the fallback list; `videos`, best first; `as_of`, the time of
the list if the source gives one; and `read_at`.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from watchnext.data.arrays import TEXT, TIME
from watchnext.data.days import MICROS
from watchnext.data.sources.base import open_source
from watchnext.data.sources.staging import StagedTable
from watchnext.data.sources.tables import stage_table
from watchnext.data.spreadsheets import unescape_formulas
from watchnext.errors import InputError
from watchnext.settings import Settings
from watchnext.settings.source import SourceSettings, TableSettings

_MIN_KEPT_RANKS = 100  # Recall@100 needs these even if list_size is smaller


class ExternalLists:
    """Validated rows, of one or several versions of each user's list."""

    def __init__(self, staged: StagedTable, name: str, list_size: int) -> None:
        self.has_escaped_formulas = False
        self._staged, self._name, self._size = staged, name, max(list_size, _MIN_KEPT_RANKS)
        if not staged.columns:
            raise InputError(f"{name} has no rows. Give it the columns user_id, video_id and rank.")
        for rejection in staged.list_rejections():
            if not rejection.reason.startswith("user_id"):  # the fallback list has no user id
                raise InputError(f"{name}: {rejection.reason} ({rejection.samples[0]}). Correct that row.")
        # `day` is the last day of events behind a list, so the list precedes any holdout that begins after that day.
        as_of = (
            "created_at"
            if "created_at" in staged.columns
            else "last_day + 1"
            if "last_day" in staged.columns
            else "NULL"
        )
        self._rows = f"(SELECT coalesce(user_id, '') user_id, video_id, rank, {as_of}::BIGINT as_of FROM {staged.name})"
        self._validate()

    def select_lists(self, cutoff: int | None = None) -> pa.Table:
        """Each user's latest list. If the table keeps earlier versions, the latest at `cutoff`, in epoch seconds."""
        versions = f"SELECT DISTINCT user_id, as_of FROM {self._rows}"
        condition = "true"
        if cutoff is not None:
            is_earlier = f"as_of <= {cutoff * MICROS}"
            query = f"SELECT count(*) > count(DISTINCT user_id) AND bool_or({is_earlier}) FROM ({versions})"
            condition = is_earlier if self._fetch_row(query)[0] else condition
        table = self._staged.connection.sql(
            f"""SELECT user_id, list(video_id ORDER BY rank)[:{self._size}] videos, as_of FROM {self._rows} ranked
            SEMI JOIN (SELECT user_id, max(as_of) as_of FROM ({versions}) WHERE {condition} GROUP BY ALL) latest
            ON ranked.user_id = latest.user_id AND ranked.as_of IS NOT DISTINCT FROM latest.as_of
            GROUP BY ALL ORDER BY user_id"""
        ).to_arrow_table()
        table = table.cast(pa.schema({"user_id": TEXT, "videos": pa.large_list(TEXT), "as_of": TIME}))
        if self.has_escaped_formulas:
            videos = table["videos"].combine_chunks()
            videos = pa.LargeListArray.from_arrays(videos.offsets, unescape_formulas(videos.values))
            table = pa.table([unescape_formulas(table["user_id"]), videos, table["as_of"]], table.schema.names)
        return table.append_column("read_at", pa.repeat(pa.scalar(datetime.now(UTC), TIME), len(table)))

    def _validate(self) -> None:
        has_null, has_repeat, is_split = self._fetch_row(
            f"""SELECT bool_or(has_null), bool_or(has_repeat), bool_or(is_split) FROM (
                SELECT count(*) > least(count(video_id), count(rank)) has_null,
                    count(*) > least(count(DISTINCT video_id), count(DISTINCT rank)) has_repeat,
                    as_of IS NOT NULL AND min(rank) > 1 is_split
                FROM {self._rows} GROUP BY user_id, as_of)"""
        )
        if has_null is None or has_null:
            raise InputError(f"{self._name} has no rows, or a row without video_id or rank. Fill in both.")
        if has_repeat:
            raise InputError(
                f"A list in {self._name} repeats a video or a rank. Remove the repeats, or add the column day or "
                "created_at if it holds several lists per user."
            )
        if is_split:
            raise InputError(
                f"A list in {self._name} lacks rank 1. Give all rows of a list the same created_at or day."
            )

    def _fetch_row(self, query: str) -> tuple[bool | None, ...]:
        return self._staged.connection.sql(query).fetchall()[0]


@contextmanager
def open_incumbent_lists(location: str, settings: Settings, name: str = "source.incumbent") -> Iterator[ExternalLists]:
    with open_source(location, settings) as source:
        staged = stage_table(source.engine, source.specs["incumbent"], source.read_table("incumbent"), settings)
        yield ExternalLists(staged, name, settings.list_size)


@contextmanager
def open_lists_file(url: str, settings: Settings) -> Iterator[ExternalLists]:
    """A file, or a directory of files, in any format that a source may have."""
    directory, _, name = (url if "://" in url else str(Path(url).expanduser().absolute())).rstrip("/").rpartition("/")
    source = SourceSettings(incumbent=TableSettings(table=name), encoding=settings.source.encoding)
    with ExitStack() as stack:
        try:
            file_settings = settings.model_copy(update={"source": source})
            lists = stack.enter_context(open_incumbent_lists(directory or "/", file_settings, name))
        except InputError as error:  # that setting does not apply to a file
            raise InputError(re.sub(r", or [^,]* source\.incumbent[\w.]*$", ".", str(error))) from None
        lists.has_escaped_formulas = name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
        yield lists

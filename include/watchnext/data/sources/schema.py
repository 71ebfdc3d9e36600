"""The input tables, and how a source's headers are matched to their columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from watchnext.errors import InputError
from watchnext.settings import Settings
from watchnext.settings.source import TableSettings

Kind = Literal[
    "id", "time", "optional_time", "duration", "ratio", "number", "flag", "category", "text", "tags", "embedding",
    "attribute", "extra",
]  # fmt: skip

FLAGS = ("liked", "disliked", "shared")
EVENT_KEY = ("ts", "user_id", "video_id")
WATCH_COLUMNS = ("watch_seconds", "watch_ratio")
EVENT_OPTIONS = (*WATCH_COLUMNS, *FLAGS, "surface")
# Prefix of extra video columns in a snapshot, so that one may share its name with a standard column.
EXTRA = "extra."
# Prefix of an `events` column that is named like watch time, and is read only to report it.
UNMAPPED = "unmapped."
# Optional metadata columns of a Chunk: the partition index per row, and why a line is not a row.
PARTITION, LINE_ERROR = "$partition", "$error"

# In order of precedence when a row has several invalid values.
_EVENT_KINDS: dict[str, Kind] = {
    "ts": "time",
    "user_id": "id",
    "video_id": "id",
    "watch_seconds": "duration",
    "watch_ratio": "ratio",
    **dict.fromkeys(FLAGS, "flag"),
    "surface": "category",
    "randomized": "flag",
}
_VIDEO_KINDS: dict[str, Kind] = {
    "video_id": "id",
    "removed_at": "optional_time",
    "published_at": "optional_time",
    "duration_seconds": "duration",
    "uploader_id": "category",
    "tags": "tags",
    "title": "text",
    "description": "text",
    "embedding": "embedding",
    "series_id": "category",
    "season_number": "number",
    "episode_number": "number",
    "rewatchable": "flag",
}
_LIST_KINDS: dict[str, Kind] = {
    "video_id": "id",
    "rank": "number",
    "created_at": "optional_time",
    "last_day": "optional_time",
    "user_id": "id",  # last, since the fallback list's empty id must not mask another rejection
}
_VERB = r"(watch|play|view|listen|stream|dwell)(ed|ing|back)?"
_AMOUNT = r"(time|duration|length|sec(ond)?s?|ms|millis(econds)?|min(ute)?s?|pct|percent(age)?|ratio|fraction|progress)"
_WATCH_COLUMN = re.compile(
    rf"{_VERB}(in)?{_AMOUNT}|{_AMOUNT}(of)?(video)?{_VERB}|^(duration|progress)$"
    r"|completion(rate|ratio|pct|percent)|(pct|percent)complete|progress(pct|percent|ratio|sec|ms)"
)


@dataclass(frozen=True)
class Chunk:
    """Rows as the source holds them, under the standard column names."""

    rows: pa.Table
    origin: str  # the file or SQL table
    headers: Sequence[str] = ()  # of every column at the source
    first_row: int = 1
    has_fixed_columns: bool = True  # False for JSON, which omits a column without values
    delimiter: str | None = None  # of a delimited file
    partition: int = 0  # unless `rows` has a PARTITION column


@dataclass(frozen=True)
class TableSpec:
    name: str
    kinds: Mapping[str, Kind]
    keys: tuple[str, ...]  # columns that every file must have
    settings: TableSettings = field(default_factory=TableSettings)
    section: str = "source"

    @property
    def setting(self) -> str:
        """The key of `settings`, for messages."""
        return f"{self.section}.{self.name}"

    @property
    def source_name(self) -> str:
        return self.settings.table or self.name

    @property
    def required_columns(self) -> list[str]:
        """The columns that at least one file must have: the keys, and those that a setting names."""
        named = (name for name in self.kinds if name.startswith(EXTRA) or self.settings.columns.get(name))
        return [*self.keys, *named]

    @property
    def must_exist(self) -> bool:
        """A table is optional until a setting refers to it."""
        return len(self.required_columns) > 1 or self.settings != TableSettings()

    def count_keys(self, headers: Sequence[str]) -> int:
        normalized = set(map(normalize_header, headers))
        return sum(normalize_header(self._get_header(name)) in normalized for name in self.keys)

    def match_headers(self, headers: Sequence[str], origin: str) -> dict[str, int]:
        """The index in `headers` of each column to read."""
        normalized, matched = list(map(normalize_header, headers)), {}
        for name in filter(self._get_header, self.kinds):
            header = normalize_header(self._get_header(name))
            if (count := normalized.count(header)) > 1:
                raise InputError(f"{origin} has {count} columns that read as {self._get_header(name)}. Keep one.")
            if count:
                matched[name] = normalized.index(header)
        if missing := [name for name in self.keys if name not in matched]:
            raise self.create_missing_column_error(missing[0], origin, headers)
        if "watch_seconds" in self.kinds and {*matched, *self.settings.columns}.isdisjoint(WATCH_COLUMNS):
            unread = (index for index in range(len(headers)) if index not in matched.values())
            matched |= {UNMAPPED + headers[i]: i for i in unread if _WATCH_COLUMN.search(normalized[i])}
        return matched

    def create_missing_column_error(self, name: str, origin: str, headers: Sequence[str]) -> InputError:
        listed = ", ".join(repr(header[:40]) for header in headers[:20]) or "none"
        return InputError(
            f"{origin} has no column {self._get_header(name) or name}; its columns are {listed}. Add it, or name the "
            f"column that holds it in the setting {self.setting}.columns.{name.removeprefix(EXTRA)}."
        )

    def _get_header(self, name: str) -> str:
        name = name.removeprefix(EXTRA)
        # Staged tables reserve the column name `day`.
        return self.settings.columns.get(name, "day" if name == "last_day" else name)


def create_table_specs(settings: Settings) -> dict[str, TableSpec]:
    source, assignments = settings.source, settings.experiment.assignments or TableSettings()
    extras: dict[str, Kind] = {EXTRA + name: "extra" for name in settings.extra_video_columns}
    attributes: dict[str, Kind] = {name: "attribute" for name in settings.user_columns if name != "user_id"}
    assignment_kinds: dict[str, Kind] = dict.fromkeys(("user_id", "arm", "experiment"), "id")
    specs = [
        TableSpec("events", _EVENT_KINDS, ("user_id", "video_id", "ts"), source.events),
        TableSpec("videos", _VIDEO_KINDS | extras, ("video_id",), source.videos),
        TableSpec("assignments", assignment_kinds, ("user_id", "arm"), assignments, "experiment"),
        TableSpec("incumbent", _LIST_KINDS, ("user_id", "video_id", "rank"), source.incumbent or TableSettings()),
    ]
    for spec in specs:
        known = {name.removeprefix(EXTRA) for name in spec.kinds}
        if unknown := sorted(set(spec.settings.columns) - known):
            raise InputError(
                f"Setting {spec.setting}.columns.{unknown[0]}: no such standard column. Write "
                f'STANDARD = "name at the source", where STANDARD is one of {", ".join(sorted(known))}.'
            )
    # `users` may map a column that the current settings do not read.
    specs.append(TableSpec("users", {"user_id": "id", **attributes}, ("user_id",), source.users))
    return {spec.name: spec for spec in specs}


def normalize_header(header: str) -> str:
    """`User ID`, `userId` and `user_id` are one column."""
    return re.sub(r"[\W_]+", "", header).casefold()

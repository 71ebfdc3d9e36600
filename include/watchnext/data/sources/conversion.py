"""SQL that converts a source column of any type to its standard type. The parsers are in macros.sql."""

from dataclasses import dataclass

from duckdb.sqltypes import DuckDBPyType

from watchnext.data.days import EARLIEST_DAY
from watchnext.data.sources.engine import quote_text
from watchnext.data.sources.formats import TableFormats
from watchnext.data.sources.schema import EXTRA, Kind, TableSpec
from watchnext.errors import InputError
from watchnext.settings.source import SourceSettings

SQL_TYPES: dict[Kind, str] = {
    **dict.fromkeys(("id", "category", "text", "tags", "attribute", "extra"), "VARCHAR"),
    **dict.fromkeys(("time", "optional_time"), "BIGINT"),
    **dict.fromkeys(("duration", "ratio", "number"), "DOUBLE"),
    "flag": "BOOLEAN",
    "embedding": "FLOAT[]",
}
TEXT_TYPES = ("varchar", "blob")
_INVALID_TIME = "is not a time such as 2024-03-04T10:00:00Z, or a count since 1970"
REASONS: dict[Kind, str] = {
    "id": "is empty or NULL, over 256 bytes, rounded, or holds a control character",
    "time": _INVALID_TIME,
    "optional_time": _INVALID_TIME,
    "duration": "is not a number from 0 up, or a duration such as 00:01:05",
    "ratio": "is not a ratio in the unit of source.watch_ratio_unit",
    "number": "is not a number",
    "flag": "is not true, false, yes, no, 1 or 0",
    "embedding": "is not a list of numbers",
}
TOO_EARLY = f"is before {EARLIEST_DAY.year}"

# Dividing gives the same float as the length written in seconds; multiplying by 0.001 does not.
_TO_SECONDS = {"microseconds": "/ 1e6", "milliseconds": "/ 1e3", "seconds": "", "minutes": "* 60"}
_MAX_REPLAYS = 10  # a larger watch ratio is a percentage
_FLOATS = ("float", "double")
_TIMES = ("timestamp", "date")
_LISTS = ("list", "array")
_NESTED = (*_LISTS, "struct", "map", "union")


@dataclass(frozen=True)
class ColumnConverter:
    spec: TableSpec
    source: SourceSettings
    formats: TableFormats
    origin: str
    is_delimited: bool

    def build_steps(self, name: str, sql_type: DuckDBPyType) -> tuple[str, str, str]:
        """Three expressions in `{x}`, each applied to the result of the one before.

        The first gives NULL for a missing value. A value that only the later ones turn into NULL is invalid.
        """
        kind, type_id = self.spec.kinds[name], sql_type.id
        if kind == "embedding" and type_id in _LISTS:
            return "CASE WHEN len({x}) > 0 THEN {x} END", "try_cast({x} AS FLOAT[])", "check_embedding({x})"
        text, text_format = self._build_text(name, sql_type), self.formats.get(name) if type_id in TEXT_TYPES else None
        value, number = f"clean_value({text})", f"parse_{text_format or 'point'}_number({{x}})"
        if is_numeric := type_id.endswith(("int", "integer", *_FLOATS)):
            value, number = "CASE WHEN NOT isnan({x}::DOUBLE) THEN {x} END", "{x}::DOUBLE"
        match kind:
            case "id" if is_numeric:
                # Integers become text only where they are stored, which makes them cheaper to stage.
                return "{x}", "format_integer({x})" if type_id in _FLOATS else "{x}", "{x}"
            case "id":
                return text, "parse_id({x})", "parse_untyped_id({x})" if self.is_delimited else "{x}"
            case "time" | "optional_time" if is_numeric:
                return value, number if type_id in _FLOATS else "try_cast({x} AS BIGINT)", "parse_epoch({x})"
            case "time" | "optional_time":
                return self._build_time_steps(name, value, type_id)
            case "duration":
                unit = self.source.watch_unit if name == "watch_seconds" else self.source.duration_unit
                seconds = f"{number} {_TO_SECONDS[unit]}"
                seconds = seconds if is_numeric else f"coalesce({seconds}, parse_duration({{x}}))"
                # Adding zero turns -0.0 into 0.0, which would hash differently.
                return value, seconds, "CASE WHEN {x} >= 0 AND {x} < 1e15 THEN {x} + 0 END"
            case "ratio":
                scale = 100 if self.source.watch_ratio_unit == "percent" else 1
                value = f"rtrim({value}, '% ')" if scale == 100 and not is_numeric else value
                limited = f"CASE WHEN {{x}} BETWEEN 0 AND {_MAX_REPLAYS} THEN least({{x}}, 1) + 0 END"
                return value, f"round({number} / {scale}, 6)", limited
            case "number":
                return value, number, "CASE WHEN isfinite({x}) THEN {x} + 0 END"
            case "flag" if type_id == "boolean":
                return "{x}", "{x}", "{x}"
            case "flag":
                return f"clean_value({text})", "parse_flag({x})", "{x}"
            case "embedding":
                return f"nullif(clean_value({text}), '[]')", "split_embedding({x})", "check_embedding({x})"
            case "text":
                return f"clean_text({text})", "{x}", "{x}"
            case "extra" if type_id.startswith(_TIMES) or text_format in ("dmy", "mdy"):
                present, normalized, micros = self._build_time_steps(name, value, type_id)
                return present, normalized, f"format_number(({micros}) / 1e6)"
            case "extra" | "attribute" if text_format:
                return value, number, "format_number({x})"
        return f"clean_text({text})", "parse_category({x})", "parse_tags({x})" if kind == "tags" else "{x}"

    def _build_time_steps(self, name: str, value: str, type_id: str) -> tuple[str, str, str]:
        allows_placeholder = self.spec.kinds[name] == "optional_time"
        if type_id.startswith(_TIMES):
            is_real = "try(epoch_us({x})) BETWEEN epoch_us(DATE '0002-01-01') AND epoch_us(DATE '9999-12-30')"
            present = f"CASE WHEN {is_real} THEN {{x}} END" if allows_placeholder else "{x}"
            return present, "try(epoch_us({x}))", "{x}" if "zone" in type_id else "from_local({x})"
        present = f"CASE WHEN NOT is_placeholder_time({value}) THEN {value} END" if allows_placeholder else value
        iso = f"to_iso_time({{x}}, '{self.formats.get(name)}')"
        if time_format := self.spec.settings.time_format:
            parsed = f"try_strptime({{x}}, {quote_text(time_format)})::VARCHAR"
            iso = f"coalesce({parsed}, CASE WHEN is_iso_time({{x}}) THEN {{x}} END)"
        return present, iso, "parse_iso_time({x})"

    def _build_text(self, name: str, sql_type: DuckDBPyType) -> str:
        is_list = sql_type.id in _LISTS
        if (sql_type.child if is_list else sql_type).id in _NESTED:
            name = name.removeprefix(EXTRA)
            raise InputError(
                f"{self.origin}, column {name} holds {str(sql_type)[:60].lower()}, but must be text, a number or a "
                f'flat list. Export it so, or leave it out with {self.spec.setting}.columns.{name}="".'
            )
        if is_list:
            return "array_to_string({x}, '|')"
        if sql_type.id == "decimal":
            return r"regexp_replace({x}::VARCHAR, '(\.\d*[1-9])0+$|\.0+$', '\1')"
        if sql_type.id in _FLOATS:
            return "format_number({x})"
        return "try(decode({x}))" if sql_type.id == "blob" else "{x}::VARCHAR"

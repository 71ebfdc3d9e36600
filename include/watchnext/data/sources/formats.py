"""Decides the date order and the decimal marks once per table, from counts that add up over its partitions."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from watchnext.data.sources.schema import EXTRA, Kind, TableSpec
from watchnext.errors import InputError
from watchnext.settings.source import SourceSettings

# By text column, the number of values that meet each of its CONDITIONS.
Evidence = dict[str, Counter[str]]
# By column, the date order (dmy, mdy) of its times or the decimal mark (point, comma) of its numbers.
TableFormats = dict[str, str]

TIME_KINDS: tuple[Kind, ...] = ("time", "optional_time")
_STRAY_SHARE = 0.01  # so few values may be invalid rows, and prove no format
_DATE_CONDITIONS = {
    "dmy": "parse_dmy(x) IS NOT NULL AND parse_mdy(x) IS NULL",
    "mdy": "parse_dmy(x) IS NULL AND parse_mdy(x) IS NOT NULL",
    "either order": "parse_dmy(x) != parse_mdy(x)",
}
_NUMBER_CONDITIONS = {
    "point": "parse_point_number(x) IS NOT NULL AND parse_comma_number(x) IS NULL",
    "comma": "parse_point_number(x) IS NULL AND parse_comma_number(x) IS NOT NULL",
    "either mark": "parse_point_number(x) != parse_comma_number(x)",
    "comma hint": "contains(x, ',') OR has_semicolons",
    "formatted": "regexp_matches(x, '[,eE]')",
    "not a number": "parse_point_number(x) IS NULL AND parse_comma_number(x) IS NULL",
    "not a time": "NOT is_iso_time(x) AND NOT is_placeholder_time(x)",
}
CONDITIONS = dict.fromkeys(TIME_KINDS, _DATE_CONDITIONS)
CONDITIONS |= dict.fromkeys(("duration", "ratio", "number", "attribute", "extra"), _NUMBER_CONDITIONS)


class AmbiguousFormatError(InputError):
    """The values read so far do not prove a format."""


def decide_formats(partitions: Iterable[Evidence], spec: TableSpec, source: SourceSettings) -> TableFormats:
    """An `attribute` or `extra` column may hold anything, and has no format unless all its values fit one."""
    counts: Evidence = defaultdict(Counter)
    for evidence in partitions:
        for name, count in evidence.items():
            counts[name] += count
    dates = sum(counts.values(), Counter())
    date_order = source.date_order or _choose_format(dates, "dmy", "mdy", "either order")
    if date_order is None and not spec.settings.time_format:
        raise AmbiguousFormatError(
            f"Cannot tell whether dates such as 03/04/2024 in {spec.source_name} put the day or the month first: "
            f"{dates['dmy']:,} are day-first, {dates['mdy']:,} month-first and {dates['either order']:,} could be "
            'either. Set source.date_order to "dmy" or "mdy".'
        )
    formats = {}
    for name, kind in spec.kinds.items():
        count = counts[name]
        if kind in TIME_KINDS or (kind == "extra" and count["not a number"] and not count["not a time"]):
            formats[name] = date_order or "dmy"
        elif kind in ("duration", "ratio", "number"):
            formats[name] = _choose_decimal_mark(count, name, spec, source)
        elif kind in ("attribute", "extra") and not count["not a number"]:
            mark = _choose_decimal_mark(count, name, spec, source)
            # Attributes such as 01234 and 1.10 are codes, so a column is reformatted only if some value needs it.
            if (kind == "extra" or count["formatted"]) and not count["point" if mark == "comma" else "comma"]:
                formats[name] = mark
    return formats


def _choose_decimal_mark(count: Counter[str], name: str, spec: TableSpec, source: SourceSettings) -> str:
    if source.decimal_mark or not count["comma hint"]:
        return "comma" if source.decimal_mark == "," else "point"
    if mark := _choose_format(count, "point", "comma", "either mark"):
        return mark
    raise AmbiguousFormatError(
        f"Column {name.removeprefix(EXTRA)} of {spec.source_name} has {count['either mark']:,} values such as "
        '1,234 or 1.234, with a decimal mark or a thousands separator. Set source.decimal_mark to "." or ",".'
    )


def _choose_format(counts: Counter[str], first: str, second: str, ambiguous: str) -> str | None:
    """The format that the values prove, or None if ambiguous values exist and neither or both are proven."""
    if not counts[ambiguous]:
        return second if counts[second] > counts[first] else first
    stray_count = _STRAY_SHARE * (counts[first] + counts[second] + counts[ambiguous])
    proven = [name for name in (first, second) if counts[name] > stray_count]
    return proven[0] if len(proven) == 1 else None

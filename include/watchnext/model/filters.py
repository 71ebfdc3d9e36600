"""Evaluates filters on the catalogue. A missing or incomparable value never passes."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from propcache.api import cached_property

from watchnext.dataset.interactions import DAY, Categories, Dataset, Videos
from watchnext.errors import InputError
from watchnext.numerics.types import Array
from watchnext.settings.catalogue import ORDER_OPERATORS, Filter, parse_number
from watchnext.settings.model import RuleSettings

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NEGATIONS = ("!=", "not_contains")
_FREE_TEXT_COLUMNS = ("title", "description")
_FLAG_TEXTS = {True: ["1", "t", "true", "y", "yes"], False: ["0", "f", "false", "n", "no"]}
_LIST_PUNCTUATION = " []{}\"'"
_MAX_TABLE_CELLS = 500_000_000


class UserFilterTable(NamedTuple):
    """A user with code c in `user_column` may be shown video v if allowed[c, video_codes[v]]. Code -1 is missing."""

    user_column: str
    allowed: Array
    video_codes: Array


def compute_filter_mask(dataset: Dataset, filters: Iterable[Filter]) -> Array:
    """True for the videos that pass each of `filters` that names no user column."""
    mask = np.ones(len(dataset.videos), bool)
    for rule in filters:
        if rule.user_column:
            continue
        column = _VideoColumn.read(dataset.videos, rule.video_column)
        value = dataset.cutoff - (rule.days_ago or 0) * DAY if rule.value is None else rule.value
        if (matches := column.match(rule.operator, value)) is None:
            raise InputError(
                f"The filter `{rule.video_column} {rule.operator} {value}` compares a column of numbers or times "
                "with text. Give a number, or a time such as 2024-03-04."
            )
        mask &= matches[column.codes]
    return mask


def build_user_filter_table(dataset: Dataset, rule: Filter) -> UserFilterTable:
    """A user without a comparable value gets the videos that pass for every value in `users`."""
    name, column = str(rule.user_column), _VideoColumn.read(dataset.videos, rule.video_column)
    attribute = dataset.users.attributes.get(name)
    if attribute is None:
        raise InputError(
            f"A filter reads the user column {name}, but `users` has no value in it. Export it, or correct user_column."
        )
    check_table_size(len(attribute.names), len(column.values))
    rows = [column.match(rule.operator, value) for value in attribute.names]
    is_comparable = np.array([row is not None for row in rows])
    if not is_comparable.any():
        raise InputError(
            f"The filter `{rule.video_column} {rule.operator} {name}` needs numbers or times in the user column "
            f"{name}, which holds only text. Export levels as numbers."
        )
    # `names` also holds the values of earlier snapshots.
    is_current = is_comparable & (np.bincount(attribute.codes + 1, minlength=len(rows) + 1)[1:] > 0)
    is_used = is_current if is_current.any() else is_comparable
    strictest = np.logical_and.reduce([row for code, row in enumerate(rows) if row is not None and is_used[code]])
    return UserFilterTable(name, np.array([strictest if row is None else row for row in [*rows, None]]), column.codes)


def build_country_table(dataset: Dataset, rules: RuleSettings) -> UserFilterTable:
    """Unlike a filter, an empty cell allows every country, and a user without a country gets only such videos."""
    if rules.country_attribute not in dataset.users.attributes:
        raise InputError(
            f"rules.countries_column is set, but `users` has no column {rules.country_attribute}. "
            "Export it, or name the right column in rules.country_attribute."
        )
    column = dataset.videos.columns[str(rules.countries_column)]
    if not isinstance(column, Categories):
        numbers, codes = np.unique(column, return_inverse=True)
        column = Categories(codes, ["" if np.isnan(number) else f"{number:g}" for number in numbers])
    lists = [{name.strip().casefold() for name in text.split("|")} - {""} for text in [*column.names, ""]]
    countries = [name.strip().casefold() for name in dataset.users.attributes[rules.country_attribute].names]
    allowed = np.array([[not listed or country in listed for listed in lists] for country in [*countries, ""]])
    return UserFilterTable(rules.country_attribute, allowed, column.codes)


def check_table_size(user_value_count: int, video_value_count: int) -> None:
    if user_value_count * video_value_count > _MAX_TABLE_CELLS:
        raise InputError(
            f"The filters compare {user_value_count:,} distinct user values with {video_value_count:,} distinct video "
            f"values; the limit is {_MAX_TABLE_CELLS:,} pairs. Round or group the values of those columns."
        )


@dataclass(frozen=True)
class _VideoColumn:
    name: str
    codes: Array  # per video, an index into `values`; -1 is missing
    values: pa.Array  # distinct; float64, or text in lower case

    @classmethod
    def read(cls, videos: Videos, name: str) -> Self:
        encoded = _read_values(videos, name).dictionary_encode()
        if not len(values := encoded.dictionary):
            raise InputError(
                f"A filter or boost reads the column {name}, but `videos` has no value in it. "
                "Export it, or correct video_column."
            )
        is_numeric = values.type == pa.float64()
        return cls(name, encoded.indices.fill_null(-1).to_numpy(), values if is_numeric else pc.utf8_lower(values))

    def match(self, operator_name: str, value: bool | float | str) -> Array | None:
        """A bool per distinct value, then False for missing. None if a number is needed and `value` is not one."""
        is_negated = operator_name in _NEGATIONS
        if operator_name in ORDER_OPERATORS:
            if math.isnan(number := parse_number(value)):
                return None
            return np.append(_COMPARISONS[operator_name](self._numbers, number), False)
        if isinstance(value, bool) and "contains" not in operator_name:
            flag = value != is_negated
            return np.append(self._numbers == flag if self._is_numeric else self._is_in(_FLAG_TEXTS[flag]), False)
        text = pc.utf8_lower(pa.scalar(str(value).removesuffix(".0") if isinstance(value, float) else str(value)))
        operands = [part.strip() for part in text.as_py().split("|")] if "contains" in operator_name else [text.as_py()]
        if self._is_numeric:
            if np.isnan(numbers := [parse_number(operand) for operand in operands]).any():
                return None
            matches = np.isin(self._numbers, numbers)
        else:
            matches = self._contains(operands) if "contains" in operator_name else self._is_in(operands)
        return np.append(matches != is_negated, False)

    @property
    def _is_numeric(self) -> bool:
        return self.values.type == pa.float64()

    @cached_property
    def _numbers(self) -> Array:
        if self._is_numeric:
            return self.values.to_numpy()
        numbers = np.array([parse_number(text) for text in self.values.to_pylist()])
        if np.isnan(numbers).all():
            raise InputError(
                f"A filter orders the column {self.name} of `videos`, which holds only text such as "
                f"{self.values[0].as_py()[:40]!r}. Export it as numbers or ISO times."
            )
        return numbers

    @cached_property
    def _items(self) -> tuple[Array, pa.Array]:
        """The items of all values, each with the index of its value. A cell may hold `a|b`, `a,b` or a JSON list."""
        is_tags = self.name == "tags"
        lists = pc.split_pattern_regex(self.values, r"\|" if is_tags else "[|,]")
        items = lists.flatten() if is_tags else pc.utf8_trim(lists.flatten(), _LIST_PUNCTUATION)
        return pc.list_parent_indices(lists).to_numpy(), items

    def _is_in(self, texts: list[str]) -> Array:
        return pc.is_in(self.values, pa.array(texts, self.values.type)).to_numpy(zero_copy_only=False)

    def _contains(self, operands: list[str]) -> Array:
        if self.name in _FREE_TEXT_COLUMNS:
            masks = (pc.match_substring(self.values, operand).to_numpy(zero_copy_only=False) for operand in operands)
            return np.logical_or.reduce(list(masks))
        (owners, items), matches = self._items, np.zeros(len(self.values), bool)
        matches[owners[pc.is_in(items, pa.array(operands, items.type)).to_numpy(zero_copy_only=False)]] = True
        return matches


def _read_values(videos: Videos, name: str) -> pa.Array:
    """A number or text per video, null where missing."""
    if name == "video_id":
        return videos.ids
    if name == "tags":
        tags = pa.LargeListArray.from_arrays(
            videos.tag_starts, pa.array(videos.tag_names, pa.string()).take(videos.tags)
        )
        return pc.if_else(np.diff(videos.tag_starts) > 0, pc.binary_join(tags, "|"), None)
    encoded = {"uploader_id": videos.uploader} | {
        field: getattr(videos, field) for field in ("published_at", "removed_at", "duration_seconds")
    }
    column = encoded.get(name, videos.columns.get(name))
    if isinstance(column, Categories):
        return pa.array(column.names, pa.string()).take(pa.array(column.codes, mask=column.codes < 0))
    return pa.nulls(len(videos), pa.float64()) if column is None else pa.array(column, from_pandas=True)

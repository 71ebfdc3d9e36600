"""Which videos each user may be shown. Retrievers apply this inside their search, so that filtered lists stay full."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from watchnext.dataset.exclusion import ExclusionPolicy, Exclusions
from watchnext.dataset.series import SeriesOrder, SeriesProgress
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.filters import (
    UserFilterTable,
    build_country_table,
    build_user_filter_table,
    check_table_size,
    compute_filter_mask,
)
from watchnext.numerics.kernels import kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array
from watchnext.settings.catalogue import Filter


class Eligibility(NamedTuple):
    """User u may be shown video v if allowed[user_classes[u], video_classes[v]] and u's history does not exclude v.

    A series is represented by its first episode, which is eligible if the user's next episode is.
    """

    allowed: Array
    user_classes: Array
    video_classes: Array
    excluded_starts: Array
    excluded_videos: Array

    def compute_mask(self, video_indices: Array) -> Array:
        """For users × videos, true where the video may be shown. Padding (-1) is false."""
        return _compute_mask(self, video_indices, get_index_scratch(len(self.video_classes)))


@dataclass(frozen=True)
class UserCondition:
    attribute_index: int
    value_rows: Array  # per code of the attribute, and last for missing: a row of `allowed`
    allowed: Array  # rows × video classes


@dataclass(frozen=True)
class SeriesClasses:
    episode_classes: Array  # per video, its own class
    restricted_starts: Array  # the first episodes whose own class differs from that of their series


@dataclass(frozen=True)
class EligibilityRules:
    """Videos that every rule treats alike share a class. Class 0 holds those that nobody may be shown."""

    video_classes: Array  # a first episode has its series' class, and a later episode has 0
    conditions: dict[str, UserCondition]
    series_classes: SeriesClasses | None
    policy: ExclusionPolicy
    cutoff: int

    @classmethod
    def fit(cls, context: FitContext, row_filters: Sequence[Filter] = ()) -> Self:
        dataset, rules = context.dataset, context.settings.rules
        tables = [build_user_filter_table(dataset, rule) for rule in (*rules.filters, *row_filters) if rule.user_column]
        tables += [build_country_table(dataset, rules)] if rules.countries_column else []
        is_listable = context.is_listable & compute_filter_mask(dataset, row_filters)
        classes, conditions = _build_classes(is_listable, tables, list(dataset.users.attributes))
        series_classes = None
        if (order := dataset.videos.series_order) is not None:
            episode_classes, (classes, conditions) = classes, _merge_episode_classes(order, classes, conditions)
            is_restricted = (classes > 0) & (classes != episode_classes)
            series_classes = SeriesClasses(episode_classes, np.flatnonzero(is_restricted).astype(np.int32))
        return cls(classes, conditions, series_classes, context.exclusion_policy, dataset.cutoff)

    @property
    def episode_classes(self) -> Array:
        """Each video's own class, whatever its position in a series."""
        return self.video_classes if self.series_classes is None else self.series_classes.episode_classes

    def find_exclusions(self, users: UserBatch) -> Exclusions:
        return self.policy.find_exclusions(users, self.cutoff)

    def apply(self, users: UserBatch, exclusions: Exclusions | None = None) -> Eligibility:
        """Pass `exclusions` to share them among several rules that have one policy."""
        starts, videos, progress = exclusions or self.find_exclusions(users)
        allowed, user_classes = np.array([[False, True]]), np.zeros(len(users), np.int32)
        if self.conditions:
            masks = [
                condition.allowed[condition.value_rows[users.attributes[:, condition.attribute_index]]]
                for condition in self.conditions.values()
            ]
            allowed, user_classes = np.logical_and.reduce(masks), np.arange(len(users), dtype=np.int32)
        eligibility = Eligibility(allowed, user_classes, self.video_classes, starts, videos)
        if self.series_classes is None or progress is None:
            return eligibility
        classes, scratch = self.series_classes, get_index_scratch(users.video_count)
        starts, videos = _exclude_series(
            eligibility, progress, classes.episode_classes, classes.restricted_starts, scratch
        )
        return eligibility._replace(excluded_starts=starts, excluded_videos=videos)


def _build_classes(
    is_listable: Array, tables: Sequence[UserFilterTable], attribute_names: list[str]
) -> tuple[Array, dict[str, UserCondition]]:
    classes, videos = is_listable.astype(np.int32), np.flatnonzero(is_listable) if tables else np.arange(0)
    examples = videos[:1]  # one video of each class from 1 up
    for table in tables:
        distinct_columns = _find_distinct_rows(table.allowed.T)[1][table.video_codes[videos]]
        keys = classes[videos].astype(np.int64) * table.allowed.shape[1] + distinct_columns
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        classes[videos], examples = inverse + 1, videos[first_indices]
    conditions = {}
    for index, table in enumerate(tables):
        rows, value_rows = _find_distinct_rows(table.allowed)
        check_table_size(len(rows), len(examples))
        allowed = np.pad(table.allowed[np.ix_(rows, table.video_codes[examples])], ((0, 0), (1, 0)))
        conditions[str(index)] = UserCondition(attribute_names.index(table.user_column), value_rows, allowed)
    return classes, conditions


def _find_distinct_rows(matrix: Array) -> tuple[Array, Array]:
    """Of a bool matrix: the index of each distinct row, and each row's position among those."""
    packed = np.ascontiguousarray(np.packbits(matrix, axis=1))
    return np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)[1:]


def _merge_episode_classes(
    order: SeriesOrder, episode_classes: Array, conditions: dict[str, UserCondition]
) -> tuple[Array, dict[str, UserCondition]]:
    """Gives each first episode a class that allows every user who may be shown some episode of the series."""
    classes, episodes = (
        episode_classes * (order.ordinals < 0),
        np.flatnonzero((order.ordinals >= 0) & (episode_classes > 0)),
    )
    class_count = int(episode_classes.max(initial=0)) + 1
    keys = order.first_episodes[episodes].astype(np.int64) * class_count + episode_classes[episodes]
    series, members = np.divmod(np.unique(keys), class_count)
    first_episodes, starts, counts = np.unique(series, return_index=True, return_counts=True)
    classes[first_episodes] = members[starts]
    unions: dict[tuple[int, ...], int] = {}
    for index in np.flatnonzero(counts > 1):
        union = tuple(members[starts[index] : starts[index] + counts[index]].tolist())
        classes[first_episodes[index]] = unions.setdefault(union, class_count + len(unions))
    merged = {}
    for name, condition in conditions.items():
        columns = [condition.allowed[:, union].any(axis=1) for union in unions]
        allowed = np.ascontiguousarray(np.column_stack([condition.allowed, *columns]))
        merged[name] = UserCondition(condition.attribute_index, condition.value_rows, allowed)
    return classes, merged


@kernel
def mark_excluded(eligibility: Eligibility, user: int, marks: Array, value: int) -> None:
    """Write `value` to `marks` at each video that the user's history excludes; -1 restores the scratch array."""
    videos = eligibility.excluded_videos
    for entry in range(eligibility.excluded_starts[user], eligibility.excluded_starts[user + 1]):
        marks[videos[entry]] = value


@kernel
def _exclude_series(
    eligibility: Eligibility, progress: SeriesProgress, episode_classes: Array, restricted_starts: Array, marks: Array
) -> tuple[Array, Array]:
    """The excluded videos, plus each series of which the user has no next episode, or may not be shown it."""
    starts, size = np.zeros_like(eligibility.excluded_starts), 0
    capacity = len(eligibility.excluded_videos) + len(progress.first_episodes) + len(starts) * len(restricted_starts)
    videos = np.empty(capacity, np.int32)
    for user in range(len(starts) - 1):
        allowed = eligibility.allowed[eligibility.user_classes[user]]
        for entry in range(eligibility.excluded_starts[user], eligibility.excluded_starts[user + 1]):
            videos[size] = eligibility.excluded_videos[entry]
            size += 1
        for entry in range(progress.starts[user], progress.starts[user + 1]):
            series, episode = progress.first_episodes[entry], progress.next_episodes[entry]
            marks[series] = 0
            if episode < 0 or not allowed[episode_classes[episode]]:
                videos[size] = series
                size += 1
        for series in restricted_starts:
            if marks[series] < 0 and not allowed[episode_classes[series]]:
                videos[size] = series
                size += 1
        for entry in range(progress.starts[user], progress.starts[user + 1]):
            marks[progress.first_episodes[entry]] = -1
        starts[user + 1] = size
    return starts, videos[:size]


@kernel
def _compute_mask(eligibility: Eligibility, video_indices: Array, marks: Array) -> Array:
    mask, classes = np.zeros(video_indices.shape, np.bool_), eligibility.video_classes
    for user in range(len(mask)):
        allowed = eligibility.allowed[eligibility.user_classes[user]]
        mark_excluded(eligibility, user, marks, 0)
        for column, video in enumerate(video_indices[user]):
            mask[user, column] = video >= 0 and marks[video] < 0 and allowed[classes[video]]
        mark_excluded(eligibility, user, marks, -1)
    return mask

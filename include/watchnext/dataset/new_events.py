"""Extends users' histories with events that a dataset does not hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from watchnext.dataset.interactions import Dataset, Events
from watchnext.dataset.user_batch import UserBatch
from watchnext.numerics.types import Array

_MISSING_VALUES = {"i": -1, "f": np.nan, "b": False}  # by dtype kind


def create_events(dataset: Dataset, videos: Array, values: Mapping[str, Any]) -> Events:
    """With exactly the columns and types of the dataset's events. `values` has an array or a scalar by column."""
    order, columns = dataset.videos.series_order, {}
    values = {**values, "video": videos if order is None else order.first_episodes[videos], "episode": videos}
    for name, column in vars(dataset.histories.events).items():
        if column is not None:
            columns[name] = np.full(len(videos), values.get(name, _MISSING_VALUES[column.dtype.kind]), column.dtype)
    return Events(**columns)


def append_events(users: UserBatch, events: Events, counts: Array) -> UserBatch:
    """`events` holds `counts[u]` consecutive events for each user u."""
    order = np.argsort(np.concatenate([users.rows, np.repeat(np.arange(len(users)), counts)]), kind="stable")
    columns = {
        name: np.concatenate([column, getattr(events, name)])[order]
        for name, column in vars(users.events).items()
        if column is not None
    }
    return replace(users, starts=users.starts + np.append(0, np.cumsum(counts)), events=Events(**columns))

"""The times at which the retrievers and features are fitted: for training rows, for the holdout and for serving."""

import numpy as np

from watchnext.dataset.ground_truth import find_active_users
from watchnext.dataset.interactions import DAY, Dataset
from watchnext.settings.model import ModelSettings

TRAINING_USERS = 16_000  # over all label windows
_MAX_WINDOWS = 5
_ACTIVE_USER_FACTOR = 2  # so that only a log whose video statistics are precise trains on a single window
_CHEAP_FIT_EVENTS = 500_000  # a smaller log always gets _MAX_WINDOWS
_LONG_LOG_HORIZONS = 12


def list_training_cutoffs(dataset: Dataset, settings: ModelSettings) -> list[int]:
    """Latest first. Every label window ends by the start of the holdout, and has some history before it.

    Each cutoff costs a fit of every retriever, so a large log gets only as many as supply TRAINING_USERS.
    """
    if (key := (settings.horizon, settings.training.cutoffs)) not in dataset.training_cutoffs_cache:
        dataset.training_cutoffs_cache[key] = _compute_training_cutoffs(dataset, *key)
    return list(dataset.training_cutoffs_cache[key])


def _compute_training_cutoffs(dataset: Dataset, horizon: int, requested_count: int | None) -> list[int]:
    starts = dataset.starts
    latest = dataset.cutoff - 2 * horizon
    while dataset.is_excluded(np.arange(latest + DAY // 2, latest + horizon, DAY)).all():
        latest -= horizon  # a window of unrepaired days has no labels
    first_event = dataset.events.ts[starts[:-1][starts[1:] > starts[:-1]]].min(initial=dataset.cutoff)
    count = requested_count or _MAX_WINDOWS
    if not requested_count and dataset.count_user_events(latest).sum() > _CHEAP_FIT_EVENTS:
        active_count = max(len(find_active_users(dataset, latest, latest + horizon)), 1)
        count = min(-(-_ACTIVE_USER_FACTOR * TRAINING_USERS // active_count), _MAX_WINDOWS)
    # The windows of a short log overlap by half, so that they still have a history.
    step = horizon if latest - first_event >= _LONG_LOG_HORIZONS * horizon else horizon // 2
    cutoffs = latest - np.arange(count) * step
    return cutoffs[cutoffs > first_event].tolist()


def list_all_cutoffs(dataset: Dataset, settings: ModelSettings) -> list[int]:
    """Ascending: the training cutoffs, the start of the holdout and the end of the day."""
    return [*reversed(list_training_cutoffs(dataset, settings)), dataset.cutoff - settings.horizon, dataset.cutoff]

"""The objectives other than `watches`: the value of an event, of a watched video, and each video's expected value."""

from dataclasses import replace

import numpy as np

from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import Dataset, Events
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import InputError
from watchnext.model.context import FitContext
from watchnext.model.encoding import get_duration_buckets
from watchnext.numerics.kernels import sample
from watchnext.numerics.types import Array

_DEFAULT_WEIGHTS = {"watch_time": 2.0, "likes": 3.0}
_HALF_LIFE_HORIZONS = 4
_PRIOR_EVENTS, _PRIOR_LIKES = 10, 3
# Without these caps, one player left running would decide a video's mean.
_MAX_LOOPS, _CAP_QUANTILE, _CAP_USERS = 3, 0.99, 10_000
_USERS_PER_BATCH = 20_000


def compute_event_values(events: Events, dataset: Dataset, objective: str) -> Array:
    """Seconds watched, NaN where unknown; or 1 for a like and otherwise 0."""
    if objective == "likes":
        if events.liked is None:
            raise InputError(
                "objective=likes needs the column `liked` in `events`. Map it in [source], or set objective=watches."
            )
        return events.liked.astype(float)
    seconds = np.full(len(events), np.nan) if events.watch_seconds is None else events.watch_seconds.astype(float)
    durations = dataset.videos.duration_seconds
    if events.watch_ratio is not None and (durations > 0).any():
        seconds = np.where(np.isnan(seconds), events.watch_ratio * durations[events.watched_video], seconds)
    elif events.watch_seconds is None:
        raise InputError(
            "objective=watch_time needs the column `watch_seconds` in `events`, or `watch_ratio` together with "
            "`duration_seconds` in `videos`. Map them in [source], or set objective=watches."
        )
    return np.minimum(seconds, np.where(durations > 0, _MAX_LOOPS * durations, np.inf)[events.watched_video])


def compute_objective_scores(context: FitContext) -> Array | None:
    """Per video, the term that is added to the ranker's score. None for the objective `watches`.

    It is the weighted log of the video's mean value, relative to all videos'. The ranker still predicts which videos
    the user watches: a value alone would select long videos that few users want.
    """
    dataset, settings, objective = context.dataset, context.settings, context.settings.objective
    if objective == "watches":
        return None
    _, firsts, stops = dataset.histories
    active_users, video_count = np.flatnonzero(stops > firsts), len(dataset.videos)
    sampled = UserBatch.from_indices(dataset, sample(active_users, dataset.users.hashes, _CAP_USERS, settings.seed))
    cap = _compute_cap(compute_event_values(sampled.events, dataset, objective))
    totals, counts = np.zeros((2, video_count))
    for start in range(0, len(active_users), _USERS_PER_BATCH):
        users = UserBatch.from_indices(dataset, active_users[start : start + _USERS_PER_BATCH])
        events = users.events.take(users.history.last_events)  # one user counts once per video
        values = compute_event_values(events, dataset, objective).clip(0, cap)
        half_lives = (dataset.cutoff - events.ts) / (_HALF_LIFE_HORIZONS * settings.horizon)
        weights = np.exp2(-half_lives.clip(0, 40)) * ~np.isnan(values)
        totals += np.bincount(events.video, weights * np.nan_to_num(values), video_count)
        counts += np.bincount(events.video, weights, video_count)
    if not totals.any():
        return np.zeros(video_count, np.float32)
    mean, buckets = totals.sum() / counts.sum(), get_duration_buckets(dataset.videos) + 1
    prior_count = max(_PRIOR_EVENTS, _PRIOR_LIKES / mean) if objective == "likes" else _PRIOR_EVENTS
    bucket_means = (np.bincount(buckets, totals) + prior_count * mean) / (np.bincount(buckets, counts) + prior_count)
    means = (totals + prior_count * bucket_means[buckets]) / (counts + prior_count)
    weight = _DEFAULT_WEIGHTS[objective] if settings.objective_weight is None else settings.objective_weight
    return (weight * np.log(means / mean)).astype(np.float32)


def weigh_ground_truth(truth: GroundTruth, dataset: Dataset, start: int, objective: str) -> GroundTruth:
    """Each relevant video's gain becomes the value of its qualified watches since `start`. Zero gains are dropped."""
    if objective == "watches":
        return truth
    users, video_count = UserBatch.from_indices(dataset, truth.users), len(dataset.videos)
    events = users.events
    users = users.filter_events(events.qualified & (events.ts >= start) & ~dataset.is_excluded(events.ts))
    values = compute_event_values(users.events, dataset, objective)
    watched_pairs, pair_indices = np.unique(users.rows * video_count + users.events.video, return_inverse=True)
    totals = np.bincount(pair_indices, np.nan_to_num(values).clip(0), len(watched_pairs))
    rows = np.repeat(np.arange(len(truth)), truth.counts)
    gains = totals.clip(0, _compute_cap(values))[np.searchsorted(watched_pairs, rows * video_count + truth.videos)]
    kept = np.flatnonzero(gains > 0)
    kept_rows, starts = np.unique(rows[kept], return_index=True)
    return replace(
        truth,
        users=truth.users[kept_rows],
        starts=np.append(starts, len(kept)),
        videos=truth.videos[kept],
        gains=gains[kept].astype(np.float32),
    )


def _compute_cap(values: Array) -> float:
    positive = values[values > 0]
    return float(np.quantile(positive, _CAP_QUANTILE)) if len(positive) else np.inf

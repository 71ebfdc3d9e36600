"""Does a catalogue column know the future?

A counter such as `view_count` holds its value of the export, whatever the cutoff. It leaks into training and holdout
alike, so the holdout cannot expose it. What does is that it predicts each video's watches in the holdout beyond what
the video's earlier counts and age do.

An honest column does that too, up to a point: earlier counts are a noisy measure of a video's appeal, and a good
rating adds to them. So a column that is evidently a count of views gets a far lower limit than any other.
"""

import re

import numpy as np
from scipy.special import fdtri

from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.checks.model.user_lookahead_leakage import compute_lift_ratios
from watchnext.dataset.interactions import DAY, Categories, Dataset
from watchnext.numerics.types import Array
from watchnext.settings.checks import CheckSettings

_MAX_VIDEOS, _FEWEST_VIDEOS = 1000, 40
_WINDOWS = (1 / 3, 1, 2, 4)  # where earlier counts are split, in horizons before the holdout
_LAST_DAYS = (1, 2)  # and in days, since a premiere shows in the last day's count first
_CATEGORIES = 12
_CHANCE = 0.0005  # that a column which knows nothing is held
_COUNTER_NAME = re.compile(r"(?<![a-z])(view|watch|play|click|impression)(e?s|ers|count|(?![a-z]))", re.IGNORECASE)
_COUNTER_SCALE = 20  # a count of this log's own events, through a later day, sums to at most this many times theirs
_COUNTER_SLOPE = 0.4


@model_check(order=30)
def catalogue_foresight(context: ModelCheckContext) -> Finding:
    dataset = context.holdout.dataset
    names = [name for name in context.model_settings.features.video_columns if name in dataset.videos.columns]
    if not names:
        raise DoesNotApply("the model reads no column through features.video_columns")
    return check_video_columns(dataset, names, context.model_settings.horizon, context.limits)


@model_check(order=40)
def user_foresight(context: ModelCheckContext) -> Finding:
    dataset = context.holdout.dataset
    names = [name for name in dataset.users.attributes if name in context.model_settings.features.user_columns]
    if not names:
        raise DoesNotApply("the model reads no column through features.user_columns")
    return check_user_columns(dataset, names, context.model_settings.horizon, context.limits)


def check_user_columns(dataset: Dataset, names: list[str], horizon: int, limits: CheckSettings) -> Finding:
    results = [
        (name, lift, max(limits.max_user_foresight, lift.chance_limit))
        for name, lifts in compute_lift_ratios(dataset, names, horizon).items()
        for lift in lifts
    ]
    if not results:
        raise DoesNotApply("too few users with a value watched in both the holdout and an earlier window")
    leaking = sorted({name for name, lift, threshold in results if lift.ratio > threshold})
    name, lift, threshold = max(results, key=lambda result: result[1].ratio / result[2])
    return Finding(
        not leaking,
        lift.ratio,
        threshold,
        f"Users with the same {name} agree on the holdout's videos {lift.ratio:.2f} times as much as expected from "
        f"{lift.baseline}." + " Such a column is computed from events after the cutoff." * bool(leaking),
        f"Remove {', '.join(leaking)} from features.user_columns, or promote the model if users enter it themselves.",
        culprits=tuple(leaking),
    )


def check_video_columns(dataset: Dataset, names: list[str], horizon: int, limits: CheckSettings) -> Finding:
    """Of the named columns, about the log's last `horizon` seconds. It needs no model."""
    videos, counts, known, later = _build_video_records(dataset, dataset.cutoff - horizon, horizon)
    found, thresholds = {}, {}
    for name in names:
        column = dataset.videos.columns[name]
        found[name], chance = _compute_partial_correlation(later, known, _build_predictors(column, videos))
        counter = not isinstance(column, Categories) and _is_counter(name, column[videos], counts)
        thresholds[name] = max(limits.max_counter_foresight if counter else limits.max_foresight, chance)
    worst = max(names, key=lambda name: found[name] - thresholds[name])
    culprits = [name for name in names if found[name] > thresholds[name]]
    named = ", ".join(f"{name} {found[name]:.2f}" for name in culprits or [worst])
    return Finding(
        not culprits,
        found[worst],
        thresholds[worst],
        f"Partial correlation with the holdout's watches of {len(videos):,} videos, beyond their earlier counts and "
        f"age: {named}." + " Such a column holds events from after the cutoff." * bool(culprits),
        f"Take {', '.join(culprits)} out of features.video_columns. The popularity features count the same, in time.",
        culprits=tuple(culprits),
    )


def _is_counter(name: str, values: Array, counts: Array) -> bool:
    """By its name, or by being whole numbers of the log's own size that grow in proportion to its counts."""
    if _COUNTER_NAME.search(name):
        return True
    values = np.nan_to_num(values)
    if (values < 0).any() or (values % 1).any() or values.sum() > _COUNTER_SCALE * counts.sum():
        return False
    covariance = np.cov(np.log1p(counts), np.log1p(values))
    return covariance[0, 1] > _COUNTER_SLOPE * covariance[0, 0]


def _build_video_records(dataset: Dataset, start: int, horizon: int) -> tuple[Array, Array, Array, Array]:
    """The videos with the longest records, their total counts, what was known at `start`, and their counts after it.

    Of a video with no record, any honest attribute says something new, so those are left out.
    """
    edges = np.unique(np.round([0, *np.multiply(_WINDOWS, horizon), *np.multiply(_LAST_DAYS, DAY)]))
    width, windows = len(dataset.videos), len(edges) + 1
    counts, first_seen = np.zeros((width, windows, 2), np.int64), np.full(width, start)
    for events in dataset.iterate_chunks():
        window = np.digitize(start - events.ts, edges, right=True)
        np.add.at(counts.ravel(), (events.video.astype(np.int64) * windows + window) * 2 + events.qualified, 1)
        np.minimum.at(first_seen, events.video, events.ts.astype(first_seen.dtype))
    counts[:, :, 0] += counts[:, :, 1]  # all events, and the qualified: a counter may count either
    earlier = counts[:, 1:].cumsum(axis=1)
    videos = np.argsort(-earlier[:, :, 0].sum(axis=1), kind="stable")[:_MAX_VIDEOS]
    videos = videos[earlier[videos, -1, 0] > 0]
    if len(videos) < _FEWEST_VIDEOS:
        raise DoesNotApply(f"fewer than {_FEWEST_VIDEOS} videos were met before the holdout")
    born = np.fmin(dataset.videos.published_at, first_seen)[videos]
    logs = np.log1p(earlier[videos])
    # An honest counter that lags is one of the totals up to a window's start.
    lagging = earlier[videos, -1:, 0] - earlier[videos, :-1, 0]
    totals, oldest = logs[:, -1], np.log1p(np.column_stack([counts[videos, 2:, 0], lagging]))
    known = [np.ones(len(videos)), logs.reshape(len(videos), -1), oldest, totals**2, np.log1p((start - born) / DAY)]
    predictors = np.column_stack([*known, *map(_compute_ranks, totals.T)])
    return videos, counts[videos, :, 0].sum(axis=1), predictors, np.log1p(counts[videos, 0])


def _build_predictors(column: Array | Categories, videos: Array) -> Array:
    """The ways in which trees could read a column: a number by its logarithm or its rank, text by its value."""
    if isinstance(column, Categories):
        codes, counts = np.unique(column.codes[videos], return_counts=True)
        return column.codes[videos, None] == codes[np.argsort(-counts, kind="stable")[:_CATEGORIES]]
    missing = ~np.isfinite(column[videos])
    values = np.where(missing, 0, column[videos])
    return np.column_stack([missing, np.sign(values) * np.log1p(np.abs(values)), _compute_ranks(values)])


def _compute_ranks(values: Array) -> Array:
    return np.searchsorted(np.sort(values), values) / len(values)


def _compute_partial_correlation(targets: Array, known: Array, added: Array) -> tuple[float, float]:
    """With the target that `added` explains best, and the most that chance would give, by an F test."""
    before, freedom = _compute_residual_sum_of_squares(targets, known)
    after, left = _compute_residual_sum_of_squares(targets, np.column_stack([known, added]))
    if not 0 < left < freedom:
        return 0, 0
    # Per degree of freedom, so that a column of many categories gains nothing from their number.
    explained = np.max(1 - (after / left + 1e-9) / (before / freedom + 1e-9), initial=0)
    by_chance = 1 - freedom / (left + (freedom - left) * fdtri(freedom - left, left, 1 - _CHANCE))
    return float(np.sqrt(explained)), float(np.sqrt(by_chance))


def _compute_residual_sum_of_squares(targets: Array, predictors: Array) -> tuple[Array, int]:
    """Each target's sum of squares after least squares, and the degrees of freedom that are left."""
    weights, _, rank, _ = np.linalg.lstsq(predictors, targets)
    return ((targets - predictors @ weights) ** 2).sum(axis=0), len(targets) - int(rank)

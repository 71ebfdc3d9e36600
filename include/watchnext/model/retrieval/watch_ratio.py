"""The ratio list: the videos of which people watch the most, as a share of their duration."""

import numpy as np

from watchnext.model.context import FitContext
from watchnext.model.retrieval.popularity import NonPersonalizedRetriever
from watchnext.model.statistics import RECENT
from watchnext.numerics.types import Array
from watchnext.settings.side_features import HybridSettings

_HALF_LIFE = 0.5  # horizons, as for the popularity baseline


class WatchRatioRetriever(NonPersonalizedRetriever):
    """Videos with too few viewers follow the others in order of popularity, so that a small log still fills a list."""

    Settings = HybridSettings

    @classmethod
    def score_videos(cls, context: FitContext) -> Array:
        scores = compute_watch_ratio_scores(context)
        return np.where(scores > 0, scores, np.log(context.statistics.watched[:, RECENT] + 1e-30) - 1)


def compute_watch_ratio_scores(context: FitContext) -> Array:
    """Per video, its viewers' mean ratio times their recent number to a power; zero if it has too few.

    Where the watch time or the duration is unknown, a qualified watch counts as whole and any other as none.
    """
    dataset, settings = context.dataset, context.settings.hybrid
    events, video_count = dataset.events, len(dataset.videos)
    ratios = events.qualified.astype(np.float32)
    if events.watch_ratio is not None:
        ratios = np.where(np.isnan(events.watch_ratio), ratios, events.watch_ratio)
    if events.watch_seconds is not None:
        durations = np.where(dataset.videos.duration_seconds > 0, dataset.videos.duration_seconds, np.nan)
        measured = np.minimum(events.watch_seconds / durations[events.video], 1)
        ratios = np.where(np.isnan(measured), ratios, measured)
    # A viewer counts once, by the latest watch that reaches `min_ratio`, so that replays cannot raise a video.
    rows = np.flatnonzero(ratios >= settings.min_ratio)[::-1]
    rows = rows[np.unique(events.user[rows].astype(np.int64) * video_count + events.video[rows], return_index=True)[1]]
    videos, ages = events.video[rows], (dataset.cutoff - events.ts[rows]) / context.settings.horizon
    weights = np.exp2(-np.minimum(ages / _HALF_LIFE, 50))  # the floor keeps an old video within float32
    viewers = np.bincount(videos, weights, video_count)
    mean = np.bincount(videos, weights * ratios[rows], video_count) / np.where(viewers > 0, viewers, 1)
    has_enough_viewers = np.bincount(videos, minlength=video_count) >= settings.min_viewers
    return np.where(has_enough_viewers, mean * viewers**settings.viewers_power, 0)

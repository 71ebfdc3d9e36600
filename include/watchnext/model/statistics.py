"""How much and how well each video is being watched at a cutoff. One user counts once per video."""

from dataclasses import dataclass

import numpy as np

from watchnext.dataset.interactions import Dataset
from watchnext.model.encoding import get_duration_buckets
from watchnext.numerics.kernels import kernel
from watchnext.numerics.prefetch import prefetch
from watchnext.numerics.types import Array

HALF_LIVES = 4 / 2.0 ** np.arange(7)  # in horizons, from 4 down to 1/16
STEADY, RECENT, NOW = 0, 3, 5  # indices in HALF_LIVES
_FORECAST_SCALES = (2, 3, 4)  # from a half-life of one horizon down to a quarter
_FORECAST_EVENTS = 5.0
_MOMENTUM = 1.25
_ACTIVITY_POWER = -0.7  # the metric averages over users, not events, so an active user's events weigh less
_PRIOR_EVENTS = 10.0
_MAX_DECAYED_AGE = 40 * HALF_LIVES[0]  # in horizons; older events weigh as much as one of this age

# Columns of the per-video counters, after the 2 × 7 decayed counts of events and of qualified watches.
_EVENTS, _QUALIFIED, _LIKED, _DISLIKED, _TIMED, _COMPLETED, _VIEWERS, _NEWCOMERS, _SEEN_BY, _OLDEST = range(14, 24)
_RETURNING, _LAST_VIEWER, _LAST_WATCHER, _COLUMNS = range(24, 28)


@dataclass(frozen=True)
class VideoStatistics:
    """One value, or one row, per video. Rates are shrunk towards those of videos of about the same duration."""

    shown: Array  # videos × HALF_LIVES: share of decayed events
    watched: Array  # the same for qualified watches
    volume: Array  # per half-life: all videos' decayed events
    events: Array  # decayed at the longest half-life
    viewers: Array  # distinct users, undecayed
    newcomer_share: Array  # of the decayed watches that users made in their first horizon
    returning_share: Array  # of the recent watches by users who were active before that horizon
    seen_share: Array  # of the recently active users, those who have an event on the video
    qualified_rate: Array
    like_rate: Array
    dislike_rate: Array
    completion: Array
    first_seen: Array  # seconds since the epoch; NaN if never

    @classmethod
    def compute(cls, dataset: Dataset, horizon: int, counts_repeats: bool = False) -> "VideoStatistics":
        """A user's first event on a video counts, or with `counts_repeats` their latest."""
        (events, firsts, stops), videos = dataset.histories, dataset.videos
        optional = events.liked, events.disliked, events.watch_seconds
        required = firsts, stops, events.video, events.ts, events.qualified
        times = dataset.cutoff, horizon, counts_repeats
        counters = np.zeros((len(videos), _COLUMNS))  # NumPy, unlike numba, asks for huge pages
        activity = _count_events(*required, *optional, videos.duration_seconds, *times, counters)
        events.release_pages()
        buckets = get_duration_buckets(videos) + 1

        def compute_rate(successes: int, trials: int, is_known: bool = True) -> Array:
            if not is_known:
                return np.full(len(videos), np.nan)
            total, count = counters[:, successes], counters[:, trials]
            overall = total.sum() / max(count.sum(), 1e-9)
            by_duration = _shrink(np.bincount(buckets, total), np.bincount(buckets, count), overall)
            return _shrink(total, count, by_duration[buckets])

        shown, watched, oldest = counters[:, :7], counters[:, 7:14], counters[:, _OLDEST]
        ages, span = (dataset.cutoff - videos.published_at) / horizon, max(oldest.max(initial=1) / horizon, 1e-3)
        return cls(
            _compute_shares(shown, ages, span),
            _compute_shares(watched, ages, span),
            shown.sum(axis=0),
            counters[:, _EVENTS].copy(),
            counters[:, _VIEWERS].copy(),
            counters[:, _NEWCOMERS] / max(counters[:, _NEWCOMERS].sum(), 1e-30),
            counters[:, _RETURNING] / max(counters[:, _RETURNING].sum(), 1e-30),
            counters[:, _SEEN_BY] / (activity + 1),
            compute_rate(_QUALIFIED, _EVENTS),
            compute_rate(_LIKED, _EVENTS, events.liked is not None),
            compute_rate(_DISLIKED, _EVENTS, events.disliked is not None),
            compute_rate(_COMPLETED, _TIMED, events.watch_seconds is not None),
            np.where(oldest > 0, dataset.cutoff - oldest, np.nan),
        )

    def compute_log_forecast(self) -> Array:
        """The log probability that each video is the next qualified watch.

        Each shorter half-life corrects the forecast as far as its counts can be trusted, and a little further, since
        trends continue. So a hit follows its last hours, while a rarely watched video keeps its long-run share.
        """
        share = self.shown[:, STEADY] + 1e-7
        for scale in _FORECAST_SCALES:
            observed, expected = self.volume[scale] * self.shown[:, scale], self.volume[scale] * share
            share = share * ((observed + _FORECAST_EVENTS) / (expected + _FORECAST_EVENTS)) ** _MOMENTUM
        return np.log(share) + np.log(self.qualified_rate + 1e-6)


def _shrink(successes: Array, trials: Array, prior_rate: Array | float) -> Array:
    return (successes + _PRIOR_EVENTS * prior_rate) / (trials + _PRIOR_EVENTS)


def _compute_shares(counts: Array, ages: Array, span: float) -> Array:
    """Counts as shares of the total, corrected for the time before a new upload existed.

    An upload with no events starts from the mean of the other new uploads. `ages` and `span` are in horizons.
    """
    ages = np.where(np.isnan(ages), span, ages)
    exposure = (1 - 0.5 ** (np.clip(ages, 0, span)[:, None] / HALF_LIVES)) / (1 - 0.5 ** (span / HALF_LIVES))
    is_new = (ages > 0) & (ages < min(1, span))
    typical = counts[is_new].sum(axis=0) / np.maximum(exposure[is_new].sum(axis=0), 1e-9)
    prior_weight = 0.1 * (1 - exposure)
    rates = (counts + prior_weight * typical * is_new[:, None]) / (exposure + prior_weight)
    # Events from before the publish date, such as previews, are not corrected.
    rates = np.where(ages[:, None] > 0, rates, counts)
    return rates / np.maximum(counts.sum(axis=0), 1e-30)


@kernel
def _weigh_by_activity(ts: Array, cutoff: int, horizon: int) -> Array:
    """For one user's events, a weight that falls with the number of their events in the same horizon."""
    weights, first = np.empty(len(ts)), 0
    while first < len(ts):
        stop, end = first + 1, cutoff - (cutoff - 1 - ts[first]) // horizon * horizon
        while stop < len(ts) and ts[stop] < end:
            stop += 1
        weights[first:stop] = 1.0 if stop == first + 1 else float(stop - first) ** _ACTIVITY_POWER
        first = stop
    return weights


@kernel
def _count_events(
    firsts: Array,
    stops: Array,
    videos: Array,
    ts: Array,
    qualified: Array,
    liked: Array | None,
    disliked: Array | None,
    watch_seconds: Array | None,
    durations: Array,
    cutoff: int,
    horizon: int,
    counts_repeats: bool,
    counters: Array,
) -> float:
    """Fills `counters`, a row per video, and returns the total of the users' activity weights."""
    total_activity, lookahead = 0.0, -6 if counts_repeats else 6
    for user in range(len(firsts)):
        first, stop = firsts[user], stops[user]
        if first == stop:
            continue
        weights = _weigh_by_activity(ts[first:stop], cutoff, horizon)
        activity = np.exp2(-min((cutoff - ts[stop - 1]) / horizon, 100))
        total_activity += activity
        for step in range(stop - first):
            event = stop - 1 - step if counts_repeats else first + step
            for offset in range(0, _COLUMNS + 7, 8):
                prefetch(
                    counters, np.int64(videos[min(max(event + lookahead, 0), len(videos) - 1)]) * _COLUMNS + offset
                )
            video, age, weight = videos[event], cutoff - ts[event], weights[event - first]
            counters[video, _OLDEST] = max(counters[video, _OLDEST], age)
            is_event = counters[video, _LAST_VIEWER] != user + 1
            is_watch = qualified[event] and counters[video, _LAST_WATCHER] != user + 1
            if not (is_event or is_watch):
                continue
            decay = np.exp2(-min(age / horizon, _MAX_DECAYED_AGE) / HALF_LIVES[0])
            if is_watch:
                counters[video, _LAST_WATCHER] = user + 1
                counters[video, _QUALIFIED] += decay
                if ts[event] - ts[first] < horizon:
                    counters[video, _NEWCOMERS] += weight * decay
                else:
                    counters[video, _RETURNING] += weight * decay**4
            if is_event:
                counters[video, _LAST_VIEWER] = user + 1
                counters[video, _VIEWERS] += 1
                counters[video, _SEEN_BY] += activity
                counters[video, _EVENTS] += decay
                if liked is not None:
                    counters[video, _LIKED] += decay * liked[event]
                if disliked is not None:
                    counters[video, _DISLIKED] += decay * disliked[event]
                if watch_seconds is not None and durations[video] > 0 and watch_seconds[event] >= 0:
                    counters[video, _TIMED] += decay
                    counters[video, _COMPLETED] += decay * min(watch_seconds[event] / durations[video], 1)
            for scale in range(7):
                counters[video, scale] += weight * decay * is_event
                counters[video, 7 + scale] += weight * decay * is_watch
                decay *= decay
                if decay < 1e-20:
                    break
    return total_activity

"""Estimates what users do when shown a system's lists, from impressions of videos that were drawn at random.

Under a uniform draw, the impressions whose video happens to be in the user's list are an unbiased sample of that list.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from watchnext.numerics.types import Array
from watchnext.records import Difference, RandomizedEstimate

LIST_DEPTH = 100
_MIN_IMPRESSIONS = 30  # below this, a normal interval is unreliable


@dataclass(frozen=True)
class Impressions:
    users: Array  # distinct user indices
    user_rows: Array  # per impression, the index into `users`
    videos: Array
    outcomes: dict[str, Array]  # per impression; NaN where missing

    def is_listed(self, lists: Array) -> Array:
        """Per impression, whether `lists`, a row for each of `users`, holds its video."""
        is_listed = np.zeros(len(self.videos), bool)
        for ranked_videos in lists[:, :LIST_DEPTH].T:
            is_listed |= ranked_videos[self.user_rows] == self.videos
        return is_listed


def estimate_outcomes(
    impressions: Impressions, lists: Mapping[str, Array], lead_system: str
) -> dict[str, RandomizedEstimate]:
    """For each system with enough impressions, and for `random`. Leads are those of `lead_system` over each."""
    masks = {system: impressions.is_listed(system_lists) for system, system_lists in lists.items()}
    masks["random"] = np.ones(len(impressions.videos), bool)
    means = {
        system: {
            outcome: _linearize_mean(impressions, values, is_observed)
            for outcome, values in impressions.outcomes.items()
            if (is_observed := mask & ~np.isnan(values)).sum() >= _MIN_IMPRESSIONS
        }
        for system, mask in masks.items()
    }
    lead_means = means.get(lead_system, {})
    return {
        system: RandomizedEstimate(
            impressions=int(masks[system].sum()),
            rates={outcome: _compute_interval(*mean) for outcome, mean in system_means.items()},
            leads={
                outcome: _compute_interval(lead_means[outcome][0] - mean, lead_means[outcome][1] - influences)
                for outcome, (mean, influences) in system_means.items()
                if outcome in lead_means and system != lead_system
            },
        )
        for system, system_means in means.items()
        if system_means
    }


def _linearize_mean(impressions: Impressions, values: Array, mask: Array) -> tuple[float, Array]:
    """The mean, and each user's contribution to its error, since one user's impressions are correlated."""
    mean = float(values[mask].mean())
    return mean, np.bincount(impressions.user_rows[mask], values[mask] - mean, len(impressions.users)) / mask.sum()


def _compute_interval(mean: float, influences: Array) -> Difference:
    margin = 1.96 * float(np.sqrt(np.sum(influences**2)))
    return Difference(mean=mean, low=mean - margin, high=mean + margin)

"""Sample budgets that grow with the log, and are spent on the most recently active users first."""

from dataclasses import dataclass

import numpy as np

from watchnext.dataset.interactions import Dataset, count_events_before
from watchnext.numerics.kernels import hash_to_uniform
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings

_BASE_LOG_EVENTS = 4_000_000


@dataclass(frozen=True)
class UserSampler:
    counts: Array  # per user: events before the cutoff
    order: Array  # the users with an event: by the horizon of their last one, then at random
    idle_horizons: Array  # for each of `order`

    @classmethod
    def create(cls, dataset: Dataset, settings: ModelSettings, cutoff: int) -> "UserSampler":
        events, firsts, stops = dataset.histories
        counts = count_events_before(firsts, stops, events.ts, cutoff)
        users = np.flatnonzero(counts)
        idle_horizons = (cutoff - 1 - events.ts[firsts[users] + counts[users] - 1]) // settings.horizon
        order = np.argsort(idle_horizons + hash_to_uniform(dataset.users.hashes[users], settings.seed))
        return cls(counts, users[order], idle_horizons[order])

    def compute_budget(self, base: int) -> int:
        """In events: `base`, which grows with the square root of a log of more than _BASE_LOG_EVENTS."""
        return int(base * max(self.counts.sum() / _BASE_LOG_EVENTS, 1) ** 0.5)

    def sample(self, budget: int, min_events: int, max_events: int, max_idle: float = np.inf) -> tuple[Array, float]:
        """Users with at least `min_events`, each costing up to `max_events`, and their share of the log."""
        users = self.order[(self.counts[self.order] >= min_events) & (self.idle_horizons < max_idle)]
        costs = np.minimum(self.counts[users], max_events)
        count = np.searchsorted(np.cumsum(costs), budget, "right")
        return users[:count], float(costs[:count].sum() / max(self.counts.sum(), 1))

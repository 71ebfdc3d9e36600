"""Watch time as HEGM: a mixture of an exponential, for skips, and a few Gaussians.

Times are in units of the log's 99th percentile.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from watchnext.numerics.types import Array

_INITIAL_RATE = 20.0
_MIN_DEVIATION = 1e-3
_DURATION_BUCKETS = 18


class Mixture(NamedTuple):
    skip_logit: jax.Array
    rate: jax.Array
    log_weights: jax.Array  # Gaussians × rows, as are the next two
    means: jax.Array
    deviations: jax.Array

    @classmethod
    def from_outputs(cls, outputs: jax.Array) -> "Mixture":
        weights, means, deviations = jnp.split(outputs[2:], 3)
        rate = _INITIAL_RATE * jax.nn.softplus(outputs[1]) + 1e-2
        deviations = jax.nn.softplus(deviations) + _MIN_DEVIATION
        return cls(outputs[0], rate, jax.nn.log_softmax(weights, axis=0), jax.nn.softplus(means), deviations)

    def compute_log_density(self, time: jax.Array) -> jax.Array:
        skip = jax.nn.log_sigmoid(self.skip_logit) + jnp.log(self.rate) - self.rate * time
        watch = jax.nn.logsumexp(self.log_weights + norm.logpdf(time, self.means, self.deviations), axis=0)
        return jnp.logaddexp(jnp.where(time >= 0, skip, -jnp.inf), jax.nn.log_sigmoid(-self.skip_logit) + watch)

    def mean(self) -> jax.Array:
        skip = jax.nn.sigmoid(self.skip_logit)
        return skip / self.rate + (1 - skip) * (jnp.exp(self.log_weights) * self.means).sum(axis=0)

    def compute_loss(self, time: jax.Array, variance: jax.Array, guard: float) -> jax.Array:
        """`guard` pulls each Gaussian towards `variance`, so that none collapses onto one exact time."""
        ratio = self.deviations**2 / variance
        collapse = 0.5 * (ratio - jnp.log(ratio) - 1).mean(axis=0)
        return -self.compute_log_density(time) + jnp.abs(self.mean() - time) + guard * collapse


def compute_initial_outputs(gaussian_count: int) -> Array:
    """Outputs at which the Gaussians are wide and evenly spaced, so that each receives a gradient."""
    positive = np.concatenate(
        [[1], np.arange(1, gaussian_count + 1) / (gaussian_count + 1), np.full(gaussian_count, 1.5 / gaussian_count)]
    )
    before_softplus = np.log(np.expm1(positive))
    return np.concatenate([[0], before_softplus[:1], np.zeros(gaussian_count), before_softplus[1:]])


def compute_bucket_variances(times: Array, durations: Array) -> Array:
    """For each watch, the variance of the times among videos of about its duration. Unknown ones share a bucket."""
    max_duration = np.quantile(durations[durations > 0], 0.99) if (durations > 0).any() else 1
    buckets = np.where(
        durations > 0, 1 + (durations / max_duration * _DURATION_BUCKETS).clip(0, _DURATION_BUCKETS - 1), 0
    )
    buckets = buckets.astype(int)
    counts = np.bincount(buckets)[buckets]
    squares = np.bincount(buckets, (times - np.bincount(buckets, times)[buckets] / counts) ** 2)[buckets]
    return ((squares + times.var()) / counts + _MIN_DEVIATION**2).astype(np.float32)

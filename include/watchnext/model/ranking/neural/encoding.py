"""The network's input encoding: piecewise-linear bins, standard scores, and counts that keep their ratios."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from watchnext.numerics.types import Array

_CLIPPED_SHARE = 0.002  # share of the values clipped at each end
_FITTED_ROWS, _AVERAGED_ROWS = 50_000, 2000


class Encoding(eqx.Module):
    columns: Array  # the features that vary in training
    categorical: Array
    lower: Array  # columns × bins: where each bin starts, or the category that it stands for
    slope: Array  # one over each bin's width; zero for a bin that is not used
    summary: Array  # 4 × columns: the clipped values' minimum, maximum and mean, and one over their deviation
    usual: Array  # columns × (bins + 1): the mean of `encode_bins`, which centers the inputs
    counts: Array  # indices in `columns` of the non-negative features, which may be denominators

    @classmethod
    def fit(cls, features: Array, categorical: Array, bins: int) -> "Encoding":
        sampled = features[:: max(len(features) // _FITTED_ROWS, 1)].T
        columns = np.flatnonzero([len(np.unique(values)) > 1 and np.isfinite(values).any() for values in sampled])
        lower, slope = np.zeros((2, len(columns), bins), np.float32)
        usual = np.zeros((len(columns), bins + 1), np.float32)
        summary, counts = np.zeros((4, len(columns)), np.float32), []
        for row, column in enumerate(columns):
            finite = sampled[column, np.isfinite(sampled[column])].astype(float)
            if categorical[column]:
                values, frequencies = np.unique(finite, return_counts=True)
                starts, slopes = values[np.argsort(-frequencies, kind="stable")[:bins]], np.ones(1)
            else:
                edges = np.unique(
                    np.quantile(finite, np.linspace(_CLIPPED_SHARE, 1 - _CLIPPED_SHARE, bins + 1), method="lower")
                )
                starts, slopes, clipped = edges[:-1], 1 / np.diff(edges).clip(1e-30), finite.clip(edges[0], edges[-1])
                summary[:, row] = edges[0], edges[-1], clipped.mean(), (len(edges) > 1) / max(clipped.std(), 1e-30)
                counts += [row] * bool(finite.min() >= 0)
            lower[row, : len(starts)], slope[row, : len(starts)] = starts, slopes
        divisors = np.array(counts, np.int32)
        encoding = cls(columns.astype(np.int32), categorical[columns], lower, slope, summary, usual, divisors)
        binned = jax.jit(cls.encode_bins)(encoding, sampled[:, :: max(sampled.shape[1] // _AVERAGED_ROWS, 1)])
        return replace(encoding, usual=np.asarray(binned).mean(axis=2))

    def encode_bins(self, features: jax.Array) -> jax.Array:
        """Columns × (bins + 1) × rows: how far each value fills each bin, and last whether it is missing."""
        values, lower, slope = features[self.columns][:, None], self.lower[..., None], self.slope[..., None]
        filled = jnp.where(self.categorical[:, None, None], values == lower, jnp.clip((values - lower) * slope, 0, 1))
        is_missing = jnp.isnan(values)
        return jnp.concatenate([jnp.where(is_missing | (slope == 0), 0, filled), is_missing], axis=1)

    def standardize(self, features: jax.Array) -> jax.Array:
        """Zero for a missing value and for a category."""
        minimum, maximum, mean, scale = self.summary[..., None]
        return jnp.nan_to_num((jnp.clip(features[self.columns], minimum, maximum) - mean) * scale)

    def scale_counts(self, features: jax.Array) -> jax.Array:
        """Plus one and scaled, but not centered, since a shift would change their quotients."""
        minimum, maximum, mean, _ = self.summary[:, self.counts, None]
        return (jnp.clip(jnp.nan_to_num(features[self.columns[self.counts]]), minimum, maximum) + 1) / (mean + 1)

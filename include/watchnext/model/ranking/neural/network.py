"""The fine ranker's network: bins, cross and division, attention, a head per task, and a ranking net on top."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from watchnext.model.ranking.neural.encoding import Encoding
from watchnext.model.ranking.neural.layers import CrossDivision, Dense, HeterogeneousAttention, Perceptron
from watchnext.model.ranking.neural.watch_time import Mixture, compute_initial_outputs
from watchnext.numerics.types import Array
from watchnext.settings.neural import NeuralSettings

NEXT_WATCH = "next_watch"  # the head that learns from the whole pool; the others learn from impressions
_LINEAR = "linear"
_FEATURE_WIDTH = 4
_TOKENS = 6
_RANKING_UNITS = 16


class Network(eqx.Module):
    linear: Array  # a direct path to the next watch, which generalizes across days better than the deep one
    embedding: Dense
    cross: CrossDivision | None
    tokenizer: Dense
    task_tokens: Array
    mixer: HeterogeneousAttention | Perceptron
    heads: dict[str, Dense]
    ranking_net: Perceptron
    typical: dict[str, Array]  # each head's baseline; not learned
    tasks: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, rng: Generator, settings: NeuralSettings, encoding: Encoding, typical: dict[str, float]) -> None:
        """`typical` names the heads: a logit of the base rate for each event, and the time unit for `watch_time`."""
        (columns, bins), counts, width = encoding.lower.shape, len(encoding.counts), settings.width
        typical = {NEXT_WATCH: 0.0} | typical
        self.tasks, self.typical = (
            tuple(typical),
            {name: np.array(value, np.float32) for name, value in typical.items()},
        )
        tasks, inputs = len(typical), columns * _FEATURE_WIDTH + counts
        self.linear = np.zeros(columns, np.float32)
        self.embedding = Dense(rng, columns, bins + 1, _FEATURE_WIDTH, gain=0.5)
        denominators = counts * (settings.cross == "dcdn")
        self.cross = None if settings.cross == "none" else CrossDivision(rng, inputs, denominators)
        self.tokenizer = Dense(rng, _TOKENS, -(-inputs // _TOKENS), width)
        self.task_tokens = 0.1 * rng.standard_normal((tasks, width, 1)).astype(np.float32)
        if settings.attention:
            self.mixer = HeterogeneousAttention(rng, tasks + _TOKENS, tasks, width)
        else:
            self.mixer = Perceptron([Dense(rng, _TOKENS * width, 4 * width), Dense(rng, tasks, 4 * width, width)])
        initial_biases = {name: np.array([value]) for name, value in typical.items()}
        if "watch_time" in initial_biases:
            is_mixture = settings.watch_time_loss == "hegm"
            initial_biases["watch_time"] = compute_initial_outputs(settings.gaussians) if is_mixture else np.zeros(1)
        self.heads = {name: Dense(rng, width, len(bias), gain=0.02, bias=bias) for name, bias in initial_biases.items()}
        self.ranking_net = Perceptron([Dense(rng, tasks, _RANKING_UNITS), Dense(rng, _RANKING_UNITS, 1, gain=0)])

    def __call__(self, encoding: Encoding, features: jax.Array) -> dict[str, jax.Array]:
        """Each head's raw outputs × rows, from features × rows."""
        row_count = features.shape[1]
        x = self.embedding(encoding.encode_bins(features) - encoding.usual[..., None]).reshape(-1, row_count)
        x = jnp.concatenate([x, encoding.scale_counts(features)])
        x = x if self.cross is None else self.cross(x)
        tokens = self.tokenizer(jnp.pad(x, ((0, -len(x) % _TOKENS), (0, 0))).reshape(_TOKENS, -1, row_count))
        if isinstance(self.mixer, HeterogeneousAttention):
            tasks = self.mixer(jnp.concatenate([jnp.tile(self.task_tokens, row_count), tokens]))
        else:
            tasks = self.mixer(tokens.reshape(-1, row_count)) + self.task_tokens
        outputs = {name: self.heads[name](task) for name, task in zip(self.tasks, tasks, strict=True)}
        return outputs | {_LINEAR: jnp.asarray(self.linear) @ encoding.standardize(features)}

    def compute_predictions(self, outputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """One number per head and row: a logit, or the logarithm of one more than the expected seconds."""
        predictions = {name: outputs[name][0] for name in self.tasks}
        predictions[NEXT_WATCH] += outputs[_LINEAR]
        if "watch_time" in predictions:
            raw = outputs["watch_time"]
            mean = Mixture.from_outputs(raw).mean() if len(raw) > 1 else raw[0]
            seconds = mean * jax.lax.stop_gradient(self.typical["watch_time"])
            predictions["watch_time"] = jnp.sign(seconds) * jnp.log1p(
                jnp.abs(seconds)
            )  # squared error can go below zero
        return predictions

    def compute_adjustment(self, predictions: dict[str, jax.Array]) -> jax.Array:
        """What the ranking net adds to the score. Its loss cannot reach the heads, so they stay calibrated."""
        centers = {
            name: jnp.log1p(value / 8) if name == "watch_time" else value for name, value in self.typical.items()
        }
        centered = jnp.stack([predictions[name] - centers[name] for name in self.tasks])
        return self.ranking_net(jax.lax.stop_gradient(centered))[0]

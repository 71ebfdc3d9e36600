"""The layers of both networks. Rows run along the last axis, which is what vectorises when layers are narrow."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from watchnext.numerics.types import Array

_MIN_DENOMINATOR = 0.01


class Dense(eqx.Module):
    """Leading axes of `shape` are tokens or features, each with weights of its own."""

    weight: Array
    bias: Array

    def __init__(self, rng: Generator, *shape: int, gain: float = 1, bias: Array | float = 0) -> None:
        *groups, inputs, outputs = shape
        scale = gain / max(inputs, 1) ** 0.5
        self.weight = (scale * rng.standard_normal((*groups, outputs, inputs))).astype(np.float32)
        self.bias = np.full((*groups, outputs), bias, np.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.weight @ x + self.bias[..., None]


class Perceptron(eqx.Module):
    layers: list[Dense]

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = jax.nn.gelu(layer(x))
        return self.layers[-1](x)


class CrossDivision(eqx.Module):
    """A DCDN layer: DCN-v2's products at a quarter of full rank, plus quotients by the last `denominators` inputs."""

    down: Dense
    up: Dense
    numerators: Dense

    def __init__(self, rng: Generator, width: int, denominators: int) -> None:
        rank = -(-width // 4)
        self.down, self.up = Dense(rng, width, rank), Dense(rng, rank, width, gain=0.1)
        self.numerators = Dense(rng, width, denominators, gain=0)

    def __call__(self, x: jax.Array) -> jax.Array:
        crossed = x + x * self.up(self.down(x))
        first = len(x) - len(self.numerators.bias)
        inverse = jnp.sign(x[first:]) / jnp.maximum(jnp.abs(x[first:]), _MIN_DENOMINATOR)
        return jnp.concatenate([crossed[:first], crossed[first:] + inverse * self.numerators(x)])


class HeterogeneousAttention(eqx.Module):
    """A transformer layer in which every token has its own projections. Outputs the first `query_count` tokens."""

    queries: Dense
    keys: Dense
    values: Dense
    merge: Dense
    feed_forward: Perceptron
    heads: int = eqx.field(static=True)

    def __init__(self, rng: Generator, tokens: int, query_count: int, width: int, heads: int = 2) -> None:
        self.queries, self.merge = Dense(rng, query_count, width, width), Dense(rng, query_count, width, width)
        self.keys, self.values = Dense(rng, tokens, width, width), Dense(rng, tokens, width, width)
        self.feed_forward = Perceptron(
            [Dense(rng, query_count, width, 2 * width), Dense(rng, query_count, 2 * width, width)]
        )
        self.heads = heads

    def __call__(self, x: jax.Array) -> jax.Array:
        """From tokens × width × rows."""
        query_count, normalized = len(self.queries.bias), _normalize(x)
        queries, keys, values = (
            part.reshape(len(part), self.heads, -1, x.shape[-1])
            for part in (self.queries(normalized[:query_count]), self.keys(normalized), self.values(normalized))
        )
        # Products and sums, since an einsum would become one tiny matrix product per row.
        attention = jax.nn.softmax((queries[:, None] * keys).sum(axis=3) / keys.shape[2] ** 0.5, axis=1)
        y = x[:query_count] + self.merge((attention[:, :, :, None] * values).sum(axis=1).reshape(x[:query_count].shape))
        return y + self.feed_forward(_normalize(y))


def _normalize(x: jax.Array) -> jax.Array:
    """Layer normalisation. The next projection replaces its gain and bias."""
    return jax.nn.standardize(x, axis=-2, epsilon=1e-5)

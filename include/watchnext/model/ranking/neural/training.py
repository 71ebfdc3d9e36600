"""Fits the fine ranker's network on two kinds of rows at once: pools, for the next watch, and impressions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.random import Generator

from watchnext.model.ranking.neural.arrays import compile_function
from watchnext.model.ranking.neural.encoding import Encoding
from watchnext.model.ranking.neural.impressions import Impressions
from watchnext.model.ranking.neural.network import NEXT_WATCH, Network
from watchnext.model.ranking.neural.watch_time import Mixture, compute_bucket_variances
from watchnext.model.training_rows import RowGroups
from watchnext.numerics.types import Array
from watchnext.settings.neural import NeuralSettings

_LISTS, _LIST_ROWS, _IMPRESSION_PAIRS = 96, 16, 256  # in one step
_MIN_STEPS = 25  # in one epoch
_MIN_LABELS = 50  # a head with fewer would fit noise
_MAX_WATCH_TIME = 3.0  # in units of the 99th percentile
_HEAD_SHARE, _UTILITY_SHARE = 0.5, 0.1  # of the loss, beside 1 for the pools
_RIDGE = 0.02
_ADAM = optax.flatten(optax.chain(optax.clip_by_global_norm(1), optax.scale_by_adam()))


class TrainingBatch(NamedTuple):
    """The rows of one step. First come the lists, each a positive and negatives from its pool; then two runs of
    impressions, in which equal indices belong to the same user."""

    features: Array
    base_scores: Array
    is_negative: Array  # lists × rows: false where the draw hit another watched video
    labels: dict[str, Array]  # per impression, as are the next two
    variances: Array
    utility: Array


def compute_label_baselines(impressions: Impressions) -> dict[str, float]:
    """For each head with enough labels, the baseline from which `Network` initializes it."""
    baselines = {}
    for head, labels in impressions.labels.items():
        values = labels[np.isfinite(labels)]
        positives = np.count_nonzero(values > 0)
        if head == "watch_time" and positives >= _MIN_LABELS:
            baselines[head] = float(np.quantile(values[values > 0], 0.99))
        elif head != "watch_time" and min(positives, len(values) - positives) >= _MIN_LABELS:
            baselines[head] = float(np.log(positives / (len(values) - positives)))
    return baselines


def train(
    network: Network, encoding: Encoding, sampler: "BatchSampler", settings: NeuralSettings, rng: Generator
) -> Iterator[Network]:
    """The network after each epoch."""
    step_count = max(int(sampler.pools.labels.sum()) // _LISTS, _MIN_STEPS)
    state = jax.jit(_ADAM.init)(network)
    for epoch in range(settings.epochs):
        for step, batch in enumerate(sampler.sample(rng, step_count), epoch * step_count + 1):
            progress = step / (settings.epochs * step_count + 1)
            rate = np.float32(settings.learning_rate * min(20 * progress, 1 - progress))
            network, state = _train_step(
                network,
                state,
                encoding,
                batch,
                rate,
                settings.weight_decay,
                settings.collapse_guard,
                settings.shrinkage,
            )
        yield network


class BatchSampler:
    def __init__(
        self,
        pools: RowGroups,
        impressions: Impressions,
        compute_base_scores: Callable[[Array], Array],
        baselines: dict[str, float],
    ) -> None:
        self.pools, self.impressions, self.compute_base_scores, self.utility = (
            pools,
            impressions,
            compute_base_scores,
            impressions.utility,
        )
        self.labels, self.variances = {head: impressions.labels[head] for head in baselines}, np.ones_like(self.utility)
        if "watch_time" in baselines:
            times = self.labels["watch_time"] = (impressions.labels["watch_time"] / baselines["watch_time"]).clip(
                0, _MAX_WATCH_TIME
            )
            is_known = np.isfinite(times)
            self.variances[is_known] = compute_bucket_variances(times[is_known], impressions.durations[is_known])

    def sample(self, rng: Generator, step_count: int) -> Iterator[TrainingBatch]:
        pools, impressions, watched = self.pools, self.impressions, np.flatnonzero(self.pools.labels)
        # The metric counts users, so each watch of a heavy viewer counts for less.
        probabilities = np.repeat(pools.totals, pools.sizes)[watched] ** -0.5
        positives = rng.choice(watched, (step_count, _LISTS, 1), p=probabilities / probabilities.sum())
        lists = np.concatenate(
            [positives, _sample_from_same_group(rng, pools.sizes, positives.repeat(_LIST_ROWS - 1, 2))], axis=2
        )
        firsts = rng.integers(max(len(self.utility), 1), size=(step_count, _IMPRESSION_PAIRS if self.labels else 0))
        pairs = np.hstack([firsts, _sample_from_same_group(rng, impressions.sizes, firsts)])
        for listed, paired in zip(lists, pairs, strict=True):
            features = np.concatenate([pools.features[listed.ravel()], impressions.features[paired]]).T
            yield TrainingBatch(
                np.ascontiguousarray(features),
                self.compute_base_scores(features.T),
                ~pools.labels[listed],
                {head: labels[paired] for head, labels in self.labels.items()},
                self.variances[paired],
                self.utility[paired],
            )


def _sample_from_same_group(rng: Generator, sizes: Array, rows: Array) -> Array:
    stops = np.cumsum(sizes)
    groups = np.searchsorted(stops, rows, "right")
    return stops[groups] - 1 - rng.integers(sizes[groups])


def compute_losses(
    network: Network, encoding: Encoding, batch: TrainingBatch, guard: float, shrinkage: float
) -> dict[str, jax.Array]:
    outputs, listed = network(encoding, jnp.asarray(batch.features)), batch.is_negative.size
    predictions = network.compute_predictions(outputs)
    watch_logits = predictions[NEXT_WATCH] + batch.base_scores
    adjustments = network.compute_adjustment(predictions)
    scores = jax.lax.stop_gradient(watch_logits) + adjustments

    def compute_listwise_loss(logits: jax.Array, nonlinear: jax.Array) -> jax.Array:
        """The variance of the `nonlinear` term is penalized, since it would overfit the few popular videos."""
        lists = logits[:listed].reshape(batch.is_negative.shape)
        spread = nonlinear[:listed].reshape(lists.shape).var(axis=1).mean()
        is_candidate = batch.is_negative | (np.arange(lists.shape[1]) == 0)
        return (jax.nn.logsumexp(lists, axis=1, where=is_candidate) - lists[:, 0]).mean() + shrinkage * spread

    preference = jnp.sign(jnp.subtract(*jnp.split(batch.utility, 2)))
    pairwise = _compute_masked_mean(
        jax.nn.softplus(-preference * jnp.subtract(*jnp.split(scores[listed:], 2))), preference != 0
    )
    losses = {
        NEXT_WATCH: compute_listwise_loss(watch_logits, outputs[NEXT_WATCH][0])
        + _RIDGE / 2 * (network.linear**2).sum(),
        "ranking": compute_listwise_loss(scores, adjustments) + _UTILITY_SHARE * pairwise,
    }
    for head, labels in batch.labels.items():
        raw, filled = outputs[head][:, listed:], jnp.nan_to_num(labels)
        if head != "watch_time":
            # Over the label's standard deviation, so that a rare event's gradient is comparable with the others.
            scale = 2 * jnp.cosh(jax.lax.stop_gradient(network.typical[head]) / 2)
            loss = scale * optax.sigmoid_binary_cross_entropy(raw[0], filled)
        elif len(raw) > 1:
            loss = Mixture.from_outputs(raw).compute_loss(filled, jnp.asarray(batch.variances), guard)
        else:
            # In units of the variance, so that its weight among the heads is comparable with HEGM's.
            loss = (raw[0] - filled) ** 2 / (2 * batch.variances.mean())
        losses[head] = _HEAD_SHARE * _compute_masked_mean(loss, jnp.isfinite(labels))
    return losses


def _compute_masked_mean(values: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.sum(values, where=where) / jnp.maximum(where.sum(), 1)


@compile_function
def _train_step(
    network: Network,
    state: optax.OptState,
    encoding: Encoding,
    batch: TrainingBatch,
    rate: float,
    decay: float,
    guard: float,
    shrinkage: float,
) -> tuple[Network, optax.OptState]:
    def apply_update(path: jax.tree_util.KeyPath, value: jax.Array, update: jax.Array) -> jax.Array:
        return value - rate * (update + decay * value * (path[-1] == jax.tree_util.GetAttrKey("weight")))

    gradient = jax.grad(lambda network: sum(compute_losses(network, encoding, batch, guard, shrinkage).values()))(
        network
    )
    updates, state = _ADAM.update(gradient, state)
    return jax.tree.map_with_path(apply_update, network, updates), state

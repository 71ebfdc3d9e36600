"""Fits the towers: FTRL for the embeddings, AdaGrad for the layers."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse as sp
from numpy.random import Generator

from watchnext.model.ranking.neural.arrays import compile_function
from watchnext.model.ranking.neural.ftrl import INITIAL_ACCUMULATOR, Ftrl
from watchnext.model.ranking.neural.towers import Towers
from watchnext.numerics.types import Array
from watchnext.settings.neural import TwoTowerSettings

TOP_COUNT = 20  # of the fine ranker's list: the videos that the coarse stage should keep
_STEP_USERS = 128
_INITIAL_SCALE = 0.03


class TowerTargets(NamedTuple):
    """Users × training videos."""

    start: Array
    fine: Array  # the fine ranker's scores; -inf outside the user's candidates
    watched: Array


def train_towers(
    settings: TwoTowerSettings, users: sp.csr_array, videos: sp.csr_array, targets: TowerTargets, rng: Generator
) -> tuple[Towers, Array]:
    """The towers and the table of embeddings, from each user's and each video's bag of its rows."""
    towers, count = Towers(rng, settings), users.shape[0]
    table = _INITIAL_SCALE * rng.standard_normal((users.shape[1], settings.embedding_size), np.float32)
    ftrl, state = (
        Ftrl(table, settings.learning_rate, settings.sparsity),
        _create_adagrad(settings.learning_rate).init(towers),
    )
    is_top = compute_top_mask(targets.fine, TOP_COUNT)
    probabilities = (targets.watched / targets.watched.sum(axis=1, keepdims=True).clip(1)).sum(axis=0)
    log_probabilities = np.log(probabilities.clip(1e-9) / max(probabilities.sum(), 1)).astype(np.float32)
    steps = settings.epochs * -(-count // _STEP_USERS)
    order = np.concatenate([rng.permutation(count) for _ in range(-(-steps * _STEP_USERS // count))])
    for step, rows in enumerate(order[: steps * _STEP_USERS].reshape(steps, -1)):
        bags, watched = users[rows], targets.watched[rows]
        positives = (watched.cumsum(axis=1) > rng.random((len(rows), 1)) * watched.sum(axis=1, keepdims=True)).argmax(1)
        batch = _TowerBatch(
            targets.start[rows],
            targets.fine[rows],
            is_top[rows],
            np.where(watched.any(axis=1), positives, -1),
            log_probabilities,
            np.float32(min(2 * step / steps, 1)),
        )
        towers, state, user_gradient, video_gradient = _train_step(
            settings.training, settings.learning_rate, towers, state, bags @ table, videos @ table, batch
        )
        ftrl.update(bags.T @ np.asarray(user_gradient) + videos.T @ np.asarray(video_gradient))
    return towers, table


def compute_top_mask(scores: Array, count: int) -> Array:
    """True for each row's `count` best finite scores."""
    mask = np.zeros(scores.shape, bool)
    count = min(count, scores.shape[1])
    np.put_along_axis(mask, np.argpartition(-scores, count - 1, axis=1)[:, :count], True, axis=1)
    return mask & np.isfinite(scores)


def compute_retrieval_loss(scores: jax.Array, positives: jax.Array, log_probabilities: jax.Array) -> jax.Array:
    """A softmax of each user's watched video against those of the others in the step; -1 is no watch.

    Popular videos are in-batch negatives more often, so each logit is corrected by its `log_probabilities`.
    """
    logits, is_own = scores[:, positives] - log_probabilities[positives], jnp.eye(len(positives), dtype=bool)
    is_candidate = is_own | ((positives >= 0) & (positives != positives[:, None]))
    return jnp.sum(jax.nn.logsumexp(logits, axis=1, where=is_candidate) - logits.diagonal(), where=positives >= 0)


class _TowerBatch(NamedTuple):
    start: Array
    fine: Array
    is_top: Array
    positives: Array
    log_probabilities: Array
    fine_share: np.float32  # rises over the first half of training


def _compute_loss(training: str, towers: Towers, users: jax.Array, videos: jax.Array, batch: _TowerBatch) -> jax.Array:
    """Summed over users, so that the sparsity penalty is compared with a row's total gradient."""
    scores = towers.encode_users(users.T).T @ towers.encode_videos(videos.T) + batch.start
    sharpened, is_allowed = scores * jnp.exp(towers.log_sharpness), jnp.isfinite(batch.fine)
    if training == "cascade":
        log_shares = jax.nn.log_softmax(jnp.where(is_allowed, sharpened, -1e9), axis=1)
        return -jnp.sum(log_shares, where=batch.is_top) / TOP_COUNT
    loss = compute_retrieval_loss(scores, jnp.asarray(batch.positives), jnp.asarray(batch.log_probabilities))
    if training == "distillation":
        gaps, counts = jnp.where(is_allowed, sharpened - batch.fine, 0), is_allowed.sum(axis=1, keepdims=True).clip(1)
        # Subtract each user's mean gap: a constant changes no order, and a ranking loss leaves it arbitrary.
        squares = (gaps - gaps.sum(axis=1, keepdims=True) / counts) ** 2 / counts
        loss += batch.fine_share * jnp.sum(squares, where=is_allowed)
    return loss


def _create_adagrad(rate: float) -> optax.GradientTransformation:
    return optax.flatten(optax.adagrad(rate, INITIAL_ACCUMULATOR))


@partial(compile_function, static_argnums=(0, 1))
def _train_step(
    training: str, rate: float, towers: Towers, state: optax.OptState, users: Array, videos: Array, batch: _TowerBatch
) -> tuple[Towers, optax.OptState, jax.Array, jax.Array]:
    tower_gradient, user_gradient, video_gradient = jax.grad(_compute_loss, argnums=(1, 2, 3))(
        training, towers, users, videos, batch
    )
    updates, state = _create_adagrad(rate).update(tower_gradient, state)
    return optax.apply_updates(towers, updates), state, user_gradient, video_gradient

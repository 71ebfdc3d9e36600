"""The hand-written gradient against finite differences of the loss, written out in float64."""

import numpy as np
import pytest
from scipy.special import logsumexp

from watchnext.model.retrieval.softmax.encoder import EncoderInput
from watchnext.model.retrieval.softmax.gradient import TrainingBatch, add_gradient

TOKEN_COUNT, VIDEO_COUNT, DIMENSIONS, PERIOD_COUNT = 14, 9, 4, 2


def create_batch(rng):
    """Tokens are shared among inputs, targets and attributes, and some are padding."""
    lengths = np.array([3, 1, 0, 4])
    starts, input_count = np.concatenate([[0], np.cumsum(lengths)]), lengths.sum()
    videos = np.concatenate([rng.permutation(VIDEO_COUNT)[:length] for length in lengths]).astype(np.int32)
    inputs = EncoderInput(
        starts,
        np.arange(input_count),
        np.float32(rng.uniform(0.3, 1, input_count)),
        rng.integers(-1, TOKEN_COUNT, (input_count, 3), np.int32),
        rng.integers(-1, TOKEN_COUNT, (len(lengths), 2), np.int32),
    )
    targets = np.array([0, 2, 3, 4, 5, 7])
    rows, periods = np.repeat(np.arange(len(lengths)), lengths)[targets], rng.integers(0, PERIOD_COUNT, 6, np.int32)
    return TrainingBatch(inputs, videos, targets, rows, periods, np.float32(rng.uniform(0.3, 1, 6)))


def compute_loss(batch, negatives, target_tokens, offsets, table):
    def embed(tokens):
        return (table[tokens] * (tokens >= 0)[..., None]).sum(axis=-2)

    inputs, loss = batch.inputs, 0
    for target, user, period, weight in zip(
        batch.target_indices, batch.rows, batch.periods, batch.weights, strict=True
    ):
        history = np.arange(inputs.starts[user], inputs.starts[user + 1])
        others = history[history != target]
        weights = inputs.weights[others].astype(float)
        total = embed(inputs.user_tokens[user]) + weights @ embed(inputs.event_tokens[others])
        videos = np.append(batch.videos[target], np.setdiff1d(negatives, batch.videos[history]))
        logits = embed(target_tokens[videos]) @ total / np.sqrt(1 + weights @ weights) + offsets[period, videos]
        loss += weight * (logsumexp(logits) - logits[0])
    return loss


@pytest.mark.parametrize("seed", range(4))
def test_add_gradient_equals_finite_differences(seed):
    rng, step = np.random.default_rng(seed), 1e-5
    batch, negatives = create_batch(rng), np.sort(rng.permutation(VIDEO_COUNT)[:6]).astype(np.int32)
    target_tokens = rng.integers(-1, TOKEN_COUNT, (VIDEO_COUNT, 2), np.int32)
    arguments = batch, negatives, target_tokens, rng.standard_normal((PERIOD_COUNT, VIDEO_COUNT), np.float32)
    table = 0.5 * rng.standard_normal((TOKEN_COUNT, DIMENSIONS), np.float32)
    gradient = np.zeros_like(table)

    add_gradient(*arguments, table, gradient)

    deltas = step * np.eye(table.size).reshape(-1, *table.shape)
    expected = [compute_loss(*arguments, table + delta) - compute_loss(*arguments, table - delta) for delta in deltas]
    assert np.abs(gradient).max() > 0.1
    np.testing.assert_allclose(gradient.ravel(), np.array(expected) / (2 * step), atol=1e-4)

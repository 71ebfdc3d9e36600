"""The gradient of a sampled softmax that predicts each event's video from its user's other events.

Each period's log popularity is a fixed offset of the logits, so the embeddings learn only the personal lift over it.
"""

from typing import NamedTuple

import numpy as np

from watchnext.model.retrieval.softmax.encoder import EncoderInput, embed, sum_inputs
from watchnext.numerics.kernels import kernel, reducing_kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array


class TrainingBatch(NamedTuple):
    inputs: EncoderInput
    videos: Array  # per input
    target_indices: Array  # the inputs to predict, with
    rows: Array  # their users,
    periods: Array  # their rows of the offsets,
    weights: Array  # and their weights in the loss


def add_gradient(
    batch: TrainingBatch, negatives: Array, as_target: Array, offsets: Array, table: Array, gradient: Array
) -> None:
    """`offsets` is periods × videos. The negatives of a target are those of `negatives` outside its user's inputs."""
    targets = batch.videos[batch.target_indices]
    target_tokens, negative_tokens = as_target[targets], as_target[negatives]
    target_vectors, negative_vectors = embed(target_tokens, table), embed(negative_tokens, table)
    users, scales = _encode_without_target(batch, table)
    odds, negative_offsets = users @ negative_vectors.T, np.ascontiguousarray(offsets[:, negatives])
    _subtract_target_logit(
        odds, users, target_vectors, negative_offsets, offsets[batch.periods, targets], batch.periods
    )
    np.exp(odds, out=odds)
    _mask_seen_negatives(odds, negatives, batch, get_index_scratch(len(as_target)))
    positive_gradient = _convert_to_logit_gradient(odds, batch.weights)
    _add_to_tokens(negative_tokens, odds.T @ users, gradient)
    forward = users, scales, target_vectors, positive_gradient, odds @ negative_vectors
    _backpropagate(batch, forward, target_tokens, gradient)


@kernel
def _encode_without_target(batch: TrainingBatch, table: Array) -> tuple[Array, Array]:
    embedded = embed(batch.inputs.event_tokens, table)
    totals, squares = sum_inputs(batch.inputs, embedded, table)
    out, scales = np.empty((len(batch.rows), table.shape[1]), np.float32), np.empty(len(batch.rows), np.float32)
    for index in range(len(out)):
        user, event = batch.rows[index], batch.target_indices[index]
        weight = batch.inputs.weights[event]
        scales[index] = scale = np.float32(1) / np.sqrt(squares[user] - weight * weight)
        for k in range(table.shape[1]):
            out[index, k] = (totals[user, k] - weight * embedded[event, k]) * scale
    return out, scales


@reducing_kernel
def _subtract_target_logit(
    logits: Array, users: Array, targets: Array, negative_offsets: Array, target_offsets: Array, periods: Array
) -> None:
    for index in range(len(logits)):
        target, period = target_offsets[index], periods[index]
        for k in range(users.shape[1]):
            target += users[index, k] * targets[index, k]
        for column in range(logits.shape[1]):
            logit = logits[index, column] + negative_offsets[period, column] - target
            logits[index, column] = min(max(logit, np.float32(-30)), np.float32(30))


@kernel
def _mask_seen_negatives(odds: Array, negatives: Array, batch: TrainingBatch, column_of: Array) -> None:
    """Set `odds` to 0 for sampled negatives in the user's history, because seen videos are filtered at inference."""
    for column, video in enumerate(negatives):
        column_of[video] = column
    columns, count, starts = np.empty(len(negatives) + 1, np.int32), 0, batch.inputs.starts
    for index in range(len(odds)):
        user = batch.rows[index]
        if index == 0 or user != batch.rows[index - 1]:
            count = 0
            for event in range(starts[user], starts[user + 1]):
                columns[count] = column_of[batch.videos[event]]
                count += columns[count] >= 0
        for entry in range(count):
            odds[index, columns[entry]] = 0
    for video in negatives:
        column_of[video] = -1


@reducing_kernel
def _convert_to_logit_gradient(odds: Array, weights: Array) -> Array:
    """Turn the negatives' odds against the target into the gradient on their logits, and return the target's."""
    positive_gradient = np.empty(len(odds), np.float32)
    for index in range(len(odds)):
        total = np.float32(0)
        for column in range(odds.shape[1]):
            total += odds[index, column]
        scale = weights[index] / (np.float32(1) + total)
        for column in range(odds.shape[1]):
            odds[index, column] *= scale
        positive_gradient[index] = -total * scale
    return positive_gradient


@kernel
def _add_to_tokens(tokens: Array, values: Array, gradient: Array) -> None:
    for row in range(len(tokens)):
        for column in range(tokens.shape[1]):
            token = tokens[row, column]
            if token >= 0:
                for k in range(gradient.shape[1]):
                    gradient[token, k] += values[row, k]


@kernel
def _backpropagate(batch: TrainingBatch, forward: tuple[Array, ...], target_tokens: Array, gradient: Array) -> None:
    """Overwrites the user vectors in `forward` with the gradient on the target vectors."""
    users, scales, targets, positive_gradient, on_users = forward
    starts, weights, width = batch.inputs.starts, batch.inputs.weights, gradient.shape[1]
    on_totals, on_events = np.zeros((len(starts) - 1, width), np.float32), np.zeros((starts[-1], width), np.float32)
    for index in range(len(users)):
        user, event = batch.rows[index], batch.target_indices[index]
        strength, scale = positive_gradient[index], scales[index]
        for k in range(width):
            users[index, k] *= strength
        for k in range(width):
            on_events[event, k] = -(on_users[index, k] + strength * targets[index, k]) * scale
        for k in range(width):
            on_totals[user, k] -= on_events[event, k]
    for user in range(len(on_totals)):
        for event in range(starts[user], starts[user + 1]):
            weight = weights[event]
            for k in range(width):
                on_events[event, k] = (on_events[event, k] + on_totals[user, k]) * weight
    _add_to_tokens(batch.inputs.user_tokens, on_totals, gradient)
    _add_to_tokens(batch.inputs.event_tokens, on_events, gradient)
    _add_to_tokens(target_tokens, users, gradient)

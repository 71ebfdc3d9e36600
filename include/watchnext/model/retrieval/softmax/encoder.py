"""A user's vector: the recency-weighted sum of the token embeddings of their events and attributes."""

from typing import NamedTuple

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.retrieval.softmax.tokens import Tokens
from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array

_HALF_LIFE = 40  # in distinct videos, counted back from the user's latest
MAX_INPUTS = 4 * _HALF_LIFE  # beyond this an event would weigh under a sixteenth


class EncoderInput(NamedTuple):
    starts: Array  # user u has inputs starts[u]:starts[u + 1], latest first
    events: Array  # each input's index in the batch's events
    weights: Array
    event_tokens: Array
    user_tokens: Array

    @classmethod
    def from_users(cls, users: UserBatch, tokens: Tokens) -> "EncoderInput":
        history = users.history
        starts, events, weights = _select_inputs(history.starts, history.last_events, history.strengths)
        return cls(starts, events, weights, tokens.encode_events(users.events, events), tokens.encode_users(users))


@kernel
def _select_inputs(starts: Array, last_events: Array, strengths: Array) -> tuple[Array, Array, Array]:
    """Leaves out dislikes, which would otherwise promote similar videos."""
    out_starts, size = np.zeros(len(starts), np.int64), 0
    events, weights = np.empty(len(last_events), np.int64), np.empty(len(last_events), np.float32)
    for user in range(len(starts) - 1):
        weight = 1.0
        for entry in range(starts[user], min(starts[user + 1], starts[user] + MAX_INPUTS)):
            if strengths[entry] > 0:
                events[size], weights[size] = last_events[entry], weight
                size += 1
            weight *= 0.5 ** (1 / _HALF_LIFE)
        out_starts[user + 1] = size
    return out_starts, events[:size], weights[:size]


@kernel
def embed(tokens: Array, table: Array) -> Array:
    """The sum of each row's token embeddings."""
    out = np.zeros((len(tokens), table.shape[1]), np.float32)
    for row in range(len(tokens)):
        for column in range(tokens.shape[1]):
            token = tokens[row, column]
            if token >= 0:
                for k in range(table.shape[1]):
                    out[row, k] += table[token, k]
    return out


@kernel
def sum_inputs(inputs: EncoderInput, embedded: Array, table: Array) -> tuple[Array, Array]:
    """Per user: the weighted sum of the `embedded` events and the attributes, and 1 plus the squared weights."""
    totals, squares = embed(inputs.user_tokens, table), np.ones(len(inputs.user_tokens), np.float32)
    for user in range(len(totals)):
        for event in range(inputs.starts[user], inputs.starts[user + 1]):
            weight = inputs.weights[event]
            squares[user] += weight * weight
            for k in range(totals.shape[1]):
                totals[user, k] += weight * embedded[event, k]
    return totals, squares


def encode_users(inputs: EncoderInput, table: Array) -> Array:
    totals, squares = sum_inputs(inputs, embed(inputs.event_tokens, table), table)
    return totals / np.sqrt(squares)[:, None]

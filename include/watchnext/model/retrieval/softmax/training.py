"""Fits the softmax model's embeddings with Adam, on a sample of the most recently active users."""

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.retrieval.softmax.encoder import MAX_INPUTS, EncoderInput
from watchnext.model.retrieval.softmax.gradient import TrainingBatch, add_gradient
from watchnext.model.retrieval.softmax.tokens import Tokens
from watchnext.model.sampling import UserSampler
from watchnext.numerics.kernels import hash_to_uniform, kernel
from watchnext.numerics.types import Array, Scalar
from watchnext.settings.model import ExposureSettings

_BASE_EVENT_BUDGET = 500_000
_ENSEMBLE_EVENTS = 500_000  # a smaller sample is fitted several times, since one fit of it is noisy
_MAX_FITS = 3
_STEPS_PER_EPOCH = 40
_BATCH_EVENTS = 2500  # share one draw of negatives
_NEGATIVES = 192
_LEARNING_RATE = 0.02
_L2 = 5
_TARGET_HALF_LIFE = 3  # in horizons
_PERIODS = 16  # in horizons; older events are inputs, but not targets
_MIN_TOKEN_EVENTS = 3
_INITIAL_SCALE = 0.05


def fit_embeddings(context: FitContext, settings: ExposureSettings) -> tuple[Tokens, Array, int]:
    """The vocabulary, tokens × (fits · dimensions), and the number of fits. A dot product sums the fits' logits."""
    users = _sample_users(context, settings)
    videos = np.concatenate([np.empty(0, np.int32), *(batch.history.videos for batch in users)])
    tokens = Tokens.fit(context, np.flatnonzero(np.bincount(videos) >= _MIN_TOKEN_EVENTS))
    batches = [batch for members in users if len((batch := build_batch(context, members, tokens)).rows)]
    if not batches:
        return tokens, np.zeros((tokens.size, settings.dimensions), np.float32), 1
    # Averaging several fits sharpens a list, but teaches the ranker nothing more.
    fit_count = settings.fits or int(np.clip(_ENSEMBLE_EVENTS // len(videos), 1, _MAX_FITS))
    fit_count = 1 if context.is_for_training else fit_count
    chances = _compute_negative_chances(batches, len(context.dataset.videos))
    offsets = _compute_offsets(context, chances)
    tables = [
        _fit_table(batches, tokens, chances, offsets, settings, np.random.default_rng(seed))
        for seed in np.random.SeedSequence(context.settings.seed).spawn(fit_count)
    ]
    return tokens, np.hstack(tables), fit_count


def _sample_users(context: FitContext, settings: ExposureSettings) -> list[UserBatch]:
    dataset, sampler = context.dataset, UserSampler.create(context.dataset, context.settings, context.dataset.cutoff)
    budget = settings.max_events or sampler.compute_budget(_BASE_EVENT_BUDGET)
    users, share = sampler.sample(budget, 1 if dataset.users.attributes else 2, MAX_INPUTS, _PERIODS)
    context.data_shares["exposure"] = share
    users = users[np.argsort(hash_to_uniform(dataset.users.hashes[users], context.settings.seed + 1))]
    batch_count = _STEPS_PER_EPOCH * max(round(share * len(dataset.events) / _BATCH_EVENTS / _STEPS_PER_EPOCH), 1)
    return [UserBatch.from_indices(dataset, part) for part in np.array_split(users, batch_count) if len(part)]


def build_batch(context: FitContext, users: UserBatch, tokens: Tokens) -> TrainingBatch:
    inputs = EncoderInput.from_users(users, tokens)
    ages = (context.dataset.cutoff - 1 - users.events.ts[inputs.events]) / context.settings.horizon
    targets = np.flatnonzero(ages < _PERIODS)
    rows = np.repeat(np.arange(len(users)), np.diff(inputs.starts))[targets]
    weights = np.exp2(-ages[targets] / _TARGET_HALF_LIFE).astype(np.float32)
    return TrainingBatch(
        inputs, users.events.video[inputs.events], targets, rows, ages[targets].astype(np.int32), weights
    )


def _compute_negative_chances(batches: list[TrainingBatch], video_count: int) -> Array:
    """Per video, the probability of being among a batch's negatives, which follows its weight as a target."""
    targets = np.concatenate([batch.videos[batch.target_indices] for batch in batches])
    demand = np.bincount(targets, np.concatenate([batch.weights for batch in batches]), video_count)
    demand = demand + 0.1 * (demand > 0)
    return np.minimum(_NEGATIVES * demand / demand[demand > 0].sum(), 1)


def _compute_offsets(context: FitContext, chances: Array) -> Array:
    """Periods × videos: log popularity, over the chance of being drawn, which keeps the sampled softmax unbiased."""
    dataset, counts = context.dataset, np.full((_PERIODS, len(chances)), 0.1, np.float32)
    events, firsts, stops = dataset.histories
    columns = firsts, stops, events.video, events.ts
    _count_by_period(*columns, dataset.cutoff, context.settings.horizon, counts)
    events.release_pages()
    return np.log(counts / np.maximum(chances, 1e-12).astype(np.float32))


@kernel
def _count_by_period(
    firsts: Array, stops: Array, videos: Array, ts: Array, cutoff: int, horizon: int, counts: Array
) -> None:
    last_user = np.full(counts.shape[1], -1, np.int32)
    for user in range(len(firsts)):
        for event in range(stops[user] - 1, firsts[user] - 1, -1):
            period = int((cutoff - 1 - ts[event]) / horizon)
            if period >= len(counts):
                break
            counts[period, videos[event]] += last_user[videos[event]] != user
            last_user[videos[event]] = user


def _fit_table(
    batches: list[TrainingBatch],
    tokens: Tokens,
    chances: Array,
    offsets: Array,
    settings: ExposureSettings,
    rng: np.random.Generator,
) -> Array:
    table = _INITIAL_SCALE * rng.standard_normal((tokens.size, settings.dimensions), np.float32)
    gradient, mean, variance = np.zeros((3, *table.shape), np.float32)
    total_weight, step_count = sum(float(batch.weights.sum()) for batch in batches), min(_STEPS_PER_EPOCH, len(batches))
    gradient_scale, step = np.float32(step_count / total_weight), 0
    for _ in range(settings.epochs):
        # Systematic sampling draws each video with exactly its chance, at a cost independent of the catalogue.
        videos = rng.permutation(np.flatnonzero(chances)).astype(np.int32)
        cumulative = np.cumsum(chances[videos])
        for members in np.array_split(rng.permutation(len(batches)), step_count):
            for index in members:
                negatives = np.unique(videos[np.searchsorted(cumulative, np.arange(rng.random(), cumulative[-1]))])
                add_gradient(batches[index], negatives, tokens.as_target, offsets, table, gradient)
            schedule, step = min(1, 2 * (1 - step / (settings.epochs * step_count))), step + 1
            rate = np.float32(_LEARNING_RATE * schedule * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step))
            state = table.ravel(), gradient.ravel(), mean.ravel(), variance.ravel()
            _step_adam(*state, gradient_scale, rate, np.float32(_L2 / total_weight))
    return table


@kernel
def _step_adam(
    table: Array, gradient: Array, mean: Array, variance: Array, scale: Scalar, rate: Scalar, l2: Scalar
) -> None:
    for index in range(len(table)):
        step = scale * gradient[index] + l2 * table[index]
        gradient[index] = 0
        mean[index] += np.float32(0.1) * (step - mean[index])
        variance[index] += np.float32(0.001) * (step * step - variance[index])
        table[index] -= rate * mean[index] / (np.sqrt(variance[index]) + np.float32(1e-10))

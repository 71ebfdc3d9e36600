"""The factorization machine as a retriever: it also scores users with no history, and videos with no watches.

Each qualified watch is one example, in the context that its user had just before. Videos weigh in the loss as much
as they are watched, so the model learns a user's preference relative to the mean, and today's popularity scales it.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch, concatenate_ranges
from watchnext.model.context import FitContext
from watchnext.model.encoding import build_tag_table, group_attribute_values
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.factorization.machine import MachineSide, create_initial_vectors, embed, fit_machine
from watchnext.model.retrieval.factorization.sparse_features import FeatureEntries, SparseFeatures, build_video_features
from watchnext.model.retrieval.vector_index import VectorIndex
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings
from watchnext.settings.side_features import FmSettings

HALF_LIFE = 4  # of an example's weight, in horizons
_MAX_EXAMPLES_PER_USER = 200
_TAG_VALUE = 0.5  # of a tag in a history, against the video itself


@dataclass(frozen=True)
class ContextEncoder:
    kinds: Array
    history_length: int
    groups: dict[str, Array]  # per attribute, the group of each code
    tags: Array  # videos × a few, padded with -1; none if the videos are not described by tags

    def build_features(self, watches: UserBatch, users: Array, ends: Array) -> SparseFeatures:
        """Context i is that of the row `users[i]`, knowing only the `watches` before position `ends[i]`."""
        rows, videos, kinds = np.arange(len(users)), watches.events.video, self.kinds.tolist()
        lengths = np.minimum(ends - watches.starts[users], self.history_length)
        entries = []
        if "attributes" in kinds and (count := len(self.groups)):
            groups = np.stack([table[watches.attributes[users, i]] for i, table in enumerate(self.groups.values())])
            codes = np.where(groups >= 0, groups * count + np.arange(count)[:, None], -1)
            entries.append(FeatureEntries(np.tile(rows, count), codes.ravel(), count**-0.5))
        if "previous" in kinds:
            entries.append(FeatureEntries(rows[lengths > 0], videos[ends[lengths > 0] - 1]))
        if "history" in kinds:
            owners, history = np.repeat(rows, lengths), videos[concatenate_ranges(ends - lengths, ends)]
            values, width = 1 / np.sqrt(lengths[owners]), self.tags.shape[1]
            entries.append(FeatureEntries(owners, history, values))
            entries.append(
                FeatureEntries(owners.repeat(width), self.tags[history].ravel(), _TAG_VALUE * values.repeat(width))
            )
        if "user" in kinds:
            entries.append(FeatureEntries(rows, watches.hashes[users] >> np.uint64(4)))
        return SparseFeatures.from_entries(len(users), entries)


@dataclass(frozen=True)
class FactorizationMachine:
    contexts: ContextEncoder
    vocabulary: Array
    parameters: Array  # of the contexts' features

    @classmethod
    def train(
        cls, dataset: Dataset, model_settings: ModelSettings, half_life: float, candidates: Array, popularity: Array
    ) -> tuple["FactorizationMachine", Array]:
        """The machine, and the vectors [q, 1, t] of the videos `candidates`, each scaled by its `popularity`."""
        settings, catalogue = model_settings.fm, dataset.videos
        groups = dict(zip(dataset.users.attributes, group_attribute_values(dataset), strict=True))
        watches, examples, weights = _select_examples(dataset, settings.max_watches, half_life)
        watched, members = np.unique(watches.events.video[examples], return_inverse=True)
        tags = build_tag_table(catalogue, watched)[:, : None if "tags" in settings.video_features else 0]
        contexts = ContextEncoder(np.array(settings.context_features, str), settings.history_length, groups, tags)

        features = contexts.build_features(watches, watches.rows[examples], examples)
        vocabulary = np.unique(features.keys)
        initial = np.zeros((len(vocabulary), settings.factors - 1), np.float32)
        context_side = MachineSide(features.to_matrix(vocabulary).tocsc(), weights, np.arange(len(examples)), initial)

        features = build_video_features(catalogue, watched, settings.video_features)
        video_vocabulary, first = np.unique(features.keys, return_index=True)
        initial = create_initial_vectors(
            catalogue.hashes[watched[features.rows[first]]], settings.factors - 1, model_settings.seed
        )
        shares = np.bincount(members, weights) + 1
        shares = (settings.unwatched_weight * shares / shares.sum()).astype(np.float32)
        video_side = MachineSide(features.to_matrix(video_vocabulary).tocsc(), shares, members, initial)

        fit_machine(context_side, video_side, weights, settings.regularization, settings.sweeps)
        videos = embed(
            build_video_features(catalogue, candidates, settings.video_features).to_matrix(video_vocabulary),
            video_side.parameters,
        )
        videos = np.insert(videos, -1, 1, axis=1) * popularity[:, None]
        return cls(contexts, vocabulary, context_side.parameters), videos.astype(np.float32)

    def encode_users(self, users: UserBatch) -> Array:
        """Users × [p, r, 1]."""
        watches = users.filter_events(users.events.positive)
        features = self.contexts.build_features(watches, np.arange(len(watches)), watches.starts[1:])
        vectors = embed(features.to_matrix(self.vocabulary), self.parameters)
        return np.column_stack([vectors, np.ones(len(vectors), np.float32)])


@dataclass(frozen=True, eq=False)
class FactorizationMachineRetriever(Retriever):
    machine: FactorizationMachine
    index: VectorIndex

    Settings: ClassVar[type] = FmSettings

    @classmethod
    def fit(cls, context: FitContext, settings: FmSettings) -> Self:
        videos, half_life = context.by_popularity, HALF_LIFE * context.settings.horizon
        popularity = np.exp(context.log_popularity_forecast[videos])
        machine, vectors = FactorizationMachine.train(context.dataset, context.settings, half_life, videos, popularity)
        context.data_shares["fm"] = min(settings.max_watches / max(int(context.dataset.events.positive.sum()), 1), 1)
        return cls(machine, VectorIndex.build(context, videos, vectors, np.zeros(len(videos))))

    def retrieve(self, query: Query, k: int) -> Array:
        return self.index.search(query.memoize(self._encode), query.eligibility, k, query.compute_limits(k))

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.index.score_pairs(query.memoize(self._encode), video_indices, 0)

    def _encode(self, users: UserBatch) -> Array:
        return self.machine.encode_users(users)


def _select_examples(dataset: Dataset, max_examples: int, half_life: float) -> tuple[UserBatch, Array, Array]:
    """Users with their qualified watches, the indices of those to learn from, and their weights, which average 1."""
    events = dataset.events
    rows = np.flatnonzero(events.positive)
    # Only each user's latest watches count, so that one bot cannot fill the sample.
    rows = rows[
        np.searchsorted(rows, dataset.starts[events.user[rows] + 1]) - np.arange(len(rows)) <= _MAX_EXAMPLES_PER_USER
    ]
    rows = np.sort(rows[np.argsort(-events.ts[rows], kind="stable")[:max_examples]])
    users, counts = np.unique(events.user[rows], return_counts=True)
    batch = UserBatch.from_indices(dataset, users)
    watches = batch.filter_events(batch.events.positive)
    examples = concatenate_ranges(watches.starts[1:] - counts, watches.starts[1:])
    times, owners = watches.events.ts[examples], watches.rows[examples]
    weights = np.exp2((times - times.max(initial=0)) / half_life)
    weights /= np.sqrt(1 + np.bincount(owners, weights)[owners])  # the metric counts users, not watches
    return watches, examples, (weights * len(weights) / weights.sum()).astype(np.float32)

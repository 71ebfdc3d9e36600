"""Components that only replicate an article's setup. `pip install ./benchmarks/plugins` registers them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch

import numpy as np

from watchnext.model.components import FEATURE_EXTRACTORS, RETRIEVERS
from watchnext.model.context import FitContext
from watchnext.model.features.video import VideoFeatures
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.numerics.kernels import hash_pairs, hash_to_uniform, rank_rows
from watchnext.numerics.types import Array

_DRAWS_PER_RESULT = 4  # duplicates and ineligible videos are discarded


@dataclass(frozen=True, eq=False)
class RandomRetriever(Retriever):
    """A uniform draw from the eligible videos, which differs by user and cutoff."""

    eligible: Array
    video_hashes: Array
    cutoff: int

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls(context.eligible, context.dataset.videos.hashes, context.dataset.cutoff)

    def retrieve(self, query: Query, k: int) -> Array:
        if len(self.eligible) <= _DRAWS_PER_RESULT * k:
            videos = np.tile(self.eligible, (len(query), 1))
        else:
            draw_hashes = hash_pairs(query.users.hashes[:, None], np.arange(_DRAWS_PER_RESULT * k, dtype=np.uint64))
            videos = np.sort(
                self.eligible[(hash_to_uniform(draw_hashes, self.cutoff) * len(self.eligible)).astype(int)]
            )
        is_kept = (np.diff(videos, prepend=-1) > 0) & query.eligibility.compute_mask(videos)
        return rank_rows(videos, np.where(is_kept, self.score_pairs(query, videos), np.float32(-np.inf)), k)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        hashes = hash_pairs(query.users.hashes[:, None], self.video_hashes[video_indices])
        return hash_to_uniform(hashes, self.cutoff).astype(np.float32)


class VideoId(VideoFeatures):
    """The id as a categorical feature. It carries no information about a new upload."""

    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        return {"category.video_id": context.dataset.videos.hashes % np.uint64(65_521)}


@contextmanager
def register_plugins() -> Iterator[None]:
    """Registers both components in this process, without installing the package."""
    with (
        patch.dict(RETRIEVERS.entries, random=RandomRetriever),
        patch.dict(FEATURE_EXTRACTORS.entries, video_id=VideoId),
    ):
        yield

"""The feature extractor interface."""

from typing import Any, ClassVar, Self

from watchnext.model.context import FitContext
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.types import Array
from watchnext.settings.search_space import SearchSpace


class FeatureExtractor:
    """A value of `features.groups`. Subclass it as a frozen dataclass, with fields and `Settings` as a retriever's."""

    retrievers: ClassVar[tuple[str, ...]] = ()  # those whose scores it reads; they are fitted whatever their quotas
    search_space: ClassVar[SearchSpace] = {}

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls()

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        """By feature name. A pair's value must not depend on the other users or the other `video_indices`."""
        raise NotImplementedError

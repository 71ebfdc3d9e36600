"""The ranker interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

from watchnext.dataset.interactions import Dataset
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.training_rows import TrainingRows
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings
from watchnext.settings.search_space import SearchSpace

MIN_GROUPS = 50


class ScoredCandidates(NamedTuple):
    video_indices: Array  # int32, users × candidates, padded with -1
    scores: Array  # float32, the same shape; -inf for padding


Scorer = Callable[[CandidateBatch], ScoredCandidates]


class InsufficientDataError(Exception):
    """The log cannot train this ranker yet. The message says what it lacks."""


@dataclass(frozen=True)
class TrainingData:
    """What a ranker may learn from. None of it reaches into the holdout. Each part is loaded only on request."""

    settings: ModelSettings
    load_dataset: Callable[[], Dataset]
    load_rows: Callable[[], TrainingRows]
    load_pipeline: Callable[[int], FittedPipeline]  # at a label window's start, or at the dataset's cutoff

    def require_rows(self) -> TrainingRows:
        rows = self.load_rows()
        if len(rows.train.sizes) < MIN_GROUPS or not rows.validation.labels.any():
            raise InsufficientDataError(
                f"before the holdout, {len(rows.train.sizes)} users went on to watch a video in their pool, "
                f"and training needs {MIN_GROUPS}"
            )
        return rows


class Ranker:
    """A value of the `ranker` setting."""

    trained: ClassVar[bool] = True  # false for a fixed rule, which skips the quality gate
    uses_training_rows: ClassVar[bool] = True
    feature_groups: ClassVar[tuple[str, ...]] = ()  # needed whatever `features.groups` holds
    retrievers: ClassVar[tuple[str, ...]] = ()  # those whose scores it reads directly
    search_space: ClassVar[SearchSpace] = {}

    @classmethod
    def fit(cls, data: TrainingData) -> tuple[Self, dict[str, Any]]:
        """The ranker, and what its card should record of the training."""
        raise NotImplementedError

    def to_files(self) -> dict[str, bytes]:
        return {}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls()

    def create_scorer(self, pipeline: FittedPipeline) -> Scorer:
        """Work that is the same for every user is done here, once. The scorer is called from several threads."""
        raise NotImplementedError

    def decompose_scores(
        self, pipeline: FittedPipeline, batch: CandidateBatch, video_indices: Array
    ) -> dict[str, Array]:
        """Named terms, each shaped like `video_indices`, that add up to the scores but for a constant per user."""
        return {}

    @property
    def heads(self) -> tuple[str, ...]:
        """The fields of `CandidateBatch.head_weights` that have an effect."""
        return ()


@runtime_checkable
class PreRankedModel(Protocol):
    """A coarse stage with the fine ranker that it feeds."""

    @property
    def fine(self) -> Ranker: ...

    def create_pre_ranker(self, pipeline: FittedPipeline) -> Callable[[CandidateBatch], CandidateBatch]:
        """Gives a batch the pool that the coarse stage chooses."""
        ...


def get_fine_ranker(ranker: Ranker) -> Ranker:
    return ranker.fine if isinstance(ranker, PreRankedModel) else ranker

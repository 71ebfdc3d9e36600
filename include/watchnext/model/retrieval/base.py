"""The retriever interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility, mark_excluded
from watchnext.numerics.kernels import kernel, write_ranked
from watchnext.numerics.types import Array
from watchnext.settings.search_space import SearchSpace

Result = TypeVar("Result")


@dataclass(frozen=True)
class Query:
    """A batch of users, and the videos that each may be shown."""

    users: UserBatch
    eligibility: Eligibility
    limits: Array | None = None  # per user: further proposals are too deep to reach the pool, and may be omitted
    _memo: dict[Any, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.users)

    def compute_limits(self, k: int) -> Array:
        """Per user, how many of `k` proposals are needed."""
        return np.full(len(self), k) if self.limits is None else np.minimum(self.limits, k)

    def memoize(self, method: Callable[[UserBatch], Result]) -> Result:
        """`method(users)`, computed once per bound method, for work that `retrieve` and `score_pairs` share."""
        if method not in self._memo:
            self._memo[method] = method(self.users)
        return self._memo[method]


class Retriever:
    """Subclass it as a frozen dataclass whose fields are arrays, numbers, text or other such dataclasses.

    Videos are int32 indices into the dataset's catalogue, and -1 is padding. A user's results must not depend on the
    other users of the batch. An inner pydantic class `Settings` declares the table `[components.NAME]`.
    """

    needs_history: ClassVar[bool] = False  # if true, fewer of its proposals enter the pool of a user with few events
    search_space: ClassVar[SearchSpace] = {}

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        raise NotImplementedError

    @property
    def has_input(self) -> bool:
        """False if the log lacks what this retriever reads. It then gets no quota."""
        return True

    def retrieve(self, query: Query, k: int) -> Array:
        """int32, users × k: distinct videos, best first, then padding. Ineligible ones waste the quota."""
        raise NotImplementedError

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        """float32, shaped like `video_indices`. Higher is better, and the value at padding is ignored."""
        raise NotImplementedError

    def score_variants(self, query: Query, video_indices: Array) -> dict[str, Array]:
        """The scores that the ranker may read, by suffix. The suffix "" is `score_pairs`."""
        return {"": self.score_pairs(query, video_indices)}

    def attribute_to_history(self, query: Query, video_indices: Array) -> Array | None:
        """For a query of one user, history entries × videos: what each adds to each score. None if unknown."""
        return None


@kernel
def write_top_eligible(
    eligibility: Eligibility, user: int, videos: Array, scores: Array, marks: Array, out: Array
) -> None:
    """As `write_ranked`, without the videos that `user` may not be shown. Overwrites their `scores`."""
    allowed, classes = eligibility.allowed[eligibility.user_classes[user]], eligibility.video_classes
    mark_excluded(eligibility, user, marks, 0)
    for index in range(len(videos)):
        video = np.uint32(videos[index])
        if marks[video] >= 0 or not allowed[np.uint32(classes[video])]:
            scores[index] = -np.inf
    mark_excluded(eligibility, user, marks, -1)
    write_ranked(videos, scores, out)

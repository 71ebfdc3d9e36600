"""The factorization machine alone. It is refitted at every cutoff, as a retriever, so its model stores nothing."""

from typing import Any, ClassVar, Self

from watchnext.model.ranking.fixed import RetrieverRanker
from watchnext.model.ranking.protocol import InsufficientDataError, TrainingData
from watchnext.settings.search_space import Range, SearchSpace

_MIN_WATCHES = 100


def describe_training(data: TrainingData) -> dict[str, Any]:
    events = data.load_dataset().events
    if (watch_count := int(events.qualified.sum())) < _MIN_WATCHES:
        raise InsufficientDataError(
            f"it needs {_MIN_WATCHES} qualified watches before the holdout, and has {watch_count}"
        )
    return {"fitted_until": int(events.ts.max()) + 1}


class FactorizationMachineRanker(RetrieverRanker):
    trained: ClassVar[bool] = True
    retrievers = ("fm",)
    search_space: ClassVar[SearchSpace] = {
        "fm.regularization": Range(1.0, 100.0),
        "fm.unwatched_weight": Range(0.2, 5.0),
        "fm.history_length": Range(3, 100),
    }

    @classmethod
    def fit(cls, data: TrainingData) -> tuple[Self, dict[str, Any]]:
        return cls(), describe_training(data)

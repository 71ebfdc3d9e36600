"""Chooses how much of the objective's term a ranker can add and still beat popularity, which the gate requires."""

from collections.abc import Callable

import numpy as np

from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.training_rows import TrainingRows
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings

_SHARES = (1.0, 0.7, 0.5, 0.35, 0.25)
_MIN_KEPT_LEAD = 0.3  # of the ranker's lead over popularity in NDCG@20 on watches
_TERM_FEATURE, _POPULARITY_FEATURE = "objective", "watched_recent"


def select_objective_share(rows: TrainingRows, settings: ModelSettings, predict: Callable[[Array], Array]) -> float:
    """The largest of _SHARES that keeps the lead on the validation users. 1 if `objective_weight` is set."""
    names, groups = rows.names.tolist(), rows.validation
    if settings.objective_weight is not None or not {_TERM_FEATURE, _POPULARITY_FEATURE} <= set(names):
        return 1.0
    scores, relevant = predict(groups.features), groups.pad(groups.labels, False)

    def compute_ndcg(values: Array) -> float:
        return float(compute_ranking_metrics(groups.pad(values, -np.inf), relevant, groups.totals, 20)[0].mean())

    term, popularity = (groups.features[:, names.index(name)] for name in (_TERM_FEATURE, _POPULARITY_FEATURE))
    threshold = _MIN_KEPT_LEAD * compute_ndcg(scores) + (1 - _MIN_KEPT_LEAD) * compute_ndcg(popularity)
    return next((share for share in _SHARES if compute_ndcg(scores + share * term) >= threshold), _SHARES[-1])

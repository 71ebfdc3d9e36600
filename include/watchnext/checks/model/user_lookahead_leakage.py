"""Look-ahead leakage in `users` columns.

A column computed from recent events leaks into the holdout, so the holdout metric cannot expose it. The test statistic
is the agreement lift: how much more often two users who share a value watch the same video than any two users do.
It is stable over time for a static attribute, and highest in the window that a derived column was computed from.
"""

import re
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from watchnext.dataset.interactions import Categories, Dataset
from watchnext.numerics.types import Array

_EARLIER_WINDOWS = 4
_JACKKNIFE_FOLDS = 10
_MIN_USERS = 100
_STANDARD_ERRORS = 4.0
_QUANTILES = 10
_DERIVED_NAME = re.compile(
    r"favou?rite|prefer|affinity|(?<![a-z])(top|last|latest|recent|most)(?![a-z])", re.IGNORECASE
)
_MIN_CATALOGUE_VALUE_SHARE = 0.5


@dataclass(frozen=True)
class LiftRatio:
    ratio: float
    chance_limit: float  # the largest ratio that sampling error explains
    baseline: str


def compute_lift_ratios(dataset: Dataset, names: list[str], horizon: int) -> dict[str, list[LiftRatio]]:
    """For each column with enough users, its agreement lift in the last `horizon` seconds against each baseline."""
    start = dataset.cutoff - horizon
    holdout, *earlier = (
        _build_watch_matrix(dataset, start - index * horizon, dataset.cutoff - index * horizon)
        for index in range(_EARLIER_WINDOWS + 1)
    )
    has_history = dataset.count_user_events(start) > 0
    folds = (dataset.users.hashes % _JACKKNIFE_FOLDS).astype(np.int8)
    attributes = dataset.users.select_at(start).attributes
    ratios: dict[str, list[LiftRatio]] = {}
    for name in names:
        for groups in _list_groupings(attributes[name]):
            lifts = _compute_log_lifts(holdout, groups, folds)
            earlier_lifts = [x for window in earlier if (x := _compute_log_lifts(window, groups, folds)) is not None]
            if lifts is not None and earlier_lifts:
                difference = lifts - np.maximum(np.mean(earlier_lifts, axis=0), 0)
                ratios.setdefault(name, []).append(_summarize_jackknife(difference, "earlier windows"))
            if _is_derived_from_events(name, attributes[name], dataset):
                # A summary of past events cannot describe a user who had none.
                cold_lifts = _compute_log_lifts(holdout, np.where(has_history, -1, groups), folds)
                if cold_lifts is not None:
                    baseline = "chance, for users without earlier events"
                    ratios.setdefault(name, []).append(_summarize_jackknife(cold_lifts, baseline))
    return ratios


def _is_derived_from_events(name: str, column: Categories, dataset: Dataset) -> bool:
    """By its name, or by values that are the catalogue's tags, unless it is a locale, which tags often repeat."""
    if _DERIVED_NAME.search(name):
        return True
    words = {value for value in column.names if not value.isdecimal()}
    tag_share = len(words & set(dataset.videos.tag_names)) / max(len(column.names), 1)
    return name not in ("country", "language") and tag_share >= _MIN_CATALOGUE_VALUE_SHARE


def _list_groupings(column: Categories) -> list[Array]:
    """Each user's group by value and, for a numeric column, by quantile; -1 is missing."""
    try:
        numbers = np.array(column.names, float)
    except ValueError:
        return [column.codes]
    if len(numbers) <= _QUANTILES:
        return [column.codes]
    quantiles = np.argsort(np.argsort(numbers)) * _QUANTILES // len(numbers)
    return [column.codes, np.append(quantiles, -1)[column.codes]]


def _build_watch_matrix(dataset: Dataset, start: int, end: int) -> sparse.csr_array:
    """Users × videos. Each active user's row sums to 1, so that a heavy user counts once."""
    labels = dataset.events.take(dataset.find_label_rows(start, end))
    users, videos = labels.user, labels.video
    weights = 1 / np.bincount(users)[users]
    return sparse.csr_array((weights, (users, videos)), shape=(len(dataset.users), len(dataset.videos)))


def _compute_log_lifts(watches: sparse.csr_array, groups: Array, folds: Array) -> Array | None:
    """One value for each jackknife sample, or None with too few users or pairs."""
    users = np.flatnonzero((np.diff(watches.indptr) > 0) & (groups >= 0))
    if len(users) < _MIN_USERS:
        return None
    samples = (users[folds[users] != fold] for fold in range(_JACKKNIFE_FOLDS))
    agreements = np.array(
        [[_compute_agreement(watches[s], g) for g in (groups[s], np.zeros(len(s), int))] for s in samples]
    )
    return np.log(agreements[:, 0] / agreements[:, 1]) if (agreements > 1e-12).all() else None


def _compute_agreement(watches: sparse.csr_array, groups: Array) -> float:
    """The probability that random watches of two different users of one group are of the same video."""
    sizes = np.bincount(groups)
    membership = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    matches = np.square((membership @ watches).data).sum() - np.square(watches.data).sum()
    return matches / max((sizes * (sizes - 1)).sum(), 1)


def _summarize_jackknife(log_ratios: Array, baseline: str) -> LiftRatio:
    standard_error = np.sqrt((len(log_ratios) - 1) * log_ratios.var())
    return LiftRatio(float(np.exp(log_ratios.mean())), float(np.exp(_STANDARD_ERRORS * standard_error)), baseline)

"""The base score that the trees and the neural ranker add to: a weighted sum of the exposure model's features."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import minimize

from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.training_rows import TrainingRows
from watchnext.numerics.types import Array

_DEFAULT_WEIGHTS = {"prior": 1.0, "lift": 0.0}
_REGULARIZATION = 30  # towards _DEFAULT_WEIGHTS, in users
_MAX_PRIOR_SHARE = 0.5
# The upper bounds of the prior's NDCG@20 over the model's at which its share is 0 and _MAX_PRIOR_SHARE.
_PRIOR_QUALITY_RANGE = (0.83, 0.95)


def fit_base_weights(rows: TrainingRows) -> dict[str, float]:
    """By feature name, from a softmax over each user's training rows. Empty without the `exposure` features.

    A sparse log has too few labels to improve much on the exposure score, and a dense one has better features.
    """
    names, groups = rows.names.tolist(), rows.train
    if not _DEFAULT_WEIGHTS.keys() <= set(names):
        return {}
    values = groups.features[:, [names.index(name) for name in _DEFAULT_WEIGHTS]].astype(np.float64)
    starts, default = np.cumsum(groups.sizes) - groups.sizes, np.array([*_DEFAULT_WEIGHTS.values()])

    def normalize(weights: Array) -> Array:
        return weights / np.repeat(np.add.reduceat(weights, starts), groups.sizes)

    def compute_loss(weights: Array) -> tuple[float, Array]:
        probabilities, offset = normalize(np.exp(values @ weights)), weights - default
        loss = _REGULARIZATION * offset @ offset / 2 - targets @ np.log(probabilities)
        return loss, _REGULARIZATION * offset + (probabilities - targets) @ values

    targets = normalize(groups.labels.astype(float))
    weights = minimize(compute_loss, default, jac=True, method="L-BFGS-B", bounds=[(0, 3), (-3, 3)]).x
    # Rounded, so that the order in which BLAS adds cannot reach the model.
    return dict(zip(_DEFAULT_WEIGHTS, weights.round(2).tolist(), strict=True))


def compute_base_scores(weights: Mapping[str, float], names: Sequence[str], features: Array) -> Array:
    """A value per row of `features`, whose columns are `names`."""
    scores = np.zeros(len(features), np.float32)
    for name, weight in weights.items():
        scores += np.float32(weight) * features[:, names.index(name)]
    return scores


def compute_prior_share(rows: TrainingRows, model_ndcg20: Array) -> float:
    """The weight of the plain exposure score in the final one, from how close it comes to the model in validation.

    At a training cutoff the exposure model has less history than when it serves. On a sparse or short log, a ranker
    learns to distrust it, and would carry that to a day on which it is the better of the two.
    The upper bound keeps a lucky validation on few users from removing it. `model_ndcg20` is per validation user.
    """
    names, groups = rows.names.tolist(), rows.validation
    if not _DEFAULT_WEIGHTS.keys() <= set(names) or not model_ndcg20.any():
        return 0
    scores = groups.pad(compute_base_scores(_DEFAULT_WEIGHTS, names, groups.features), -np.inf)
    prior_ndcg20 = compute_ranking_metrics(scores, groups.pad(groups.labels, False), groups.totals, 20)[0]
    ratio = prior_ndcg20.mean() / model_ndcg20.mean()
    standard_error = (prior_ndcg20 - ratio * model_ndcg20).std() / model_ndcg20.mean() / len(model_ndcg20) ** 0.5
    return round(float(np.interp(ratio + 2 * standard_error, _PRIOR_QUALITY_RANGE, (0, _MAX_PRIOR_SHARE))), 2)


def blend_with_prior(weights: Mapping[str, float], prior_share: float) -> dict[str, float]:
    return {name: (1 - prior_share) * weights[name] + prior_share * _DEFAULT_WEIGHTS[name] for name in weights}

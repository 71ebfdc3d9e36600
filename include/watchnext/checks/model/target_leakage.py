"""Target-leakage checks: contribution share, single-feature AUC, tail precision, and the train-to-holdout AUC gap.

On a log with strong preferences a valid feature separates the labels too. So these hold a model for an added feature,
and mostly only warn for a default one, which this package's tests show to be independent of its labels.
"""

from typing import Protocol, runtime_checkable

import numpy as np

from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.checks.model.jumps import compare_with_popularity
from watchnext.checks.model.separation import Separation, compute_tail_precision
from watchnext.model.ranking.protocol import get_fine_ranker
from watchnext.numerics.types import Array

_MIN_GROUP_COUNT = 30
_STANDARD_ERRORS = 3.0  # some thirty features are tried each day
_EXPLAINED_GROUPS, _EXPLAINED_ROWS = 60, 16  # contributions cost a hundred times what scores do
_EASY_AUC, _INFORMATIVE_AUC = 0.9, 0.55
_MISS_RATE_FACTOR = 4  # times fewer than the best default feature's, which shows how easy the log is


@runtime_checkable
class _Contributes(Protocol):
    def compute_contributions(self, features: Array) -> Array: ...


@model_check(order=80)
def check_feature_dominance(context: ModelCheckContext) -> Finding:
    """A warning: it points at a feature, and the other checks say whether that feature leaks."""
    training_rows = context.training_rows
    shares, limit = _compute_contribution_shares(context), context.limits.max_feature_share
    added = np.where(context.added_features, shares, 0)
    leaders = ", ".join(f"{training_rows.names[i]} {shares[i]:.0%}" for i in np.argsort(-shares)[:3])
    worst = int(added.argmax())
    return Finding(
        added[worst] <= limit,
        added[worst],
        limit,
        f"Shares of the model's decisions: {leaders}. Features beyond the default groups make {added.sum():.0%}"
        f" in all, and at most {added[worst]:.0%} each.",
        _describe_next_step(training_rows.names[worst]),
        blocking=False,
    )


def _compute_contribution_shares(context: ModelCheckContext) -> Array:
    """How far each feature moves scores within one user's candidates, which is all that can change a list."""
    if not isinstance(ranker := get_fine_ranker(context.ranker), _Contributes):
        raise DoesNotApply(f"{context.card.ranker} does not split its scores by feature")
    rows = context.training_rows.train.subsample(_EXPLAINED_GROUPS)
    # Watched videos come first, so that the cut keeps them: they are where a leak acts.
    groups = np.split(np.arange(len(rows.labels)), np.cumsum(rows.sizes)[:-1])
    groups = [members[np.argsort(~rows.labels[members], kind="stable")[:_EXPLAINED_ROWS]] for members in groups]
    parts = ranker.compute_contributions(rows.features[np.concatenate(groups)])
    ends = np.cumsum([len(members) for members in groups])[:-1]
    spread = np.sum([part.std(axis=0) for part in np.split(parts, ends)], axis=0)
    return spread / max(spread.sum(), 1e-12)


@model_check(order=60)
def check_feature_separation(context: ModelCheckContext) -> Finding:
    training, names, added = (
        _require_min_groups(context.in_training),
        context.training_rows.names,
        context.added_features,
    )
    lower_bounds, limit = training.strength - _STANDARD_ERRORS * training.error, context.limits.max_feature_auc
    # Where a default feature nearly sorts the log, it is an easy log, and another may well do the same.
    leaks = added & (lower_bounds > limit) & (training.strength[~added].max(initial=0.5) < _EASY_AUC)
    worst = int((lower_bounds + leaks).argmax())
    return Finding(
        lower_bounds[worst] <= limit,
        lower_bounds[worst],
        limit,
        f"{names[worst]} alone ranks a watched video above another candidate "
        f"{training.strength[worst]:.1%} of the time in training; "
        f"the figure is its lower bound, {lower_bounds[worst]:.1%}.",
        _describe_next_step(names[worst]),
        blocking=bool(leaks.any()),
        culprits=tuple(names[leaks]),
    )


@model_check(order=70)
def check_feature_precision(context: ModelCheckContext) -> Finding:
    """A feature that knows only some of the labels has a modest AUC, but is never wrong about those."""
    training_rows, limit = context.training_rows, context.limits.max_feature_precision
    suspects = context.added_features & training_rows.personal
    if not suspects.any():
        raise DoesNotApply("no personal feature was added to the default ones")
    found = compute_tail_precision(training_rows.train)
    usual = found[~context.added_features].max(initial=0)
    worst, threshold = int(np.where(suspects, found, -1).argmax()), max(limit, 1 - (1 - usual) / _MISS_RATE_FACTOR)
    return Finding(
        found[worst] <= threshold,
        found[worst],
        threshold,
        f"Where {training_rows.names[worst]} is most extreme, {found[worst]:.0%} of the training rows are watches. "
        f"The best default feature reaches {usual:.0%}.",
        _describe_next_step(training_rows.names[worst]),
        culprits=tuple(training_rows.names[suspects & (found > threshold)]),
    )


@model_check(order=50)
def check_feature_gap(context: ModelCheckContext) -> Finding:
    """A score fitted on the training labels, as an in-sample factorization is, cannot repeat that on the holdout."""
    training, training_rows = _require_min_groups(context.in_training), context.training_rows
    holdout, limit = _require_min_groups(Separation.from_rows(context.holdout_rows)), context.limits.max_feature_gap
    falls = training.strength - holdout.strength
    allowed = _estimate_drift(context, falls) + _STANDARD_ERRORS * np.hypot(training.error, holdout.error)
    excess = np.where(training_rows.personal, falls - allowed, -1)
    worst, is_degraded = int(excess.argmax()), excess > limit
    return Finding(
        not is_degraded.any(),
        excess[worst],
        limit,
        f"{training_rows.names[worst]} has an AUC of {training.strength[worst]:.2f} in training and "
        f"{holdout.strength[worst]:.2f} on the holdout; chance and drift allow a fall of {allowed[worst]:.2f}. "
        f"The figure is the fall beyond that, {excess[worst]:.2f}.",
        _describe_next_step(training_rows.names[worst]),
        # Such a leak cannot inflate the holdout's metrics. A default model that still wins there is served.
        blocking=bool((is_degraded & context.added_features).any()) or compare_with_popularity(context) != "better",
        culprits=tuple(training_rows.names[is_degraded]),
    )


def _estimate_drift(context: ModelCheckContext, falls: Array) -> Array:
    """How far each feature's AUC may fall for honest reasons, which act on the other features too."""
    personal, strength = context.training_rows.personal, context.in_training.strength
    # One hit video swings every feature that knows of it, and a wave of new users dilutes every personal one.
    hit = falls[~personal & ~context.added_features].max(initial=0)
    peers = personal & ~context.added_features & (strength > _INFORMATIVE_AUC)
    dilution = np.median(falls[peers] / (strength[peers] - 0.5)) if peers.any() else 0
    return np.maximum(hit, dilution * (strength - 0.5))


def _require_min_groups(separation: Separation) -> Separation:
    if separation.groups < _MIN_GROUP_COUNT:
        raise DoesNotApply(f"fewer than {_MIN_GROUP_COUNT} users watched a video of their pool")
    return separation


def _describe_next_step(feature: str) -> str:
    return f"Trace how {feature} is computed: it must come from events before each cutoff, and none of its labels."

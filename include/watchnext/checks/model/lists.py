"""Checks on the lists: pool coverage, personalization, overlap and churn, which warn, and length, which blocks."""

from statistics import median

import numpy as np

from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.numerics.types import Array
from watchnext.records import Check, Evaluation

_MIN_USER_COUNT, _SCORED_USERS = 20, 400
_SWEEPS = 20
_PAGE_SIZE, _MIN_FILL_RATE = 20, 0.5
_PERSONALIZATION_HINT = (
    "See that users' histories reach the features, and that training.negatives is `pool` or `mixed`."
)


@model_check(order=180)
def check_pool_coverage(context: ModelCheckContext) -> Finding:
    """Always as a multiple of the popularity pool's, which tells a starved pool from a hard day."""
    coverage, limit = context.evaluation.coverage, context.limits.min_pool_coverage
    if not coverage["popularity_pool"]:
        raise DoesNotApply("not even the popular videos hold a next watch")
    trailing = [_compute_coverage_ratio(day) for _, day in context.trained_history if day.coverage["popularity_pool"]]
    figure = _compute_coverage_ratio(context.evaluation) / max(median(trailing or [1]), 1)
    usual = f" On the trailing days it held {median(trailing):.2f} times the popularity pool's." if trailing else ""
    return Finding(
        figure >= limit,
        figure,
        limit,
        f"The pool holds {coverage['pool']:.1%} of users' next watches; as many popular videos would hold "
        f"{coverage['popularity_pool']:.1%}, and random ones {coverage['random_pool']:.1%}.{usual} "
        f"The figure, {figure:.2f}, is today's multiple of the popularity pool's as a share of the usual one.",
        "A ranker can only order what it is given. Look at candidates.fill, the quotas and the pool's size.",
        blocking=False,
    )


def _compute_coverage_ratio(evaluation: Evaluation) -> float:
    return evaluation.coverage["pool"] / evaluation.coverage["popularity_pool"]


@model_check(order=190)
def check_personalization(context: ModelCheckContext) -> Finding:
    """From scores alone, so it serves any ranker: what is left of them after a value per video and one per user."""
    rows = _select_known_users(context)
    batch = context.fitted_pipeline.create_batch(context.holdout.users.take(rows[:: -(-len(rows) // _SCORED_USERS)]))
    candidates, scores = context.ranker.create_scorer(context.fitted_pipeline)(batch)
    scored = np.isfinite(scores)
    users, videos, left = np.nonzero(scored)[0], candidates[scored], scores[scored].astype(float)
    left -= _compute_group_means(users, left)
    total = left @ left
    for _ in range(_SWEEPS):
        left -= _compute_group_means(videos, left)
        left -= _compute_group_means(users, left)
    share = left @ left / max(total, 1e-12)
    return Finding(
        share >= context.limits.min_personal_share,
        share,
        context.limits.min_personal_share,
        f"For users with a history, {share:.1%} of the variance in scores depends on who is asking.",
        _PERSONALIZATION_HINT,
        blocking=False,
    )


def _compute_group_means(groups: Array, values: Array) -> Array:
    return (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]


@model_check(order=200)
def check_list_overlap(context: ModelCheckContext) -> Finding:
    lists = context.outcome.top20[_select_known_users(context)]
    counts = np.bincount(lists[lists >= 0])
    overlap = (counts * (counts - 1)).sum() / max(counts.sum() * (len(lists) - 1), 1)
    return Finding(
        overlap <= context.limits.max_list_overlap,
        overlap,
        context.limits.max_list_overlap,
        f"Two users with a history share {overlap:.0%} of their top 20, on average.",
        _PERSONALIZATION_HINT,
        blocking=False,
    )


@model_check(order=210)
def check_list_churn(context: ModelCheckContext) -> Finding:
    """Both models rank on the same day's data, so new videos and new watches are not counted as churn."""
    if context.reference is None or context.reference_outcome is None:
        raise DoesNotApply("there is no reference model whose lists would be replaced")
    new, old = context.outcome.top20, context.reference_outcome.top20
    replaced = (new >= 0) & ~(new[:, :, None] == old[:, None, :]).any(axis=2)
    churn = replaced.sum() / max((new >= 0).sum(), 1)
    return Finding(
        churn <= context.limits.max_list_churn,
        churn,
        context.limits.max_list_churn,
        f"The model replaces {churn:.0%} of the top 20 that the model of {context.reference.day} gives the same users.",
        "Expected after a change of ranker. Otherwise training is unstable: look for too few training rows.",
        blocking=False,
    )


def _select_known_users(context: ModelCheckContext) -> Array:
    rows = np.flatnonzero(context.holdout.users.counts > 0)
    if len(rows) < _MIN_USER_COUNT:
        raise DoesNotApply(f"fewer than {_MIN_USER_COUNT} of the holdout's users have a history")
    return rows


def check_list_length(lengths: Array, available_counts: Array, list_size: int, is_blocking: bool) -> Check:
    """Compares each sampled user's list length with the number of videos that the user may be shown, up to a page.

    The first row is the fallback list, which must never be empty.
    """
    expected_lengths = np.minimum(available_counts, min(list_size, _PAGE_SIZE))
    fill_rate = np.minimum(lengths, expected_lengths).sum() / max(expected_lengths.sum(), 1)
    is_filled = bool(fill_rate >= _MIN_FILL_RATE and lengths[0] > 0)
    return Check(
        name="list_length",
        passed=is_filled,
        figure=fill_rate,
        threshold=_MIN_FILL_RATE,
        detail=f"Lists hold {lengths.mean():.1f} of list_size={list_size} videos on average, and fill {fill_rate:.0%} "
        f"of the top {_PAGE_SIZE} positions for which a video is available. The fallback list holds {lengths[0]}.",
        next_step="" if is_filled else "Raise rules.max_per_uploader and rules.max_per_tag, and check removals.",
        blocking=is_blocking,
    )

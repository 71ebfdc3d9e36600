"""Checks for implausible gains in NDCG@20. Each fails only if the paired interval rules out chance."""

import math
from dataclasses import replace
from itertools import pairwise
from statistics import median

from watchnext.checks.gate import Move, classify_difference, compute_noise_floor, format_interval
from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.dataset.interactions import DAY
from watchnext.records import Difference, Evaluation, ModelCard, Replay

_IMPLAUSIBLE_LIFT = 3.0
_MIN_DAY_COUNT = 2
_MIN_GROWTH_FACTOR = 1.1
_MAX_EDITED_SHARE = 0.01  # of a table's rows
_UNPAIRED_NOTE = " The earlier release recorded no per-user results, so a jump only warns."
_LEAK_HINT = "Read `attribution` for what changed, and look there for anything that can see the holdout."


@model_check(order=90)
def check_metric_jump(context: ModelCheckContext) -> Finding:
    """Against the reference model on the same users and days, so that an easy day is no jump; and against a replay."""
    findings = []
    if context.reference and context.reference.trained:
        findings.append(_check_jump_over_reference(context))
    if (replay := context.evaluation.replay) and replay.trained:
        findings.append(_check_jump_in_replay(context, replay))
    if not findings:
        return _check_first_model(context)
    return max(findings, key=lambda found: (found.blocking and not found.passed, not found.passed, found.figure))


def _check_jump_in_replay(context: ModelCheckContext, replay: Replay) -> Finding:
    """Detects a leak in new code, which also raises the rescored reference or makes it unusable."""
    ratio, low = _compute_replay_ratio(replay)
    limit, floor = context.limits.max_jump, compute_noise_floor(context.limits, replay.recorded_ndcg20)
    return Finding(
        not (ratio > limit and low > math.sqrt(limit) and replay.difference.mean > floor),
        ratio,
        limit,
        f"Retrained on {replay.day}, the new code scores {ratio:.2f} times the recorded NDCG@20, a difference of "
        f"{format_interval(replay.difference)}." + _UNPAIRED_NOTE * (not replay.paired),
        "Look in the deployed code for a retriever or feature that can see the holdout.",
        blocking=replay.paired,
    )


def _check_jump_over_reference(context: ModelCheckContext) -> Finding:
    ratio, low = _compute_system_ratio(context.evaluation, "reference")
    limit, difference = context.limits.max_jump, context.evaluation.differences["reference"]["all"]
    floor = compute_noise_floor(context.limits, context.evaluation.metrics["reference"]["all"].ndcg20)
    found = Finding(
        not (ratio > limit and low > math.sqrt(limit) and difference.mean > floor),
        ratio,
        limit,
        f"NDCG@20 is {ratio:.2f} times the reference model's on the same users, "
        f"a difference of {format_interval(difference)}.",
        _LEAK_HINT,
    )
    return _waive_for_log_growth(context, found)


def _waive_for_log_growth(context: ModelCheckContext, found: Finding) -> Finding:
    """On a young log a day's events can legitimately double the figure, and a hold would last until someone promotes.

    Events are cut by their time, so a new leak needs new code, new settings, or a table that was rewritten.
    """
    live, replay = context.reference, context.evaluation.replay
    if not found.passed and live is None and replay and not replay.paired:
        return replace(found, detail=found.detail + _UNPAIRED_NOTE, blocking=False)
    if found.passed or live is None or _was_changed(live, context.card):
        return found
    dataset, start = context.holdout.dataset, context.holdout.start
    earlier_count = dataset.count_user_events(start - (context.card.day - live.day).days * DAY).sum()
    growth = dataset.count_user_events(start).sum() / max(earlier_count, 1)
    if growth < _MIN_GROWTH_FACTOR or context.compute_rewritten_share(live) > _MAX_EDITED_SHARE:
        return found
    explanation = (
        f"The log has grown by {growth - 1:.0%} since {live.day} and nothing else changed, so this only warns."
    )
    return replace(found, detail=f"{found.detail} {explanation}", blocking=False)


def _was_changed(before: ModelCard, after: ModelCard) -> bool:
    return (before.code_hash, before.settings_hash) != (after.code_hash, after.settings_hash)


def _check_first_model(context: ModelCheckContext) -> Finding:
    """A warning: the next episode of a series is legitimately predictable, and a hold would serve popularity."""
    ndcg, (lift, low) = _get_ndcg(context.evaluation), _compute_system_ratio(context.evaluation, "popularity")
    return Finding(
        not (ndcg > context.limits.max_first_ndcg and low > _IMPLAUSIBLE_LIFT),
        ndcg,
        context.limits.max_first_ndcg,
        f"With no trained model to compare with: NDCG@20 is {ndcg:.4f}, {lift:.2f} times popularity's.",
        "Nearly every next watch was predicted. Look for a feature or an attribute that was written after the fact.",
        blocking=False,
    )


@model_check(order=100)
def check_lift_jump(context: ModelCheckContext) -> Finding:
    """Detects what inflates the reference's metrics too, such as a leak in code or data that both read."""
    earlier, limit = [evaluation for _, evaluation in context.trained_history], context.limits.max_lift_rise
    if not earlier:
        raise DoesNotApply("no earlier day has a trained model")
    lift, low = _compute_system_ratio(context.evaluation, "popularity")
    usual = max(_compute_typical_value([_compute_system_ratio(day, "popularity")[0] for day in earlier]), 1)
    # The lift also rises when the most popular videos decline. Then the model itself gains nothing.
    own = _get_ndcg(context.evaluation) / max(_compute_typical_value([_get_ndcg(day) for day in earlier]), 1e-9)
    found = Finding(
        min(low / usual, own) <= limit,
        min(lift / usual, own),
        limit,
        f"NDCG@20 is {lift:.2f} times popularity's (at least {low:.2f}), where {usual:.2f} is usual, "
        f"and {own:.2f} times its own usual level. The figure is the lesser rise, {min(lift / usual, own):.2f}.",
        f"If the reference model gained as much, the cause is in the data or in code that both use. {_LEAK_HINT}",
    )
    return _waive_for_log_growth(context, found)


def _compute_typical_value(newest_first: list[float]) -> float:
    return max(median(newest_first), newest_first[0])


def _get_ndcg(evaluation: Evaluation) -> float:
    return evaluation.metrics["model"]["all"].ndcg20


@model_check(order=110)
def check_metric_creep(context: ModelCheckContext) -> Finding:
    """Changes that each pass as a small gain, and that the lift over popularity confirms were kept."""
    days = [(context.card, context.evaluation), *context.trained_history]
    if len(days) <= _MIN_DAY_COUNT:
        raise DoesNotApply(f"it needs {_MIN_DAY_COUNT} earlier days with a trained model")
    gain, variance, worst = 1.0, 0.0, (0.0, 1.0, 1.0, days[1][0].day)
    lift = _compute_system_ratio(context.evaluation, "popularity")[0]
    for (card, evaluation), (earlier, then) in pairwise(days):
        # A mere retrain is no step, and nor is a day that was measured against another model, or against none.
        gains = []
        if _was_changed(earlier, card) and evaluation.reference_key == earlier.key:
            gains.append(_compute_system_ratio(evaluation, "reference"))
        if (replay := evaluation.replay) and replay.paired and replay.model_key == earlier.key:
            gains.append(_compute_replay_ratio(replay))
        ratio, low = max(gains, default=(1, 1))
        gain, variance = gain * ratio, variance + (1 - low / max(ratio, 1e-9)) ** 2
        # A retrain beats a day-old model a little every day without the lift rising; the lesser figure is real.
        rise = lift / max(_compute_system_ratio(then, "popularity")[0], 1e-9)
        worst = max(worst, (min(gain * (1 - math.sqrt(variance)), rise), gain, rise, earlier.day))
    figure, gain, rise, since = worst
    return Finding(
        figure <= context.limits.max_creep,
        figure,
        context.limits.max_creep,
        f"Since {since}, the gains on days with new code or settings multiply to {gain:.2f}, "
        f"and the lift over popularity is {rise:.2f} times what it was. "
        f"The figure is the lesser of the two after allowing for chance, {figure:.2f}.",
        f"Go through what changed on each day since {since}, with `watchnext report --day`.",
    )


def compare_with_popularity(context: ModelCheckContext) -> Move:
    return classify_difference(context.evaluation.differences["popularity"]["all"], _compute_popularity_floor(context))


def _compute_popularity_floor(context: ModelCheckContext) -> float:
    return compute_noise_floor(context.limits, context.evaluation.metrics["popularity"]["all"].ndcg20)


@model_check(order=170)
def check_beats_popularity(context: ModelCheckContext) -> Finding:
    """A slow decline passes the comparison with the reference model one day at a time, but not this one."""
    difference = context.evaluation.differences["popularity"]["all"]
    return Finding(
        compare_with_popularity(context) != "worse",
        difference.mean,
        -_compute_popularity_floor(context),
        f"NDCG@20 differs from popularity's by {format_interval(difference)}.",
        "Read `pool_coverage` and `attribution`.",
    )


def _compute_system_ratio(evaluation: Evaluation, system: str) -> tuple[float, float]:
    """The model's NDCG@20 as a multiple of a system's, and the least that the paired interval allows."""
    metrics, difference = evaluation.metrics[system]["all"], evaluation.differences[system]["all"]
    return _compute_ratio(difference, metrics.ndcg20, metrics.users)


def _compute_replay_ratio(replay: Replay) -> tuple[float, float]:
    return _compute_ratio(replay.difference, replay.recorded_ndcg20, replay.users)


def _compute_ratio(difference: Difference, baseline_ndcg: float, user_count: int) -> tuple[float, float]:
    # Clamp the baseline's NDCG@20 to at least 1 / `user_count`, so that the ratio is finite.
    level = max(baseline_ndcg, 1 / user_count)
    # The baseline's own NDCG@20 may be underestimated by a similar sampling error.
    return 1 + difference.mean / level, 1 + difference.low / (level + (difference.mean - difference.low) / 2)

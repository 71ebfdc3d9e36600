"""The verdict on a model: held by a failed check, rejected if it is worse beyond noise, and otherwise passed."""

from typing import Literal

from watchnext.records import Check, Decision, Difference, Evaluation, ModelCard
from watchnext.settings import Settings
from watchnext.settings.checks import CheckSettings

Move = Literal["better", "worse", "noise"]

REGRESSION_CHECKS = ("code_regression", "beats_popularity")

_FLOOR_LEVEL = 0.16  # the NDCG@20 up to which retrains stay within the floor as it is set
_BASELINE_NAMES = {"reference": "the reference model", "popularity": "popularity"}
_METRIC_NAMES = {"watches": "NDCG@20", "watch_time": "NDCG@20 by watch time", "likes": "NDCG@20 on likes"}
_MOVES = {"better": "Better than", "worse": "Worse than", "noise": "Within noise of"}


def compute_noise_floor(limits: CheckSettings, level: float) -> float:
    """`level` is the baseline's NDCG@20.

    A fixed floor would pass any model where NDCG@20 is tiny. Where it is large, it would reject retrains for the
    variance of training, which the paired interval does not include.
    """
    return min(limits.noise_floor * max(1, level / _FLOOR_LEVEL), limits.max_floor_share * level)


def classify_difference(difference: Difference, floor: float) -> Move:
    """Only a move beyond both its paired interval and the floor counts."""
    if difference.low > 0 and difference.mean > floor:
        return "better"
    return "worse" if difference.high < 0 and difference.mean < -floor else "noise"


def format_interval(difference: Difference) -> str:
    return f"{difference.mean:+.4f} (95%: {difference.low:+.4f} to {difference.high:+.4f})"


def select_holding_checks(checks: list[Check]) -> list[Check]:
    """The failed checks that need a person's review, such as those that indicate a leak."""
    return [check for check in checks if check.blocking and not check.passed and check.name not in REGRESSION_CHECKS]


def check_fallback(card: ModelCard, reference: ModelCard | None, live_card: ModelCard | None) -> list[Check]:
    """A failed check if the popularity fallback would replace a trained model without being compared with one."""
    if not (card.note and live_card and live_card.trained) or (reference and reference.trained):
        return []
    detail = f"{card.note} It cannot be compared with the trained live model, so it does not replace it."
    next_step = "Look at what changed in retrieval, `horizon_days` or the source's history."
    return [Check(name="fallback", passed=False, figure=None, threshold=None, detail=detail, next_step=next_step)]


def decide(settings: Settings, card: ModelCard, evaluation: Evaluation, checks: list[Check]) -> Decision:
    quality = _check_quality(settings.checks, card, evaluation)
    holding_checks = select_holding_checks(checks)
    regressions = [check for check in checks if check.name in REGRESSION_CHECKS and not check.passed]
    checks = [*checks, quality]
    if holding_checks:
        names = ", ".join(check.name for check in holding_checks)
        return Decision(outcome="held", summary=f"Held by {names}: {holding_checks[0].detail}", checks=checks)
    if regressions and (quality.passed or regressions[0].name == "code_regression"):
        return Decision(outcome="rejected", summary=f"Regression: {regressions[0].detail}", checks=checks)
    if regressions:
        return Decision(outcome="rejected", summary=f"Regression: {quality.detail}", checks=checks)
    return Decision(outcome="passed" if quality.passed else "rejected", summary=quality.detail, checks=checks)


def _check_quality(limits: CheckSettings, card: ModelCard, evaluation: Evaluation) -> Check:
    def create_unmeasured_check(passed: bool, detail: str) -> Check:
        step = "" if passed else "Look at the holdout's days in the source, and at what counts as a qualified watch."
        return Check(name="quality", passed=passed, figure=None, threshold=None, detail=detail, next_step=step)

    if not card.trained and not card.note:
        return create_unmeasured_check(
            True, f"The fixed rule {card.ranker} was chosen, so the quality gate is skipped."
        )
    if card.note and not evaluation.reference_key:
        return create_unmeasured_check(True, card.note)
    if not evaluation.metrics:
        labels = "liked" if card.recipe.get("objective") == "likes" else "qualified"
        cause = f"The holdout has no {labels} watches" if card.trained else card.note
        return create_unmeasured_check(
            False, f"{cause.rstrip('.')}, and a model that was not measured never replaces the live one."
        )
    baseline = "reference" if evaluation.reference_key else "popularity"
    difference, level = evaluation.differences[baseline]["all"], evaluation.metrics[baseline]["all"].ndcg20
    # The popularity fallback gets no noise floor against a model that is already live.
    floor = 0 if card.note else compute_noise_floor(limits, level)
    move = classify_difference(difference, floor)
    passed = difference.mean >= 0 if card.note else move != "worse"
    metric = _METRIC_NAMES[card.recipe.get("objective", "watches")]
    detail = (
        f"{_MOVES[move if passed else 'worse']} {_BASELINE_NAMES[baseline]}: "
        f"{metric} {level + difference.mean:.4f} against {level:.4f}, a difference of {format_interval(difference)}."
    )
    if move == "noise" and not difference.low <= 0 <= difference.high:
        detail += f" That is below the noise floor of {floor:.4f}."
    return Check(
        name="quality",
        passed=passed,
        figure=difference.mean,
        threshold=-floor,
        detail=f"{card.note} {detail}".strip(),
        next_step=""
        if passed
        else "Read the `attribution` check for what changed, and the segments for which users lost.",
    )

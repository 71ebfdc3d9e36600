"""Refuses a model whose code scores worse than the earlier code did on the same day's data."""

from watchnext.checks.gate import classify_difference, compute_noise_floor, format_interval
from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check


@model_check(order=160)
def check_code_regression(context: ModelCheckContext) -> Finding:
    """The reference is rescored by the new code, so a defect lowers both sides of `quality`. A replay does not."""
    replay = context.evaluation.replay
    if replay is None:
        raise DoesNotApply("there is no stored snapshot of a passed model from other code to replay")
    floor = compute_noise_floor(context.limits, replay.recorded_ndcg20)
    return Finding(
        classify_difference(replay.difference, floor) != "worse",
        replay.difference.mean,
        -floor,
        f"Retrained on {replay.day}, the new code scores NDCG@20 {replay.ndcg20:.4f} against the recorded "
        f"{replay.recorded_ndcg20:.4f}, a difference of {format_interval(replay.difference)}.",
        "Revert or fix the deploy, then run the day again. If the loss is intended, promote this model.",
    )

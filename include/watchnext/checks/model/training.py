"""Warnings on early stopping and tuned settings. The holdout's metrics stay valid either way."""

from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.model.search_space import describe_edge_values, get_search_space


@model_check(order=140)
def check_early_stopping(context: ModelCheckContext) -> Finding:
    training, limit = context.card.training, context.limits.min_trees
    if "trees" not in training:
        raise DoesNotApply(f"{context.card.ranker} has no trees")
    detail = f"The model has {training['trees']} trees."
    if curve := training.get("learning_curve"):
        best = max(curve, key=lambda look: look["ndcg20"])
        detail += f" On users kept out of training, NDCG@20 was best at {best['trees']}."
    return Finding(
        training["trees"] >= limit,
        training["trees"],
        limit,
        detail,
        "See that stopping reads the real metric, and that training.max_trees and the learning rate are as meant.",
        blocking=False,
    )


@model_check(order=150)
def check_tuned_range(context: ModelCheckContext) -> Finding:
    if not get_search_space(context.model_settings):
        raise DoesNotApply(f"{context.card.ranker} has no tuned settings")
    edges = describe_edge_values(context.model_settings)
    return Finding(
        not edges,
        len(edges),
        0,
        f"{'; '.join(edges) or 'Every tuned setting is inside its range'}.",
        "A search that ends at an edge is often chasing a fault. Test a middling value with `watchnext compare`.",
        blocking=False,
    )

"""Checks that the metric was computed on unseen days, and on the lists that users would get."""

from datetime import UTC, datetime

import numpy as np

from watchnext.checks.gate import classify_difference, compute_noise_floor, format_interval
from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.dataset.interactions import DAY, Dataset
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.metrics import compute_graded_metrics
from watchnext.model.retrieval.factorization.retriever import OutOfFoldRetriever
from watchnext.model.retrieval.popularity import RecentPopularityRetriever
from watchnext.numerics.types import Array
from watchnext.records import ModelCard


@model_check(order=10)
def check_time_windows(context: ModelCheckContext) -> Finding:
    """Reads the windows that were used, not those that the settings imply, and then the fitted parts themselves."""
    start = context.holdout.start
    ends = {
        "the ranker's labels": _get_labels_end(context.card),
        "the log given to the ranker": _find_events_end(context.training_data.load_dataset()),
        "the sources and features": context.fitted_pipeline.cutoff,
    }
    faults = {part: f"{part} run to {_format_timestamp(end)}" for part, end in ends.items() if end > start}
    for part, count in _count_known_unseen_videos(context).items():
        if count:
            faults[part] = f"{part} knows {count:,} videos that had no event until then"
    found = "; ".join(faults.values()) or "nothing fitted reaches into it"
    detail = f"The holdout begins at {_format_timestamp(start)}, and {found}."
    if context.reference and (overlap := _get_labels_end(context.reference) - start) > 0:
        detail += f" The reference model's labels cover {overlap / DAY:g} of its days, which inflates its metrics."
    next_step = "This is a fault in the code that cuts the log. No figure of this run can be trusted."
    return Finding(not faults, len(faults), 0, detail, next_step)


def _find_events_end(dataset: Dataset) -> int:
    events, firsts, stops = dataset.histories
    return int(events.take(stops[stops > firsts] - 1).ts.max(initial=-1)) + 1


def _get_labels_end(card: ModelCard) -> int:
    ends = [end for _, end in card.training.get("label_windows", [])]
    return max([*ends, card.training.get("fitted_until", 0)])


def _count_known_unseen_videos(context: ModelCheckContext) -> dict[str, int]:
    """A video first seen in the holdout has no factors and no popularity, unless a fit has seen the holdout."""
    dataset, generator, start = context.holdout.dataset, context.fitted_pipeline.generator, context.holdout.start
    unseen = np.ones(len(dataset.videos), bool)
    for events in dataset.iterate_chunks():
        unseen[events.video[events.ts < start]] = False
    is_new = (
        dataset.videos.published_at > start - context.model_settings.horizon
    )  # these borrow the popularity of their peers
    known = {}
    for name, retriever in generator.retrievers.items():
        if isinstance(retriever, OutOfFoldRetriever):
            known[f"the {name} retriever"] = int(np.count_nonzero(retriever.row_of[unseen] >= 0))
        elif isinstance(retriever, RecentPopularityRetriever):
            known[f"the {name} retriever"] = int(np.count_nonzero(retriever.scores[unseen & ~is_new]))
    return known


def _format_timestamp(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


@model_check(order=20)
def check_metric_audit(context: ModelCheckContext) -> Finding:
    """The lists themselves have no ties, so they earn the reported figure only if ties were counted fairly."""
    if context.model_settings.list_size < 20:
        raise DoesNotApply("the lists are shorter than the metric's 20 positions")
    listed = _compute_list_ndcg(context)
    excess, floor = (
        compute_paired_difference(context.outcome.ndcg20 - listed),
        compute_noise_floor(context.limits, listed.mean()),
    )
    # A fair metric averages over the orders of tied videos, of which the lists are one, and may be an unlucky one.
    credits_ties = context.outcome.optimistic_ndcg20.mean() - context.outcome.ndcg20.mean() < excess.mean
    return Finding(
        not (classify_difference(excess, floor) == "better" and credits_ties),
        excess.mean,
        floor,
        f"The lists that users would get score {listed.mean():.4f}; the reported NDCG@20 differs from that by "
        f"{format_interval(excess)}.",
        "The metric credits what the lists do not deliver. See how it ranks tied scores.",
    )


def _compute_list_ndcg(context: ModelCheckContext) -> Array:
    truth, lists, width = context.holdout.truth, context.outcome.top20, len(context.holdout.dataset.videos)
    users = np.arange(len(truth)) * width
    relevant = np.isin(users[:, None] + lists, np.repeat(users, truth.counts) + truth.videos)
    gains = relevant if truth.gains is None else relevant * truth.to_gains(context.outcome.top20)
    return compute_graded_metrics(np.where(lists >= 0, -np.arange(lists.shape[1]), -np.inf), gains, truth, 20)[0]


@model_check(order=130)
def check_tied_scores(context: ModelCheckContext) -> Finding:
    """A warning: the gate reads the fair figure, so ties win nothing. They do mean that ids order the lists."""
    outcome, limit = context.outcome, context.limits.max_tied_share
    share = outcome.tied_share.mean()
    return Finding(
        share <= limit,
        share,
        limit,
        f"{share:.1%} of users' 20 best scores are tied. NDCG@20 is {outcome.ndcg20.mean():.4f}, and would be "
        f"{outcome.optimistic_ndcg20.mean():.4f} if each tied video counted as the first.",
        "The model cannot tell these videos apart. Look for too few trees or leaves, or for constant features.",
        blocking=False,
    )

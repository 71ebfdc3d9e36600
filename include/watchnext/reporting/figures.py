"""Number formats and summaries that the text reports and the pages share."""

from collections import Counter
from decimal import Decimal
from typing import NamedTuple

from watchnext.records import Check, Evaluation


class RetrieverSummary(NamedTuple):
    name: str
    recall: float
    ndcg20: float | None  # of its own order; None in reports of release 0.1.0
    pool_video_count: float  # the mean number of a user's pool that it proposed
    data_share: float | None  # of the events that its fit used; None if it does not sample


def format_figure(value: float | None) -> str:
    """Four significant digits, but never an exponent: 12,611 and 0.000012."""
    if value is None:
        return ""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return format(Decimal(f"{value:.4g}") if abs(value) >= 1e-6 else Decimal(0), "f")


def summarize_checks(checks: list[Check]) -> str:
    statuses = Counter(check.status for check in checks)
    summary = f"{statuses['passed']} of {len(checks) - statuses['skipped']} checks passed"
    return summary + (f", {statuses['skipped']} skipped" if statuses["skipped"] else "")


def summarize_retrievers(evaluation: Evaluation) -> list[RetrieverSummary]:
    """By descending recall. Pool videos are counts, because overlapping shares would sum to more than 100%."""
    pool_size = evaluation.funnel.get("pool", evaluation.funnel.get("coarse", 0))
    ndcg, data_shares = evaluation.retriever_ndcg20, evaluation.data_shares
    summaries = [
        RetrieverSummary(name, evaluation.coverage[name], ndcg.get(name), share * pool_size, data_shares.get(name))
        for name, share in evaluation.pool_share.items()
    ]
    return sorted(summaries, key=lambda summary: -summary.recall)

"""Formats comparisons and tuning results for a terminal or a task log."""

from rich.console import Group

from watchnext.checks.gate import format_interval
from watchnext.reporting.report_text import build_table, format_provenance, format_randomized, to_plain_text
from watchnext.tuning.compare import Comparison
from watchnext.tuning.search import TuningResult

_MAX_SHOWN_TRIALS = 5


def format_comparison(result: Comparison) -> Group:
    rows = [
        (
            row.name,
            f"{row.ndcg20:.4f}",
            f"{row.recall100:.3f}",
            format_interval(row.difference) if row.difference else "",
            (row.verdict or "") + ", but leaking" * bool(row.leaks),
        )
        for row in result.rows
    ]
    title = f"Holdouts ending {', '.join(map(str, result.days))}: {result.users:,} users"
    return Group(
        build_table(title, ("", "NDCG@20", "Recall@100", "Difference in NDCG@20", "Verdict"), rows),
        to_plain_text(
            f"A difference is noise if its interval contains 0, or if it is smaller than {result.noise_floor:.4f}."
        ),
        *(format_provenance(row.name, row.provenance) for row in result.rows if row.provenance),
        *([format_randomized(result.randomized)] if result.randomized else []),
        *(
            to_plain_text(f"{row.name} would be held by {check.name}: {check.detail} {check.next_step}", "red")
            for row in result.rows
            for check in row.leaks
        ),
    )


def format_tuning_result(result: TuningResult) -> Group:
    best = sorted(result.trials, key=lambda trial: -trial.ndcg20)[:_MAX_SHOWN_TRIALS]
    rows = [(f"{trial.ndcg20:.4f}", *(f"{value:g}" for value in trial.values.values())) for trial in best]
    title = f"Best of {len(result.trials)} trials, where the base scores {result.base_ndcg20:.4f}"
    return Group(
        build_table(title, ("NDCG@20", *best[0].values), rows),
        format_comparison(result.confirmation),
        *(to_plain_text(f"Warning: {edge}.", "yellow") for edge in result.edges),
        to_plain_text(result.summary),
    )

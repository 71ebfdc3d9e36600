"""Reports and lists as text, for a terminal or a task's log."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from watchnext.records import INCUMBENT, Check, Evaluation, ListsProvenance, RandomizedEstimate
from watchnext.registry.attempts import Attempt
from watchnext.reporting.figures import format_figure, summarize_checks, summarize_retrievers
from watchnext.reporting.report import Report
from watchnext.reporting.status import Status
from watchnext.reporting.user_list import Listed, SimilarVideos, UserList

_MAX_BLOCKED_IDS = 20
_CHECK_LABELS = {
    "passed": ("ok", "green"),
    "skipped": ("skipped", "dim"),
    "warning": ("warning", "yellow"),
    "failed": ("FAILED", "red"),
}
_COLOURS = {"published": "green", "archived": "cyan", "rejected": "yellow", "held": "red", "bad_data": "red"}


def to_plain_text(text: object, style: str = "") -> Text:
    """Ids, titles and reasons are other people's text: no markup, and no control codes for the terminal."""
    return Text("".join(char if char.isprintable() else " " for char in str(text)), style)


def build_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, title=to_plain_text(title, "bold"), title_justify="left", pad_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(
            *(cell if isinstance(cell, Text) else to_plain_text("" if cell is None else cell) for cell in row)
        )
    return result


def format_verdict(verdict: str | None) -> Text:
    return Text(verdict or "", _COLOURS.get(verdict or "", ""))


def render_to_string(content: RenderableType) -> str:
    file = io.StringIO()
    Console(file=file, width=120).print(content)
    return file.getvalue()


def format_brief_report(report: Report) -> Group:
    """The verdict, the ranker beside the baselines, and any check that failed."""
    parts = list(_format_headline(report))
    if report.evaluation and report.evaluation.metrics:
        parts += ["", _format_quality(report.evaluation, "all"), *_format_excluded_share(report.evaluation)]
    if failed := [check for check in report.checks if not check.passed]:
        parts.append(_format_checks("Failed checks", failed))
    return Group(*parts)


def format_full_report(report: Report) -> Group:
    parts = [*_format_headline(report), ""]
    if evaluation := report.evaluation:
        parts += [
            _format_quality(evaluation, segment, is_detailed=True) for segment in evaluation.metrics.get("model", {})
        ]
        parts += _format_evaluation_details(evaluation)
    parts.append(_format_checks(f"Checks: {summarize_checks(report.checks)}", report.checks))
    if report.attempts[1:]:
        parts.append(_format_attempts(f"Attempts at {report.day}", report.attempts))
    costs = [(cost.step, f"{cost.seconds:.1f}", cost.peak_megabytes) for cost in report.steps]
    parts.append(build_table("Cost", ("Step", "Seconds", "Peak MB"), costs))
    lineage = report.lineage
    parts.append(
        to_plain_text(f"Snapshot {lineage.snapshot_id}, settings {lineage.settings_hash}, code {lineage.code_hash}.")
    )
    if lineage.reference_version:
        parts.append(to_plain_text(f"Changed since version {lineage.reference_version}: {', '.join(lineage.changed)}."))
    parts += [to_plain_text(f"  {key}: {old} -> {new}") for key, (old, new) in lineage.changed_settings.items()]
    return Group(*parts)


def format_provenance(system: str, provenance: ListsProvenance) -> Text:
    return to_plain_text(f"{system}: {provenance.note}", "" if provenance.timing == "before_holdout" else "yellow")


def format_randomized(estimates: dict[str, RandomizedEstimate]) -> Table:
    outcomes = list(estimates["random"].rates)
    rows = [
        (
            system,
            f"{estimate.impressions:,}",
            *(estimate.rates[name].format_with_margin() if name in estimate.rates else "" for name in outcomes),
            estimate.leads["qualified"].format_with_margin("+") if estimate.leads else "",
        )
        for system, estimate in estimates.items()
    ]
    headers = ("", "Impressions", *outcomes, "Model's lead in qualified")
    return build_table("When shown: outcomes per randomized impression, with 95% intervals", headers, rows)


def format_user_list(result: UserList) -> Group:
    subject = f"User {result.user_id}" + (" has no list, and gets the fallback" if result.fallback else "")
    arm = f", arm {result.arm} of {result.experiment}" if result.arm else ""
    heading = to_plain_text(f"{subject}: {result.day}, version {result.model_version}{arm}", "bold")
    row_tables = [_build_video_table(f"Row {row.heading}", row.videos) for row in result.rows]
    if (explanation := result.explanation) is None:
        return Group(heading, _build_video_table("", result.videos), *row_tables)

    watches = [(f"{item.at:%Y-%m-%d %H:%M}", item.video_id, item.title, item.outcome) for item in explanation.watches]
    rows = [
        (
            item.rank,
            _join_lines([item.video_id, item.title]),
            _join_lines(video.title or video.video_id for video in reasons.because_you_watched),
            ", ".join(reasons.proposed_by),
            _join_lines(f"{total:+.2f} {label}" for label, total in reasons.main_contributions.items()),
        )
        for item in result.videos
        if (reasons := item.why)
    ]
    return Group(
        heading,
        *([to_plain_text(explanation.note, "yellow")] if explanation.note else []),
        "",
        build_table(
            f"Recent watches ({len(watches)} of {explanation.events:,})", ("UTC", "Video", "Title", ""), watches
        ),
        build_table("The list", ("Rank", "Video", "Because you watched", "Retrievers", "Score contributions"), rows),
        *row_tables,
    )


def _join_lines(lines: Iterable[str | None]) -> Text:
    return Text("\n").join(to_plain_text(line) for line in lines if line)


def format_similar_videos(result: SimilarVideos) -> Group:
    heading = f"Similar to {result.title or result.video_id}: {result.day}, version {result.model_version}"
    return Group(to_plain_text(heading, "bold"), _build_video_table("", result.videos))


def _build_video_table(title: str, videos: list[Listed]) -> RenderableType:
    return build_table(
        title, ["Rank", "Video", "Title"], [(video.rank, video.video_id, video.title) for video in videos]
    )


def format_model_table(models: list[dict[str, Any]]) -> Table:
    def row(model: dict[str, Any]) -> tuple[Any, ...]:
        figures = _format_number(model["ndcg20"], ".4f"), _format_number(model["popularity_ndcg20"], ".4f")
        flags = ", ".join(flag for flag in ("live", "pinned", "promoted", "expired") if model[flag])
        return model["version"], model["day"], model["ranker"], format_verdict(model["verdict"]), *figures, flags

    return build_table("", ("Version", "Day", "Ranker", "Verdict", "NDCG@20", "Popularity's", ""), map(row, models))


def format_status(status: Status) -> Group:
    parts: list[RenderableType] = [to_plain_text(f"Feed {status.feed} has no live lists yet.")]
    if live := status.live:
        pin = f", pinned since {live.pinned_at:%Y-%m-%d %H:%M} UTC" if live.pinned_at else ""
        parts = [
            to_plain_text(f"Feed {status.feed}: version {live.version} ({live.ranker}) is live{pin}.", "bold"),
            to_plain_text(
                f"Lists for {live.users:,} users, from {live.day}, which ended {live.age_hours:,.0f} hours ago."
            ),
            to_plain_text(f"A rollback would restore {f'version {live.previous}' if live.previous else 'nothing'}."),
        ]
    if status.blocked:
        shown = ", ".join(status.blocked[:_MAX_BLOCKED_IDS]) + (", ..." if status.blocked[_MAX_BLOCKED_IDS:] else "")
        parts.append(to_plain_text(f"Blocked videos ({len(status.blocked):,}): {shown}"))
    if status.unfinished:
        parts.append(to_plain_text(f"Running or interrupted: {', '.join(map(str, status.unfinished))}"))
    if waiting_days := [str(attempt.day) for attempt in status.attempts if attempt.state == "waiting"]:
        parts.append(to_plain_text(f"Waiting for the source: {', '.join(waiting_days)}"))
    parts += [to_plain_text(f"{entry['name']} is accepted until {entry['last_day']}.") for entry in status.acceptances]
    for sink in status.sinks:
        state = "is current" if sink.is_current else f"lags by {sink.lag_seconds / 60:,.0f} minute(s)"
        parts.append(to_plain_text(f"Sink {sink.name} ({sink.type}) {state}."))
    parts += [to_plain_text(f"! {problem.text}", "red") for problem in status.problems]
    if runs := [(run["day"], format_verdict(run["verdict"]), run["version"], run["summary"]) for run in status.runs]:
        parts += ["", build_table("Last verdicts", ("Day", "Verdict", "Version", "Why"), runs)]
    if status.actions:
        rows = [
            (f"{entry['at']:%Y-%m-%d %H:%M}", entry["action"], entry["subject"], entry["who"], entry["reason"])
            for entry in status.actions
        ]
        parts.append(build_table("Last manual changes", ("UTC", "Action", "", "Who", "Why"), rows))
    return Group(*parts)


def _format_headline(report: Report) -> Iterator[RenderableType]:
    model = f" (version {report.version}, {report.model.ranker})" if report.model else ""
    yield Text.assemble(f"{report.day}: ", format_verdict(report.verdict), model, style="bold")
    if report.simulated:
        yield to_plain_text("SIMULATED DATA: these users, videos and figures are made up.", "yellow")
    yield from map(to_plain_text, [report.summary, *report.notes])
    if publication := report.earlier_publication:
        yield to_plain_text(
            f"This day was published at {publication.finished_at:%Y-%m-%d %H:%M} UTC, and ran again later."
        )
    if (last_attempt := report.attempts[-1]).error:
        yield to_plain_text(f"The last attempt failed at {last_attempt.task_id}: {last_attempt.error}", "red")
    yield to_plain_text(report.describe_serving())
    if report.next_step:
        yield to_plain_text(f"Next: {report.next_step}")


def _format_excluded_share(evaluation: Evaluation) -> list[Text]:
    if evaluation.excluded_share is None:
        return []
    return [Text(f"rules.exclude_seen leaves {evaluation.excluded_share:.1%} of the holdout's watches out as repeats.")]


def _format_evaluation_details(evaluation: Evaluation) -> Iterator[RenderableType]:
    yield from _format_excluded_share(evaluation)
    if evaluation.incumbent:
        yield format_provenance(INCUMBENT, evaluation.incumbent)
    if evaluation.randomized:
        yield format_randomized(evaluation.randomized)
    if evaluation.realized:
        realized_rows = [
            (
                result.day,
                result.version,
                f"{result.users:,}",
                f"{result.ndcg20:.4f}",
                f"{result.low:.4f} to {result.high:.4f}",
            )
            for result in evaluation.realized
        ]
        yield build_table("Realized quality", ("Lists of", "Version", "Users", "NDCG@20", "95%"), realized_rows)
    stage_rows = [
        (name, f"{recall:.1%}") for name, recall in evaluation.coverage.items() if name not in evaluation.pool_share
    ]
    if stage_rows:
        yield build_table("Candidates", ("", "Next watches covered"), stage_rows)
    retriever_rows = [
        (
            row.name,
            f"{row.recall:.1%}",
            _format_number(row.ndcg20, ".4f"),
            f"{row.pool_video_count:,.0f}",
            _format_number(row.data_share, ".0%"),
        )
        for row in summarize_retrievers(evaluation)
    ]
    if retriever_rows:
        headers = "Retriever", "Recall", "NDCG@20 alone", "Pool videos", "Events fitted"
        yield build_table("Retrievers (several may propose one video)", headers, retriever_rows)


def _format_quality(evaluation: Evaluation, segment: str, is_detailed: bool = False) -> Table:
    rows, users = [], 0
    for system, segments in evaluation.metrics.items():
        if metrics := segments.get(segment):
            gap = evaluation.differences.get(system, {}).get(segment)
            lead = f"{gap.mean:+.4f} [{gap.low:+.4f}, {gap.high:+.4f}]" if gap else ""
            figures = f"{metrics.ndcg20:.4f}", f"{metrics.ndcg100:.4f}", f"{metrics.recall100:.3f}"
            name = f"{system} ({evaluation.best_retriever})" if system == "best_retriever" else system
            diversity = (
                _format_number(metrics.tail_recall100, ".3f"),
                _format_number(metrics.top10_concentration, ".0%"),
            )
            rows.append(
                (name, *figures, f"{metrics.catalogue_coverage:.1%}", *(diversity if is_detailed else ()), lead)
            )
            users = metrics.users
    extra_headers = ("Tail recall", "Top-10 share") if is_detailed else ()
    headers = ("", "NDCG@20", "NDCG@100", "Recall@100", "Catalogue", *extra_headers, "Model's lead [95%]")
    return build_table(f"Holdout, {segment} users ({users:,})", headers, rows)


def _format_checks(title: str, checks: list[Check]) -> Table:
    def row(check: Check) -> tuple[Any, ...]:
        detail = check.detail if check.passed else f"{check.detail} {check.next_step}"
        figures = format_figure(check.figure), format_figure(check.threshold)
        return check.name, Text(*_CHECK_LABELS[check.status]), *figures, detail

    return build_table(title, ("Check", "", "Figure", "Threshold", "What it saw"), map(row, checks))


def _format_attempts(title: str, attempts: list[Attempt]) -> Table:
    rows = [
        (
            f"{attempt.started_at:%Y-%m-%d %H:%M}",
            attempt.dag_run_id or attempt.origin,
            format_verdict(attempt.state),
            attempt.version,
            attempt.error,
        )
        for attempt in attempts
    ]
    return build_table(title, ("UTC", "Started by", "Result", "Version", "Error"), rows)


def _format_number(number: float | None, spec: str) -> str:
    return "" if number is None else format(number, spec)

"""Run an evaluation protocol on one day's snapshot. Publishes nothing."""

from collections.abc import Sequence
from datetime import date

from rich.table import Table

from watchnext.errors import InputError
from watchnext.evaluation.protocols import ProtocolReport, run_protocol
from watchnext.hashing import get_code_hash
from watchnext.pipeline.artifacts import load_spec_dataset
from watchnext.pipeline.leases import hold_lease
from watchnext.records import TrainingSpec
from watchnext.settings.side_features import CONTEXT_LETTERS, ContextFeature
from watchnext.tuning.compare import Split
from watchnext.workspace import Workspace

_DEFAULT_FEATURE_SETS = ("none", "A", "P", "H", "U", "A+P", "A+P+H", "A+P+U")


def evaluate_protocol(workspace: Workspace, day: date, protocol: str, feature_sets: Sequence[str]) -> ProtocolReport:
    default_sets = _DEFAULT_FEATURE_SETS[:2] if protocol == "cold-start" else _DEFAULT_FEATURE_SETS
    parsed_sets, model_settings = (
        list(dict.fromkeys(map(_parse_feature_set, feature_sets or default_sets))),
        workspace.settings.model_settings,
    )
    split = Split.export(workspace, day, [model_settings])
    spec = TrainingSpec(
        day=day, snapshot_id=split.snapshot_id, model_settings=model_settings, code_hash=get_code_hash()
    )
    with hold_lease(workspace, day):
        dataset = load_spec_dataset(workspace.store, spec)
    return run_protocol(dataset, model_settings, protocol, parsed_sets)


def _parse_feature_set(text: str) -> tuple[ContextFeature, ...]:
    letters = {letter.strip() for letter in text.upper().split("+")} - {"NONE"}
    if not letters <= CONTEXT_LETTERS.keys():
        choices = ", ".join(f"{letter} ({kind})" for letter, kind in CONTEXT_LETTERS.items())
        raise InputError(f"--features {text!r} is not a feature set. Give none, or join with + any of {choices}.")
    return tuple(kind for letter, kind in CONTEXT_LETTERS.items() if letter in letters)


def format_protocol_table(report: ProtocolReport) -> Table:
    table = Table(
        *("Features", "Recall@100", "× popularity", "NDCG@100", "× popularity", "NDCG@100 gain (95%)"),
        title=f"{report.protocol}: {report.cases:,} cases, each ranked among {report.videos:,} videos",
        title_justify="left",
        box=None,
    )
    for row in report.results:
        recall, ndcg = (
            "" if ratio is None else f"{ratio:.2f}" for ratio in (row.relative_recall100, row.relative_ndcg100)
        )
        gain = row.ndcg100_difference
        interval = "" if row is report.results[0] else f"{gain.low:+.4f} to {gain.high:+.4f}"
        table.add_row(row.features, f"{row.recall100:.4f}", recall, f"{row.ndcg100:.4f}", ndcg, interval)
    return table

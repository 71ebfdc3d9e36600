"""Analyzes experiments on the latest snapshot that passed its data checks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from watchnext.experiments.report import ExperimentPhase, Result
from watchnext.registry import experiments, live
from watchnext.registry.database import Transaction
from watchnext.tasks import stages
from watchnext.workspace import Workspace

if TYPE_CHECKING:
    pass


def read_reports(db: Transaction) -> list[ExperimentPhase]:
    """The stored results, newest first."""
    return [ExperimentPhase.from_row(row) for row in experiments.list_phases(db)]


def analyze_experiment(workspace: Workspace) -> list[ExperimentPhase]:
    """Updates every phase's result. A phase is final once it has been analyzed after its end, with its late events."""
    with workspace.registry.read() as db:
        if not (rows := experiments.list_phases(db)):
            return []
        latest_set = live.get_latest_served_set(db)
    for row in rows:
        if (phase := ExperimentPhase.from_row(row)).final:
            continue
        experiment_start_day = min(other.first_day for other in rows if other.experiment == row.experiment)
        is_replay = phase.first_day < experiments.get_live_day(row, workspace.settings.timezone)
        result = Result(
            looks=stages.analyze_experiment.compute_looks(workspace, latest_set, phase, experiment_start_day),
            final=latest_set.day > phase.end,
            replay=is_replay,
        )
        with workspace.registry.write() as db:
            experiments.record_result(db, phase.number, phase.first_day, result)
    with workspace.registry.read() as db:
        return read_reports(db)

"""Computes an experiment's daily statistics from a snapshot and the assignments."""

from datetime import date
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.days import get_day_end, get_day_start, list_days_between
from watchnext.data.snapshots.loading import peek_dataset
from watchnext.dataset.interactions import Dataset
from watchnext.experiments.analysis import Population, analyze_looks
from watchnext.experiments.report import ExperimentPhase, Look
from watchnext.registry import assignments
from watchnext.workspace import Workspace


def compute_looks(
    workspace: Workspace, latest_set: Any, phase: ExperimentPhase, experiment_start_day: date
) -> list[Look]:
    if not (days := list_days_between(phase.first_day, min(phase.end, latest_set.day))):
        return []
    timezone, dataset = (
        workspace.settings.timezone,
        peek_dataset(workspace.store, latest_set.day, latest_set.snapshot_id),
    )
    day_ends = {day: get_day_end(day, timezone) for day in days}
    return analyze_looks(
        dataset,
        _load_members(workspace, dataset, phase),
        phase.settings,
        day_ends,
        get_day_start(experiment_start_day, timezone),
    )


def _load_members(workspace: Workspace, dataset: Dataset, phase: ExperimentPhase) -> Population:
    @cache
    def get_start_time(day: date) -> int:
        return get_day_start(max(day, phase.first_day), workspace.settings.timezone)

    start_column = "exposed_day" if phase.settings.analysis.population == "exposed" else "first_day"
    arm_indices = {arm: index for index, arm in enumerate(phase.settings.arms)}
    with workspace.registry.read() as db:
        batches = assignments.iterate_members(db, phase.settings.split, "arm", start_column)
        rows = [
            (user_id, arm_indices[arm], get_start_time(day)) for batch in batches for user_id, arm, day in batch if day
        ]
    user_ids, arms, starts = zip(*rows, strict=True) if rows else ((), (), ())
    users = pc.index_in(pa.array(user_ids, dataset.users.ids.type), dataset.users.ids).fill_null(-1)
    return Population(users.to_numpy(), np.array(arms, np.int64), np.array(starts, np.int64))

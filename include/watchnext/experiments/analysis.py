"""Computes one interim analysis (look) per day from the dataset and the arm assignments."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

import numpy as np

from watchnext.dataset.interactions import DAY, Dataset, Events
from watchnext.experiments.report import METRICS, Look
from watchnext.experiments.statistics import SAMPLE_RATIO_LEVEL, compute_lifts, compute_sample_ratio_p
from watchnext.numerics.types import Array
from watchnext.settings.experiments import ExperimentSettings


@dataclass(frozen=True)
class Population:
    """The analysis population, including users without events."""

    users: Array  # indices into the dataset's users; -1 for an unknown user
    arms: Array  # indices into the experiment's arms
    starts: Array  # each user's start time, in seconds since the epoch


def get_metric_values(events: Events) -> dict[str, Array]:
    """Each event's value for every metric that the log supports."""
    seconds = None if events.watch_seconds is None else np.nan_to_num(events.watch_seconds)
    columns = zip(METRICS, (seconds, events.qualified, events.liked, events.shared), strict=True)
    return {metric: values for metric, values in columns if values is not None}


def analyze_looks(
    dataset: Dataset,
    members: Population,
    experiment: ExperimentSettings,
    day_ends: Mapping[date, int],
    untreated_until: int,
) -> list[Look]:
    """CUPED uses only events before `untreated_until`, because a voided phase's events carry its treatment effect."""
    analysis, arm_names, member_count = experiment.analysis, list(experiment.arms), len(members.users)
    member_indices = np.full(len(dataset.users) + 1, -1)
    member_indices[members.users] = np.arange(member_count)
    baseline_start = untreated_until - analysis.cuped_days * DAY
    masks = [(member_indices[chunk.user] >= 0) & (chunk.ts >= baseline_start) for chunk in dataset.iterate_chunks()]
    events = dataset.events.take(np.concatenate(masks))
    event_members, values = member_indices[events.user], get_metric_values(events)

    def sum_per_member(per_event: Array, rows: Array) -> Array:
        return np.bincount(event_members[rows], per_event[rows], member_count)

    is_pre_period, is_counted = events.ts < untreated_until, events.ts >= members.starts[event_members]
    event_counts = np.bincount(event_members[is_pre_period], minlength=member_count)
    covariates = {
        metric: np.column_stack([sum_per_member(values[metric], is_pre_period), event_counts]) for metric in values
    }

    def compute_look(day: date, end: int) -> Look:
        has_started, is_in_window = members.starts < end, is_counted & (events.ts < end)
        arms = members.arms[has_started]
        users = np.bincount(arms, minlength=len(arm_names))
        p_value = compute_sample_ratio_p(users, np.array(list(experiment.shares.values())))
        lifts_by_metric = {
            metric: compute_lifts(
                sum_per_member(values[metric], is_in_window)[has_started],
                covariates[metric][has_started],
                arms,
                len(arm_names),
                analysis,
            )
            for metric in values
        }
        lifts_by_arm = {
            arm: {metric: lifts_by_metric[metric][index] for metric in lifts_by_metric}
            for index, arm in enumerate(arm_names[1:])
        }
        return Look(
            day=day,
            users=dict(zip(arm_names, users.tolist(), strict=True)),
            sample_ratio_p=p_value,
            sample_ratio_passed=p_value >= SAMPLE_RATIO_LEVEL,
            lifts=lifts_by_arm if p_value >= SAMPLE_RATIO_LEVEL else {},
        )

    return [compute_look(day, end) for day, end in day_ends.items()]

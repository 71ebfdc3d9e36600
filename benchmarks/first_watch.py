"""What passing a user's first qualified watch after the daily run does for the rest of their watches.

Both lists leave out that first video. The rest are the qualified watches at later times within the horizon.

Usage: python -m benchmarks.first_watch SOURCE HORIZON_DAYS DAY [DAY ...]
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from benchmarks.experiment_errors import export_dataset
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import Dataset
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.registry.tables import MAIN_ARM
from watchnext.serving.instant import Session
from watchnext.serving.poller import LiveSet, RegistryPoller
from watchnext.settings import Settings
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace

K = 20


def iterate_first_watches(dataset: Dataset, start: int) -> Iterator[tuple[str, Session, set[str], bool]]:
    """Each user's id, their first watch, the later ones, and whether they had no event before `start`."""
    events, truth, video_ids = (
        dataset.events,
        GroundTruth.from_window(dataset, start, dataset.cutoff, ExclusionPolicy()),
        dataset.videos.ids.to_pylist(),
    )
    for row, user in enumerate(truth.users):
        user_events = events.take(slice(dataset.starts[user], dataset.starts[user + 1]))
        new = user_events.qualified & np.isin(
            user_events.video, truth.videos[truth.starts[row] : truth.starts[row + 1]]
        )
        first = np.flatnonzero(new)[0]
        # Videos of the same moment were chosen before the first watch could have been reported.
        later = set(user_events.video[new]) - set(user_events.video[user_events.ts <= user_events.ts[first]])
        surface = (
            dataset.surfaces[user_events.surface[first]]
            if user_events.surface is not None and user_events.surface[first] >= 0
            else None
        )
        session = Session([video_ids[user_events.video[first]]], surface=surface, now=user_events.ts[first])
        if later:
            yield (
                dataset.users.ids[user].as_py(),
                session,
                {video_ids[item] for item in later},
                user_events.ts[0] >= start,
            )


def compute_ndcg(ranked: list[str], watched: str, later: set[str]) -> float:
    relevant = np.array([[item in later for item in ranked if item != watched][:K]])
    return compute_ranking_metrics(-np.arange(relevant.shape[1])[None], relevant, np.array([len(later)]), K)[0][0]


def compare_lists(served: LiveSet, user_id: str, session: Session, later: set[str]) -> list[float]:
    assert served.instant is not None
    published = list(served.lists.find_videos(user_id) or served.lists.find_videos("") or [])
    assert list(served.instant.rank(user_id, Session())) == published
    instant = (list(served.instant.rank(user_id, item)) for item in (replace(session, surface=None), session))
    return [compute_ndcg(ranked, session.watched[0], later) for ranked in (published, *instant)]


def main(source: str, horizon_days: int, days: list[date]) -> None:
    rows, users, newcomers = [], [], []
    for day in days:
        with tempfile.TemporaryDirectory() as home:
            workspace = Workspace(Settings(horizon_days=horizon_days), Path(home), source_override=source)
            run_day(workspace, day)
            poller = RegistryPoller(workspace)
            poller.refresh_state(timeout_seconds=600)
        served, dataset = poller.state.sets[MAIN_ARM], export_dataset(source, day + timedelta(days=horizon_days))
        print(f"{day}: lists by {served.served.card['ranker']}")
        for user_id, session, later, newcomer in iterate_first_watches(
            dataset, dataset.cutoff - workspace.settings.horizon
        ):
            rows.append(compare_lists(served, user_id, session, later))
            users.append(user_id)
            newcomers.append(newcomer)
    for name, mask in {"all users": np.ones(len(rows), bool), "newcomers": np.array(newcomers)}.items():
        published, *instant = np.array(rows)[mask].T
        print(f"{name} ({len(published):,}): NDCG@{K} {published.mean():.4f} as published")
        for variant, scores in zip(("watched", "watched and surface"), instant, strict=True):
            gain = compute_paired_difference(scores - published, np.array(users)[mask])
            print(f"  with {variant}: {scores.mean():.4f}, {gain.mean:+.4f} ({gain.low:+.4f} to {gain.high:+.4f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("horizon_days", type=int)
    parser.add_argument("days", nargs="+", type=date.fromisoformat)
    main(**vars(parser.parse_args()))

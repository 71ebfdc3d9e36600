"""Replays a well-known void experiment on the simulated platform, whose users react to the lists they are served.

The tag rule is compared with a ranker whose pool is 200 random videos. Fixing the pool then starts a new phase.

Usage: python -m benchmarks.article_replay [--days N] [--users N] [--home EMPTY_DIRECTORY]
"""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.plugins.watchnext_replication import register_plugins
from watchnext.cli.output import show
from watchnext.data.simulation import Simulator
from watchnext.experiments.report import ExperimentPhase
from watchnext.reporting.experiment_text import format_phases
from watchnext.serving.handlers import recommend
from watchnext.serving.messages import RecommendationRequest
from watchnext.serving.poller import RegistryPoller
from watchnext.settings import Settings, load_settings
from watchnext.settings.model import DEFAULT_QUOTAS
from watchnext.tasks.experiments import analyze_experiment
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace

HISTORY_DAYS = 21
EXPERIMENT = (
    # Lighter than the defaults, since every simulated day trains.
    "factorization.folds=2",
    "exposure.fits=1",
    "training.cutoffs=2",
    "ranker=tag_rule",
    "experiment.name=ranker_vs_tags",
    "experiment.analysis.population=exposed",
    "experiment.arms.tags.share=0.5",
    "experiment.arms.ranker.share=0.5",
    "experiment.arms.ranker.settings.ranker=lightgbm",
)
RANDOM_POOL = (
    "experiment.arms.ranker.settings.candidates.fill=random",
    *(f"experiment.arms.ranker.settings.candidates.quotas.{source}=0" for source in DEFAULT_QUOTAS),
)


def simulate_day(simulator: Simulator, workspace: Workspace, day: int) -> pa.Table:
    """One day's events: organic ones, and reactions to the served lists."""
    poller = RegistryPoller(workspace)
    poller.refresh_state()

    def get_lists(user_ids: list[str]) -> list[list[str]]:
        responses = (recommend(poller, RecommendationRequest(user_id=user_id)) for user_id in user_ids)
        return [[video["video_id"] for video in response["videos"]] for response in responses]

    events = pa.concat_tables([simulator.browse(day), simulator.react(day, get_lists)])
    poller.write_exposures()
    return events


def replay_experiment(home: Path, users: int, days: int) -> list[ExperimentPhase]:
    simulator = Simulator(users=users, days=HISTORY_DAYS + 2 * days)
    source = Workspace(Settings(), home).simulation_directory
    (source / "events").mkdir(parents=True)
    pq.write_table(simulator.build_videos_table(), source / "videos.parquet")
    pq.write_table(simulator.build_users_table(), source / "users.parquet")
    broken, fixed = (
        Workspace(load_settings(overrides=overrides), home, source_override=str(source))
        for overrides in ([*EXPERIMENT, *RANDOM_POOL], EXPERIMENT)
    )
    for day in range(simulator.days):
        events = simulator.browse(day) if day < HISTORY_DAYS else simulate_day(simulator, fixed, day)
        pq.write_table(events, source / "events" / f"{day}.parquet")
        if day == HISTORY_DAYS + days - 1:
            print("The pool is fixed.")
        if day >= HISTORY_DAYS - 1:
            today = simulator.first_day + timedelta(days=day)
            run_day(broken if day < HISTORY_DAYS + days - 1 else fixed, today)
            phases = analyze_experiment(fixed)
            print(f"{today}, read {phases[0].number}: {phases[0].summary}", flush=True)
    return phases


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=5, choices=range(1, 14), metavar="N", help="of each read")
    parser.add_argument("--users", type=int, default=20_000)
    parser.add_argument("--home", type=Path, help="keeps the result, to open as WATCHNEXT_HOME")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, register_plugins():
        show(
            "",
            format_phases(
                replay_experiment((options.home or Path(temporary_directory)).resolve(), options.users, options.days)
            ),
        )

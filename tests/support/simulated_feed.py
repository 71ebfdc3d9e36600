"""A simulated feed that is just large enough for the checks on a model, which run on it at their defaults."""

from datetime import timedelta
from functools import cache

import pyarrow as pa
import pytest

from tests.support.feed import Feed
from tests.support.logs import make_dataset, write_source
from watchnext.data.simulation import Simulator
from watchnext.reporting.report import Report
from watchnext.settings import load_settings
from watchnext.settings.checks import CheckSettings
from watchnext.workspace import Workspace

SIMULATOR = Simulator(seed=3, users=7000, videos=400, days=18)
DAYS = [SIMULATOR.first_day + timedelta(days=number) for number in range(11, 18)]
SETTINGS = (
    "horizon_days=2",
    "exposure.epochs=2",
    "exposure.dimensions=16",
    "candidates.pool_size=100",
    "training.max_trees=30",
    *(f"checks.{name}={default}" for name, default in CheckSettings()),
)


@cache
def get_tables():
    """Shared, so copy before changing them."""
    events = pa.concat_tables(SIMULATOR.browse(day) for day in range(SIMULATOR.days))
    return {"events": events.to_pandas(), "videos": SIMULATOR.build_videos_table().to_pandas()}


@cache
def get_full_dataset():
    return make_dataset(**get_tables())


class CheckedFeed(Feed):
    @classmethod
    def create(cls, directory):
        feed = cls(directory)
        feed.write()
        feed.configure(*SETTINGS)
        return feed

    def copy(self, directory):
        return CheckedFeed(super().copy(directory).directory)

    def write(self, **changed):
        write_source(self.source, **get_tables() | changed)

    def add_counter(self, name, events):
        """Returns the override that lets the model read it."""
        videos = get_tables()["videos"]
        self.write(videos=videos.assign(**{name: videos.video_id.map(events.video_id.value_counts()).fillna(0)}))
        return f'features.video_columns=["{name}"]'

    def open_workspace(self):
        return Workspace(load_settings(self.directory / "feed.toml"), self.home, source_override=str(self.source))

    def run_and_report(self, day, *overrides):
        self.run(day, *overrides)
        return Report.model_validate(self.json("report", "--day", day))


def get_failed_checks(report):
    return {check.name: check for check in report.checks if not check.passed}


def get_blocking_checks(report):
    return {name: check for name, check in get_failed_checks(report).items() if check.blocking}


@pytest.fixture
def empty_feed(tmp_path):
    return CheckedFeed.create(tmp_path)


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    feed = CheckedFeed.create(tmp_path_factory.mktemp("first_run"))
    return feed, feed.run_and_report(DAYS[0])


@pytest.fixture
def live_feed(first_run, tmp_path):
    """A feed on which the model of the first day is live, as version 1."""
    return first_run[0].copy(tmp_path / "live")

import pytest

from tests.deployment.installs import Install, run_uv
from tests.support.airflow import PROJECT
from tests.support.feed import DAY1


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that is tested too."""
    directory = tmp_path_factory.mktemp("dist")
    run_uv("build", "--out-dir", directory, PROJECT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="session")
def without_airflow(wheel, tmp_path_factory):
    return Install.create(tmp_path_factory.mktemp("without_airflow"), wheel)


@pytest.fixture(scope="session")
def with_airflow(wheel, tmp_path_factory):
    return Install.create(tmp_path_factory.mktemp("with_airflow"), f"{wheel}[cluster]")


@pytest.fixture(scope="session")
def one_process(without_airflow, unused_feed, tmp_path_factory):
    """Has run DAY1 with no Airflow, in one shard, on SQLite and a local directory."""
    install = without_airflow.at(tmp_path_factory.mktemp("one_process"))
    install.run(
        "watchnext",
        "run",
        "--day",
        DAY1,
        "--source",
        unused_feed.source,
        "--config",
        unused_feed.directory / "feed.toml",
    )
    return install


@pytest.fixture(scope="session")
def expected_lists(one_process):
    lists = one_process.lists()
    assert len({tuple(videos) for videos in lists.values()}) > 500, "lists that are all alike would prove little"
    return lists

import re

import pytest

from tests.support.airflow import PROJECT
from tests.support.feed import Feed
from watchnext.cli.settings_page import build_settings_page
from watchnext.settings import Settings, flatten_settings, load_settings


@pytest.fixture
def feed(tmp_path):
    return Feed(tmp_path)


def test_settings_page_matches_settings_classes():
    assert (PROJECT / "docs/settings.md").read_text() == build_settings_page(), "run `make settings-page`"


def test_init_settings_file_lists_every_setting_with_its_default(feed, tmp_path):
    feed.cli("init", tmp_path)
    file = tmp_path / "dags/watchnext_feeds/default.toml"
    text = file.read_text()
    assert load_settings(file) == Settings() and "## None" not in text

    file.write_text(re.sub(r"(?m)^# (\w+ = .+)$", r"\1", text))
    uncommented_settings = load_settings(file)
    assert uncommented_settings == Settings()
    defaults = dict(flatten_settings(Settings().model_dump(exclude_none=True)))
    assert dict(flatten_settings(uncommented_settings.model_dump(exclude_unset=True))).keys() >= {
        k for k, v in defaults.items() if v
    }


def test_init_adds_feeds_and_replaces_dags_without_losing_edits(feed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feed.cli("init", "--feed", "shorts", "--source", 'log "é"')
    feed.cli("init", "--feed", "films", "--source", "s3://logs/films")
    feeds, daily = tmp_path / "dags/watchnext_feeds", tmp_path / "dags/watchnext_daily.py"
    assert load_settings(feeds / "shorts.toml").source.location == str(tmp_path / 'log "é"')
    assert (tmp_path / "plugins/watchnext_ui.py").exists()

    for file in (daily, feeds / "films.toml"):
        file.write_text("# edited")
    refused = feed.attempt("init")
    assert refused.code == 2 and "--replace" in refused.err and daily.read_text() == "# edited"
    assert feed.cli("init", "--replace") == "Wrote dags/watchnext_daily.py\n"
    assert daily.read_bytes() == (PROJECT / "dags/watchnext_daily.py").read_bytes()
    assert feed.attempt("init", "--feed", "films", "--source", "elsewhere").code == 2
    assert (feeds / "films.toml").read_text() == "# edited"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--feed=../x", "Setting feed"),
        ("--source=postgresql://me:hunter2@127.0.0.1/logs", "holds a password"),
        ("--source=mysql://127.0.0.1/logs?passwd=hunter2", "holds a password"),
        ("--source=mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2", "holds a password"),
    ],
)
def test_init_with_bad_input_writes_nothing(feed, tmp_path, option, message):
    result = feed.attempt("init", tmp_path, option)
    assert result.code == 2 and message in result.err and "hunter2" not in result.err
    assert not any(tmp_path.iterdir())

"""Checks that the manual's links, settings and commands exist, and runs its quick start."""

import re
import shlex
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pandas as pd
import pytest
import typer

from tests.support.feed import Feed
from watchnext.cli.main import app
from watchnext.data.simulation import simulate
from watchnext.settings import Settings, flatten_settings, load_settings

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/settings.md"})]
PAGES = [*MANUAL, ROOT / "docs/settings.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/results.md"]
MAX_WORD_COUNT = 14_000
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_blocks(page, language):
    return [body for name, body in FENCED_BLOCK.findall(page.read_text()) if name == language]


def read_prose(page):
    return FENCED_BLOCK.sub("", page.read_text())


def find_code_spans(page):
    return re.findall(r"`([^`]+)`", read_prose(page))


def find_commands(page, prefix):
    lines = [line for block in find_blocks(page, "sh") for line in block.splitlines()] + find_code_spans(page)
    matches = [re.search(rf"(?:^|bin/|worker ){prefix} (.+)", line, re.DOTALL) for line in lines]
    return [shlex.split(match[1], comments=True) for match in matches if match]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_manual_is_within_word_limit():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MAX_WORD_COUNT


@for_each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


def test_pages_named_in_source_exist():
    files = [path for name in ("include", "dags", "tests") for path in (ROOT / name).rglob("*.py")]
    files += [ROOT / "Makefile", ROOT / "docker-compose.yaml"]
    names = {name for path in files for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []


@for_each_page
def test_toml_blocks_are_valid_settings(page, tmp_path):
    for block in find_blocks(page, "toml"):
        if "project" not in tomllib.loads(block):
            (tmp_path / "feed.toml").write_text(block)
            load_settings(tmp_path / "feed.toml")


@for_each_page
def test_setting_names_exist(page):
    defaults = Settings().model_dump()
    keys = {key for key, _ in flatten_settings(defaults)}
    tables_with_free_keys = "candidates.quotas.", "components.", "source.incumbent.", "experiment.assignments."
    tables_with_free_keys += tuple(f"{key}." for key in keys if key.endswith(".columns"))
    for span in find_code_spans(page):
        name = re.split(r" ?=", span)[0]
        if re.fullmatch(r"\w+(\.\w+)+", name) and isinstance(defaults.get(name.split(".")[0]), dict):
            assert any(f"{key}.".startswith(f"{name}.") for key in keys) or name.startswith(tables_with_free_keys), name


@for_each_page
def test_commands_and_options_exist(page):
    for arguments in find_commands(page, "watchnext"):
        command, remaining = typer.main.get_command(app), list(arguments)
        while hasattr(command, "commands") and not remaining[0].startswith("-"):
            command = command.commands[remaining.pop(0)]
        options = {option for parameter in command.params for option in parameter.opts}
        assert {argument for argument in remaining if argument.startswith("--")} <= options, arguments
        load_settings(overrides=[arguments[index + 1] for index, name in enumerate(arguments) if name == "--set"])
    for arguments in find_commands(page, "make"):
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    for arguments in find_commands(page, "python -m"):
        path = arguments[0].replace(".", "/").replace("watchnext", "include/watchnext")
        assert path.endswith("NAME") or (ROOT / f"{path}.py").exists(), path


@pytest.mark.parametrize(("group", "page"), [("checks", "checks"), ("retrievers", "concepts"), ("rankers", "concepts")])
def test_builtin_components_are_documented(group, page):
    names = {entry.name for entry in entry_points(group=f"watchnext.{group}") if entry.dist.name == "watchnext"}
    assert names
    assert names <= set(find_code_spans(ROOT / f"docs/{page}.md"))


def write_streaming_export(directory):
    """Writes the files that the quick start describes, and returns `assets` and `profiles`."""
    simulate(directory, users=1500, videos=400, days=18, series_share=0.3, children_share=0.2)
    events, videos, users = (pd.read_parquet(directory / f"{name}.parquet") for name in ("events", "videos", "users"))
    for path in directory.glob("*.parquet"):
        path.unlink()
    durations = events.video_id.map(videos.set_index("video_id").duration_seconds)
    events["percent_watched"] = (100 * events.watch_seconds / durations).clip(upper=100).round()
    names = {"user_id": "profile", "video_id": "asset", "ts": "started_at", "tags": "genres", "series_id": "show"}
    names |= {"season_number": "season", "episode_number": "episode"}
    plays = events.rename(columns=names)[["profile", "asset", "started_at", "percent_watched"]]
    assets = videos.rename(columns=names)[["asset", "genres", "show", "season", "episode", "min_age"]]
    profiles = users.rename(columns=names)[["profile", "age"]]
    for name, table in {"plays": plays, "assets": assets, "profiles": profiles}.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    return assets, profiles


def test_quick_start_publishes_filtered_lists_and_rows(tmp_path, monkeypatch):
    page, feed = ROOT / "docs/quickstart.md", Feed(tmp_path, extra_variables={"WATCHNEXT_SOURCE": ""})
    monkeypatch.chdir(tmp_path)
    assets, profiles = write_streaming_export(tmp_path / "export")
    (tmp_path / "feed.toml").write_text(*find_blocks(page, "toml"))
    for line in "".join(find_blocks(page, "sh")).splitlines():
        if line.startswith("watchnext "):
            feed.cli(*shlex.split(line)[1:])

    lists, comedy = (
        table.merge(assets, left_on="video_id", right_on="asset").merge(profiles, left_on="user_id", right_on="profile")
        for table in (pd.read_parquet("lists.parquet"), pd.read_csv("comedy.csv"))
    )
    for table in lists, comedy:
        assert (table.age < 12).any() and table.show.notna().any()
        assert not (table.min_age > table.age).any()
        assert not table.dropna(subset="show").duplicated(["user_id", "show"]).any()
    assert comedy.genres.str.contains("comedy").all()


def test_python_api_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate("logs", users=600, videos=200, days=18)
    (example,) = (block for block in find_blocks(ROOT / "docs/plugins.md", "python") if "open_feed" in block)
    variables = {}
    exec(example, variables)
    assert len(variables["recommendations"]) == 20

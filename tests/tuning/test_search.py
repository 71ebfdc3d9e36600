import pandas as pd
import pytest

from tests.support.simulated_feed import DAYS, get_tables
from watchnext.model.search_space import describe_edge_values, get_search_space
from watchnext.settings import load_settings
from watchnext.settings.model import ModelSettings
from watchnext.tuning import search


@pytest.mark.parametrize("ranker", ["lightgbm", "neural", "fm", "hybrid"])
def test_search_ranges_are_valid_and_contain_their_defaults(ranker):
    assert describe_edge_values(ModelSettings(ranker=ranker)) == []
    search_space = get_search_space(ModelSettings(ranker=ranker))
    assert search_space
    for key, value_range in search_space.items():
        for end in (value_range.low, value_range.high):
            assert key in describe_edge_values(load_settings(overrides=[f"ranker={ranker}", f"{key}={end}"]))[0]


def test_resumed_search_equals_uninterrupted_one_and_ignores_last_holdout(live_feed, tmp_path_factory, monkeypatch):
    other = live_feed.copy(tmp_path_factory.mktemp("other") / "feed")
    events = get_tables()["events"]
    unseen = events.ts >= pd.Timestamp(DAYS[1], tz="UTC")
    other.write(events=events.assign(video_id=events.video_id.mask(unseen, "v1")))
    uninterrupted = search.run_trials(other.open_workspace(), search.plan_study(other.open_workspace(), DAYS[2], 1), 3)
    search.run_trials(live_feed.open_workspace(), search.plan_study(live_feed.open_workspace(), DAYS[2], 1), 2)
    suggest, suggested = search._suggest, []
    monkeypatch.setattr(
        search, "_suggest", lambda base, earlier: suggested.append(len(earlier)) or suggest(base, earlier)
    )

    resumed = search.run_trials(
        live_feed.open_workspace(), search.plan_study(live_feed.open_workspace(), DAYS[2], 1), 3
    )

    assert (resumed, suggested) == (uninterrupted, [2])
    assert len({trial.ndcg20 for trial in resumed}) == 3


def run_tune(feed, *overrides):
    out, source = feed.directory / "tuned.toml", feed.directory / "source"
    options = [argument for override in (*overrides, f"source.location={source}") for argument in ("--set", override)]
    output = feed.cli("tune", "--day", DAYS[2], "--trials", 2, "--splits", 1, "--out", out, *options)
    return output, load_settings(out)


def test_tune_writes_best_trial_only_if_confirmed(live_feed):
    output, settings = run_tune(live_feed)
    assert "the winner is noise" in output or "the winner is worse" in output
    assert settings.model_settings == live_feed.open_workspace().settings.model_settings
    assert settings.source.location is None, "it may hold a password"

    output, settings = run_tune(
        live_feed, "training.learning_rate=1", "training.min_leaf_rows=1", "training.l2=0", "training.leaves=64"
    )
    assert "the winner is better" in output
    assert settings.training.learning_rate < 1


def test_tune_with_invalid_options_fails_before_searching(empty_feed):
    settings = empty_feed.directory / "feed.toml"
    for options, message in (
        (["--out", settings], "did not write it"),
        (["--out", empty_feed.directory / "missing" / "tuned.toml"], "Cannot write"),
        (["--out", empty_feed.directory / "tuned.toml", "--set", "ranker=popularity"], "nothing to tune"),
    ):
        result = empty_feed.attempt("tune", "--day", DAYS[2], *options)
        assert result.code == 2 and message in result.err

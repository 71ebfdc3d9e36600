import pytest

from tests.support.simulated_feed import DAYS, SIMULATOR, get_tables
from watchnext.tuning.compare import measure_variants


def test_compare_separates_worse_from_noise_and_publishes_nothing(live_feed, first_run):
    models = live_feed.json("models")

    changes = "--set=ranker=popularity", "--set=training.l2=11", "--each"
    rows = {row["name"]: row for row in live_feed.json("compare", "--day", DAYS[0], *changes)["rows"]}

    assert {name: row["verdict"] for name, row in rows.items()} == {
        "base": None,
        "ranker=popularity": "worse",
        "training.l2=11": "noise",
    }
    gate = first_run[1].evaluation.differences["popularity"]["all"]
    assert rows["ranker=popularity"]["difference"]["mean"] == pytest.approx(-gate.mean)
    assert live_feed.json("models") == models


def test_compare_with_several_days_spaces_them_by_horizon(live_feed):
    output = live_feed.cli(
        "compare", "--day", DAYS[2], "--days", 2, "--base", "ranker=tag_rule", "--set", "ranker=lightgbm"
    )

    assert f"{DAYS[0]}, {DAYS[2]}" in output
    assert "better" in output


def test_compare_with_leaking_variant_exits_with_code_3(empty_feed):
    result = empty_feed.attempt(
        "compare", "--day", DAYS[0], "--set", empty_feed.add_counter("view_count", get_tables()["events"])
    )

    assert result.code == 3
    assert "but leaking" in result.out and "catalogue_foresight" in result.out


def test_compare_variants_share_snapshot_and_cached_artifacts(live_feed):
    workspace = live_feed.open_workspace()
    before = set(workspace.store.find("work"))

    measured = measure_variants(workspace, {"base": [], "fewer": ["training.max_trees=10"]}, DAYS[:1])

    (new,) = set(workspace.store.find("work")) - before
    assert measured["fewer"].days[0].card.key in new


@pytest.mark.parametrize(
    ("day", "change", "message"),
    [
        (DAYS[0], "timezone=Asia/Tokyo", "timezone cannot differ"),
        (DAYS[0], "seed=0", "changes nothing"),
        (DAYS[0], "ranker=lightgmb", "Did you mean lightgbm"),
        (SIMULATOR.first_day, "seed=1", "Nothing can be measured"),
        (SIMULATOR.first_day.replace(day=3), "seed=1", "too short to train"),
    ],
)
def test_compare_with_invalid_variant_or_day_is_refused(empty_feed, day, change, message):
    result = empty_feed.attempt("compare", "--day", day, "--set", change)

    assert result.code == 2 and message in result.err

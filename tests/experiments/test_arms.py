from datetime import date, datetime

import pandas as pd
import pytest

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE, two_days, unused_feed  # noqa: F401
from tests.support.registry import create_card, create_spec, load_lists
from tests.support.serving import Api, get_video_ids, open_feed_workspace
from watchnext.experiments.assignment import assign
from watchnext.registry import assignments, experiments, lists, live, tables

CLASSIC = (
    "experiment.name=classic",
    "experiment.arms.tags={share=0.5,settings={ranker='tag_rule'}}",
    "experiment.arms.ranker.share=0.5",
)


@pytest.fixture(scope="session")
def started_feed(two_days, tmp_path_factory):  # noqa: F811
    feed = two_days.copy(tmp_path_factory.mktemp("begun") / "feed")
    feed.configure(*CLASSIC)
    assert [feed.run(DAY2), feed.run(DAY3)] == ["published"] * 2
    return feed


@pytest.fixture
def feed(started_feed, tmp_path):
    """The experiment began with the lists of DAY2, and those of DAY3 are live."""
    return started_feed.copy(tmp_path / "feed")


@pytest.fixture
def plain_feed(two_days, tmp_path):  # noqa: F811
    return two_days.copy(tmp_path / "plain")


def list_phases(feed):
    return [(phase["state"], phase["first_day"]) for phase in reversed(feed.json("experiment", "report"))]


def get_arm_model_days(feed):
    """For each arm with lists of its own, the day of its model and of its lists."""
    with open_feed_workspace(feed).registry.read() as db:
        sets = experiments.get_live_sets(db)
    return {arm: (live_set.card["day"], str(live_set.day)) for arm, live_set in sets.items() if arm != tables.MAIN_ARM}


def get_assignments(feed, column):
    workspace = open_feed_workspace(feed)
    with workspace.registry.read() as db:
        return dict(
            row for rows in assignments.iterate_members(db, workspace.settings.experiment.split, column) for row in rows
        )


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_sql_http_and_file_return_the_same_list_per_arm(plain_feed, request, database):
    feed = plain_feed
    if database == "postgresql":
        feed.extra_variables["WATCHNEXT_DATABASE_URL"] = request.getfixturevalue("postgres_url")
    expected = {}
    for arm, overrides in (("tags", [FIXED_RULE]), ("ranker", [])):
        feed.run(DAY2, *overrides)
        expected[arm] = feed.lists()
    feed.configure(*CLASSIC)
    feed.run(DAY2)

    api, workspace, users = Api(feed), open_feed_workspace(feed), [user for user in expected["ranker"] if user]
    arms_by_user = dict(zip(users, assign(workspace.settings.experiment, users), strict=True))
    assert feed.lists() == {user: expected[arm][user] for user, arm in arms_by_user.items()} | {
        "": expected["ranker"][""]
    }
    for user in [*users[::50], "stranger"]:
        with workspace.registry.read() as db:
            by_sql = lists.recommend(db, user)
        expected_videos = expected[arms_by_user[user]][user] if user in arms_by_user else expected["ranker"][""]
        assert (by_sql["arm"], by_sql["videos"]) == (arms_by_user.get(user), expected_videos)
        for response in (api.ask(user), api.ask(user, instant=True)):
            assert {key: response[key] for key in ("experiment", "arm", "model_version")}.items() <= by_sql.items()
            assert get_video_ids(response) == expected_videos
    api.poll()
    assert {user for user, day in get_assignments(feed, "exposed_day").items() if day} == set(users[::50])


def test_phase_survives_retrain_and_is_voided_by_pool_change(feed):
    assert list_phases(feed) == [("running", DAY3)]
    feed.run(DAY3, "experiment.arms.ranker.settings.candidates.pool_size=150")
    assert list_phases(feed) == [("void", DAY3), ("running", DAY4)]
    void = feed.json("experiment", "report")[1]
    assert void["reason"] == "In arm ranker, candidates.pool_size changed from 200 to 150."
    assert (void["verdicts"], [look["day"] for look in void["looks"]]) == ({"ranker": "void"}, [DAY3])
    assert {actual["finding"] for actual in void["looks"][0]["lifts"]["ranker"].values()} == {"void"}
    assert "This read is void" in feed.cli("experiment", "report")


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ([FIXED_RULE], "void"),
        (["experiment.arms.tags.share=0.1", "experiment.arms.ranker.share=0.9"], "void"),
        (["experiment.name=next"], "ended"),
    ],
)
def test_phase_after_ranker_share_or_name_change_restarts(feed, change, state):
    feed.run(DAY3, *change)
    assert list_phases(feed) == [(state, DAY3), ("running", DAY4)]


def test_backfill_of_old_day_leaves_experiment_unchanged(feed):
    before = feed.lists()
    assert feed.run(DAY1, "experiment.name=other") == "archived"
    assert (list_phases(feed), feed.lists()) == ([("running", DAY3)], before)


def test_arms_on_held_day_keep_their_models(feed):
    assert feed.run(DAY4, feed.plant_leak(DAY4)) == "held"
    assert (get_arm_model_days(feed), list_phases(feed)) == ({"tags": (DAY3, DAY4)}, [("running", DAY3)])


def test_rollback_after_cleanup_restores_arm_lists(feed):
    feed.cli("cleanup", "--set", "operations.retention.in_use_hours=0")
    feed.cli("rollback", "--reason", "a test")
    assert (get_arm_model_days(feed), list_phases(feed)) == ({"tags": (DAY2, DAY2)}, [("running", DAY3)])
    feed.cli("rollback", "--reason", "to before the experiment")
    assert (get_arm_model_days(feed), list_phases(feed), feed.live()) == ({}, [("void", DAY3)], (1, DAY1))


def test_arm_after_rollback_or_pin_keeps_its_settings(feed):
    def get_rankers():
        return feed.json("experiment", "report")[0]["rankers"]

    feed.configure(*CLASSIC, "experiment.arms.tags.settings.ranker=popularity")
    feed.run(DAY4)
    feed.cli("rollback", "--reason", "a test")
    assert get_rankers() == {"tags": "tag_rule", "ranker": "lightgbm"}
    feed.run(DAY4)
    assert get_rankers() == {"tags": "popularity", "ranker": "lightgbm"}
    feed.run(DAY4, FIXED_RULE, "experiment.arms.ranker.settings.ranker=tag_rule")
    assert get_rankers() == {"tags": "popularity", "ranker": "tag_rule"}


def test_rollback_ignores_lists_of_unfinished_run(feed):
    spec = create_spec(1)
    registry = open_feed_workspace(feed).registry
    with registry.read() as db:
        target = live.get_last_served_set(db, live.get_previous_model(db))
    set_id = load_lists(registry, spec, create_card(spec))
    with registry.write() as db:
        db.update(tables.list_sets, tables.list_sets.c.id == set_id, arm="tags", snapshot_id=target.snapshot_id)
    feed.cli("rollback", "--reason", "a test")
    assert get_arm_model_days(feed) == {"tags": (DAY2, DAY2)}


def test_arm_with_coarse_stage_is_built(plain_feed):
    arm_settings = "{coarse='two_tower',neural={epochs=1},training={max_users=300}}"
    plain_feed.run(DAY2, *CLASSIC, f"experiment.arms.ranker.settings={arm_settings}")
    assert get_arm_model_days(plain_feed) == {"tags": (DAY2, DAY2), "ranker": (DAY2, DAY2)}


def test_stop_between_phases_persists(feed):
    feed.cli("rollback", "--to", 1, "--reason", "to before the experiment")
    feed.cli("experiment", "stop", "--reason", "complaints")
    feed.run(DAY3)
    assert (get_arm_model_days(feed), list_phases(feed)) == ({}, [("void", DAY3), ("stopped", DAY4)])


def test_replayed_days_count_only_until_feed_catches_up(feed):
    assert "This is a replay" in feed.cli("experiment", "report")
    with open_feed_workspace(feed).registry.write() as db:
        db.update(tables.reads, began_at=datetime.fromisoformat(f"{DAY4}T03:00Z"))
    feed.run(DAY4)
    (phase,) = feed.json("experiment", "report")
    assert (phase["first_day"], [look["day"] for look in phase["looks"]], phase["replay"]) == (DAY4, [DAY4], False)


def test_restart_after_replayed_days_voids_phase(plain_feed):
    feed = plain_feed
    feed.configure(*CLASSIC, FIXED_RULE, "experiment.analysis.days=2")
    feed.run(DAY2)
    with open_feed_workspace(feed).registry.write() as db:
        db.update(tables.reads, began_at=datetime.fromisoformat(f"{DAY4}T03:00Z"))
    feed.run(DAY4)
    feed.cli("experiment", "restart", "--reason", "a new player")
    assert list_phases(feed)[0] == ("void", DAY4)


def test_report_after_erasure_writes_no_artifact(feed):
    feed.cli("forget", "u3")
    before = feed.artifacts()
    assert feed.json("experiment", "report")[0]["looks"] and feed.json("recommend", "u7", "--explain")
    assert feed.artifacts() == before


def test_phase_without_exposures_reports_that_and_continues(feed):
    feed.configure(*CLASSIC, FIXED_RULE, "experiment.analysis.population=exposed", "experiment.name=unseen")
    for number, day in enumerate((DAY3, DAY4, "2024-01-20")):
        feed.run(day)
        phase = feed.json("experiment", "report")[0]
        assert len(phase["looks"]) == number
    assert "has shown nobody a list" in phase["summary"]


def test_stop_applies_immediately_and_persists(feed):
    api = Api(feed)
    assert api.ask("u7")["experiment"] == "classic"
    feed.cli("experiment", "stop", "--reason", "complaints")
    api.poll()
    assert api.ask("u7")["experiment"] is None
    feed.run(DAY3)
    assert (get_arm_model_days(feed), list_phases(feed)) == ({}, [("stopped", DAY3)])
    assert feed.attempt("experiment", "stop", "--reason", "again").code == 2


def test_cleanup_keeps_assignments_until_phase_is_final(feed):
    def has_assignments():
        with open_feed_workspace(feed).registry.locked() as db:
            experiments.expire(db, date.max)
        return bool(get_assignments(feed, "arm"))

    assert has_assignments()
    feed.cli("experiment", "stop", "--reason", "enough")
    feed.json("experiment", "report")
    assert has_assignments()  # its last day may still gain late events
    feed.run(DAY4, FIXED_RULE)
    assert has_assignments()
    report = feed.json("experiment", "report")
    assert not has_assignments()
    assert feed.json("experiment", "report") == report


def test_analysis_settings_change_only_on_restart(feed):
    feed.configure(*CLASSIC, "experiment.analysis.alpha=0.2")
    assert "keeps the experiment.analysis" in feed.cli("run", "--day", DAY3)
    feed.cli("experiment", "restart", "--reason", "a new player")
    actual = [(phase["state"], phase["settings"]["analysis"]["alpha"]) for phase in feed.json("experiment", "report")]
    assert actual == [("running", 0.2), ("void", 0.05)]


def test_exposed_population_excludes_unexposed_and_erased_users(plain_feed):
    feed = plain_feed
    feed.configure(*CLASSIC, "experiment.analysis.population=exposed")
    feed.run(DAY2)
    api = Api(feed)
    for user in ("u1", "u2", "u2", "u3", "stranger"):
        api.ask(user)
    feed.cli("forget", "u3", "--reason", "on request")
    api.poll()
    assert api.ask("u3")["arm"] is None
    feed.run(DAY3, FIXED_RULE)
    assert "u3" not in get_assignments(feed, "arm")
    assert sum(feed.json("experiment", "report")[-1]["looks"][0]["users"].values()) == 2


def test_source_assignments_select_lists_and_imbalance_withholds_result(plain_feed):
    feed, arms_by_user = plain_feed, {f"u{number}": "tags" if number < 300 else "ranker" for number in range(400)}
    rows = pd.DataFrame({"User ID": list(arms_by_user), "variant": arms_by_user.values(), "experiment": "classic"})
    table = feed.source / "groups.csv"
    feed.configure(*CLASSIC, FIXED_RULE, "experiment.assignments={table='groups',columns={arm='variant'}}")
    for invalid_arm, message in (("ranker", "more than one arm"), ("typo", "'typo'")):
        pd.concat([rows, rows[:1].assign(variant=invalid_arm)]).to_csv(table, index=False)
        result = feed.attempt("run", "--day", DAY2)
        assert result.code == 2 and message in result.err
    pd.concat([rows, rows.assign(variant="other", experiment="earlier")]).to_csv(table, index=False)
    feed.run(DAY2)
    feed.run(DAY3)
    api = Api(feed)
    assert get_assignments(feed, "arm") == arms_by_user
    assert [api.ask(user)["arm"] for user in ("u0", "u399", "u400")] == ["tags", "ranker", None]
    (phase,) = feed.json("experiment", "report")
    assert (phase["verdicts"], phase["looks"][0]["lifts"]) == ({"ranker": "imbalanced"}, {})
    feed.cli("experiment", "stop", "--reason", "the split is off")
    table.unlink()
    assert feed.run(DAY4) == "published"

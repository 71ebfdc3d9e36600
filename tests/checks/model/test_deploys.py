"""New code arrives while a model of the old code is live."""

import pytest

from tests.support.faults import RANDOM_POOL, add_feature_groups
from tests.support.simulated_feed import DAYS, get_blocking_checks, get_failed_checks
from watchnext.errors import WatchnextError
from watchnext.model.components import FEATURE_EXTRACTORS
from watchnext.model.features import columns, video
from watchnext.tasks import daily

pytestmark = pytest.mark.usefixtures("replication_plugins")


@pytest.fixture
def deploy(monkeypatch):
    """Changes the freshness features, and with them the code's hash."""

    def deploy(change, raise_version):
        original = video.Freshness.compute_values
        monkeypatch.setattr(video.Freshness, "compute_values", lambda context: change(original(context)))
        monkeypatch.setattr(columns, "FEATURE_VERSION", columns.FEATURE_VERSION + raise_version)
        monkeypatch.setattr(daily, "get_code_hash", lambda: "deployed")

    return deploy


def add_feature(features):
    return {"age_weeks": features["age_days"] / 7, **features}


def remove_feature(features):
    return {name: values for name, values in features.items() if name != "age_days"}


def redefine_feature(features):
    return features | {"age_days": features["age_days"] * 24}


def get_reference_ndcg(report):
    return report.evaluation.metrics["reference"]["all"].ndcg20


def test_deploy_with_added_feature_leaves_reference_metrics_unchanged(live_feed, deploy, tmp_path_factory):
    before = live_feed.copy(tmp_path_factory.mktemp("old") / "code").run_and_report(DAYS[1])
    deploy(add_feature, raise_version=False)

    report = live_feed.run_and_report(DAYS[1])

    assert (report.verdict, get_reference_ndcg(report)) == ("published", get_reference_ndcg(before))
    assert "age_weeks" in report.model.training["importance"]
    assert "the data, the code" in get_failed_checks(report)["attribution"].detail


@pytest.mark.parametrize("change", [remove_feature, redefine_feature])
def test_deploy_with_new_feature_version_has_no_reference(live_feed, deploy, change):
    deploy(change, raise_version=True)

    report = live_feed.run_and_report(DAYS[1])

    assert (report.verdict, report.evaluation.reference_key) == ("published", None)
    assert "Better than popularity" in report.summary


def test_unreproducible_live_model_keeps_last_lists_when_successor_is_refused(live_feed, deploy):
    deploy(redefine_feature, raise_version=True)

    report = live_feed.run_and_report(DAYS[1], *RANDOM_POOL)

    assert (report.verdict, live_feed.live()) == ("held", (1, str(DAYS[0])))


def test_run_with_uninstalled_feature_group_has_no_reference(empty_feed, monkeypatch):
    empty_feed.run_and_report(DAYS[0], add_feature_groups("video_id"))
    monkeypatch.delitem(FEATURE_EXTRACTORS.entries, "video_id")

    report = empty_feed.run_and_report(DAYS[1])

    assert (report.verdict, report.evaluation.reference_key, get_blocking_checks(report)) == ("published", None, {})


def test_pinned_model_that_cannot_be_rescored_keeps_its_last_lists(live_feed, deploy):
    live_feed.run_and_report(DAYS[1])
    live_feed.cli("rollback", "--reason", "complaints")
    pinned = live_feed.live()
    deploy(redefine_feature, raise_version=True)

    report = live_feed.run_and_report(DAYS[2])

    assert (report.verdict, report.served_version, report.pin_cannot_score) == ("archived", 1, True)
    assert live_feed.live() == pinned


def test_task_after_deploy_during_run_raises_error(empty_feed, deploy):
    workspace = empty_feed.open_workspace()
    spec = daily.export(workspace, DAYS[0])
    deploy(add_feature, raise_version=False)

    with pytest.raises(WatchnextError, match="clear the whole DAG run"):
        daily.factorize(workspace, spec, 0)

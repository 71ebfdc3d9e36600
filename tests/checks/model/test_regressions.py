"""A deploy with a defect must be refused even though the reference, rescored by the same code, has the defect too."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.checks.model.test_jumps import CLUSTER_SIZE, create_taste_tables
from tests.support.faults import create_label_leak
from tests.support.simulated_feed import DAYS, CheckedFeed, get_blocking_checks, get_failed_checks, get_full_dataset
from watchnext.data.days import get_day_end
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.model.components import FEATURE_EXTRACTORS, RETRIEVERS
from watchnext.model.features import columns
from watchnext.model.retrieval import generator
from watchnext.model.retrieval.base import Query
from watchnext.reporting.status import build_status
from watchnext.tasks import daily


@pytest.fixture
def deploy(monkeypatch):
    def deploy_code(raise_feature_version=False):
        monkeypatch.setattr(columns, "FEATURE_VERSION", columns.FEATURE_VERSION + raise_feature_version)
        monkeypatch.setattr(daily, "get_code_hash", lambda: "deployed")

    return deploy_code


def misalign_histories(monkeypatch):
    """Every retriever gets the history of the previous user in the batch. Retraining cannot compensate for that."""

    def create_query(users, eligibility):
        return Query(users.take(np.roll(np.arange(len(users)), 1)), eligibility)

    monkeypatch.setattr(generator, "Query", create_query)


def create_single_retriever_feed(directory, retriever_name):
    """A feed whose only personal signal is `retriever_name`, so that no other retriever can compensate for it."""
    feed, tables = CheckedFeed.create(directory), create_taste_tables()
    feed.write(
        events=tables["events"], videos=tables["videos"].assign(uploader_id=lambda rows: rows.video_id // CLUSTER_SIZE)
    )
    others = [f"candidates.quotas.{name}=0" for name in RETRIEVERS if name != retriever_name]
    overrides = [*others, f"candidates.quotas.{retriever_name}=30", "candidates.pool_size=40", "list_size=20"]
    overrides += ["candidates.fill=popular_steady", 'features.groups=["popularity", "ranks"]']
    return feed, overrides


def get_results_directory(feed):
    return feed.home / "artifacts" / "default" / "results"


def test_gate_broken_retrieval_keeps_last_lists_and_alerts(live_feed, deploy, monkeypatch):
    lists_before = live_feed.lists()
    deploy()
    misalign_histories(monkeypatch)

    report = live_feed.run_and_report(DAYS[1])

    assert report.verdict == "held" and report.summary.startswith("Regression")
    assert "code_regression" in get_blocking_checks(report)
    assert live_feed.lists() == lists_before
    (problem,) = [problem for problem in build_status(live_feed.open_workspace()).problems if problem.kind == "held"]
    assert "its last lists stay" in problem.cause


@pytest.mark.parametrize("retriever_name", ["covisitation", "affinity", "ease"])
def test_gate_broken_retriever_is_refused(tmp_path, deploy, monkeypatch, retriever_name):
    feed, overrides = create_single_retriever_feed(tmp_path, retriever_name)
    assert feed.run_and_report(DAYS[0], *overrides).verdict == "published"
    deploy()
    original = RETRIEVERS[retriever_name].retrieve
    # Each user gets the candidates of the previous user in the batch.
    monkeypatch.setattr(RETRIEVERS[retriever_name], "retrieve", lambda *arguments: np.roll(original(*arguments), 1, 0))

    report = feed.run_and_report(DAYS[1], *overrides)

    assert "code_regression" in get_blocking_checks(report) and feed.live() == (1, str(DAYS[0]))


def test_gate_broken_feature_is_refused_across_feature_versions(live_feed, deploy, monkeypatch):
    deploy(raise_feature_version=True)
    original = FEATURE_EXTRACTORS["exposure"].extract

    def extract_with_serving_skew(self, batch, video_indices):
        """Training rows are unchanged, so retraining cannot compensate."""
        sign = -1 if video_indices is batch.pool else 1
        columns = original(self, batch, video_indices)
        return {name: column._replace(values=sign * column.values) for name, column in columns.items()}

    monkeypatch.setattr(FEATURE_EXTRACTORS["exposure"], "extract", extract_with_serving_skew)

    report = live_feed.run_and_report(DAYS[1])

    assert "code_regression" in get_blocking_checks(report) and live_feed.live() == (1, str(DAYS[0]))


def test_gate_rerun_of_published_day_after_bad_deploy_is_refused(live_feed, deploy, monkeypatch):
    lists_before = live_feed.lists()
    deploy()
    misalign_histories(monkeypatch)

    assert "code_regression" in get_blocking_checks(live_feed.run_and_report(DAYS[0]))
    assert live_feed.lists() == lists_before


def test_replay_neutral_deploy_matches_recorded_results_after_erasure_and_cleanup(live_feed, deploy):
    (path,) = get_results_directory(live_feed).glob("holdout/*/*.parquet")
    erased_id = pq.read_table(path)["user_id"][0].as_py()
    live_feed.cli("forget", erased_id)
    live_feed.cli("cleanup", "--set", "operations.retention.in_use_hours=0")
    deploy()

    report = live_feed.run_and_report(DAYS[1])

    replay = report.evaluation.replay
    assert (report.verdict, replay.paired, replay.day) == ("published", True, DAYS[0])
    assert replay.users == len(pq.read_table(path))
    for stored_path in get_results_directory(live_feed).rglob("*.parquet"):
        assert erased_id not in pq.read_table(stored_path)["user_id"].to_pylist()


@pytest.mark.parametrize(("has_results", "verdict"), [(True, "held"), (False, "published")])
def test_metric_jump_across_feature_versions_holds_if_results_were_recorded(
    live_feed, deploy, monkeypatch, has_results, verdict
):
    if not has_results:
        shutil.rmtree(get_results_directory(live_feed))
    deploy(raise_feature_version=True)
    leak, retriever = create_label_leak(get_full_dataset(), 0.5), RETRIEVERS["exposure"]
    original_fit, original_score, leaks = retriever.fit, retriever.score_pairs, {}

    def fit_with_leak(context, settings):
        fitted = original_fit(context, settings)
        leaks[fitted.index.biases.tobytes()] = leak.fit(context, settings)
        return fitted

    def score_with_leak(self, *arguments):
        return original_score(self, *arguments) + 10 * leaks[self.index.biases.tobytes()].score_pairs(*arguments)

    monkeypatch.setattr(retriever, "fit", fit_with_leak)
    monkeypatch.setattr(retriever, "score_pairs", score_with_leak)

    report = live_feed.run_and_report(DAYS[1])

    assert (report.verdict, get_failed_checks(report)["metric_jump"].blocking) == (verdict, has_results)


def test_replay_without_recorded_results_detects_regression_from_the_mean(live_feed, deploy, monkeypatch):
    shutil.rmtree(get_results_directory(live_feed))
    deploy(raise_feature_version=True)
    misalign_histories(monkeypatch)

    report = live_feed.run_and_report(DAYS[1])

    assert not report.evaluation.replay.paired and "code_regression" in get_blocking_checks(report)


def test_cleanup_keeps_the_references_results_and_removes_expired_ones(live_feed):
    for day in (DAYS[4], DAYS[5]):
        live_feed.run_and_report(day)

    retention = ("in_use_hours=0", "snapshot_days=1", "list_sets=1")
    live_feed.cli("cleanup", *(f"--set=operations.retention.{setting}" for setting in retention))

    directory = get_results_directory(live_feed)
    assert {path.stem for path in directory.glob("lists/*.parquet")} == {str(DAYS[4]), str(DAYS[5])}
    kept_keys = {model["key"] for model in live_feed.json("models")[1:]}
    assert {path.stem for path in directory.glob("holdout/*/*.parquet")} == kept_keys


def test_realized_quality_equals_ndcg_of_the_published_lists(live_feed):
    lists = live_feed.lists()
    assert live_feed.run_and_report(DAYS[1]).evaluation.realized == []

    realized = live_feed.run_and_report(DAYS[3]).evaluation.realized[0]

    dataset = get_full_dataset()
    start = get_day_end(DAYS[0], "UTC")
    truth, values = GroundTruth.from_window(dataset, start, start + 2 * 86_400, ExclusionPolicy()), []
    for index, user_id in enumerate(dataset.users.ids.take(truth.users).to_pylist()):
        watched = set(dataset.videos.ids.take(truth.videos[truth.starts[index] : truth.starts[index + 1]]).to_pylist())
        discounts = 1 / np.log2(np.arange(2, 22))
        gain = sum(
            weight for weight, video in zip(discounts, lists.get(user_id, lists[""]), strict=True) if video in watched
        )
        values.append(gain / discounts[: len(watched)].sum())
    assert (realized.day, realized.version, realized.users) == (DAYS[0], 1, len(values))
    assert realized.ndcg20 == pytest.approx(np.mean(values))
    assert "Realized quality" in live_feed.cli("report")

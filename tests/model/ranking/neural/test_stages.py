"""Both stages on simulated data, trained once, through the daily run."""

import io
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support.feed import DAY1, Feed
from tests.support.simulated_feed import DAYS, SETTINGS, CheckedFeed, get_blocking_checks, get_tables
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.features.columns import build_feature_matrix
from watchnext.model.ranking.choices import fit_ranker
from watchnext.model.ranking.neural import training
from watchnext.model.ranking.neural.encoding import Encoding
from watchnext.model.ranking.neural.impressions import Impressions
from watchnext.model.ranking.neural.network import Network
from watchnext.model.ranking.neural.tower_training import TOP_COUNT, compute_top_mask
from watchnext.model.ranking.neural.training import BatchSampler, compute_label_baselines, compute_losses
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.pipeline.train import create_training_data, train
from watchnext.reporting.report import read_report
from watchnext.settings.neural import HeadWeights, NeuralSettings
from watchnext.tasks.daily import export
from watchnext.tasks.local_runner import run_day

NEURAL = (
    "ranker=neural",
    "coarse=two_tower",
    "neural.epochs=2",
    "two_tower.max_pairs=300000",
    "candidates.shortlist_size=300",
)


def compute_zero_scores(features):
    return np.zeros(len(features), np.float32)


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    feed = CheckedFeed.create(tmp_path_factory.mktemp("neural"))
    feed.configure(*SETTINGS, *NEURAL)
    workspace = feed.open_workspace()
    spec, store = run_day(workspace, DAYS[3]), workspace.store
    card, dataset = train(store, spec), artifacts.load_spec_dataset(store, spec)
    pipeline, ranker = artifacts.read_fitted_pipeline(store, spec, "serving"), artifacts.read_ranker(store, card)
    users, data = UserBatch.from_indices(dataset, np.arange(200)), create_training_data(store, spec)
    rows = data.load_rows()
    start, end = rows.windows[0].tolist()
    names, user_mask = rows.names.tolist(), np.ones(len(dataset.users), bool)
    impressions = Impressions.from_window(
        data.load_pipeline(start), data.load_dataset(), end, user_mask, len(dataset.users), names
    )
    return SimpleNamespace(**locals())


def test_daily_run_publishes_and_reports_each_stage(day):
    report = read_report(day.workspace, day.spec)
    assert (report.verdict, report.served_by, get_blocking_checks(report)) == ("published", "neural", {})
    evaluation = report.evaluation
    assert list(evaluation.funnel.items())[1:] == [("recall", 300), ("coarse", 100), ("top 20", 20)]
    assert evaluation.coverage["shortlist"] > evaluation.coverage["pool"] > evaluation.coverage["top_20"] > 0
    assert list(evaluation.stage_microseconds) == ["recall", "coarse", "fine", "rules"]


def test_model_files_are_plain_arrays_without_zero_embeddings(day):
    files = day.ranker.to_files()
    assert {name.split(".")[1] for name in files} == {"json", "npz"}
    arrays = {name: dict(np.load(io.BytesIO(data))) for name, data in files.items() if name.endswith(".npz")}
    table, summary = arrays["towers.npz"]["table"], day.card.training["coarse"]
    assert table.any(axis=1).all()
    assert 0 < len(table) == summary["embeddings_stored"] < summary["embeddings_trained"]


def test_training_twice_gives_equal_files(day):
    assert fit_ranker(day.data)[0].to_files() == day.ranker.to_files()


def test_scores_do_not_depend_on_the_batch(day):
    scorer = day.ranker.create_scorer(day.pipeline)
    expected = scorer(day.pipeline.create_batch(day.users))
    for user_indices in ([7], [199, 3, 64], np.arange(1, 200, 3)):
        actual = scorer(day.pipeline.create_batch(UserBatch.from_indices(day.dataset, np.array(user_indices))))
        assert np.array_equal(actual.video_indices, expected.video_indices[user_indices])
        assert np.array_equal(actual.scores, expected.scores[user_indices])


def test_coarse_stage_keeps_the_fine_top_and_only_eligible_videos(day):
    batch = day.pipeline.create_batch(day.users)
    recall, scores = day.ranker.fine.create_scorer(day.pipeline)(batch.with_pool(batch.retrieve_recall(300)))
    is_top = compute_top_mask(scores, TOP_COUNT)
    pool = day.ranker.create_pre_ranker(day.pipeline)(batch).pool
    assert batch.query.eligibility.compute_mask(pool).all()
    assert (recall[:, :, None] == pool[:, None]).any(axis=2)[is_top].mean() > 0.95


def test_video_keys_do_not_change_when_indices_shift(day, tmp_path):
    feed, videos = CheckedFeed(tmp_path), get_tables()["videos"].copy()
    videos.loc[len(videos)] = videos.iloc[0].to_dict() | {"video_id": "!", "uploader_id": "!", "tags": "!"}
    feed.write(videos=videos)
    feed.configure(*SETTINGS, *NEURAL)
    workspace = feed.open_workspace()
    spec = export(workspace, DAYS[3])
    ensure_fitted_pipeline(workspace.store, spec, "serving")
    shifted = artifacts.read_fitted_pipeline(workspace.store, spec, "serving").extractors["identity"].videos
    assert list(map(set, shifted[1:])) == list(map(set, day.pipeline.extractors["identity"].videos))


def test_score_terms_sum_to_the_score_and_follow_head_weights(day):
    batch = day.pipeline.create_batch(day.users, HeadWeights(like=0.5))
    videos, scores = day.ranker.create_scorer(day.pipeline)(batch)
    parts = day.ranker.decompose_scores(day.pipeline, batch, videos)
    assert list(parts) == ["prior", "next_watch", "ranking_net", *day.ranker.heads]
    assert sum(parts.values()) == pytest.approx(scores, abs=1e-5)
    assert parts["like"].any()
    assert not parts["watch_time"].any()


def test_higher_like_weight_never_lowers_predicted_likes(day):
    fine, batch = day.ranker.fine, day.pipeline.create_batch(day.users)
    features = build_feature_matrix(
        day.pipeline.extract_features(batch, batch.pool), fine.names, batch.pool, batch.pool >= 0
    )
    logits, scorer = fine.predict(features)["like"].reshape(batch.pool.shape), fine.create_scorer(day.pipeline)
    tops = [
        compute_top_mask(scorer(day.pipeline.create_batch(day.users, HeadWeights(like=w))).scores, TOP_COUNT)
        for w in (-1, 0, 1, 5)
    ]
    gains = np.diff([(logits * top).sum(axis=1) for top in tops], axis=0)
    assert gains.min() > -1e-4
    assert (gains.mean(axis=1) > 0).all()


def test_impressions_have_features_of_the_cutoff_and_later_labels(day):
    events, classes = day.dataset.events, day.data.load_pipeline(day.start).generator.eligibility.video_classes
    rows = np.flatnonzero((events.ts >= day.start) & (events.ts < day.end) & (classes[events.video] > 0))
    rows = rows[np.arange(len(rows)) - np.searchsorted(events.user[rows], events.user[rows]) < 32]
    earlier_likes = np.bincount(events.user, events.liked & (events.ts < day.start))
    assert np.array_equal(day.impressions.labels["watch_time"], events.watch_seconds[rows], equal_nan=True)
    assert np.array_equal(day.impressions.features[:, day.names.index("user_likes")], earlier_likes[events.user[rows]])


@pytest.mark.parametrize("labelled_heads", [("like", "watch_time"), ()], ids=["no dislikes", "no labels"])
def test_missing_labels_drop_heads_and_ranking_loss_reaches_only_the_ranking_net(day, labelled_heads):
    labels = {
        head: values if head in labelled_heads else values * np.nan for head, values in day.impressions.labels.items()
    }
    impressions, rng = replace(day.impressions, labels=labels), np.random.default_rng(0)
    baselines, encoding = (
        compute_label_baselines(impressions),
        Encoding.fit(impressions.features, day.rows.categorical, 2),
    )
    network = Network(
        rng, NeuralSettings(attention=False, cross="none", watch_time_loss="squared"), encoding, baselines
    )
    assert network.tasks == ("next_watch", *labelled_heads)
    # Perturbed, since the ranking net's zero weights would hide a missing stop-gradient.
    network = jax.tree.map(lambda leaf: np.float32(leaf + 0.1 * rng.standard_normal(leaf.shape)), network)
    batch = next(BatchSampler(day.rows.train, impressions, compute_zero_scores, baselines).sample(rng, 1))

    def compute_ranking_loss(network, encoding, batch):
        losses = compute_losses(network, encoding, batch, 0.1, 1)
        return losses["ranking"], losses

    gradient, losses = jax.jit(jax.grad(compute_ranking_loss, has_aux=True))(network, encoding, batch)
    assert np.isfinite(list(losses.values())).all()
    assert {path[0].name for path, leaf in jax.tree.leaves_with_path(gradient) if np.any(leaf)} == {"ranking_net"}


def test_head_learns_a_rare_label_beside_other_tasks(day):
    fine, rng = day.ranker.fine, np.random.default_rng(0)
    cause = np.nan_to_num(day.impressions.features[:, day.names.index("log_duration")])
    is_positive = (cause > np.quantile(cause, 0.75)) & (rng.random(len(cause)) < 0.1)
    impressions = replace(day.impressions, labels=day.impressions.labels | {"like": np.float32(is_positive)})
    baselines = compute_label_baselines(impressions)
    settings, sampler = (
        NeuralSettings(epochs=4),
        BatchSampler(day.rows.train, impressions, compute_zero_scores, baselines),
    )
    *_, network = training.train(
        Network(rng, settings, fine.encoding, baselines), fine.encoding, sampler, settings, rng
    )
    logits = replace(fine, network=network).predict(impressions.features)["like"]
    assert (logits[is_positive, None] > logits[~is_positive]).mean() > 0.8  # the planted rule itself gives 0.88


def test_explain_command_reports_score_terms(day):
    user = day.dataset.users.ids[0].as_py()
    for video in day.feed.json("recommend", user, "-k", 3, "--explain")["videos"]:
        reasons = video["why"]
        assert set(reasons["parts"]) == {"prior", "next_watch", "ranking_net"}
        assert sum(reasons["parts"].values()) == pytest.approx(reasons["lift"], abs=1e-4)


def test_run_without_the_extra_works_by_default_and_names_it_otherwise(tmp_path):
    script = "import sys; sys.modules.update(jax=None, equinox=None, optax=None); import watchnext.cli.main as m"
    env = os.environ | Feed.create(tmp_path).variables
    for setting, code in {"ranker=neural": 2, "coarse=two_tower": 2, "ranker=lightgbm": 0}.items():
        command = [sys.executable, "-c", f"{script}; m.main()", "run", "--day", DAY1, "--set", setting]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert result.returncode == code, result.stderr
        assert ("[neural]" in result.stderr) == (code == 2)

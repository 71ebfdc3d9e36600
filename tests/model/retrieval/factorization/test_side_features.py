"""The factorization machine, its protocols and the hybrid, on logs with a planted answer."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.support.logs import make_dataset, write_source
from tests.support.model import create_fit_context, fit_pipeline
from watchnext.cli.main import app
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import InputError
from watchnext.evaluation.protocols import PROTOCOLS, run_protocol
from watchnext.model.eligibility import EligibilityRules
from watchnext.model.ranking.fm import FactorizationMachineRanker
from watchnext.model.ranking.hybrid import HybridRanker
from watchnext.model.ranking.protocol import InsufficientDataError, TrainingData
from watchnext.model.retrieval.base import Query
from watchnext.model.retrieval.generator import fit_retriever
from watchnext.model.retrieval.watch_ratio import compute_watch_ratio_scores
from watchnext.settings import load_settings

START = pd.Timestamp("2024-01-01", tz="UTC")
USER_COUNT, VIDEO_COUNT, GENRE_COUNT = 1500, 400, 4
LAST_DAY = "2024-01-10"


def create_tables(has_tastes=True):
    """User n and video n have the genre n % GENRE_COUNT, as country and tag. The last of each have no events."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(USER_COUNT - GENRE_COUNT), 2 + np.arange(USER_COUNT - GENRE_COUNT) % 7)
    genres = users % GENRE_COUNT if has_tastes else rng.integers(GENRE_COUNT, size=len(users))
    videos = rng.integers(VIDEO_COUNT // GENRE_COUNT - 1, size=len(users)) * GENRE_COUNT + genres
    ts = START + pd.to_timedelta(rng.integers(10 * 86_400, size=len(users)), "s")
    user_ids, video_ids = (np.array([f"{n:04}" for n in range(size)]) for size in (USER_COUNT, VIDEO_COUNT))
    return (
        {"user_id": user_ids[users], "video_id": video_ids[videos], "ts": ts},
        {"video_id": video_ids, "tags": [f"genre{n % GENRE_COUNT}|en" for n in range(VIDEO_COUNT)]},
        {"user_id": user_ids, "country": [f"land{n % GENRE_COUNT}" for n in range(USER_COUNT)]},
    )


@pytest.fixture(scope="module")
def dataset():
    return make_dataset(*create_tables())


def compute_fm_scores(dataset, user_indices, *overrides):
    context, users = (
        create_fit_context(dataset, "horizon_days=3", *overrides),
        UserBatch.from_indices(dataset, user_indices),
    )
    videos = np.tile(np.arange(VIDEO_COUNT, dtype=np.int32), (len(users), 1))
    return fit_retriever("fm", context).score_pairs(Query(users, EligibilityRules.fit(context).apply(users)), videos)


@pytest.mark.parametrize("kind", ["attributes", "previous", "history", "user"])
def test_fm_with_one_context_feature_finds_the_genre(dataset, kind):
    users = np.arange(6, 700, 7)

    scores = compute_fm_scores(dataset, users, f'fm.context_features=["{kind}"]')

    assert np.mean(scores.argmax(axis=1) % GENRE_COUNT == users % GENRE_COUNT) > 0.9


def test_fm_scores_user_without_history_by_attributes(dataset):
    scores = compute_fm_scores(dataset, np.arange(USER_COUNT - GENRE_COUNT, USER_COUNT))

    assert (np.argsort(-scores, axis=1)[:, :20] % GENRE_COUNT == np.arange(GENRE_COUNT)[:, None]).all()


def test_fm_scores_video_without_watches_by_tags(dataset):
    users = np.arange(GENRE_COUNT)

    assert (compute_fm_scores(dataset, users)[:, -GENRE_COUNT:].argmax(axis=1) == users).all()
    assert len(set(compute_fm_scores(dataset, users, 'fm.video_features=["id"]')[:, -GENRE_COUNT:].argmax(axis=1))) == 1


def test_fm_scores_do_not_depend_on_the_batch(dataset):
    override = 'fm.context_features=["attributes", "previous", "history", "user"]'
    users = np.array([USER_COUNT - 1, 13, 0])

    expected = compute_fm_scores(dataset, np.arange(USER_COUNT), override)[users]

    np.testing.assert_array_equal(compute_fm_scores(dataset, users, override), expected)


def test_fm_without_qualified_watches_scores_zero_and_trains_no_ranker(dataset):
    skips = replace(dataset, events=replace(dataset.events, qualified=np.zeros(len(dataset.events), bool)))

    assert not compute_fm_scores(skips, np.arange(5)).any()
    for ranker in (FactorizationMachineRanker, HybridRanker):
        with pytest.raises(InsufficientDataError, match="qualified watches"):
            ranker.fit(TrainingData(load_settings(), lambda: skips, None, None))


def create_ratio_dataset():
    watches = {
        "finished": [(n, 90) for n in range(10)],
        "halved": [(n, 50) for n in range(10)],
        "mostly_skipped": [(n, 70 if n < 10 else 1) for n in range(40)],
        "rare": [(n, 100) for n in range(4)],
        "replayed": [(0, 100)] * 50,
        "looped": [(n, 900) for n in range(10)],
    }
    rows = [(f"u{user}", video, seconds) for video, pairs in watches.items() for user, seconds in pairs]
    events = pd.DataFrame(rows, columns=["user_id", "video_id", "watch_seconds"])
    events["ts"] = START + pd.to_timedelta(events.index, "s")
    return make_dataset(events, {"video_id": list(watches), "duration_seconds": 100})


def test_watch_ratio_ignores_rare_videos_and_short_watches():
    dataset = create_ratio_dataset()

    scores = compute_watch_ratio_scores(create_fit_context(dataset, "hybrid.viewers_power=0"))
    ratios = dict(zip(dataset.videos.ids.to_pylist(), scores, strict=True))

    expected = {"finished": 0.9, "halved": 0.5, "mostly_skipped": 0.7, "rare": 0, "replayed": 0, "looped": 1}
    assert ratios == pytest.approx(expected)


def test_hybrid_switches_from_watch_ratio_to_fm_at_the_fifth_event(dataset):
    pipeline = fit_pipeline(dataset, "ranker=hybrid", "exposure.epochs=1")
    ranker, _ = HybridRanker.fit(TrainingData(load_settings(), lambda: dataset, None, None))
    scorer = HybridRanker.from_files(ranker.to_files()).create_scorer(pipeline)
    user = UserBatch.from_indices(dataset, np.array([6]))

    for event_count, retriever in ((0, "watch_ratio"), (4, "watch_ratio"), (5, "fm")):
        batch = pipeline.create_batch(user.filter_events(np.arange(len(user.events)) < event_count))
        videos, scores = scorer(batch)

        assert (videos >= 0).all()
        np.testing.assert_array_equal(videos, pipeline.generator.retrievers[retriever].retrieve(batch.query, 200))
        np.testing.assert_array_equal(scores, batch.score(retriever, videos))
        np.testing.assert_array_equal(sum(ranker.decompose_scores(pipeline, batch, videos).values()), scores)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_never_trains_on_or_reveals_a_label(dataset, protocol):
    split = PROTOCOLS[protocol](dataset, load_settings())
    training, cases = split.training.events, split.cases
    labels = set(zip(np.repeat(cases.users, cases.counts), cases.videos, strict=True))

    assert labels and not labels & set(zip(training.user, training.video, strict=True))
    for case, user in enumerate(cases.users):
        known = dataset.events.video[dataset.starts[user] : split.known_until[case]]
        assert not set(known) & set(cases.videos[cases.starts[case] : cases.starts[case + 1]])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_on_random_data_scores_chance(protocol):
    feature_sets = [("attributes", "previous", "history", "user")]

    report = run_protocol(make_dataset(*create_tables(has_tastes=False)), load_settings(), protocol, feature_sets)

    assert report.results[1].recall100 == pytest.approx(100 / VIDEO_COUNT, abs=0.04)


def test_instant_protocol_updates_histories_but_not_parameters():
    events, videos, users = create_tables()
    events["ts"] = events["ts"].where(events["user_id"] >= "0300", START + pd.Timedelta(days=9))
    events["ts"] = events["ts"].where(events["user_id"] < "0300", START)
    dataset, feature_sets = make_dataset(events, videos, users), [("history",), ("user",)]

    _, by_history, by_id = run_protocol(dataset, load_settings(), "instant", feature_sets).results

    assert by_history.relative_recall100 > 2 > by_id.relative_recall100


@pytest.fixture
def run_evaluate(tmp_path):
    source = write_source(tmp_path / "source", *create_tables())

    def run(*arguments):
        command = ["evaluate", "--source", source, "--day", LAST_DAY, *arguments]
        return CliRunner().invoke(app, command, env={"WATCHNEXT_HOME": str(tmp_path)}, catch_exceptions=False).stdout

    return run


def test_evaluate_command_reports_each_feature_set_and_popularity(run_evaluate):
    report = json.loads(run_evaluate("--protocol", "cold-start", "--features", "h+a", "--features", "H", "--json"))

    popularity, attributes, history = report["results"]
    assert [row["features"] for row in report["results"]] == ["popularity", "A+H", "H"]
    assert attributes["relative_ndcg100"] == pytest.approx(attributes["ndcg100"] / popularity["ndcg100"])
    assert attributes["relative_recall100"] > 3 > 1.3 > history["relative_recall100"]
    assert f"{popularity['recall100']:.4f}" in run_evaluate("--protocol", "cold-start")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--features", "A+X"], "not a feature set"), (["--set", "horizon_days=30"], "no qualified watches to train")],
)
def test_evaluate_command_with_bad_input_names_the_cause(run_evaluate, arguments, message):
    with pytest.raises(InputError, match=message):
        run_evaluate("--protocol", "instant", *arguments)

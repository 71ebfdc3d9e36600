"""Embeddings and the exploration budget, on a log whose users each watch one of three topics."""

from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.logs import export_and_load_dataset, make_dataset, write_source
from tests.support.model import build_lists, build_settings, fit_pipeline, get_video_ids, select_all_users
from watchnext.data.snapshots import text_embeddings
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import InputError, SourceUnavailableError
from watchnext.storage.store import Store

DAY = pd.Timestamp("2024-03-10", tz="UTC")
TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
OLD_TITLES = ["Baking sourdough bread", "Football match highlights", "Telescope images of galaxies"]
NEW_TITLES = ["A recipe for croissants", "The striker scores a goal", "Exploring distant stars"]


def build_tables(new_count=12):
    """A video's or user's number modulo 3 is its topic. Nobody has watched a `new` video."""
    rng, topics = np.random.default_rng(0), np.arange(150 + new_count) % 3
    is_new = np.arange(len(topics)) >= 150
    videos = pd.DataFrame(
        {
            "video_id": [f"{'new' if new else 'old'}{number}" for number, new in enumerate(is_new)],
            "published_at": np.where(is_new, DAY, DAY - pd.Timedelta(days=30)),
            "embedding": list(5 + rng.normal(size=(3, 80))[topics] + 0.3 * rng.normal(size=(len(topics), 80))),
        }
    )
    users = np.repeat(np.arange(300), 8)
    watched = 3 * rng.integers(0, 50, len(users)) + users % 3
    ts = DAY - pd.to_timedelta(rng.integers(0, 8, len(users)), "D")
    events = pd.DataFrame(
        {"user_id": [f"u{user}" for user in users], "video_id": videos.video_id[watched].array, "ts": ts}
    )
    return events, videos


def get_topic(identifier):
    return int(identifier.lstrip("uoldnew")) % 3


def assert_new_uploads_match_topics(dataset):
    pipeline = fit_pipeline(dataset)
    batch = pipeline.create_batch(select_all_users(dataset))
    proposals = get_video_ids(dataset, pipeline.generator.retrievers["embedding"].retrieve(batch.query, 48))
    for user_id, video_ids in zip(dataset.users.ids.to_pylist(), proposals, strict=True):
        assert {get_topic(video_id) for video_id in video_ids if "new" in video_id} == {get_topic(user_id)}
    assert {"embedding", "embedding_short"} <= pipeline.extract_features(batch, batch.pool).keys()
    assert "embedding" in batch.proposals


def test_supplied_embeddings_retrieve_unwatched_uploads_for_their_topic():
    events, videos = build_tables(new_count=30)
    videos["embedding"] = videos.embedding.where(videos.index != 4, None)
    assert_new_uploads_match_topics(make_dataset(events, videos))


def test_unwatched_upload_gets_similar_videos_by_embedding():
    dataset = make_dataset(*build_tables())
    seeds = np.array([dataset.videos.ids.index("new151").as_py()])
    (video_ids,) = get_video_ids(
        dataset, fit_pipeline(dataset).find_similar(seeds, UserBatch.create_anonymous(dataset), 10)
    )
    assert [get_topic(video_id) for video_id in video_ids] == [get_topic("new151")] * 10


def test_catalogue_without_embeddings_gets_no_quota_and_no_feature():
    events, videos = build_tables()
    dataset = make_dataset(events, videos.drop(columns="embedding").assign(title="Same title"))
    pipeline = fit_pipeline(dataset)
    batch = pipeline.create_batch(select_all_users(dataset))
    assert "embedding" not in batch.proposals.keys() | pipeline.extract_features(batch, batch.pool).keys()


@pytest.mark.parametrize("content", ["embedding", "tags"])
def test_exploration_fills_its_ranks_with_uploads_of_the_users_topic(content):
    events, videos = build_tables()
    videos["tags"] = [f"topic{get_topic(video_id)}" for video_id in videos.video_id]
    dataset = make_dataset(events, videos[["video_id", "published_at", content]])
    plain = build_lists(dataset, "rules.exploration_slots=0", retriever="covisitation")
    lists, shown = build_lists(dataset, retriever="covisitation"), []
    for user_id, video_ids in lists.items():
        assert video_ids[:24] == plain[user_id][:24]
        assert len(set(video_ids)) == 100
        shown += (explored := [video_ids[24], video_ids[49]])
        assert all("new" in video_id and get_topic(video_id) == get_topic(user_id) for video_id in explored)
    assert len(set(shown)) == 12


def test_exploration_obeys_filters_and_caps():
    events, videos = build_tables()
    videos["uploader_id"] = videos.video_id.str.replace(r"new\d+", "studio", regex=True)
    videos["min_age"] = np.where(videos.index >= 156, 18, 0)
    overrides = 'rules.filters=[{video_column="min_age", operator="==", value=0}]', "rules.max_per_uploader=1"
    dataset = make_dataset(events, videos, settings=build_settings(*overrides))
    for video_ids in build_lists(dataset, *overrides, retriever="covisitation").values():
        (new_video,) = [video_id for video_id in video_ids if "new" in video_id]
        assert int(new_video.removeprefix("new")) < 156


def test_text_model_matches_uploads_by_meaning_and_embeds_each_text_once(tmp_path):
    events, videos = build_tables(new_count=30)
    videos = videos.drop(columns="embedding")
    videos["title"] = [(NEW_TITLES if "new" in name else OLD_TITLES)[get_topic(name)] for name in videos.video_id]

    def export_dataset(*overrides):
        source = write_source(tmp_path / "source", events, videos)
        return export_and_load_dataset(source, tmp_path / "store", DAY.date(), *overrides)

    with mock.patch.object(text_embeddings, "embed_texts", side_effect=text_embeddings.embed_texts) as embed:
        assert export_dataset().videos.embeddings is None
        dataset = export_dataset(f"text_model={TEXT_MODEL}")
        assert (export_dataset(f"text_model={TEXT_MODEL}").videos.embeddings == dataset.videos.embeddings).all()
        videos.loc[0, "title"], videos.loc[1, "title"] = "Another title", None
        edited = export_dataset(f"text_model={TEXT_MODEL}").videos
    assert [len(call.args[0]) for call in embed.call_args_list] == [6, 1]
    assert edited.ids.filter(~edited.embeddings.any(axis=1)).to_pylist() == ["old1"]
    pipeline = fit_pipeline(dataset)
    batch = pipeline.create_batch(select_all_users(dataset))
    uploads = np.array([dataset.videos.ids.index(f"new{number}").as_py() for number in (150, 151, 152)], np.int32)
    best_topics = batch.score("embedding", np.tile(uploads, (300, 1))).argmax(axis=1)
    assert best_topics.tolist() == [get_topic(user_id) for user_id in dataset.users.ids.to_pylist()]


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"tags": ["a"]}, InputError, "no `title` or `description`"),
        ({"title": ["a"], "embedding": [[1.0]]}, InputError, "Remove one of the two"),
        ({"title": ["a"]}, SourceUnavailableError, "Cannot load text_model"),
    ],
)
def test_text_model_with_unusable_input_names_the_cause(tmp_path, columns, error, message):
    with pytest.raises(error, match=message):
        text_embeddings.add_text_embeddings(pa.table(columns), str(tmp_path), Store(tmp_path / "store"))

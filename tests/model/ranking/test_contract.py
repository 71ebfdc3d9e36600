"""What holds for every ranker, through the stages that the DAG calls."""

import numpy as np
import pytest

from tests.support.model import get_tables, score_all_users, select_all_users, train_model
from watchnext.model.components import RANKERS
from watchnext.pipeline import artifacts
from watchnext.pipeline.evaluate import evaluate


@pytest.fixture(scope="module")
def default_model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("default"))


@pytest.mark.parametrize("ranker", RANKERS)
def test_stored_ranker_lists_unseen_videos_for_every_user_with_any_shard_count(ranker, tmp_path):
    store, spec, card = train_model(tmp_path, f"ranker={ranker}", "neural.epochs=2")
    assert (card.ranker, card.note) == (ranker, "")
    lists, seen = score_all_users(store, spec, card), get_tables()["events"].groupby("user_id").video_id.agg(set)
    assert set(lists) == {"", *get_tables()["users"].user_id}
    assert all(len(set(listed) - seen.get(user, set())) == 100 for user, listed in lists.items())
    assert score_all_users(store, spec, card, shard_count=3) == lists
    if card.trained:
        assert evaluate(store, spec, card, None).differences["tag_rule"]["all"].low > 0


def test_source_row_order_changes_neither_model_nor_lists(default_model, tmp_path):
    shuffled = {name: table.sample(frac=1, random_state=0) for name, table in get_tables().items()}
    model = train_model(tmp_path, **shuffled)
    assert model[2] == default_model[2]
    assert score_all_users(*model) == score_all_users(*default_model)


def test_decomposed_tree_scores_sum_to_the_scores(default_model):
    store, spec, card = default_model
    pipeline, ranker = artifacts.read_fitted_pipeline(store, spec, "serving"), artifacts.read_ranker(store, card)
    batch = pipeline.create_batch(select_all_users(artifacts.load_spec_dataset(store, spec)).take(np.arange(500)))
    batch = batch.with_pool(np.ascontiguousarray(batch.pool[:, :3]))
    videos, scores = ranker.create_scorer(pipeline)(batch)
    residuals = scores - sum(ranker.decompose_scores(pipeline, batch, videos).values())
    assert np.ptp(residuals, axis=1).max() < 1e-4


def test_train_on_too_short_log_falls_back_to_popularity(tmp_path):
    _, _, card = train_model(tmp_path, events=get_tables()["events"].sort_values("ts").tail(50))
    assert card.ranker == "popularity"
    assert "too short" in card.note

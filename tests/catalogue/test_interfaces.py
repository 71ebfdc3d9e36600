"""No interface serves a filtered video or an episode out of order."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.support.catalogue import AGE_FILTER, RULES, STYLE_FILTER, Catalogue
from tests.support.feed import DAY1, DAY2
from tests.support.serving import Api, get_video_ids, open_feed_workspace
from watchnext.registry import lists, rows
from watchnext.ui.links import Links
from watchnext.ui.user import render_user_page

ROW_SIZES = {"because": 6, "comedy": 8, "new": 5}


def export_row(feed, name, directory):
    feed.cli("lists", "--row", name, "--out", directory / "row.parquet")
    return pd.read_parquet(directory / "row.parquet").groupby("user_id").video_id.agg(list).to_dict()


def read_view(feed, view):
    with open_feed_workspace(feed).registry.read() as db:
        return db.all(db.select(view))


@pytest.fixture(scope="module")
def api(streaming_feed):
    return Api(streaming_feed)


@pytest.fixture(scope="module")
def published(streaming_feed):
    return streaming_feed.lists()


@pytest.fixture(scope="module")
def published_rows(streaming_feed):
    return {(row.user_id, row.row_name): row for row in read_view(streaming_feed, rows.recommendation_rows)}


@pytest.fixture(scope="module")
def user_ids(catalogue):
    """The fallback, an unknown id, and the most active children, adults and users without an age."""
    active = sorted(catalogue.watched, key=lambda user_id: -len(catalogue.watched[user_id]))
    groups = [
        [user for user in active if low <= catalogue.ages.get(user, 0) < high]
        for low, high in ((0, 1), (1, 13), (18, 99))
    ]
    return ["", "unknown", *(user_id for group in groups for user_id in group[:12])]


def test_lists_in_file_and_view_are_full_and_valid(streaming_feed, catalogue, published):
    assert {row.user_id: row.videos for row in read_view(streaming_feed, lists.recommendations)} == published
    for user_id, video_ids in published.items():
        catalogue.assert_valid(user_id, video_ids)
        assert len(video_ids) == 20
    listed = {video_id for video_ids in published.values() for video_id in video_ids}
    assert {catalogue.videos[video_id].min_age for video_id in listed} == {0, 7, 13, 18}
    assert any(
        catalogue.videos[video].rewatchable for user in published for video in catalogue.seen[user] & {*published[user]}
    )


def test_lists_of_children_are_personal(catalogue, published):
    children = [user_id for user_id, age in catalogue.ages.items() if age < 7 and len(catalogue.watched[user_id]) > 2]
    assert len({tuple(published[user_id]) for user_id in children}) == len(children) > 10


def test_lists_rank_next_episode_of_current_series_high(catalogue, published):
    hits = []
    for user_id, watched in catalogue.watched.items():
        episode = watched and catalogue.find_next_episode(user_id, catalogue.get_series(watched[-1]))
        if episode and catalogue.passes_filters(user_id, episode) and episode not in catalogue.seen[user_id]:
            hits.append(episode in published[user_id][:5])
    assert len(hits) > 50 and np.mean(hits) > 0.7


@pytest.mark.parametrize("name", ROW_SIZES)
def test_rows_in_file_and_view_are_valid(streaming_feed, catalogue, published, published_rows, name, tmp_path):
    in_view = {user_id: published_rows[user_id, name].videos for user_id in published}
    assert export_row(streaming_feed, name, tmp_path) == {user: videos for user, videos in in_view.items() if videos}
    for user_id, video_ids in in_view.items():
        catalogue.assert_valid(user_id, video_ids, name)
    assert max(map(len, in_view.values())) == ROW_SIZES[name] and len(set(map(tuple, in_view.values()))) > 20


def test_filter_row_starts_with_matches_of_main_list_and_is_full(catalogue, published, published_rows):
    for user_id, video_ids in published.items():
        expected = [video_id for video_id in video_ids if catalogue.is_in_row("comedy", video_id)][:8]
        row = published_rows[user_id, "comedy"].videos
        assert row[: len(expected)] == expected
        if not catalogue.seen[user_id]:
            available = [
                video_id
                for video_id in catalogue.videos
                if catalogue.is_in_row("comedy", video_id)
                and catalogue.passes_filters(user_id, video_id)
                and catalogue.get_series(video_id)[:1] in ([], [video_id])
            ]
            assert len(row) == min(8, len(available))


def test_because_you_watched_row_follows_latest_watch(catalogue, published, published_rows):
    is_latest, same_genre = [], []
    for user_id in published:
        row = published_rows[user_id, "because"]
        if (seed := row.because_you_watched) is None:
            assert row.videos == []
            continue
        assert seed in catalogue.watched[user_id] and catalogue.passes_filters(user_id, seed)
        is_latest.append(seed == catalogue.watched[user_id][-1])
        same_genre += [catalogue.get_tags(video_id)[0] == catalogue.get_tags(seed)[0] for video_id in row.videos]
    assert len(is_latest) > 200 and np.mean(is_latest) > 0.7 and np.mean(same_genre) > 0.4  # of twelve genres


def test_similar_videos_are_valid_and_not_dominated_by_hits(streaming_feed, catalogue, api):
    table = {row.video_id: row.videos for row in read_view(streaming_feed, rows.similar_videos)}
    assert set(table) == {
        video_id
        for video_id, video in catalogue.videos.items()
        if video.published_at < catalogue.cutoff and "style3" not in catalogue.get_tags(video_id)
    }
    for seed, video_ids in table.items():
        catalogue.assert_valid("", video_ids)
        assert not {seed, *catalogue.get_series(seed)} & set(video_ids)
    top_counts = Counter(video_id for video_ids in table.values() for video_id in video_ids[:6])
    assert max(top_counts.values()) < 0.3 * len(table)
    for seed in list(table)[::40]:
        answer = streaming_feed.json("similar", seed)
        assert get_video_ids(answer) == get_video_ids(api.similar(seed)) == table[seed] and answer["videos"][0]["title"]


def test_http_stored_and_instant_answers_are_equal(api, published, published_rows, user_ids):
    for user_id in user_ids:
        stored_id = user_id if user_id in published else ""
        assert api.videos(user_id) == api.videos(user_id, instant=True) == published[stored_id]
        for name in ROW_SIZES:
            row = published_rows[stored_id, name]
            for answer in (api.ask(user_id, row=name), api.ask(user_id, row=name, instant=True)):
                assert (get_video_ids(answer), answer["because_you_watched"]) == (row.videos, row.because_you_watched)


def test_http_answers_with_session_and_filter_are_valid(api, catalogue, user_ids):
    rng = np.random.default_rng(0)
    for user_id in user_ids:
        session = rng.choice(list(catalogue.videos), 3).tolist()
        catalogue.assert_valid(user_id, api.videos(user_id, watched=session), session=session)
        for seed in (session[0], "unknown"):
            catalogue.assert_valid(user_id, get_video_ids(api.similar(seed, user_id=user_id, k=100)))
            catalogue.assert_valid(user_id, get_video_ids(api.similar(seed, user_id=user_id, filter="new")), "new")
        for name in ROW_SIZES:
            catalogue.assert_valid(user_id, api.videos(user_id, row=name, watched=session), name, session)
            catalogue.assert_valid(user_id, api.videos(user_id, filter=name, watched=session), name, session)
    assert len(api.videos(user_ids[-1], filter="comedy")) > ROW_SIZES["comedy"]


def test_http_watch_of_episode_advances_series(api, catalogue, user_ids):
    hits = []
    for user_id in user_ids[-3:]:
        for episodes in catalogue.episodes.values():
            if catalogue.seen[user_id].isdisjoint(episodes) and all(
                catalogue.passes_filters(user_id, video) for video in episodes
            ):
                hits.append(episodes[3] in api.videos(user_id, watched=episodes[:3]))
                assert set(episodes).isdisjoint(api.videos(user_id, watched=episodes[-1]))
    assert len(hits) > 20 and np.mean(hits) > 0.5, np.mean(hits)


@pytest.mark.parametrize(
    ("query", "detail"),
    [
        ("max_age=7", "Parameter max_age: unknown"),
        ("row=drama", "because, comedy, new"),
        ("filter=", "because, comedy, new"),
        ("filter=new&filter=comedy", "give it once"),
        ("filter=new&row=comedy", "not both"),
    ],
)
def test_http_undeclared_parameter_is_refused(api, query, detail):
    response = api.client.get(f"/v1/recommendations?user_id=u1&{query}")
    assert response.status_code == 422 and detail in response.json()["detail"]


def test_http_filter_without_model_is_refused(api, monkeypatch, published_rows):
    monkeypatch.setattr(api.poller.state.sets["main"], "instant", None)
    assert api.client.get("/v1/recommendations?user_id=u1&filter=comedy").status_code == 503
    assert api.client.get("/v1/similar?video_id=v1&filter=comedy").status_code == 503
    assert api.videos("u1", row="comedy", instant=True) == published_rows["u1", "comedy"].videos


def test_user_page_shows_rows_and_explains_episodes(streaming_feed, catalogue, published, published_rows, user_ids):
    user_id = next(
        user_id
        for user_id in user_ids[2:]
        if published_rows[user_id, "because"].videos
        and published[user_id][0] in catalogue.get_series(published[user_id][0])[1:]
    )
    explained = streaming_feed.json("recommend", user_id, "--explain")
    assert "own_history" in explained["videos"][0]["why"]["sources"]
    assert {watch["video_id"] for watch in explained["explanation"]["watches"]} <= catalogue.seen[user_id]
    assert {row["name"]: get_video_ids(row) for row in explained["rows"]} == {
        name: published_rows[user_id, name].videos for name in ROW_SIZES
    }
    seed_title = catalogue.videos[published_rows[user_id, "because"].because_you_watched].title
    page = render_user_page(open_feed_workspace(streaming_feed), Links("", "default", {}, ["default"]), user_id)
    assert f"Row because: because you watched {seed_title}" in page and "Row comedy" in page
    assert "Row comedy" in streaming_feed.cli("recommend", user_id)


def test_unknown_row_or_video_exits_with_cause(streaming_feed, tmp_path):
    result = streaming_feed.attempt("lists", "--row", "drama", "--out", tmp_path / "row.csv")
    assert result.code == 2 and "because, comedy, new" in result.err and not (tmp_path / "row.csv").exists()
    result = streaming_feed.attempt("similar", "unknown")
    assert result.code == 2 and "no entry for video 'unknown'" in result.err


def test_http_block_and_erasure_reach_rows(streaming_feed, published_rows, user_ids, tmp_path):
    feed = streaming_feed.copy(tmp_path / "feed")
    api, row = Api(feed), published_rows[user_ids[-1], "because"]
    feed.cli("block", row.because_you_watched, row.videos[0], "--reason", "test")
    api.poller.refresh_takedowns()
    answer = api.ask(row.user_id, row="because")
    assert (get_video_ids(answer), answer["because_you_watched"]) == (row.videos[1:], None)
    feed.cli("forget", row.user_id, "--reason", "test")
    api.poller.refresh_takedowns()
    assert api.videos(row.user_id, row="comedy") == api.videos("", row="comedy")
    assert api.videos(row.user_id, row="because") == []


def test_refresh_advances_series_and_rows(streaming_feed, published_rows, tmp_path):
    feed = streaming_feed.copy(tmp_path / "feed")
    feed.edit_events(lambda events: events[events.ts.dt.strftime("%F") <= DAY2])
    feed.cli("refresh")
    catalogue = Catalogue.read(feed.source, DAY1, is_refreshed=True)
    for user_id, video_ids in feed.lists().items():
        catalogue.assert_valid(user_id, video_ids)
    refreshed_rows = read_view(feed, rows.recommendation_rows)
    for row in refreshed_rows:
        catalogue.assert_valid(row.user_id, row.videos, row.row_name)
    assert sum(row != published_rows.get((row.user_id, row.row_name)) for row in refreshed_rows) > 100


def test_new_filter_applies_to_pinned_model_and_survives_rollback(streaming_feed, catalogue, tmp_path):
    """The filter is on a column that the snapshot already has, so only the rules tell the two sets apart."""
    feed = streaming_feed.copy(tmp_path / "feed")

    def count_short_videos():
        listed = [*feed.lists().values(), *export_row(feed, "comedy", tmp_path).values()]
        return sum(catalogue.videos[video].duration_seconds < 100 for video_ids in listed for video in video_ids)

    long_filter = '{video_column="duration_seconds", operator=">=", value=100}'
    feed.configure(*RULES, f"rules.filters=[{AGE_FILTER}, {STYLE_FILTER}, {long_filter}]", "ranker=popularity")
    pinned_feed = feed.copy(tmp_path / "pinned")
    assert count_short_videos() > 0
    assert feed.run(DAY2) == "published"
    feed.cli("rollback", "--reason", "test")
    assert feed.live() == (1, DAY2) and count_short_videos() == 0

    feed = pinned_feed
    feed.cli("rollback", "--to", 1, "--reason", "test")
    feed.run(DAY1)
    assert feed.live() == (1, DAY1) and count_short_videos() == 0
    assert Api(feed).videos("u1", instant=True) == feed.lists()["u1"]

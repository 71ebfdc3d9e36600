from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.support.model import build_dataset, build_lists, get_default_dataset, get_tables
from watchnext.errors import InputError


def get_column_by_video(column):
    return get_tables()["videos"].set_index("video_id")[column].to_dict()


def test_lists_hold_no_seen_removed_or_unpublished_video():
    events, videos = get_tables()["events"], get_tables()["videos"].copy()
    removed, unpublished = events.video_id.value_counts().index[:2]
    videos["removed_at"] = pd.Series(events.ts.max(), videos.index).where(videos.video_id == removed)
    videos.loc[videos.video_id == unpublished, "published_at"] = events.ts.max() + pd.Timedelta(days=2)
    seen = events.groupby("user_id").video_id.agg(set).to_dict()
    for user, listed in build_lists(build_dataset(videos=videos)).items():
        assert len(set(listed)) == 100
        assert not set(listed) & (seen.get(user, set()) | {removed, unpublished})


def test_list_is_filled_when_the_retriever_proposes_too_few():
    lists = build_lists(get_default_dataset(), retriever="new_uploads")

    assert {len(set(listed)) for listed in lists.values()} == {100}


def test_list_of_user_who_has_seen_most_videos_is_full():
    events = get_tables()["events"]
    seen = events.video_id.value_counts().index[:280]
    history = events.head(280).assign(user_id="heavy_user", video_id=seen)
    listed = build_lists(build_dataset(events=pd.concat([events, history])))["heavy_user"]
    assert len(set(listed) - set(seen)) == 100


@pytest.mark.parametrize(("rule", "column", "cap"), [("uploader", "uploader_id", 2), ("tag", "tags", 3)])
def test_cap_holds_in_every_list(rule, column, cap):
    keys = get_column_by_video(column)

    def compute_max_count(*overrides):
        lists = build_lists(get_default_dataset(), "list_size=20", *overrides).values()
        return max(max(Counter(key for video in row for key in keys[video].split("|")).values()) for row in lists)

    assert compute_max_count() > cap
    assert compute_max_count(f"rules.max_per_{rule}={cap}") == cap


def test_fresh_share_holds_in_every_prefix():
    dataset, published = get_default_dataset(), get_column_by_video("published_at")
    fresh = {video for video, time in published.items() if dataset.cutoff - time.timestamp() <= 10 * 86_400}

    def has_share(*overrides):
        lists = build_lists(dataset, "list_size=10", *overrides).values()
        return all((np.cumsum([video in fresh for video in row]) >= np.arange(1, 11) // 2).all() for row in lists)

    assert not has_share()
    assert has_share("rules.fresh_share=0.5", "rules.fresh_days=10")


def test_restricted_video_is_listed_only_in_its_countries():
    videos, users, rule = get_tables()["videos"], get_tables()["users"].copy(), "rules.countries_column=shown_in"
    video, country = get_tables()["events"].video_id.mode()[0], users.country.mode()[0]
    users.loc[::10, "country"] = None
    videos = videos.assign(shown_in=np.where(videos.video_id == video, f"{country.swapcase()} | Atlantis", None))
    lists = build_lists(build_dataset(rule, videos=videos, users=users), rule)
    assert set(users.country[[video in lists[user] for user in users.user_id]]) == {country}
    with pytest.raises(InputError, match="no column country"):
        build_lists(build_dataset(rule, videos=videos, users=None), rule)

import pandas as pd
import pytest

from tests.support.feed import DAY1, DAY2, FIXED_RULE
from tests.support.registry import AUDIT_CONTEXT
from tests.support.serving import open_feed_workspace
from tests.ui.pages import MARKUP
from watchnext.pipeline import explain
from watchnext.reporting.feature_labels import get_feature_label
from watchnext.reporting.user_list import Reasons
from watchnext.tasks.erasure import forget


def get_explanation(feed, user=MARKUP):
    return feed.json("recommend", user, "--explain")


@pytest.mark.parametrize("user", [MARKUP, "a stranger"])
def test_explanation_terms_sum_to_scores_in_published_order(markup_feed, user):
    found, lists = get_explanation(markup_feed, user), markup_feed.lists()

    assert [video["video_id"] for video in found["videos"]] == lists.get(user, lists[""])
    assert found["fallback"] == (user not in lists)
    reasons = [video["why"] for video in found["videos"]]
    lifts = [why["lift"] for why in reasons]
    assert lifts == sorted(lifts, reverse=True) and lifts[0] > 0
    assert [sum(why["parts"].values()) for why in reasons] == pytest.approx(lifts, abs=1e-3)
    assert all(why["sources"] for why in reasons)


def test_explanation_lists_latest_watches(markup_feed):
    events = pd.read_parquet(markup_feed.source / "events.parquet")
    own = events[(events.user_id == MARKUP) & (events.ts.dt.strftime("%F") <= DAY1)].drop_duplicates()

    explanation = get_explanation(markup_feed)["explanation"]

    assert explanation["events"] == len(own)
    latest = own.assign(ts=own.ts.dt.floor("s")).sort_values(["ts", "video_id"], ascending=False).video_id[:20]
    assert [watch["video_id"] for watch in explanation["watches"]] == list(latest)
    assert MARKUP in markup_feed.cli("recommend", MARKUP, "--explain")


def test_explanation_text_names_watched_videos_and_labels_every_feature(markup_feed):
    reasons = [video["why"] for video in get_explanation(markup_feed)["videos"]]
    feature_names = {*markup_feed.json("report")["model"]["training"]["importance"], *reasons[0]["parts"]}

    text = markup_feed.cli("recommend", MARKUP, "--explain").partition("The list")[2]

    assert {"prior", "ease_long"} <= feature_names
    assert not [name for name in feature_names if get_feature_label(name) == name]
    assert "popularity with similar users" in text and not {"prior", "lift"} & set(text.split())
    assert reasons[0]["because_you_watched"][0]["title"].split()[-1] in text


def test_main_contributions_sum_the_features_of_one_label():
    parts = {"prior": 2, "user.age": 0.5, "tag_count": 0.4, "ease_long": 0.3, "covisitation": 0.3, "lift": -0.5}
    reasons = Reasons(tags=[], parts=parts | {"trend_short": -0.1, "category.genre": -0.2})

    assert list(reasons.main_contributions.items()) == [
        ("popularity with similar users", 1.5),
        ("shared viewers with watched videos", 0.6),
        ("the user's age", 0.5),
        ("the video's genre", -0.2),
    ]
    assert get_feature_label("tag_count") == "tag_count"


def test_explaining_writes_nothing(feed):
    before = feed.artifacts()
    get_explanation(feed)
    assert feed.artifacts() == before


def test_explanation_of_fixed_rule_names_its_retriever(feed):
    feed.run(DAY2, FIXED_RULE)
    assert {source for video in get_explanation(feed)["videos"] for source in video["why"]["sources"]} == {"tag_rule"}


def test_no_reasons_are_made_up_for_lists_of_other_code(markup_feed, monkeypatch):
    monkeypatch.setattr(explain, "get_code_hash", lambda: "a later deploy")

    found = get_explanation(markup_feed)

    assert "other code" in found["explanation"]["note"] and found["explanation"]["watches"]
    assert not any(video["why"]["sources"] or video["why"]["parts"] for video in found["videos"])


def test_explanation_of_erased_user_has_no_watches(feed):
    forget(open_feed_workspace(feed), [MARKUP], AUDIT_CONTEXT)  # unlike the command, it rebuilds no working files

    found = get_explanation(feed)

    assert found["fallback"] and not found["explanation"]["watches"] and "removed" in found["explanation"]["note"]


@pytest.mark.parametrize("user", ["a\0b", "\udcff"])
def test_recommend_with_non_text_id_is_refused(markup_feed, user):
    done = markup_feed.attempt("recommend", user)
    assert done.code == 2 and "UTF-8" in done.err

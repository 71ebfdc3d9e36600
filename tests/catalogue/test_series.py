import numpy as np
import pandas as pd
import pytest

from tests.support.logs import make_dataset
from tests.support.model import get_video_ids, select_users
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import DAY
from watchnext.model.context import FitContext
from watchnext.model.eligibility import EligibilityRules
from watchnext.settings import load_settings

START = pd.Timestamp("2024-03-01", tz="UTC")
# In the order of their ids, which is not that of their numbers.
VIDEOS = pd.DataFrame(
    [
        ("extra", "show", None, None, 0),
        ("film", None, None, None, 0),
        ("s1e10", "show", 1, 10, 0),
        ("s1e2", "show", None, 2, 0),
        ("s1e2-dubbed", "show", 1, 2, 0),
        ("s2e1", "show", 2, 1, 18),
        ("the-pilot", "show", 1, 1, 0),
    ],
    columns=["video_id", "series_id", "season_number", "episode_number", "min_age"],
)
AGE_FILTER = 'rules.filters=[{video_column="min_age", operator="<=", user_column="age"}]'


def create_events(user_id, history, first_day=0):
    """In `history`, "?" marks a skip and "!" a dislike. Events are an hour apart."""
    return [
        {
            "user_id": user_id,
            "video_id": name.rstrip("?!"),
            "ts": START + pd.Timedelta(days=first_day, hours=hour),
            "watch_seconds": 1 if "?" in name else 100,
            "disliked": "!" in name,
        }
        for hour, name in enumerate(history.split())
    ]


def list_episodes(history, *overrides, removed=None):
    settings = load_settings(overrides=overrides)
    videos = VIDEOS.assign(removed_at=pd.Series(START, VIDEOS.index).where(VIDEOS.video_id == removed))
    users = {"user_id": ["adult", "child"], "age": [30, 8]}
    dataset = make_dataset(create_events("child", f"film {history}"), videos, users, settings=settings)
    rules, batch = (
        EligibilityRules.fit(FitContext(dataset, settings.model_settings, list)),
        select_users(dataset, "child"),
    )
    candidates = np.arange(len(VIDEOS), dtype=np.int32)[None]
    eligible = np.where(rules.apply(batch).compute_mask(candidates), candidates, np.int32(-1))
    (video_ids,) = get_video_ids(dataset, rules.find_exclusions(batch).select_episodes(eligible, len(VIDEOS)))
    assert "extra" in video_ids  # it has no number, so it is not an episode
    return [video_id for video_id in video_ids if video_id not in ("extra", "film")]


@pytest.mark.parametrize(
    ("history", "options", "expected"),
    [
        ("", {}, ["the-pilot"]),
        ("the-pilot", {}, ["s1e2"]),
        ("the-pilot s1e2-dubbed", {}, ["s1e10"]),
        ("s1e10 the-pilot", {}, ["s2e1"]),
        ("s1e10?", {}, ["the-pilot"]),
        ("s2e1", {}, []),
        ("the-pilot s1e2?", {}, []),
        ("the-pilot s1e2?", {"override": "rules.exclude_seen=qualified"}, ["s1e2"]),
        ("the-pilot s1e2", {"override": "rules.exclude_seen=none"}, ["s1e10"]),
        ("the-pilot s1e2!", {}, []),
        ("the-pilot! s1e2", {}, ["s1e10"]),
        ("s1e2", {"override": AGE_FILTER}, ["s1e10"]),
        ("s1e10", {"override": AGE_FILTER}, []),
        ("the-pilot", {"removed": "s1e2"}, []),
        ("", {"removed": "the-pilot"}, []),
        ("s1e2", {"removed": "the-pilot"}, ["s1e10"]),
        ("s1e2", {"removed": "the-pilot", "override": AGE_FILTER}, ["s1e10"]),
    ],
)
def test_series_is_listed_as_its_next_episode_or_not_at_all(history, options, expected):
    overrides = [options["override"]] if "override" in options else []
    assert list_episodes(history, *overrides, removed=options.get("removed")) == expected


def test_ground_truth_counts_unfinished_series_once():
    events = [
        *create_events("binger", "the-pilot"),
        *create_events("binger", "s1e2 s1e10 film", first_day=1),
        *create_events("finished", "s2e1"),
        *create_events("finished", "the-pilot", first_day=1),
    ]
    dataset = make_dataset(events, VIDEOS)
    policy = ExclusionPolicy.from_settings(dataset, load_settings().rules)
    truth = GroundTruth.from_window(dataset, dataset.cutoff - DAY, dataset.cutoff, policy)
    assert (dataset.users.ids.take(truth.users).to_pylist(), truth.counts.tolist()) == (["binger"], [2])
    assert truth.excluded_share == pytest.approx(1 / 3)
    listed = [[VIDEOS.video_id.tolist().index(name) for name in ("extra", "s1e2", "s1e10", "film")] + [-1]]
    assert truth.take(np.array([0])).to_relevance_mask(np.array(listed)).tolist() == [[False, True, False, True, False]]


def test_statistics_count_viewers_of_any_episode_for_the_series():
    dataset = make_dataset([*create_events("ann", "the-pilot s1e2"), *create_events("bob", "s2e1")], VIDEOS)
    viewers = FitContext(dataset, load_settings().model_settings, list).statistics.viewers
    assert dict(zip(VIDEOS.video_id[viewers > 0], viewers[viewers > 0], strict=True)) == {"the-pilot": 2}

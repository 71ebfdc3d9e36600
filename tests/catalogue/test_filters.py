import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from tests.support.logs import make_dataset
from tests.support.model import build_dataset, build_lists, get_tables, select_all_users
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import InputError
from watchnext.model.context import FitContext
from watchnext.model.eligibility import EligibilityRules
from watchnext.settings import load_settings

EVENTS = {"user_id": ["viewer"], "video_id": ["seen"], "ts": [datetime(2024, 3, 10, tzinfo=UTC)]}
VIDEOS = {
    "video_id": ["a", "b", "c", "empty", "seen"],
    "min_age": [0, 12, 18, None, 0],
    "rating": ["0", "12", "18+", "", "0"],
    "tags": ["Comedy|trailer", "comedy", "drama, crime", None, "x"],
    "title": ["Official Trailer", "B", "C", None, "S"],
    "regions": ["DE|FR", '["DE", "US"]', "US,FR,DE", None, "DE"],
    "is_free": [True, False, False, None, True],
    "licensed_until": ["2024-03-01", "2024-03-11T12:00:00Z", "2030-01-01", None, "2030-01-01"],
    "duration_seconds": [60, 600, 6000, None, 1],
}
USERS = {
    "user_id": ["adult", "child", "garbled", "missing", "viewer"],
    "age": ["40", "12", "unknown", None, "5"],
    "country": ["us", "FR", "DE", None, "DE"],
    "muted": ["trailer|drama, crime", "none of these", None, None, "comedy"],
}


def format_filters(*conditions):
    return f"rules.filters=[{', '.join(conditions)}]"


def create_condition(column, operator, operand):
    return f'{{video_column="{column}", operator="{operator}", {operand}}}'


def find_allowed(*conditions, users=USERS):
    """The first letters of the allowed videos, by user id; "" is the fallback."""
    settings = load_settings(overrides=[format_filters(*conditions)])
    dataset = make_dataset(EVENTS, VIDEOS, users, settings=settings)
    rules, allowed = EligibilityRules.fit(FitContext(dataset, settings.model_settings, list)), {}
    batches = (dataset.users.ids.to_pylist(), select_all_users(dataset)), ([""], UserBatch.create_anonymous(dataset))
    for user_ids, batch in batches:
        mask = rules.apply(batch).compute_mask(np.tile(np.arange(4, dtype=np.int32), (len(batch), 1)))
        allowed |= {user_id: "".join(np.array(list("abce"))[row]) for user_id, row in zip(user_ids, mask, strict=True)}
    return allowed


@pytest.mark.parametrize(
    ("column", "operator", "operand", "expected"),
    [
        ("min_age", "<", "value=12", "a"),
        ("min_age", "<=", "value=12", "ab"),
        ("min_age", ">", "value=12", "c"),
        ("min_age", ">=", 'value="12"', "bc"),
        ("min_age", "==", "value=12.0", "b"),
        ("min_age", "!=", "value=12", "ac"),
        ("rating", "<=", "value=99", "ab"),
        ("tags", "contains", 'value="comedy"', "ab"),
        ("tags", "contains", 'value="com"', ""),
        ("tags", "not_contains", 'value="Trailer"', "bc"),
        ("title", "not_contains", 'value="trailer"', "bc"),
        ("regions", "contains", 'value="US"', "bc"),
        ("regions", "not_contains", 'value="FR|JP"', "b"),
        ("is_free", "==", "value=true", "a"),
        ("is_free", "!=", "value=true", "bc"),
        ("licensed_until", ">", "days_ago=0", "bc"),
        ("licensed_until", ">", "days_ago=-1", "c"),
        ("licensed_until", "<", "value=2024-03-02", "a"),
        ("duration_seconds", "<=", "value=600", "ab"),
        ("video_id", "!=", 'value="b"', "ace"),
    ],
)
def test_constant_filter_keeps_matching_videos_and_no_missing_value(column, operator, operand, expected):
    assert set(find_allowed(create_condition(column, operator, operand)).values()) == {expected}


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([("min_age", "<=", "age")], {"adult": "abc", "child": "ab", "garbled": "a", "missing": "a"}),
        ([("regions", "contains", "country")], {"adult": "bc", "child": "ac", "garbled": "abc", "missing": "c"}),
        ([("tags", "not_contains", "muted")], {"adult": "b", "child": "abc", "garbled": "", "missing": ""}),
        (
            [("min_age", "<=", "age"), ("regions", "contains", "country")],
            {"adult": "bc", "child": "a", "garbled": "a", "missing": ""},
        ),
    ],
)
def test_user_filter_gives_missing_user_only_videos_that_pass_for_all(conditions, expected):
    allowed = find_allowed(*(create_condition(*parts, f'user_column="{name}"') for *parts, name in conditions))
    assert {user_id: allowed[user_id] for user_id in expected} == expected and allowed[""] == expected["missing"]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (("min_age", "<=", 'user_column="tier"'), "`users` has no value in it"),
        (("min_age", "<=", 'user_column="country"'), "needs numbers or times in the user column country"),
        (("regions", "<=", "value=3"), "holds only text"),
        (("min_age", "==", 'value="adult"'), "compares a column of numbers or times with text"),
        (("uploader_id", "==", 'value="x"'), "`videos` has no value in it"),
        (("minimum_age", "<=", "value=3"), "has no column minimum_age"),
        (("min_age", "<=", 'value="PG"'), "Setting rules.filters.0: <= needs a number"),
        (("min_age", "<=", 'value=1, user_column="age"'), "exactly one of value, days_ago and user_column"),
        (("min_age", "=", "value=1"), "Setting rules.filters.0.operator"),
        (("tags", "contains", 'value=["a", "b"]'), "expected one value"),
    ],
)
def test_invalid_filter_raises_with_cause(condition, message):
    with pytest.raises(InputError, match=re.escape(message)):
        find_allowed(create_condition(*condition))


def test_strict_filter_applies_inside_retrieval():
    videos = get_tables()["videos"].assign(min_age=lambda table: np.where(table.index % 8, 99, 0))
    overrides = (
        format_filters(create_condition("min_age", "<=", 'user_column="age"')),
        "list_size=10",
        "candidates.pool_size=10",
    )
    lists = build_lists(build_dataset(*overrides, videos=videos), *overrides, retriever="exposure")
    assert {video for listed in lists.values() for video in listed} <= set(videos.video_id[videos.min_age == 0])
    assert set(map(len, lists.values())) == {10} and len(set(map(tuple, lists.values()))) > 200


@pytest.mark.parametrize("factor", [0.4, 2.5, 100_000])
def test_boost_divides_rank_of_matching_videos(factor):
    sizes, user_id = ("list_size=40", "candidates.pool_size=40"), "newcomer"
    videos, users = get_tables()["videos"], pd.DataFrame({"user_id": [user_id]})
    before = build_lists(build_dataset(users=users), *sizes)[user_id]
    target = before[10] if factor < 100 else next(video for video in videos.video_id[::5] if video not in before)
    boost = f'rules.boosts=[{{video_column="is_original", operator="==", value=true, factor={factor}}}]'
    dataset = build_dataset(boost, videos=videos.assign(is_original=videos.video_id == target), users=users)
    after = build_lists(dataset, *sizes, boost)[user_id]
    assert after.index(target) + 1 == {0.4: 27, 2.5: 5, 100_000: 1}[factor]
    assert [video for video in after if video != target] == [video for video in before if video != target][:39]

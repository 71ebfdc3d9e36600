from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE, Feed
from tests.ui.pages import LINKS, MARKUP, Page, get_day_states, open_feed_workspace, read_overview, read_run_page
from watchnext.data.days import list_days_between
from watchnext.data.simulation import FIRST_DAY
from watchnext.reporting.user_list import Reasons
from watchnext.ui.day_calendar import group_consecutive_days
from watchnext.ui.experiment import render_experiment_page
from watchnext.ui.rendering import render_template
from watchnext.ui.run import render_run_page
from watchnext.ui.user import render_user_page


def test_pages_without_runs_show_empty_states(tmp_path):
    feed = Feed(tmp_path)
    feed.configure()
    workspace = open_feed_workspace(feed)

    assert "No day has run yet" in read_overview(feed).text
    assert "No day has run yet" in Page(render_run_page(workspace, LINKS)).text
    assert "No lists are live yet" in Page(render_user_page(workspace, LINKS, "ann")).text
    assert "No experiment has begun" in Page(render_experiment_page(workspace, LINKS)).text


def test_pages_held_run_is_flagged_explained_and_offered_for_release(feed):
    assert feed.run(DAY3, feed.plant_leak(DAY3), "training.leaves=8") == "held"
    report = feed.json("report")

    page = read_overview(feed)
    assert f"Version 2 was held on {DAY3}" in page.text and "Live model Version 1" in page.text
    assert get_day_states(page) == {DAY1: "published", DAY2: "missing", DAY3: "held"}
    assert f"To backfill {DAY2} " in page.text
    dots = [dot["class"] for dot in page.find("circle") if dot["r"] != "0"]
    assert sorted(dots) == ["dot held", "dot published", "dot settings"]

    page = read_run_page(feed, DAY3)
    assert LINKS.get_form_url("promote", version=2) in page.links
    assert "training.leaves: 16 → 8" in page.text and "settings changed same code" in page.text
    for check in report["checks"]:
        assert check["detail"].split("`")[0].strip() in page.text
    assert all(source in page.text for source in report["evaluation"]["pool_share"])
    assert f"{report['evaluation']['metrics']['model']['rare']['ndcg20']:.4f}" in page.text
    assert LINKS.get_form_url("run", day=DAY2) in read_run_page(feed, DAY2).links

    feed.cli("rollback", "--to", "1", "--reason", "a test")
    page = read_run_page(feed, DAY3)
    assert "Version 1 is pinned" in page.text and LINKS.get_form_url("promote", version=2) not in page.links


def test_run_page_bad_data_offers_to_accept_the_failed_checks(feed):
    feed.lose_most_of(DAY2)
    assert feed.run(DAY2) == "bad_data"
    failed = [check["name"] for check in feed.json("report")["checks"] if check["blocking"] and not check["passed"]]

    assert LINKS.get_form_url("accept", day=DAY2, checks=failed) in read_run_page(feed, DAY2).links
    assert get_day_states(read_overview(feed))[DAY2] == "bad data"


def test_pages_after_rollback_show_the_pin_and_its_reason(feed):
    first = feed.json("report")["attempt_key"]
    assert feed.run(DAY1, FIXED_RULE) == "published"
    assert "version 2, tag_rule" in read_run_page(feed, DAY1).text
    assert LINKS.get_form_url("rollback", version=1) in read_run_page(feed, DAY1, first).links

    feed.cli("rollback", "--reason", MARKUP)

    page = read_overview(feed)
    assert "Version 1 pinned" in page.text and MARKUP in page.text and LINKS.get_form_url("unpin") in page.links


def test_html_report_is_self_contained(feed, tmp_path):
    feed.cli("report", "--html", tmp_path / "new" / "run.html")

    page = Page((tmp_path / "new" / "run.html").read_text(encoding="utf-8"))
    assert "Version 1 went live." in page.text and page.find("svg")
    assert not [attributes for _, attributes in page.elements if {"src", "href"} & set(attributes)]
    refused = feed.attempt("report", "--html", tmp_path)
    assert refused.code == 2 and "is a directory" in refused.err


def test_user_page_matches_the_recommend_command(feed):
    expected = feed.json("recommend", MARKUP, "--explain")

    text = Page(render_user_page(open_feed_workspace(feed), LINKS, MARKUP)).text

    assert f"User {MARKUP}" in text and f"{MARKUP}tag" in text
    assert "Because you watched" in text
    assert all(watch["title"] in text for watch in expected["explanation"]["watches"])
    for video in expected["videos"]:
        why = Reasons(**video["why"])
        contributions = [f"{total:+.2f} {label}".replace("-", "−") for label, total in why.main_contributions.items()]
        watched_titles = " , ".join(watched.title for watched in why.because_you_watched)
        because = f" Because you watched {watched_titles}" if watched_titles else ""
        row = f"{video['rank']} {video['title']} {video['video_id']} · {MARKUP}tag{because} {' '.join(why.proposed_by)}"
        assert " ".join([row, *contributions]) in text


def test_user_page_without_artifacts_shows_the_list(feed):
    listed = feed.json("recommend", MARKUP)["videos"]
    (feed.home / "artifacts").rename(feed.home / "elsewhere")

    text = Page(render_user_page(open_feed_workspace(feed), LINKS, MARKUP)).text

    assert "WATCHNEXT_ARTIFACTS_URL" in text and f"1 {listed[0]['video_id']}" in text


def test_experiment_page_shows_lift_and_marks_a_void_read(feed):
    arms = ["experiment.name=trial", "experiment.arms.old.share=0.5", "experiment.arms.new.share=0.5"]
    feed.configure(FIXED_RULE, *arms, "experiment.arms.new.settings.ranker=popularity")
    feed.run(DAY2)
    assert "no day has been measured" in Page(render_experiment_page(open_feed_workspace(feed), LINKS)).text
    feed.run(DAY4)
    feed.cli("experiment", "report")

    page = Page(render_experiment_page(open_feed_workspace(feed), LINKS))
    assert "new against old" in page.text and "2 of 14 days" in page.text and page.find("svg")

    feed.cli("experiment", "restart", "--reason", MARKUP)
    page = Page(render_experiment_page(open_feed_workspace(feed), LINKS, 1))
    assert MARKUP in page.text and "draw nothing from it" in page.text
    assert LINKS.get_page_url("experiment", read=2) in page.links


@pytest.mark.parametrize("days", [1, 5])
def test_pages_render_for_a_log_too_short_to_train_on(tmp_path, days):
    feed = Feed.create(tmp_path)
    day = str(FIRST_DAY + timedelta(days=days - 1))
    assert feed.run(day) == "published"

    assert "popularity stands in" in read_run_page(feed, day).text
    assert get_day_states(read_overview(feed)) == {day: "published"}


def test_prose_filter_formats_commands_as_escaped_code():
    page = Page(
        render_template("error.html", title="Error", login_url=None, text=f"Try `watchnext recommend {MARKUP}`")
    )
    assert page.find("code") and page.text.endswith(f"Try watchnext recommend {MARKUP}")


@given(st.sets(st.dates(date(2024, 2, 1), date(2024, 3, 20))))
def test_group_consecutive_days_covers_exactly_the_given_days(days):
    found = group_consecutive_days(sorted(days))

    assert [day for first, last in reversed(found) for day in list_days_between(first, last)] == sorted(days)
    assert not {last + timedelta(days=1) for _, last in found} & days


def test_run_page_and_text_report_show_each_retriever_and_the_last_funnel_stage(feed):
    evaluation = feed.json("report")["evaluation"]
    page_text, report_text = read_run_page(feed, DAY1).text, " ".join(feed.cli("report").split())

    for text in (page_text, report_text):
        for name, ndcg in evaluation["retriever_ndcg20"].items():
            assert f"{name} {evaluation['coverage'][name]:.1%} {ndcg:.4f}" in text
        assert f"leaves {evaluation['excluded_share']:.1%} of the holdout's watches out" in text
    assert f"top 20 20 {evaluation['coverage']['top_20']:.1%}" in page_text


def test_check_detail_states_the_figure_of_its_row(feed):
    checks = {check["name"]: check for check in feed.json("report")["checks"]}

    for name, spec in {"feature_separation": ".1%", "feature_gap": ".2f", "pool_coverage": ".2f"}.items():
        assert format(checks[name]["figure"], spec) in checks[name]["detail"]


def test_user_page_shows_the_filters_and_rows_of_the_live_lists(feed):
    rule = 'video_column="duration_seconds",operator=">=",value=10'
    overrides = (
        f"rules.filters=[{{{rule}}}]",
        f"rules.boosts=[{{{rule},factor=1.5}}]",
        f"rows.long.filters=[{{{rule}}}]",
    )
    feed.run(DAY1, FIXED_RULE, *overrides)

    text = Page(render_user_page(open_feed_workspace(feed), LINKS, MARKUP)).text

    assert "Filters: duration_seconds >= 10 Boosts: duration_seconds >= 10 × 1.5" in text
    assert "Row long Filters: duration_seconds >= 10 1 " in text

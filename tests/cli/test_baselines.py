"""Lists made elsewhere, and randomized impressions, against reference implementations in pandas."""

import numpy as np
import pandas as pd
import pytest

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE
from tests.support.serving import Api

PAIR = ["user_id", "video_id"]
HORIZON = pd.Timedelta(days=3)
INCUMBENT = "source.incumbent.table=current"


def get_holdout_start(day):
    return pd.Timestamp(day, tz="UTC") + pd.Timedelta(days=1) - HORIZON


def read_holdout(feed, day):
    """The holdout's events on pairs without an earlier event, with `qualified`."""
    events, start = pd.read_parquet(feed.source / "events.parquet"), get_holdout_start(day)
    durations = events.video_id.map(
        pd.read_parquet(feed.source / "videos.parquet").set_index("video_id").duration_seconds
    )
    events["qualified"] = events.watch_seconds >= np.fmin(30, 0.9 * durations)
    seen = events.loc[events.ts < start, PAIR].drop_duplicates()
    holdout = events[events.ts.between(start, start + HORIZON, "left")].merge(seen, how="left", indicator=True)
    return holdout[holdout._merge == "left_only"]


def create_lists(seed=0, user_ids=("", *(f"u{index}" for index in range(0, 1500, 2)))):
    """Half of the users get the fallback. The first video of each list is not in the log."""
    rng = np.random.default_rng(seed)
    videos = {user_id: ["=unknown", *(f"v{index}" for index in rng.permutation(300)[:99])] for user_id in user_ids}
    rows = pd.Series(videos).explode().rename_axis("user_id").reset_index(name="video_id")
    return rows.assign(rank=rows.groupby("user_id").cumcount() + 1)


def join_lists(events, lists):
    keys = events.user_id.where(events.user_id.isin(lists.user_id), "")
    return events.assign(key=keys).merge(lists[[*PAIR, "rank"]].rename(columns={"user_id": "key"}), how="left")


def compute_ndcg(feed, day, lists):
    hits = join_lists(read_holdout(feed, day).query("qualified")[PAIR].drop_duplicates(), lists)
    gains = (1 / np.log2(hits["rank"] + 1)).where(hits["rank"] <= 20, 0).groupby(hits.user_id)
    return (gains.sum() / np.cumsum(1 / np.log2(np.arange(2, 22)))[np.minimum(gains.size(), 20) - 1]).mean()


@pytest.mark.parametrize(
    ("name", "columns", "timing"),
    [
        ("lists.csv", {}, "unknown"),
        ("lists.csv", {"day": (get_holdout_start(DAY2) - pd.Timedelta(days=1)).date()}, "before_holdout"),
        ("lists.parquet", {"day": get_holdout_start(DAY2).date()}, "after_holdout_start"),
        ("lists.parquet", {"created_at": get_holdout_start(DAY2) + pd.Timedelta(hours=1)}, "after_holdout_start"),
    ],
)
def test_compare_lists_matches_reference_and_states_timing(feed, name, columns, timing):
    lists, path = create_lists().assign(**columns).sample(frac=1, random_state=0), feed.directory / name
    (lists.to_csv if name.endswith(".csv") else lists.to_parquet)(path, index=False)
    base, row = feed.json("compare", "--day", DAY2, "--lists", path, "--set=checks.noise_floor=0.005")["rows"]
    assert row["ndcg20"] == pytest.approx(compute_ndcg(feed, DAY2, lists))
    assert base["ndcg20"] == pytest.approx(feed.json("report")["evaluation"]["metrics"]["model"]["all"]["ndcg20"])
    assert row["difference"]["low"] < row["ndcg20"] - base["ndcg20"] < row["difference"]["high"] < 0
    assert (row["verdict"], row["provenance"]["timing"]) == ("worse", timing)


def test_compare_lists_with_own_export_warns_that_it_saw_the_holdout(feed):
    feed.cli("lists", "--out", feed.directory / "own.csv.gz")
    output = " ".join(feed.cli("compare", "--day", DAY2, "--lists", feed.directory / "own.csv.gz").split())
    assert "were made after the holdout began" in output and "not in the log" not in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user_id,video_id\nu1,v1\n", "no column rank"),
        ("user_id,video_id,rank\n", "no rows"),
        ("user_id,video_id,rank\n,v1,first\n", "rank is not a number"),
        ("user_id,video_id,rank\nu1,v1,1\nu1,v1,2\n", "repeats a video or a rank"),
        ("user_id,video_id,rank,day\nu1,v1,1,2024-01-01\nu1,v2,2,2024-01-02\n", "lacks rank 1"),
        (None, "lists.csv"),
    ],
)
def test_compare_lists_with_invalid_file_names_the_fault(new_feed, content, message):
    if content:
        (new_feed.directory / "lists.csv").write_text(content)
    result = new_feed.attempt("compare", "--day", DAY2, "--lists", new_feed.directory / "lists.csv")
    assert result.code == 2 and message in result.err and "incumbent" not in result.err


def test_run_with_overwritten_incumbent_table_uses_the_copy_from_before_the_holdout(new_feed):
    feed, path = new_feed, new_feed.source / "current.parquet"
    feed.configure(FIXED_RULE, INCUMBENT)
    earlier_lists = create_lists(seed=1).assign(day=DAY1)
    earlier_lists.to_parquet(path)
    feed.run(DAY1)
    assert "not a fair comparison" in " ".join(feed.cli("report").split())

    create_lists(seed=2).assign(day=DAY4).to_parquet(path)
    feed.run(DAY4)
    evaluation = feed.json("report")["evaluation"]
    assert evaluation["incumbent"]["timing"] == "before_holdout"
    assert evaluation["metrics"]["incumbent"]["all"]["ndcg20"] == pytest.approx(compute_ndcg(feed, DAY4, earlier_lists))
    feed.cli("report", "--html", feed.directory / "report.html")
    assert "made before the holdout began" in (feed.directory / "report.html").read_text()

    feed.cli("forget", "u2")
    copies = list(feed.home.rglob("results/incumbent/*.parquet"))
    assert len(copies) == 3 and not any("u2" in set(pd.read_parquet(copy).user_id) for copy in copies)


def test_run_with_broken_incumbent_table_warns_and_publishes(new_feed):
    assert new_feed.run(DAY2, INCUMBENT) == "published"
    assert "incumbent_lists" in [check["name"] for check in new_feed.json("report")["checks"] if not check["passed"]]


def test_incumbent_arm_serves_the_latest_eligible_lists(new_feed):
    feed, latest_lists = new_feed, create_lists(seed=2).assign(day=DAY2)
    pd.concat([create_lists(seed=1).assign(day="2024-01-02"), latest_lists]).to_parquet(feed.source / "current.parquet")
    arms = "experiment.arms.old={share=0.5, incumbent=true}", "experiment.arms.new.share=0.5"
    feed.configure(FIXED_RULE, INCUMBENT, "experiment.name=switch", *arms)
    assert [feed.run(DAY2), feed.run(DAY3)] == ["published"] * 2
    assert feed.json("report")["evaluation"]["incumbent"]["timing"] == "before_holdout"

    answer = next(
        answer for index in range(0, 99, 2) if (answer := feed.json("recommend", f"u{index}"))["arm"] == "old"
    )
    user_id, served = answer["user_id"], [video["video_id"] for video in answer["videos"]]
    events, videos = (pd.read_parquet(feed.source / f"{name}.parquet") for name in ("events", "videos"))
    end = pd.Timestamp(DAY4, tz="UTC")
    eligible = set(videos.video_id[videos.published_at < end]) - set(
        events.video_id[(events.user_id == user_id) & (events.ts < end)]
    )
    assert (
        served == [video for video in latest_lists.video_id[latest_lists.user_id == user_id] if video in eligible][:20]
    )

    api = Api(feed)
    assert api.videos(user_id, watched=served[0]) == served[1:]
    assert api.client.get("/health").json()["status"] == "ok"
    assert "source.incumbent" in feed.json("recommend", user_id, "--explain")["explanation"]["note"]
    assert feed.attempt("promote", answer["model_version"], "--reason", "a test").code == 2


def test_randomized_impressions_give_the_reference_estimates_from_the_holdout_only(new_feed):
    feed, rng, lists = new_feed, np.random.default_rng(0), create_lists()

    def add_randomized_impressions(events):
        impressions = events.sample(frac=0.3, random_state=0).assign(randomized=True)
        impressions["video_id"] = rng.permutation(impressions.video_id)
        return pd.concat([events, impressions.assign(ts=impressions.ts.dt.floor("min"))]).drop_duplicates([*PAIR, "ts"])

    feed.edit_events(add_randomized_impressions)
    lists.to_parquet(feed.source / "current.parquet")
    feed.run(DAY2, INCUMBENT)
    estimates = feed.json("report")["evaluation"]["randomized"]
    assert list(estimates) == ["model", "incumbent", "popularity", "random"]

    impressions = join_lists(read_holdout(feed, DAY2).query("randomized == True"), lists)
    for system, rows in {"random": impressions, "incumbent": impressions[impressions["rank"].notna()]}.items():
        assert estimates[system]["impressions"] == len(rows)
        for outcome in ("qualified", "watch_seconds"):
            values, rate = rows[outcome].astype(float), estimates[system]["rates"][outcome]
            margin = 1.96 * np.linalg.norm((values - values.mean()).groupby(rows.user_id).sum()) / len(rows)
            assert (rate["mean"], rate["high"]) == pytest.approx((values.mean(), values.mean() + margin))
    assert "per randomized impression" in feed.cli("report")
    feed.cli("report", "--html", feed.directory / "report.html")
    assert "per randomized impression" in (feed.directory / "report.html").read_text()


def test_incumbent_arm_with_several_episodes_lists_the_series_once(new_feed):
    feed, episode_ids = new_feed, ["v0", "v1", "v2"]
    videos = pd.read_parquet(feed.source / "videos.parquet").drop(columns="published_at")
    episode_numbers = videos.video_id.map(dict(zip(episode_ids, (1, 2, 3), strict=True)))
    videos.assign(series_id="show", episode_number=episode_numbers).to_parquet(feed.source / "videos.parquet")
    (feed.source / "current.csv").write_text("user_id,video_id,rank\n,v2,1\n,v1,2\n,v9,3\n")
    arms = "experiment.arms.old={share=0.5, incumbent=true}", "experiment.arms.new.share=0.5"
    feed.configure(FIXED_RULE, INCUMBENT, "experiment.name=switch", *arms)
    feed.run(DAY2)

    events = pd.read_parquet(feed.source / "events.parquet")
    is_listed, is_known = events.video_id.isin([*episode_ids, "v9"]), events.ts < pd.Timestamp(DAY2, tz="UTC")
    user_ids = sorted(set(events.user_id[is_known]) - set(events.user_id[is_listed]))
    answer = next(answer for user_id in user_ids if (answer := feed.json("recommend", user_id))["arm"] == "old")
    assert [video["video_id"] for video in answer["videos"][:2]] == ["v0", "v9"]

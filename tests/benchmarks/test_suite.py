from datetime import date
from math import log2

import pandas as pd
import pytest

from benchmarks.suite import converters
from benchmarks.suite.__main__ import main
from benchmarks.suite.baselines import BASELINES, evaluate_baselines
from benchmarks.suite.load_logs import LOAD_SHAPES, LoadShape, write_load_log
from benchmarks.suite.product import read_lists, run_product
from benchmarks.suite.protocol import load_events, score_lists, split_events
from watchnext.data.simulation import simulate


def parse_time(text):
    return pd.Timestamp(text, tz="UTC")


def test_kuairand_converter_maps_units_time_zone_and_periods(tmp_path):
    header = "user_id,video_id,time_ms,is_like,is_forward,is_hate,play_time_ms,tab\n"
    (tmp_path / "log_standard_4_08_to_4_21_pure.csv").write_text(f"{header}1,7,1649635200000,1,0,0,1500,1\n")
    (tmp_path / "log_standard_4_22_to_5_08_pure.csv").write_text(
        f"{header}1,8,1651795200000,0,0,0,0,1\n2,7,1651363200000,0,1,1,250,4\n"
    )
    (tmp_path / "video_features_basic_pure.csv").write_text(
        'video_id,author_id,upload_dt,video_duration,tag\n7,3,2022-04-10,9500.0,"2,5"\n'
    )
    (tmp_path / "user_features_pure.csv").write_text(
        "user_id,user_active_degree,register_days_range,"
        + ",".join(f"onehot_feat{index}" for index in range(7))
        + "\n2,full_active,730+,0,1,2,3,4.0,5,6\n"
    )
    full, short = converters.convert_kuairand_full(tmp_path), converters.convert_kuairand(tmp_path)
    assert full["events"].to_numpy().tolist() == [
        [1, 7, parse_time("2022-04-11"), 1.5, True, False, False, "tab1"],
        [2, 7, parse_time("2022-05-01"), 0.25, False, True, True, "tab4"],
    ]
    assert full["videos"].to_numpy().tolist() == [[7, parse_time("2022-04-09 16:00"), 9.5, 3, "2|5"]]
    assert short["events"].user_id.tolist() == [2]
    assert short["users"].attribute_4.tolist() == ["4"]


def test_movielens_converter_truncates_times_and_drops_old_ratings(tmp_path):
    (tmp_path / "ratings.csv").write_text(
        "userId,movieId,rating,timestamp\n1,1,4.0,1577840000\n1,2,2.0,1577940000\n1,3,5.0,1000000000\n"
    )
    (tmp_path / "movies.csv").write_text('movieId,title,genres\n1,"A, The",X|Y\n2,B,(no genres listed)\n3,C,X\n')
    tables = converters.convert_movielens(tmp_path)
    assert tables["events"].to_numpy().tolist() == [
        [1, 1, parse_time("2020-01-01"), True, False],
        [1, 2, parse_time("2020-01-02"), False, True],
    ]
    assert tables["videos"].fillna("").to_numpy().tolist() == [[1, "A, The", "X|Y"], [2, "B", ""]]


def test_movietweetings_converter_keeps_leading_zeros(tmp_path):
    (tmp_path / "ratings.dat").write_text("1::0012::9::1370044800\n1::0013::4::1380585600\n")
    (tmp_path / "movies.dat").write_text("0012::Été: 2 (1999)::Drama|War\n", encoding="utf-8")
    tables = converters.convert_movietweetings(tmp_path)
    assert tables["events"].to_numpy().tolist() == [["1", "0012", parse_time("2013-06-01"), True, False]]
    assert tables["videos"].to_numpy().tolist() == [["0012", "Été: 2 (1999)", "Drama|War"]]


def test_split_keeps_only_unseen_qualified_watches_in_the_horizon(tmp_path):
    rows = [
        ("u", "seen", "2024-01-01 23:59:59", 1),
        ("u", "seen", "2024-01-02 01:00:00", 60),
        ("u", "short", "2024-01-02 00:00:00", 9),
        ("u", "skipped", "2024-01-02 02:00:00", 29),
        ("u", "late", "2024-01-03 00:00:00", 60),
    ]
    events = pd.DataFrame(rows, columns=["user_id", "video_id", "ts", "watch_seconds"])
    videos = pd.DataFrame({"video_id": ["short", "skipped"], "duration_seconds": [10, 0]})
    converters.write_tables({"events": events.assign(ts=events.ts.map(parse_time)), "videos": videos}, tmp_path)
    split = split_events(load_events(tmp_path), date(2024, 1, 1), horizon_days=1)
    assert split.relevant == {"u": {"short"}}
    assert split.train.video_id.tolist() == ["seen"]


def test_score_lists_user_without_list_gets_fallback(tmp_path):
    rows = {"user_id": ["u", "u", None], "video_id": ["a", "x", "b"], "rank": [2, 1, 1]}
    pd.DataFrame(rows).to_parquet(tmp_path / "lists.parquet")
    scores = score_lists(read_lists(tmp_path / "lists.parquet"), {"u": {"a", "b"}, "new": {"b"}})
    assert scores.ndcg20.tolist() == pytest.approx([(1 / log2(3)) / (1 + 1 / log2(3)), 1])
    assert scores.recall100.tolist() == [0.5, 1]


def test_score_lists_duplicate_video_raises():
    with pytest.raises(ValueError, match="duplicate"):
        score_lists({"u": ["a", "a"]}, {"u": {"a"}})


@pytest.mark.parametrize("shape", LOAD_SHAPES.values(), ids=LOAD_SHAPES)
def test_load_log_has_requested_size_and_no_event_before_upload(tmp_path, shape):
    write_load_log(shape, tmp_path, scale=0.001)
    events = pd.read_parquet(tmp_path / "events").merge(pd.read_parquet(tmp_path / "videos.parquet"))
    assert (len(events), events.user_id.nunique()) == (shape.event_count / 1000, shape.user_count / 1000)
    assert (events.ts >= events.published_at).all()


def test_personalized_baselines_beat_popularity_on_planted_topics(tmp_path):
    write_load_log(LoadShape(300, 400, 9_000, videos_per_topic=40, topics_per_user=1, activity_sigma=0.1), tmp_path)
    events = load_events(tmp_path)
    validation, test = (split_events(events, date(2024, 2, day), 7) for day in (15, 22))
    results = evaluate_baselines(list(BASELINES), validation, [test])
    ndcg = {name: scores[0].ndcg20.mean() for name, _, scores in results}
    assert ndcg.pop("popularity") * 1.2 < min(ndcg.values())


def test_popularity_on_movietweetings_matches_independent_implementation(real_data, capsys):
    main(["--data", str(real_data), "--logs", "movietweetings", "--systems", "popularity"])
    assert float(capsys.readouterr().out.split()[3]) == pytest.approx(0.1429, abs=0.0005)


def test_run_product_lists_no_video_seen_before_the_cutoff(tmp_path):
    simulate(tmp_path, users=600, videos=200, days=14)
    split = split_events(load_events(tmp_path), date(2024, 1, 12), horizon_days=2)
    lists, verdict = run_product(tmp_path, split, ["ranker=popularity", "factorization.folds=2", "training.cutoffs=1"])
    assert verdict == "2024-01-12 published by popularity"
    assert not any(row.video_id in lists[row.user_id] for row in split.train.itertuples())
    assert score_lists(lists, split.relevant).recall100.mean() > 0.5

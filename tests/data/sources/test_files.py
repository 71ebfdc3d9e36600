"""Files as people save them: each gives the clean file's result, or a message that names the cause."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.logs import export, export_and_load_dataset, make_dataset
from watchnext.errors import InputError
from watchnext.settings import load_settings
from watchnext.storage.store import Store

HEADER = "user_id,video_id,ts,watch_seconds,liked\n"
ROWS = "7,007,2024-03-13T10:00:00Z,1234.5,true\n8,b,2024-03-04T22:30:00Z,3,false\n"
CLEAN = HEADER + ROWS
MANY = CLEAN + "".join(f"{user},b,2024-03-13T11:00:00Z,3,false\n" for user in range(60))


@pytest.fixture
def read(tmp_path):
    def export_text(events, *overrides, **others):
        (tmp_path / "source").mkdir(exist_ok=True)
        for name, text in {"events": events, **others}.items():
            (tmp_path / "source" / f"{name}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return export(tmp_path / "source", tmp_path / "store", "2024-03-13", *overrides)

    return export_text


def with_times(first, second):
    return CLEAN.replace("2024-03-13T10:00:00Z", first).replace("2024-03-04T22:30:00Z", second)


EQUIVALENT_FILES = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("1234.5", "1.234,5"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.strip(),
    "header spelling": "User ID, videoId ,TS,Watch Seconds,LIKED\n" + ROWS,
    "empty rows": HEADER + "\n,,,,\n" + ROWS + "  \n,\n",
    "title": "Watch log, March\n\nsep=,\n" + CLEAN,
    "joined files": CLEAN + CLEAN,
    "padding": CLEAN.replace(",", " , "),
    "yes and 0": CLEAN.replace("true", "Yes").replace("false", "0"),
    "float ids": CLEAN.replace("\n7,", "\n7.0,"),
    "text over two lines": HEADER.strip() + ",note\n" + ROWS.replace("\n", ',"a\nb"\n'),
    "epoch in two units": with_times("1710324000", "1709591400000"),
    "mixed offsets": with_times("2024-03-13 05:00:00-0500", "2024-03-05T04:00+05:30"),
    "day first": with_times("13/03/2024 10:00", "04/03/2024 22:30"),
    "month first": with_times("3/13/2024 10:00 AM", "3/4/2024 10:30 PM"),
    "month names": with_times('"Wed, 13 Mar 2024 10:00:00 GMT"', '"March 4, 2024 22:30"'),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_export_of_csv_variant_equals_clean_file(read, name):
    done = read(EQUIVALENT_FILES[name])
    assert (done.snapshot.id, done.set_aside) == (read(CLEAN).snapshot.id, [])


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        (with_times("2024-03-13 10:00", "04/03/2024 22:30"), "source.date_order=dmy"),
        (CLEAN.replace(",", ";").replace("1234.5", "1234,5").encode("utf-16"), "source.encoding=utf-16"),
    ],
)
def test_export_with_ambiguous_format_names_the_setting(read, text, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        read(text)
    assert read(text, setting).snapshot.id == read(CLEAN).snapshot.id


@pytest.mark.parametrize(("mark", "seconds"), [(".", 1234), (",", 1.234)])
def test_export_with_ambiguous_number_follows_decimal_mark(read, mark, seconds):
    text = CLEAN.replace("1234.5", '"1,234"')
    with pytest.raises(InputError, match=r"1,234.*source\.decimal_mark"):
        read(text)
    assert read(text, f"source.decimal_mark={mark}").snapshot.days[-1].median_watch_seconds == seconds


def test_export_normalizes_numeric_user_columns_and_keeps_codes(read, tmp_path):
    columns = 'features.user_columns=["spend", "zip", "app", "sizes"]'
    expected = read(
        CLEAN, columns, users='user_id,spend,zip,app,sizes\n7,1234.5,01234,1.10,"1,2,3"\n8,3,1234,1.1,4\n'
    ).snapshot
    assert (
        read(
            CLEAN, columns, users="user_id;spend;zip;app;sizes\n7;1.234,50;01234;1.10;1,2,3\n8;3,0;1234;1.1;4\n"
        ).snapshot
        == expected
    )
    users = export_and_load_dataset(tmp_path / "source", tmp_path / "store", "2024-03-13", columns).users
    assert {name: values.names for name, values in users.attributes.items()} == {
        "spend": ["1234.5", "3"],
        "zip": ["01234", "1234"],
        "app": ["1.1", "1.10"],
        "sizes": ["1,2,3", "4"],
    }


def test_make_log_with_typed_decimals_ignores_decimal_mark():
    events = {"user_id": [1], "video_id": 1, "ts": "2024-03-01", "watch_seconds": Decimal("61.500")}
    assert make_dataset(events, settings=load_settings(overrides=['source.decimal_mark=","'])).events.watch_seconds == [
        61.5
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("secret,b,2024-02-30T10:00:00Z,3,no", "ts is not a time"),
        ("secret,b,45364.5,3,no", "ts is not a time"),
        ("secret,b,1970-01-01,3,no", "ts is before 1990"),
        ("secret,b,,3,no", "ts is empty"),
        ("secret,b,2024-03-13,-3,no", "watch_seconds is not a number"),
        ("secret,b,2024-03-13,inf,no", "watch_seconds is not a number"),
        ("secret,b,2024-03-13,3,maybe", "liked is not true"),
        ("secret,1.23457E+11,2024-03-13,3,no", "video_id is empty"),
        ("secret" * 50 + ",b,2024-03-13,3,no", "user_id is empty or NULL, over 256 bytes"),
        ("secret,b", "the line is not a row"),
    ],
)
def test_export_rejects_few_invalid_rows_and_stops_at_many(read, row, reason):
    done = read(f"{MANY}{row}\n")
    (fault,) = done.set_aside
    assert (fault.rows, done.snapshot.id) == (1, read(MANY).snapshot.id)
    assert fault.reason.startswith(reason)
    assert "events.csv, data row 63" in fault.samples[0]
    assert "secret" not in done.model_dump_json()
    with pytest.raises(InputError, match=f"10 of 72 rows.*{reason}"):
        read(MANY + f"{row}\n" * 10)


def test_export_with_invalid_last_day_stops_despite_long_history(read):
    history = "".join(f"{user},b,2024-03-01,3,no\n" for user in range(2_000))
    with pytest.raises(InputError, match="10 of 11 rows of events on 2024-03-13"):
        read(CLEAN + history + ",b,2024-03-13,3,no\n" * 10)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"videos": 'video_id,title\na,"Open\nb,Lost\nc,"Next"\n'}, "data row 1: a quote"),
        ({"videos": 'video_id,title\na,Fine\nb,"Open\nc,Lost'}, "data row 2: a quote"),
        ({"videos": "video_id,title\na," + "x" * 3_000_000}, "over the limit"),
        ({"videos": "video_id,tags\na," + "|".join(map(str, range(1_001)))}, "1001 tags"),
        ({"videos": "video_id,removed_at\na,soon\n"}, "'soon'. Cannot tell whether this video was removed"),
        ({"users": "user_id,Age,age\n7,1,2\n"}, "2 columns that read as age"),
    ],
)
def test_export_with_invalid_table_names_the_cause(read, tables, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, **tables)


def test_export_at_the_limits_succeeds(read):
    tags, attributes = "|".join(map(str, range(1_000))), [f"a{number}" for number in range(200)]
    done = read(
        "Title\n" * 49 + CLEAN + "é" * 128 + ",b,2024-03-13,3,no\n",
        videos=f"video_id,tags,title\na,{tags},\nb,,{'x' * (2**20 - 4)}\n",
        users=f"user_id,{','.join(attributes)}\n7,{','.join(attributes)}\n",
    )
    assert (done.snapshot.counts, done.set_aside) == ({"events": 3, "videos": 2, "users": 1}, [])


def test_export_with_invalid_video_cells_keeps_removals(read, tmp_path):
    rows = "".join(f"v{video},,5\n" for video in range(40))
    done = read(CLEAN, videos=f"video_id,removed_at,duration_seconds\n{rows}b,,9\nb,2024-03-01,9\nc,2024-03-01,?")
    videos = export_and_load_dataset(tmp_path / "source", tmp_path / "store", "2024-03-13").videos
    assert [fault.rows for fault in done.set_aside] == [1, 1]
    assert videos.ids.filter(videos.removed_at > 0).to_pylist() == ["b", "c"]


def test_export_with_totals_row_rejects_it(read):
    videos = "video_id,duration_seconds\n" + "".join(f"v{video},5\n" for video in range(40))
    done = read(CLEAN, videos=f"{videos}Total,200")
    assert (done.snapshot.counts["videos"], done.rows_set_aside) == (40, 1)


@pytest.mark.parametrize("tags", [["b", "a", "b"], "b| a||", "['a', 'b']", '["b","a"]', "{a,b}"])
def test_make_log_parses_tag_list_formats(tags):
    dataset = make_dataset({"user_id": [1], "video_id": 1, "ts": "2024-03-01"}, {"video_id": [1], "tags": [tags]})
    assert dataset.videos.tag_names == ["a", "b"]


def test_export_reads_int96_times_as_utc(tmp_path):
    events = pa.table({"user_id": [1], "video_id": [1], "ts": [pd.Timestamp("2024-03-13T10:00Z")]})
    pq.write_table(events, tmp_path / "events.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert (
        export_and_load_dataset(tmp_path, tmp_path / "store", "2024-03-13", "timezone=Asia/Tokyo").events.ts[0]
        == 1710324000
    )


def test_export_infers_the_formats_of_binary_parquet_columns(read, tmp_path):
    events = {"user_id": [7, 8], "video_id": ["007", "b"], "liked": [True, False]}
    events |= {"ts": [b"03/13/2024 10:00", b"03/04/2024 22:30"], "watch_seconds": [b"1234,5", b"3"]}
    pq.write_table(pa.table(events), tmp_path / "events.parquet")
    assert export(tmp_path, tmp_path / "store", "2024-03-13").snapshot.id == read(CLEAN).snapshot.id


def test_export_sorts_integer_ids_as_text_and_drops_duplicates_with_nulls(tmp_path):
    events = {"user_id": [9, 10, 9, 9, 9], "video_id": [1] * 5, "ts": [1710324000] * 5}
    pq.write_table(pa.table(events | {"liked": [None, None, True, None, False]}), tmp_path / "events.parquet")
    (day_file,) = export(tmp_path, tmp_path / "store", "2024-03-13").snapshot.days
    stored = Store(tmp_path / "store").read_table(day_file.key).to_pydict()
    assert (stored["user_id"], stored["liked"]) == (["10", "9", "9", "9"], [None, False, True, None])


TIME_FORMATS = st.sampled_from(
    [
        datetime.isoformat,
        lambda at: at.strftime("%Y/%m/%d %I:%M:%S.%f %p %z"),
        lambda at: at.strftime("%d.%m.%Y %H:%M:%S,%f%z"),
        lambda at: at.astimezone(UTC).strftime("%d-%b-%Y %H:%M:%S.%f UTC"),
        lambda at: str((at - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)),
    ]
)
OFFSETS = st.integers(-48, 56).map(lambda quarters: timezone(timedelta(minutes=15 * quarters)))
TIMES = st.datetimes(datetime(1990, 1, 3), datetime(2100, 1, 1), timezones=OFFSETS)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(TIMES, TIME_FORMATS), min_size=20, max_size=40))
def test_make_log_with_mixed_time_formats_gives_the_same_instants(written):
    events = {"user_id": [f"{index:02}" for index in range(len(written))], "video_id": 1}
    events["ts"] = [format_time(moment) for moment, format_time in written]
    dataset = make_dataset(events, day="2101-01-01", settings=load_settings(overrides=["timezone=America/New_York"]))
    assert dataset.events.ts.tolist() == [int(moment.timestamp()) for moment, _ in written]


NUMBER_FORMATS = st.sampled_from(["{:.2f}", "{:,.2f}", "{:.6e}"])


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 4_000_000), NUMBER_FORMATS), min_size=10, max_size=30), st.booleans())
def test_make_log_with_either_decimal_mark_gives_the_same_numbers(written, has_decimal_comma):
    marks = str.maketrans(",.", ".," if has_decimal_comma else ",.")
    texts = [number_format.format(count / 2).translate(marks) for count, number_format in [(1, "{}"), *written]]
    events = {"user_id": [f"{index:02}" for index in range(len(texts))], "video_id": 1, "ts": "2024-03-01"}
    seconds = make_dataset(events | {"watch_seconds": texts}).events.watch_seconds.tolist()
    assert seconds == pytest.approx([0.5, *(count / 2 for count, _ in written)], rel=1e-6)

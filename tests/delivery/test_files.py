import csv
import io

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.registry import publish
from watchnext.data.spreadsheets import escape_formulas, unescape_formulas
from watchnext.delivery.files import export_lists
from watchnext.errors import InputError
from watchnext.settings import Settings
from watchnext.workspace import Workspace

LISTS = {"": ["007", 'a,"b"'], "Zoë\n2": ["é\\"], "empty": []}
TEXT_OPTIONS = {"dtype": {"user_id": str, "video_id": str}, "keep_default_na": False}
READERS = {
    "lists.parquet": pd.read_parquet,
    "lists.CSV": lambda path: pd.read_csv(path, **TEXT_OPTIONS),
    "lists.tsv.gz": lambda path: pd.read_csv(path, sep="\t", **TEXT_OPTIONS),
    "lists.jsonl": lambda path: pd.read_json(path, lines=True, dtype=False),
}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace(Settings(), tmp_path / "home")


@pytest.mark.parametrize("name", READERS)
def test_export_lists_writes_the_format_of_the_extension(workspace, name):
    publish(workspace.registry, 1, by_user=LISTS)
    export_lists(workspace, f"new/{name}")
    table = READERS[name](f"new/{name}")
    assert list(table) == ["user_id", "video_id", "rank", "day", "model_version"]
    assert table.astype({"day": str}).to_numpy().tolist() == [
        [user_id, video_id, rank, "2024-01-01", 1]
        for user_id, video_ids in LISTS.items()
        for rank, video_id in enumerate(video_ids, 1)
    ]


@pytest.mark.xdist_group("servers")
def test_export_lists_to_s3_url_writes_no_local_directory(workspace, s3_options, monkeypatch, tmp_path):
    publish(workspace.registry, 1, by_user=LISTS)
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_options)
    export_lists(workspace, "s3://recs/lists.parquet")
    assert len(pd.read_parquet(io.BytesIO(fsspec.filesystem("s3").cat_file("recs/lists.parquet")))) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize(
    ("url", "message"),
    [("lists.xlsx", "Cannot infer a format"), ("home", "is a directory"), ("s4://a:hunter2@b/c.csv", "fsspec URL")],
)
def test_export_lists_with_invalid_destination_writes_nothing(workspace, tmp_path, url, message):
    publish(workspace.registry, 1)
    with pytest.raises(InputError, match=message) as error:
        export_lists(workspace, url)
    assert "hunter2" not in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_export_lists_to_csv_keeps_formulas_as_text(workspace, tmp_path):
    publish(workspace.registry, 1, by_user={"": ["+1", "a=b"], "=A1": ["@SUM(A1)", "-2+3"]})
    export_lists(workspace, "lists.csv")
    rows = list(csv.reader((tmp_path / "lists.csv").read_text().splitlines()))[1:]
    assert [row[:2] for row in rows] == [["", "'+1"], ["", "a=b"], ["'=A1", "'@SUM(A1)"], ["'=A1", "'-2+3"]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("'=+-@\ta1", max_size=4)))
def test_escape_formulas_is_safe_and_reversible(cells):
    escaped = escape_formulas(pa.array(cells, pa.string()))
    assert not any(cell.startswith(tuple("=+-@\t")) for cell in escaped.to_pylist())
    assert unescape_formulas(escaped).to_pylist() == cells

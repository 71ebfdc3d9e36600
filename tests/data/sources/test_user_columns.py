from datetime import date

import pandas as pd
import pytest

from tests.support.logs import export, export_and_load_dataset, write_source
from watchnext.data.days import get_day_end
from watchnext.data.snapshots.export import export_snapshot
from watchnext.data.snapshots.loading import load_dataset
from watchnext.data.sources.completeness import probe_source
from watchnext.settings import Settings
from watchnext.storage.store import Store


@pytest.fixture
def source(tables, tmp_path):
    tables["users"] = tables["users"].assign(email=lambda users: users.user_id.astype(str) + "@example.com", plan="a")
    return write_source(tmp_path / "source", **tables)


def test_export_by_default_stores_only_allowed_user_columns(source, tmp_path):
    snapshot = export(source, tmp_path / "store", "2024-03-10").snapshot
    assert Store(tmp_path / "store").read_table(snapshot.users.key).column_names == ["age", "country", "user_id"]


def test_export_with_user_columns_setting_reads_named_and_filter_columns(source, tmp_path):
    overrides = 'features.user_columns=["plan"]', "rules.countries_column=tags", 'source.users.columns.email=""'
    dataset = export_and_load_dataset(source, tmp_path / "store", "2024-03-10", *overrides)
    assert list(dataset.users.attributes) == ["country", "plan"]
    assert list(dataset.select_user_columns(["plan"]).users.attributes) == ["plan"]


def test_probe_source_names_ignored_user_columns(source):
    assert "ignored unless named in features.user_columns: email, plan" in probe_source(source, Settings())


def test_log_before_with_earlier_snapshots_has_their_user_values(tables, tmp_path):
    store, snapshot_ids = Store(tmp_path / "store"), {}
    for number, countries in {4: ["DE"], 6: ["FR", "US"], 7: ["FR", "US"], 10: ["JP", "US"]}.items():
        users = pd.DataFrame({"user_id": range(len(countries)), "country": countries})
        source, day = write_source(tmp_path / "source", tables["events"], users=users), date(2024, 3, number)
        snapshot = export_snapshot(source, day, Settings(), store, earlier_snapshot_ids=snapshot_ids).snapshot
        snapshot_ids[day] = snapshot.id
    assert all(version.key in snapshot.files for version in snapshot.earlier_users)

    def get_countries(dataset):
        column = dataset.users.attributes["country"]
        return [[*column.names, None][column.codes[dataset.users.ids.index(user).as_py()]] for user in "01"]

    full_dataset = dataset = load_dataset(store, day, snapshot.id)
    expected = {10: ["JP", "US"], 9: ["FR", "US"], 6: ["FR", "US"], 5: ["DE", None], 2: ["DE", None]}
    for number, countries in expected.items():
        cutoff = get_day_end(date(2024, 3, number), "UTC")
        dataset = dataset.truncate(cutoff)
        assert get_countries(dataset) == get_countries(full_dataset.truncate(cutoff)) == countries

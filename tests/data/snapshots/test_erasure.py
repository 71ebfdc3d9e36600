from datetime import date

import pytest

from tests.support.logs import create_erased_users, export, write_source
from watchnext.data.snapshots.erasure import erase_users, list_unused_files
from watchnext.data.snapshots.loading import load_dataset
from watchnext.storage.store import Store

ERASED_USERS = create_erased_users("user-7-private", "never seen")


@pytest.fixture
def stored(tables, tmp_path):
    for name in ("events", "users"):
        tables[name]["user_id"] = [f"user-{user}-private" for user in tables[name].user_id]
    source, store = write_source(tmp_path / "source", **tables), Store(tmp_path / "store")
    return source, store, [export(source, store.root, date(2024, 3, day)).snapshot for day in (6, 10)]


def test_erase_users_removes_all_rows_and_keeps_snapshots_readable(stored, tables):
    source, store, snapshots = stored
    before = [load_dataset(store, snapshot.day, snapshot.id) for snapshot in snapshots]
    store.write_bytes(f"{snapshots[0].users.key}.0123.partial", b"user-7-private")
    erased_row_count = (tables["events"].user_id == "user-7-private").sum()

    assert erase_users(store, ERASED_USERS) == {"user-7-private": erased_row_count + 1}

    for key in store.find(""):
        content = str(store.read_table(key).to_pydict()).encode() if key.endswith(".parquet") else store.read_bytes(key)
        assert b"user-7-private" not in content, key
    after = load_dataset(store, snapshots[1].day, snapshots[1].id)
    assert len(after.events) == len(before[1].events) - erased_row_count
    assert set(before[1].users.ids.to_pylist()) - set(after.users.ids.to_pylist()) == {"user-7-private"}
    again = export(source, store.root, snapshots[1].day, forgotten=ERASED_USERS).snapshot
    assert load_dataset(store, again.day, again.id).users.ids == after.users.ids
    assert erase_users(store, ERASED_USERS) == {}


def test_erase_users_after_interruption_can_be_repeated(stored, monkeypatch):
    _, store, snapshots = stored
    writes, write_table = iter(range(2)), store.write_table

    def fill_the_disk(key, table, **options):
        if next(writes, None) is None:
            raise OSError("No space left on device")
        write_table(key, table, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store, "write_table", fill_the_disk)
        erase_users(store, ERASED_USERS)
    assert len(load_dataset(store, snapshots[1].day, snapshots[1].id).users) == 45
    assert erase_users(store, ERASED_USERS).total() > 0
    assert len(load_dataset(store, snapshots[1].day, snapshots[1].id).users) == 44


def test_unused_files_exclude_those_of_snapshots_and_the_next_export(stored):
    source, store, (early, late) = stored
    assert list_unused_files(store) == []
    store.delete(late.key)
    assert list_unused_files(store) == []
    latest = export(source, store.root, late.day, "source.history_days=2").snapshot
    assert list_unused_files(store) == [file.key for file in late.days[6:8]]
    assert not set(list_unused_files(store)) & {*early.files, *latest.files}

import numpy as np
import pyarrow as pa
import pytest

from tests.support.registry import AUDIT_CONTEXT, create_card, create_plan, create_spec, roll_back
from watchnext.delivery.batches import iterate_served_row
from watchnext.errors import InputError
from watchnext.registry import bulk, lists, retention, rows, tables
from watchnext.settings.model import ModelSettings
from watchnext.settings.operations import RetentionSettings
from watchnext.tasks import publishing

ROWS = {"genre": {"size": 3}, "because": {"size": 2, "because_you_watched": 1}}


def encode(*codes):
    return np.array(codes, np.int32).astype("<u4").tobytes()


def publish_rows(registry, day):
    """The videos are a, b, c and d, followed by the day."""
    spec = create_spec(day).model_copy(update={"model_settings": ModelSettings(rows=ROWS)})
    row_codes = [encode(-1, -1, -1, -1, 0, -1, -1), encode(0, 2, 1, -1, 3, 1, 2)]
    shard = pa.record_batch({"user_id": ["", "ann"], "codes": [encode(0), encode(1)], "row_codes": row_codes})
    similar = pa.record_batch({"video_id": [f"a{day}", f"b{day}", f"c{day}"], "codes": [encode(3, 1), encode(0), b""]})
    plan, video_ids = create_plan(registry, spec), [f"{name}{day}" for name in "abcd"]
    set_id = bulk.load_list_set(
        registry, spec, create_card(spec), video_ids, lambda: [shard], read_similar=lambda: [similar]
    )
    with registry.locked() as db:
        publishing.finalize_run(db, spec, plan, set_id)


def read_rows(registry, user_id="ann"):
    with registry.read() as db:
        found = rows.read_user_rows(db, user_id)
        for row in found:
            (batch,) = iterate_served_row(db, row.row_name)
            assert batch.videos[batch.user_ids.index(row.user_id).as_py()].as_py() == row.videos
    return {row.row_name: (row.because_you_watched, row.videos) for row in found}


def read_similar(registry, video_id):
    with registry.read() as db:
        return rows.read_similar(db, video_id)["videos"]


def test_views_follow_publish_and_rollback(registry):
    publish_rows(registry, 1)
    publish_rows(registry, 2)
    assert read_rows(registry) == {"because": ("a2", ["c2", "b2"]), "genre": (None, ["d2", "b2", "c2"])}
    assert read_rows(registry, "unknown") == {"because": (None, []), "genre": (None, ["a2"])}
    assert (read_similar(registry, "a2"), read_similar(registry, "c2")) == (["d2", "b2"], [])
    roll_back(registry)
    assert (read_rows(registry)["because"], read_similar(registry, "a1")) == (("a1", ["c1", "b1"]), ["d1", "b1"])
    with pytest.raises(InputError, match="no entry"):
        read_similar(registry, "a2")


def test_views_omit_blocked_and_removed_videos(registry):
    publish_rows(registry, 1)
    with registry.locked() as db:
        lists.block(db, ["b1"], AUDIT_CONTEXT)
    assert (read_rows(registry)["genre"], read_similar(registry, "a1")) == ((None, ["d1", "c1"]), ["d1"])
    with registry.locked() as db:
        lists.hide_removed_videos(db, {"a1"}, replace=True)
    assert read_rows(registry)["because"] == (None, ["c1"])
    with pytest.raises(InputError, match="no entry"):
        read_similar(registry, "a1")


def test_retention_drops_rows_and_similar_videos_of_old_sets(registry):
    for day in (1, 2, 3):
        publish_rows(registry, day)
    assert retention.drop_old_sets(registry, RetentionSettings(list_sets=1)) == 1
    with registry.read() as db:
        kept_ids = {row.id for row in db.all(tables.list_sets.select())}
        for table in (tables.list_rows, tables.similar_lists):
            assert {row.set_id for row in db.all(table.select())} == kept_ids


def test_erased_user_gets_fallback_rows_after_rollback(registry):
    publish_rows(registry, 1)
    publish_rows(registry, 2)
    with registry.write() as db:
        lists.forget(db, ["ann"], AUDIT_CONTEXT)
    roll_back(registry)
    assert read_rows(registry) == {"because": (None, []), "genre": (None, ["a1"])}

"""A rollback undoes the later models' role as reference, their waivers and their place as rollback targets."""

import pytest
import sqlalchemy as sa

from tests.support.registry import (
    AUDIT_CONTEXT,
    create_card,
    create_plan,
    create_spec,
    finalize_run,
    get_day,
    load_lists,
    publish,
    roll_back,
)
from watchnext.pipeline.served_model import build_latest_scoring_spec
from watchnext.registry import live, models, tables
from watchnext.settings import load_settings
from watchnext.tasks.admin import select_rollback_target


def get_history_days(registry, day_number):
    with registry.read() as db:
        return [card.day.day for card, _ in models.get_model_history(db, get_day(day_number))]


def roll_back_to(registry, version):
    with registry.locked() as db:
        model = models.get(db, version)
        live.roll_back(db, model, live.get_last_served_set(db, model).id, AUDIT_CONTEXT)


def unpin(registry):
    with registry.locked() as db:
        live.unpin(db, AUDIT_CONTEXT)


def test_rollback_restores_the_reference_through_reruns_and_pinned_days(registry):
    publish(registry, 1)
    publish(registry, 2)
    roll_back(registry)
    assert get_history_days(registry, 3) == [1]

    for day_number in (2, 3):
        assert publish(registry, day_number, serving=create_card(create_spec(1))) == "archived"
    unpin(registry)
    assert publish(registry, 2) == "archived"
    assert get_history_days(registry, 4) == [1]

    publish(registry, 4)
    assert get_history_days(registry, 5) == [4, 1]


def test_rollback_of_promoted_model_revokes_the_promotion(registry):
    publish(registry, 1)
    publish(registry, 2, "held", serving=create_card(create_spec(1)))
    set_id = load_lists(registry, create_spec(2), create_card(create_spec(2)))
    with registry.locked() as db:
        live.promote(db, models.get(db, 2), set_id, AUDIT_CONTEXT)
    roll_back(registry)
    unpin(registry)

    assert get_history_days(registry, 3) == [1]
    assert publish(registry, 2, "held", serving=create_card(create_spec(1))) == "held"


def test_second_rollback_never_returns_to_a_skipped_version(registry):
    for day_number in (1, 2, 3, 4):
        publish(registry, day_number)
    roll_back_to(registry, 2)

    with registry.read() as db:
        assert live.get_previous_model(db).version == 1
    assert get_history_days(registry, 5) == [2, 1]


def test_rollback_to_withdrawn_version_makes_it_the_reference_again(registry):
    for day_number in (1, 2):
        publish(registry, day_number)
    roll_back(registry)
    roll_back_to(registry, 2)

    assert get_history_days(registry, 3)[0] == 2


@pytest.mark.parametrize("has_daily_rules", [True, False])
@pytest.mark.parametrize(
    ("overrides", "is_reused"),
    [([], True), (["rules.countries_column=licensed_in"], False), (["rules.country_attribute=region"], False)],
)
def test_rollback_reuses_stored_lists_only_under_same_countries(registry, has_daily_rules, overrides, is_reused):
    for day_number, changes in ((1, []), (2, overrides)):
        model_settings = load_settings(overrides=["rules.countries_column=countries", *changes]).model_settings
        spec = create_spec(day_number).model_copy(update={"model_settings": model_settings})
        card = create_card(spec).model_copy(update={"recipe": model_settings.model_dump(mode="json")})
        finalize_run(registry, spec, create_plan(registry, spec, serving=card).model_copy(update={"card": card}))
    with registry.locked() as db:
        if not has_daily_rules:
            db.update(tables.list_sets, tables.list_sets.c.day == get_day(1), daily_rules=sa.null())
        assert (select_rollback_target(db, None)[1] is not None) == is_reused


@pytest.mark.parametrize(
    ("day_number", "export", "expected"), [(3, "first", "3-first"), (2, "second", "2-second"), (1, "first", "2-first")]
)
def test_promotion_scores_the_newer_of_own_and_served_snapshot(registry, day_number, export, expected):
    publish(registry, 2)
    held = create_plan(registry, create_spec(day_number, export), "held").card
    with registry.read() as db:
        assert build_latest_scoring_spec(db, held).snapshot_id == expected

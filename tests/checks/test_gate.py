import pytest

from tests.support.registry import create_card, create_spec
from watchnext.checks.gate import check_fallback, classify_difference, compute_noise_floor, decide
from watchnext.pipeline.replay import _select_model_settings
from watchnext.records import Difference, Evaluation, ModelCard
from watchnext.settings import Settings, load_settings
from watchnext.settings.checks import CheckSettings


@pytest.mark.parametrize(
    ("low", "mean", "high", "level", "move"),
    [
        (0.002, 0.006, 0.010, 0.1, "better"),
        (0.003, 0.004, 0.005, 0.1, "noise"),
        (-0.001, 0.020, 0.041, 0.1, "noise"),
        (-0.005, -0.004, -0.003, 0.1, "noise"),
        (-0.041, -0.020, 0.001, 0.1, "noise"),
        (-0.010, -0.006, -0.002, 0.1, "worse"),
        (-0.003, -0.002, -0.001, 0.004, "worse"),
        (-0.010, -0.006, -0.002, 0.3, "noise"),
        (-0.016, -0.012, -0.008, 0.3, "worse"),
    ],
)
def test_difference_is_significant_only_beyond_interval_and_noise_floor(low, mean, high, level, move):
    assert (
        classify_difference(Difference(mean=mean, low=low, high=high), compute_noise_floor(CheckSettings(), level))
        == move
    )


@pytest.mark.parametrize(("reference", "outcome"), [(None, "passed"), ("live", "rejected")])
def test_gate_with_unmeasured_fallback_ranker_keeps_live_model(reference, outcome):
    card = ModelCard.model_construct(trained=False, note="Popularity stands in.", recipe={})
    evaluation = Evaluation(holdout_start=0, holdout_end=1, reference_key=reference)
    assert decide(Settings(), card, evaluation, []).outcome == outcome


@pytest.mark.parametrize(
    ("reference_name", "live_name", "outcome"),
    [(None, "trained", "held"), ("fallback", "trained", "held"), (None, "fallback", "passed"), (None, None, "passed")],
)
def test_gate_fallback_without_trained_reference_never_replaces_trained_model(reference_name, live_name, outcome):
    fallback = ModelCard.model_construct(trained=False, note="Popularity stands in.", recipe={})
    cards = {"fallback": fallback, "trained": create_card(create_spec(1))}
    checks = check_fallback(fallback, cards.get(reference_name), cards.get(live_name))
    assert decide(Settings(), fallback, Evaluation(holdout_start=0, holdout_end=1), checks).outcome == outcome


@pytest.mark.parametrize("rules", [{}, {"removed_setting": 1}])
def test_replay_recipe_of_unreproducible_model_reads_no_column_added_since(rules):
    filters = '[{video_column="kind", operator="==", value="short"}]'
    overrides = [f"rows.shorts.filters={filters}", f"rules.filters={filters}", 'features.video_columns=["budget"]']
    settings = load_settings(overrides=[*overrides, "objective=likes", "objective_weight=1"])
    spec = create_spec(2).model_copy(update={"model_settings": settings.model_settings})
    stored_settings = {
        "horizon_days": 2,
        "rules": rules,
        "features": {"video_columns": ["genre"]},
        "removed_setting": 1,
    }

    model_settings = _select_model_settings(
        spec, create_card(create_spec(1)).model_copy(update={"recipe": stored_settings})
    )

    assert (model_settings.extra_video_columns, model_settings.rows, model_settings.objective_weight) == (
        ("genre",),
        {},
        None,
    )

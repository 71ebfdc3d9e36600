"""Each leak goes through the whole daily pipeline, and must be held under its own name."""

import pytest

from tests.support.faults import (
    add_feature_groups,
    create_in_sample_factorization,
    create_label_leak,
    register_retrievers,
)
from tests.support.simulated_feed import DAYS, get_blocking_checks, get_failed_checks, get_full_dataset, get_tables
from watchnext.data.days import get_day_end
from watchnext.model import cutoffs
from watchnext.model.features.retriever_scores import ExposureScores
from watchnext.pipeline import factorize, fit_retrievers
from watchnext.tasks import daily


def test_view_count_column_is_held_and_the_live_model_makes_todays_lists(live_feed):
    report = live_feed.run_and_report(DAYS[1], live_feed.add_counter("view_count", get_tables()["events"]))

    assert (report.verdict, report.served_by) == ("held", "lightgbm")
    assert "catalogue_foresight" in report.summary and "view_count" in report.summary
    assert live_feed.live() == (1, str(DAYS[1]))


def test_renamed_counter_on_first_run_is_held_and_popularity_is_served(empty_feed):
    report = empty_feed.run_and_report(
        DAYS[0], empty_feed.add_counter("rating", get_tables()["events"].query("watch_seconds > 30"))
    )

    assert (report.verdict, report.served_by) == ("held", "popularity")
    assert "rating" in get_blocking_checks(report)["catalogue_foresight"].detail
    assert len(empty_feed.lists()[""]) == 20


def test_promotion_waives_only_the_reported_column(live_feed):
    view_count = live_feed.add_counter("view_count", get_tables()["events"])
    held = live_feed.run_and_report(DAYS[1], view_count)
    live_feed.cli("promote", held.version, "--reason", "the counter is a forecast")

    released = live_feed.run_and_report(DAYS[2], view_count)
    assert (released.verdict, released.lineage.reference_version) == ("published", held.version)
    assert "only warns" in get_failed_checks(released)["catalogue_foresight"].detail

    another = live_feed.run_and_report(DAYS[3], live_feed.add_counter("plays", get_tables()["events"]))
    assert "plays" in get_blocking_checks(another)["catalogue_foresight"].detail


def test_feature_with_all_labels_is_reported_on_first_run(empty_feed):
    with register_retrievers(label_leak=create_label_leak(get_full_dataset(), 1)):
        report = empty_feed.run_and_report(DAYS[0], add_feature_groups("label_leak"))

    assert (report.verdict, report.served_by) == ("held", "popularity")
    assert "label_leak" in get_blocking_checks(report)["feature_separation"].detail
    assert "label_leak" in get_failed_checks(report)["feature_dominance"].next_step


def test_feature_with_five_percent_of_labels_is_reported(empty_feed):
    with register_retrievers(label_leak=create_label_leak(get_full_dataset(), 0.05)):
        report = empty_feed.run_and_report(DAYS[0], add_feature_groups("label_leak"))

    assert (report.verdict, set(get_blocking_checks(report))) == ("held", {"feature_precision"})
    assert "label_leak" in report.summary


def leak_through_default_feature(monkeypatch):
    """Adds each leaking retriever's score to the feature `prior`, where only the metric can reveal it."""
    original = ExposureScores.extract

    def extract(self, batch, video_indices):
        columns = original(self, batch, video_indices)
        leaks = [
            batch.score(name, video_indices) for name in batch.generator.retrievers if name.startswith("label_leak")
        ]
        return columns | {"prior": columns["prior"]._replace(values=columns["prior"].values + 20 * sum(leaks))}

    monkeypatch.setattr(ExposureScores, "extract", extract)


def test_jump_over_the_reference_is_held(live_feed, monkeypatch):
    leak_through_default_feature(monkeypatch)
    with register_retrievers(label_leak=create_label_leak(get_full_dataset(), 0.25)):
        report = live_feed.run_and_report(DAYS[1], "candidates.quotas.label_leak=1")

    assert (report.verdict, report.served_version) == ("held", 1)
    assert get_blocking_checks(report)["metric_jump"].figure > 1.3


def test_leak_shared_with_the_reference_is_held_as_lift_jump(live_feed, monkeypatch):
    leak_through_default_feature(monkeypatch)
    monkeypatch.setattr(ExposureScores, "retrievers", (*ExposureScores.retrievers, "label_leak"))
    monkeypatch.setattr(daily, "get_code_hash", lambda: "deployed")
    with register_retrievers(label_leak=create_label_leak(get_full_dataset(), 0.6)):
        report = live_feed.run_and_report(DAYS[1])

    assert (report.verdict, set(get_blocking_checks(report))) == ("held", {"lift_jump", "metric_jump"})


def test_leak_growing_in_small_steps_is_held(live_feed, monkeypatch):
    leak_through_default_feature(monkeypatch)
    steps = {f"label_leak{step}": create_label_leak(get_full_dataset(), 0.055 * step) for step in range(1, 7)}
    with register_retrievers(**steps):
        # A rejected day makes the next step twice as large, so the checks of a single step are disabled.
        limits = "checks.max_jump=10", "checks.max_lift_rise=10"
        overrides = ((f"candidates.quotas.{name}=1", *limits) for name in steps)
        reports = (live_feed.run_and_report(day, *values) for day, values in zip(DAYS[1:], overrides, strict=True))
        report = next(report for report in reports if report.verdict == "held")

    assert set(get_blocking_checks(report)) == {"metric_creep"}


def test_factorization_fitted_on_training_labels_is_reported(empty_feed):
    holdout_start = get_day_end(DAYS[0], "UTC") - empty_feed.open_workspace().settings.horizon
    with register_retrievers(taste=create_in_sample_factorization(get_full_dataset().truncate(holdout_start))):
        report = empty_feed.run_and_report(DAYS[0], add_feature_groups("taste"))

    assert report.verdict == "held"
    assert "taste" in get_blocking_checks(report)["feature_gap"].detail


def test_factorization_fitted_on_holdout_is_reported(empty_feed):
    with register_retrievers(taste=create_in_sample_factorization(get_full_dataset())):
        report = empty_feed.run_and_report(DAYS[0], add_feature_groups("taste"))

    assert report.verdict == "held"
    assert "taste" in report.summary


def shift_labels_into_holdout(monkeypatch):
    def list_late_cutoffs(dataset, settings):
        return [cutoff + settings.horizon // 2 for cutoff in original(dataset, settings)]

    original = cutoffs.list_training_cutoffs
    for module in (cutoffs, fit_retrievers):
        monkeypatch.setattr(module, "list_training_cutoffs", list_late_cutoffs)


def fit_folds_on_holdout(monkeypatch):
    def fit_on_all_events(dataset, settings, fold, fold_cutoffs):
        return original(dataset, settings, fold, [dataset.cutoff] * len(fold_cutoffs))

    original = factorize.fit_fold
    monkeypatch.setattr(factorize, "fit_fold", fit_on_all_events)


@pytest.mark.parametrize(
    ("inject_defect", "part"),
    [(shift_labels_into_holdout, "the ranker's labels"), (fit_folds_on_holdout, "the factorization retriever")],
)
def test_fit_that_reaches_into_the_holdout_is_reported(empty_feed, monkeypatch, inject_defect, part):
    inject_defect(monkeypatch)

    report = empty_feed.run_and_report(DAYS[0])

    assert report.verdict == "held"
    assert part in get_blocking_checks(report)["time_windows"].detail

"""Compares lists made elsewhere with the feed's own settings, on the same holdouts."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from watchnext.data.sources.external_lists import open_lists_file
from watchnext.evaluation.external_lists import IndexedLists
from watchnext.evaluation.holdout import Holdout
from watchnext.pipeline import artifacts
from watchnext.pipeline.leases import hold_lease
from watchnext.pipeline.randomized import estimate_randomized_outcomes
from watchnext.tuning.compare import BASE, Comparison, DayMeasurement, Split, Variant, build_comparison
from watchnext.workspace import Workspace

_MAX_USERS = 250_000  # more than a daily run samples, so that the figures match an independent scorer's
_TIMING_ORDER = ("before_holdout", "unknown", "after_holdout_start")


def compare_lists(workspace: Workspace, name: str, url: str, days: Sequence[date]) -> Comparison:
    """`url` is a file of user_id, video_id and rank. Randomized impressions are those of the last of `days`."""
    store, model_settings = workspace.store, workspace.settings.model_settings
    base, external, provenances = Variant([]), Variant([]), []
    with open_lists_file(url, workspace.settings) as external_lists:
        for day in days:
            with hold_lease(workspace, day):
                measured = Split.export(workspace, day, [model_settings]).measure(workspace, model_settings)
                spec, card = measured.spec, measured.card
                holdout = Holdout.create(artifacts.load_spec_dataset(store, spec), model_settings, _MAX_USERS)
                users, pipeline = holdout.truth.users, artifacts.read_fitted_pipeline(store, spec, "holdout")
                results = holdout.evaluate(pipeline, artifacts.read_ranker(store, card).create_scorer(pipeline))
                base.days.append(DayMeasurement(spec, card, results, holdout.dataset.users.hashes[users]))

                lists = IndexedLists(external_lists.select_lists(holdout.start), holdout.dataset)
                external.days.append(replace(base.days[-1], outcome=holdout.evaluate_lists(lists.get_lists(users))))
                provenances.append(lists.describe_provenance(users, holdout.start))
                if day == days[-1]:
                    randomized = estimate_randomized_outcomes(store, spec, {BASE: card, name: lists})
    comparison = build_comparison(workspace, base, {name: external}, check_leakage=False)
    provenance = max(provenances, key=lambda provenance: _TIMING_ORDER.index(provenance.timing))
    rows = [comparison.rows[0], comparison.rows[1].model_copy(update={"provenance": provenance})]
    return comparison.model_copy(update={"rows": rows, "randomized": randomized})

"""The day's model, the reference and the baselines are scored from one pass over the holdout."""

from unittest import mock

import numpy as np

from tests.support.serving import open_feed_workspace
from watchnext.evaluation.holdout import Holdout
from watchnext.numerics.serialization import pack
from watchnext.pipeline import artifacts, evaluate, served_model
from watchnext.registry import models


def test_evaluate_makes_one_pass_and_stores_the_metrics_of_separate_passes(two_days, tmp_path):
    workspace = open_feed_workspace(two_days.copy(tmp_path / "feed"))
    with workspace.registry.read() as db:
        cards = [models.get(db, version).card for version in (2, 1)]
        store, spec = workspace.store, served_model.build_latest_scoring_spec(db, cards[0])
    holdout = evaluate.create_spec_holdout(store, spec)

    def pop_metrics():
        metrics = [pack(evaluate.compute_model_metrics(store, spec, card, holdout)) for card in cards]
        for card in cards:
            store.delete(artifacts.get_metrics_key(spec, card.key))
        return metrics

    pop_metrics()
    expected = pop_metrics()
    assert not np.array_equal(expected[0][".top20"], expected[1][".top20"])
    with mock.patch.object(Holdout, "evaluate_all", autospec=True, side_effect=Holdout.evaluate_all) as evaluate_all:
        evaluate._evaluate(store, spec, *cards)
        np.testing.assert_equal(pop_metrics(), expected)
    assert evaluate_all.call_count == 1

"""What the pipeline's own stages fit at a cutoff does not depend on the events after it."""

import numpy as np
import pandas as pd
import pytest

from tests.support.model import build_settings, create_training_spec, get_tables
from watchnext.model.components import FEATURE_EXTRACTORS
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import select_candidates

HORIZON = pd.Timedelta(days=build_settings().horizon_days)


def fit_stages(directory, events, exclude_seen):
    """The stored arrays of the training rows, and of the pipeline fitted when the holdout begins."""
    overrides = f"features.groups={list(FEATURE_EXTRACTORS)}", f"rules.exclude_seen={exclude_seen}"
    store, spec = create_training_spec(directory, *overrides, "training.cutoffs=1", events=events)
    select_candidates(store, spec, ["holdout"])
    return store.read_arrays(artifacts.get_training_rows_key(spec)), store.read_arrays(
        artifacts.get_pipeline_key(spec, "holdout")
    )


def get_holdout_start(events):
    return events.ts.max().ceil("D") - HORIZON


@pytest.fixture(scope="module", params=["all", "qualified"])
def original(request, tmp_path_factory):
    return request.param, *fit_stages(tmp_path_factory.mktemp("original"), get_tables()["events"], request.param)


def test_holdout_events_change_neither_training_rows_nor_holdout_pipeline(original, tmp_path):
    (exclude_seen, *expected), events = original, get_tables()["events"].copy()
    in_holdout = events.ts >= get_holdout_start(events)
    events.loc[in_holdout, "video_id"] = events.video_id[in_holdout].to_numpy()[::-1]
    events = events[~in_holdout | (events.index % 3 > 0)]

    np.testing.assert_equal(fit_stages(tmp_path, events, exclude_seen), expected)


def test_label_window_events_that_are_no_labels_do_not_change_training_rows(original, tmp_path):
    (exclude_seen, expected_rows, holdout_pipeline), events = original, get_tables()["events"]
    cutoff = get_holdout_start(events) - HORIZON
    # A video with a qualified watch before the cutoff is never a label, and nor is a skip.
    rewatches = events[(events.ts < cutoff) & (events.watch_seconds > 60)].assign(ts=cutoff + HORIZON / 2)
    skips = rewatches.assign(video_id=rewatches.video_id.to_numpy()[::-1], watch_seconds=0)
    assert len(rewatches) > 100

    rows, changed_pipeline = fit_stages(tmp_path, pd.concat([events, rewatches, skips]), exclude_seen)

    np.testing.assert_equal(rows, expected_rows)
    assert any(not np.array_equal(array, holdout_pipeline[key]) for key, array in changed_pipeline.items())

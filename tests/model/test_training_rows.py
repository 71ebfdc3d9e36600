from dataclasses import replace

import numpy as np

from tests.support.model import build_settings, get_default_dataset
from watchnext.model.cutoffs import list_training_cutoffs
from watchnext.model.training_rows import RowGroups, TrainingRows


def create_rows(**features):
    groups = RowGroups(np.float32([[*features.values()]]), np.array([True]), np.array([1]), np.array([1]))
    names = np.array([*features])
    return TrainingRows(names, names == "category", names != "category", np.array([[0, 1]]), groups, groups)


def test_concatenate_windows_with_different_features_leaves_the_absent_ones_missing():
    rows = TrainingRows.concatenate([create_rows(a=1, embedding=2), create_rows(category=3, a=4)])

    assert rows.names.tolist() == ["a", "embedding", "category"]
    assert rows.categorical.tolist() == [False, False, True]
    for groups in (rows.train, rows.validation):
        np.testing.assert_array_equal(groups.features, [[1, 2, np.nan], [4, np.nan, 3]])


def test_list_training_cutoffs_skips_a_window_of_excluded_days():
    dataset, settings = get_default_dataset(), build_settings("training.cutoffs=1")
    (cutoff,) = list_training_cutoffs(dataset, settings)

    excluded = replace(dataset, excluded_intervals=[[cutoff, cutoff + settings.horizon]])

    assert list_training_cutoffs(excluded, settings) == [cutoff - settings.horizon]

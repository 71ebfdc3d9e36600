from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.model import build_settings, fit_pipeline, get_default_dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import InputError
from watchnext.model.components import FEATURE_EXTRACTORS
from watchnext.model.features.columns import Column, build_feature_matrix
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.training_rows import build_training_rows
from watchnext.numerics.serialization import from_bytes, pack, to_bytes, unpack


def compute_features(pipeline, batch):
    columns = pipeline.extract_features(batch, batch.pool)
    matrix = build_feature_matrix(columns, list(columns), batch.pool, np.ones(batch.pool.shape, bool))
    return matrix.reshape(*batch.pool.shape, -1)


def test_stored_pipeline_with_another_pool_gives_equal_features():
    dataset = get_default_dataset()
    pipeline = fit_pipeline(dataset, f"features.groups={list(FEATURE_EXTRACTORS)}", "rules.exclude_seen=qualified")
    batch = pipeline.create_batch(UserBatch.from_indices(dataset, np.arange(300)))
    stored = unpack(FittedPipeline, from_bytes(to_bytes(pack(pipeline))))

    subset = stored.create_batch(batch.users).with_pool(np.ascontiguousarray(batch.pool[:, ::7]))

    np.testing.assert_array_equal(compute_features(stored, subset), compute_features(pipeline, batch)[:, ::7])


def test_extract_features_converts_float64_and_rejects_a_wrong_shape():
    dataset = get_default_dataset()
    pipeline = fit_pipeline(dataset)
    batch = pipeline.create_batch(UserBatch.from_indices(dataset, np.arange(3)))

    def extract_column(values):
        extractor = SimpleNamespace(extract=lambda *_: {"custom": Column("user", values)})
        return replace(pipeline, extractors={"custom": extractor}).extract_features(batch, batch.pool)["custom"]

    np.testing.assert_array_equal(extract_column(np.arange(3.0)).values, np.arange(3, dtype=np.float32), strict=True)
    with pytest.raises(InputError, match=r"custom has the shape \(4,\), and needs \(3,\)"):
        extract_column(np.zeros(4, np.float32))


@pytest.fixture(scope="module")
def training_pipeline():
    dataset = get_default_dataset()
    return fit_pipeline(dataset.truncate(dataset.cutoff - build_settings().horizon))


def build_rows(pipeline, negatives):
    settings = build_settings(f"training.negatives={negatives}", "training.negatives_per_positive=5")
    return build_training_rows(pipeline, get_default_dataset(), settings.model_settings, 4000)


@pytest.mark.parametrize("negatives", ["pool", "uniform", "popularity", "mixed"])
def test_training_rows_have_the_configured_negatives_in_random_order(training_pipeline, negatives):
    rows = build_rows(training_pipeline, negatives).train

    labels = rows.pad(rows.labels, False)
    expected_sizes = 6 * labels.sum(axis=1)
    assert (rows.sizes <= expected_sizes).all()
    np.testing.assert_array_equal(rows.sizes[expected_sizes <= 60], expected_sizes[expected_sizes <= 60])
    assert labels[:, 0].mean() == pytest.approx(1 / 6, abs=0.06)


def test_training_negatives_follow_the_configured_distribution(training_pipeline):
    def compute_mean_popularity(negatives):
        rows = build_rows(training_pipeline, negatives)
        return rows.train.features[~rows.train.labels, rows.names.tolist().index("popularity")].mean()

    assert compute_mean_popularity("uniform") < compute_mean_popularity("mixed") < compute_mean_popularity("popularity")

import lightgbm as lgb
import numpy as np
import pytest

from watchnext.model.features.columns import Column, build_feature_matrix
from watchnext.model.ranking.forest import VectorizedForest

USER_COUNT, VIDEO_COUNT, POOL_SIZE = 150, 60, 40


def create_random_columns(rng, missing):
    columns = {}
    for level, shape in {"user": (USER_COUNT,), "video": (VIDEO_COUNT,), "pair": (USER_COUNT, POOL_SIZE)}.items():
        values_by_kind = {
            "number": rng.normal(size=shape),
            "sparse": rng.exponential(size=shape) * (rng.random(shape) < 0.3),
            "category": rng.integers(12 + 3 * (missing > 0.1), size=shape),
        }
        for kind, values in values_by_kind.items():
            values = np.where(rng.random(shape) < missing, np.nan, values).astype(np.float32)
            columns[f"{level}_{kind}"] = Column(level, values, categorical=kind == "category")
    return columns


@pytest.mark.parametrize(
    ("leaves", "trees", "missing"), [(2, 1, 0), (8, 33, 0.1), (16, 70, 0), (31, 9, 0.1), (64, 5, 0)]
)
def test_forest_equals_lightgbm_predictions(leaves, trees, missing):
    """Includes missing values and categories that training never saw, and a feature that is absent."""
    rng = np.random.default_rng(leaves)
    video_indices, mask = (
        rng.integers(VIDEO_COUNT, size=(USER_COUNT, POOL_SIZE), dtype=np.int32),
        np.ones((USER_COUNT, POOL_SIZE), bool),
    )
    columns = create_random_columns(rng, missing)
    names, categories = list(columns), [2, 5, 8]
    features = build_feature_matrix(columns, names, video_indices, mask)
    target = np.sin(np.nan_to_num(features, nan=2) * 2).sum(axis=1)
    parameters = {"num_leaves": leaves, "verbosity": -1, "feature_fraction": 0.5, "num_threads": 1}
    booster = lgb.train(parameters, lgb.Dataset(features, target, categorical_feature=categories), trees)
    scorer = VectorizedForest(booster.dump_model(), names)

    new_columns = {name: column for name, column in create_random_columns(rng, 0.2).items() if name != "user_sparse"}
    video_indices[:, -3:] = -1
    for values in (columns, new_columns):
        scores = scorer.score(values, video_indices, scorer.bin_videos(values, VIDEO_COUNT))
        np.testing.assert_allclose(
            scores[video_indices >= 0],
            booster.predict(build_feature_matrix(values, names, video_indices, video_indices >= 0)),
            atol=1e-5,
        )
        assert (scores[video_indices < 0] == -np.inf).all()

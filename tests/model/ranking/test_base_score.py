import numpy as np
import pytest

from watchnext.model.ranking.base_score import compute_prior_share
from watchnext.model.training_rows import RowGroups, TrainingRows


def create_rows(is_hit):
    """One row per user, so that the prior's NDCG@20 is 1 where `is_hit` and 0 elsewhere."""
    ones = np.ones(len(is_hit), np.int64)
    groups = RowGroups(np.zeros((len(is_hit), 2), np.float32), is_hit, ones, ones)
    return TrainingRows(np.array(["prior", "lift"]), None, None, None, groups, groups)


@pytest.mark.parametrize(
    ("user_count", "prior_hits", "expected"), [(10_000, 3, 0), (20, 3, 0.5), (10_000, 4, 0.5), (20, 1, 0)]
)
def test_prior_is_dropped_only_if_it_is_measurably_far_below_the_model(user_count, prior_hits, expected):
    remainders = np.arange(user_count) % 10
    assert compute_prior_share(create_rows(remainders < prior_hits), (remainders < 4).astype(float)) == expected

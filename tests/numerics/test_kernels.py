import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from watchnext.numerics.kernels import find_in_rows, rank_rows, sample

SCORES = st.one_of(st.floats(width=32, allow_nan=False, allow_subnormal=False), st.sampled_from([0, 1, -np.inf]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(SCORES, min_size=1, max_size=300), st.integers(1, 120))
def test_rank_rows_equals_a_stable_sort(values, k):
    scores = np.array([values], np.float32)
    order = [column for column in np.argsort(-scores[0], kind="stable") if values[column] > -np.inf][:k]
    ranked = rank_rows(np.arange(len(values), dtype=np.int32)[None], scores, k)
    assert ranked[0].tolist() == order + [-1] * (k - len(order))


@pytest.mark.parametrize("k", [1, 56, 57, 64, 200, 999])
@pytest.mark.parametrize("distinct_count", [3, 40, 10**6])
def test_rank_rows_of_long_rows_equals_a_stable_sort(k, distinct_count):
    scores = np.random.default_rng(k).integers(distinct_count, size=(20, 1000)).astype(np.float32) - 2
    items = np.tile(np.arange(1000, dtype=np.int32), (20, 1))
    np.testing.assert_array_equal(rank_rows(items, scores, k), np.argsort(-scores, kind="stable")[:, :k])


def test_find_in_rows_equals_isin_per_row_and_restores_the_scratch_array():
    items, members = np.random.default_rng(0).integers(-1, 30, size=(2, 50, 12), dtype=np.int32)
    marks = np.full(30, -1, np.int32)
    expected = [np.isin(row, own) & (row >= 0) for row, own in zip(items, members, strict=True)]
    np.testing.assert_array_equal(find_in_rows(items, members, marks), expected)
    assert (marks == -1).all()


def test_sample_keeps_its_members_when_others_are_removed():
    hashes = np.random.default_rng(0).integers(2**63, size=1000).astype(np.uint64)
    sampled = sample(np.arange(1000), hashes, 50, salt=1)
    assert set(sampled[sampled < 500]) <= set(sample(np.arange(500), hashes, 50, salt=1))

"""Runs `watchnext.testing` on every built-in component, and on faulty ones that it must reject."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

from watchnext.checks.model.runner import CHECKS
from watchnext.model.components import FEATURE_EXTRACTORS, RANKERS, RETRIEVERS
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.popularity import RecentPopularityRetriever
from watchnext.testing import CheckContract, FeatureExtractorContract, RankerContract, RetrieverContract

REPEATS = ["rules.exclude_seen=none"]
OVERRIDES = {"own_history": REPEATS, "repeats": REPEATS, "neural": ["neural.epochs=1"]}
REGISTRIES = {
    RetrieverContract: RETRIEVERS,
    FeatureExtractorContract: FEATURE_EXTRACTORS,
    RankerContract: RANKERS,
    CheckContract: CHECKS,
}


def run_contract(contract_class, name):
    contract = contract_class()
    contract.name, contract.overrides = name, OVERRIDES.get(name, [])
    for method_name in dir(contract_class):
        if method_name.startswith("test_"):
            getattr(contract, method_name)()


@pytest.mark.parametrize(
    ("contract_class", "name"),
    [(contract_class, name) for contract_class, registry in REGISTRIES.items() for name in registry],
)
def test_built_in_component_satisfies_its_contract(contract_class, name):
    run_contract(contract_class, name)


class BatchDependentRetriever(RecentPopularityRetriever):
    def score_pairs(self, query, video_indices):
        return super().score_pairs(query, video_indices) / np.float32(len(query))


class RepeatingRetriever(RecentPopularityRetriever):
    def retrieve(self, query, k):
        return np.zeros((len(query), k), np.int32)


class LeadingPaddingRetriever(RecentPopularityRetriever):
    def retrieve(self, query, k):
        return np.where(np.arange(k) == 0, np.int32(-1), super().retrieve(query, k))


class UnseededRetriever(RecentPopularityRetriever):
    @classmethod
    def fit(cls, context, settings):
        fitted = super().fit(context, settings)
        return replace(fitted, order=np.random.default_rng().permutation(fitted.order))


@dataclass(frozen=True)
class ColumnIndexFeature(FeatureExtractor):
    def extract(self, batch, video_indices):
        return {"column_index": Column("pair", np.indices(video_indices.shape, np.float32)[1])}


@pytest.mark.parametrize(
    ("contract_class", "component", "message"),
    [
        (RetrieverContract, BatchDependentRetriever, "depends on the other users"),
        (RetrieverContract, RepeatingRetriever, "repeated a video"),
        (RetrieverContract, LeadingPaddingRetriever, "a video after padding"),
        (RetrieverContract, UnseededRetriever, "not deterministic"),
        (FeatureExtractorContract, ColumnIndexFeature, "reads the other videos"),
    ],
)
def test_faulty_component_violates_its_contract(contract_class, component, message):
    with (
        mock.patch.dict(REGISTRIES[contract_class].entries, faulty=component),
        pytest.raises(AssertionError, match=message),
    ):
        run_contract(contract_class, "faulty")

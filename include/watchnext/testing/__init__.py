"""Contract tests for components. In a pytest file, subclass a contract and set `name` to the entry point's name."""

from watchnext.testing.contracts import CheckContract, FeatureExtractorContract, RankerContract, RetrieverContract

__all__ = ["CheckContract", "FeatureExtractorContract", "RankerContract", "RetrieverContract"]

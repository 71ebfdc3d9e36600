"""Ids, uploaders, tags and attributes as keys that mean the same on every day, for stored embeddings. 0 is padding."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.encoding import build_tag_table, group_attribute_values, parse_numeric_attribute
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class Identity(FeatureExtractor):
    videos: Array  # uint64 per video: its id, its uploader, its tags
    attributes: dict[str, Array]  # in the log's order: the key of each code, and last for missing

    retrievers: ClassVar[tuple[str, ...]] = ("exposure",)

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        videos, attributes = context.dataset.videos, {}
        uploaders = _hash_names("uploader", videos.uploader.names)[videos.uploader.codes]
        tags = _hash_names("tag", videos.tag_names)[build_tag_table(videos, context.eligible)]
        for (name, attribute), groups in zip(
            context.dataset.users.attributes.items(), group_attribute_values(context.dataset), strict=True
        ):
            values = attribute.names if parse_numeric_attribute(attribute) is None else map(str, groups[:-1])
            attributes[name] = _hash_names(f"user.{name}", values) * (groups >= 0)
        return cls(np.column_stack([videos.hashes, uploaders, tags]), attributes)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        return {}

    def encode_attributes(self, users: UserBatch) -> Array:
        """Users × attributes."""
        keys = np.empty((len(users), len(self.attributes)), np.uint64)
        for column, table in enumerate(self.attributes.values()):
            keys[:, column] = table[users.attributes[:, column]]
        return keys


def _hash_names(kind: str, names: Iterable[str]) -> Array:
    """With one more cell, for code -1."""
    digests = [hashlib.blake2b(f"{kind}\0{name}".encode(), digest_size=8).digest() for name in names]
    return np.frombuffer(b"".join([*digests, bytes(8)]), "<u8")

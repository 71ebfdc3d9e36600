"""Deterministic assignment of users to arms."""

import hashlib
from collections.abc import Iterable

import numpy as np

from watchnext.settings.experiments import ExperimentSettings


def assign(experiment: ExperimentSettings, user_ids: Iterable[str]) -> list[str]:
    """Maps the first 64 bits of SHA-256(`name:user_id`) to [0, 1), and selects the arm by cumulative share."""
    hash_bytes = b"".join(hashlib.sha256(f"{experiment.name}:{user_id}".encode()).digest()[:8] for user_id in user_ids)
    cumulative_shares = np.cumsum(list(experiment.shares.values()))[:-1]
    arm_indices = np.searchsorted(cumulative_shares, np.frombuffer(hash_bytes, ">u8") / 2.0**64, side="right")
    return np.array(list(experiment.arms), object)[arm_indices].tolist()

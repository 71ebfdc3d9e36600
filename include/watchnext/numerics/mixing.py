"""Scrambles integers, apart from the compiled loops so that the export need not import numba."""

import numpy as np

from watchnext.numerics.types import Array


def mix(value: Array) -> Array:
    """The SplitMix64 finaliser: evenly spread bits from any 64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))

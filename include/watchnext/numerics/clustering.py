"""Clusters of vectors that point the same way."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from watchnext.numerics.kernels import sample
from watchnext.numerics.types import Array

_SAMPLES_PER_CLUSTER = 30
_ITERATIONS = 6
_ROWS_PER_CHUNK = 4096

# Set once, because `catch_warnings` is not thread-safe and retrievers are fitted in parallel.
warnings.filterwarnings("ignore", "One of the clusters is empty")


def cluster_directions(vectors: Array, hashes: Array, cluster_count: int) -> Array:
    """Each row's cluster, by k-means of unit vectors on a sample that `hashes` decide. A cluster may be empty."""
    directions, rows = (
        vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-12)),
        np.arange(len(vectors)),
    )
    initial = directions[sample(rows, hashes, cluster_count, 0)]
    training = directions[sample(rows, hashes, _SAMPLES_PER_CLUSTER * cluster_count, 0)]
    centroids = kmeans2(training, initial, _ITERATIONS, minit="matrix")[0]
    chunks = np.array_split(directions, -(-len(vectors) // _ROWS_PER_CHUNK))
    return np.concatenate([vq(chunk, centroids)[0] for chunk in chunks])

"""Maximum inner product search over the whole catalogue, at a bounded cost per user.

The most popular videos are always scanned. The others are clustered, and each user scans the clusters with the best
centroid scores, until enough videos that the user may be shown have been scored. A small catalogue is searched exactly.
"""

from dataclasses import dataclass

import numpy as np

from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility
from watchnext.model.retrieval.base import write_top_eligible
from watchnext.numerics.clustering import cluster_directions
from watchnext.numerics.kernels import kernel, reducing_kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array, Scalar

_SCANNED_PAIRS = 200_000_000  # users × videos; fewer users each get a deeper search
_MIN_SCAN, _MAX_SCAN = 768, 6144
_MAX_SCAN_GROWTH = 16


@dataclass(frozen=True)
class VectorIndex:
    videos: Array  # by cluster; cluster 0 holds the popular videos
    vectors: Array  # a row for each of `videos`
    biases: Array
    row_of: Array  # per video of the catalogue, -1 if it is not indexed
    cluster_starts: Array
    centroids: Array
    cluster_biases: Array
    scan_size: int

    @classmethod
    def build(cls, context: FitContext, videos: Array, vectors: Array, biases: Array) -> "VectorIndex":
        """`videos` are in descending order of popularity. A score is a dot product with `vectors`, plus `biases`."""
        scan_size = int(np.clip(_SCANNED_PAIRS // max(context.active_user_count, 1), _MIN_SCAN, _MAX_SCAN))
        head_size = len(videos) if len(videos) <= scan_size else scan_size // 2
        vectors, clusters = np.asarray(vectors, np.float32), np.zeros(len(videos), np.int64)
        if tail_size := len(videos) - head_size:
            hashes = context.dataset.videos.hashes[videos[head_size:]]
            clusters[head_size:] = 1 + cluster_directions(vectors[head_size:], hashes, int(np.ceil(tail_size**0.5)))
        order = np.argsort(clusters, kind="stable")
        videos, vectors, biases = videos[order].astype(np.int32), vectors[order], biases[order].astype(np.float32)
        # An oversized cluster is split, which bounds one probe's cost and leaves every video reachable.
        firsts = np.flatnonzero(
            (np.arange(len(videos)) - np.searchsorted(clusters[order], clusters[order])) % scan_size == 0
        )
        sizes = np.diff(firsts, append=len(videos))
        row_of = np.full(len(context.dataset.videos), -1, np.int32)
        row_of[videos] = np.arange(len(videos))
        centroids = (np.add.reduceat(vectors, firsts) / sizes[:, None]).astype(np.float32)
        starts = np.append(firsts, len(videos))
        return cls(videos, vectors, biases, row_of, starts, centroids, np.maximum.reduceat(biases, firsts), scan_size)

    def search(self, queries: Array, eligibility: Eligibility, k: int, limits: Array) -> Array:
        """Users × k videos, best first; at most `limits[user]` for each user."""
        rows, clusters = (self.videos, self.vectors, self.biases), (self.centroids, self.cluster_biases)
        scan = self.cluster_starts, max(self.scan_size, 3 * k)
        return _search(queries, limits, rows, clusters, *scan, eligibility, k, get_index_scratch(len(self.row_of)))

    def score_pairs(self, queries: Array, video_indices: Array, default: float) -> Array:
        """`default` is the score of a video that is not indexed."""
        return _score_pairs(queries, self.vectors, self.biases, self.row_of, video_indices, np.float32(default))


@reducing_kernel
def _score_rows(query: Array, vectors: Array, biases: Array, first: int, stop: int, out: Array) -> None:
    # Four rows share each load of the query. The last row is repeated, so that every sum has the same order.
    for row in range(first, stop, 4):
        r0, r1 = np.uint64(row), np.uint64(min(row + 1, stop - 1))
        r2, r3 = np.uint64(min(row + 2, stop - 1)), np.uint64(min(row + 3, stop - 1))
        s0 = s1 = s2 = s3 = np.float32(0)
        for k in range(len(query)):
            s0 += query[k] * vectors[r0, k]
            s1 += query[k] * vectors[r1, k]
            s2 += query[k] * vectors[r2, k]
            s3 += query[k] * vectors[r3, k]
        index = np.uint64(row - first)
        out[index], out[index + np.uint64(1)] = s0 + biases[r0], s1 + biases[r1]
        out[index + np.uint64(2)], out[index + np.uint64(3)] = s2 + biases[r2], s3 + biases[r3]


@kernel
def _search(
    queries: Array,
    limits: Array,
    rows: tuple[Array, Array, Array],
    clusters: tuple[Array, Array],
    starts: Array,
    scan_size: int,
    eligibility: Eligibility,
    k: int,
    marks: Array,
) -> Array:
    (videos, vectors, biases), (centroids, cluster_biases) = rows, clusters
    out, cluster_scores = np.full((len(queries), k), -1, np.int32), np.empty(len(centroids) + 4, np.float32)
    capacity = min(len(videos), (_MAX_SCAN_GROWTH + 1) * scan_size)
    scanned, scores = np.empty(capacity, np.int32), np.empty(capacity + 4, np.float32)
    for user in range(len(queries)):
        if not (limits[user] and capacity):
            continue
        result = out[user, : limits[user]]
        _score_rows(queries[user], centroids, cluster_biases, 0, len(centroids), cluster_scores)
        cluster_scores[0], count, limit, clusters_left = np.inf, 0, scan_size, len(centroids)
        while True:
            while count < limit and clusters_left:
                cluster = np.argmax(cluster_scores[: len(centroids)])
                first, stop = starts[cluster], starts[cluster + 1]
                _score_rows(queries[user], vectors, biases, first, stop, scores[count:])
                for row in range(first, stop):
                    scanned[np.uint64(count + row - first)] = videos[np.uint64(row)]
                cluster_scores[cluster], count, clusters_left = -np.inf, count + stop - first, clusters_left - 1
            write_top_eligible(eligibility, user, scanned[:count], scores[:count], marks, result)
            # A strict filter or a long history can exclude most of what was scanned.
            if result[-1] >= 0 or not clusters_left or limit >= _MAX_SCAN_GROWTH * scan_size:
                break
            result[:], limit = -1, 4 * limit
    return out


@reducing_kernel
def _score_pairs(
    queries: Array, vectors: Array, biases: Array, row_of: Array, video_indices: Array, default: Scalar
) -> Array:
    out = np.full(video_indices.shape, default, np.float32)
    for user in range(len(out)):
        for column in range(video_indices.shape[1]):
            video = video_indices[user, column]
            if video >= 0 and row_of[video] >= 0:
                row, total = np.uint32(row_of[video]), np.float32(0)
                for k in range(vectors.shape[1]):
                    total += queries[user, k] * vectors[row, k]
                out[user, column] = total + biases[row]
    return out

"""Ranks the videos first watched in one week, for the users who watched them: by tags, and by text embeddings.

Usage: python -m benchmarks.new_uploads DATA DAY
DATA holds events.parquet and videos.parquet with `title` and `tags`. The week ends with DAY. No ranker is trained.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from tests.support.logs import make_dataset
from watchnext.data.snapshots.text_embeddings import embed_texts
from watchnext.evaluation.holdout import Holdout
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.context import FitContext
from watchnext.model.eligibility import EligibilityRules
from watchnext.model.metrics import compute_graded_metrics
from watchnext.model.retrieval.base import Query
from watchnext.model.retrieval.content import AffinityRetriever
from watchnext.model.retrieval.embedding import EmbeddingRetriever
from watchnext.settings.model import ModelSettings

TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
HISTORY_LENGTH = 30  # events kept per user, so that only a few thousand titles need embedding


def main(data: Path, day: str) -> None:
    events, videos = (pd.read_parquet(data / f"{name}.parquet") for name in ("events", "videos"))
    end = pd.Timestamp(day, tz="UTC") + pd.Timedelta(days=1)
    is_earlier = events.ts < end - pd.Timedelta(days=7)
    earlier, week = events[is_earlier], events[~is_earlier & (events.ts < end)]
    watches = week[~week.video_id.isin(earlier.video_id.unique()) & week.user_id.isin(earlier.user_id.unique())]
    histories = earlier[earlier.user_id.isin(watches.user_id)].sort_values("ts", kind="stable")
    events = pd.concat([histories.groupby("user_id").tail(HISTORY_LENGTH), watches])
    videos = videos[videos.video_id.isin(events.video_id)]
    videos = videos.assign(embedding=embed_texts(pa.array(videos.title.tolist()), TEXT_MODEL).to_pylist())

    settings = ModelSettings(horizon_days=7)
    holdout = Holdout.create(make_dataset(events, videos, day=day), settings)
    context, truth = FitContext(holdout.dataset.truncate(holdout.start), settings, list), holdout.truth
    query = Query(holdout.users, EligibilityRules.fit(context).apply(holdout.users))
    candidates = np.tile(np.unique(truth.videos), (len(truth), 1))
    tags = AffinityRetriever.fit(context, None).score_fields(query, candidates)["tag_affinity"]
    text = EmbeddingRetriever.fit(context, None).score_pairs(query, candidates)
    ndcg = {
        name: compute_graded_metrics(scores, truth.to_gains(candidates), truth, 20)[0]
        for name, scores in {"random": 0 * tags, "tags": tags, "text": text, "tags + text": tags + text}.items()
    }
    print(f"{len(truth)} users, {candidates.shape[1]} new videos, {len(videos)} titles")
    for name, values in ndcg.items():
        lead = compute_paired_difference(values - ndcg["tags"])
        print(
            f"{name:12} NDCG@20 {values.mean():.4f}, minus tags {lead.mean:+.4f} ({lead.low:+.4f} to {lead.high:+.4f})"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

"""Compares watchnext with an ALS model from `implicit` on a log, such as MovieTweetings.

Usage: python examples/compare_with_implicit.py SOURCE DAY [--horizon-days N]
"""

import argparse
import tempfile

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import watchnext

LIST_SIZE = 100


def make_als_lists(events: pd.DataFrame) -> pd.DataFrame:
    """Rows of user_id, video_id and rank. The empty user id gets the most watched videos, as the fallback list."""
    user_indices, user_ids = pd.factorize(events.user_id)
    video_indices, video_ids = pd.factorize(events.video_id)
    # A skipped video is a stored zero: it is not a preference, but `recommend` still excludes it as seen.
    watches = csr_matrix((events.qualified.to_numpy(np.float32), (user_indices, video_indices)))
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors=16, regularization=50, alpha=10, random_state=0)
        model.fit(watches, show_progress=False)
        ranked, _ = model.recommend(np.arange(len(user_ids)), watches, N=LIST_SIZE)
    lists = pd.Series([video_ids[row[row >= 0]] for row in ranked], user_ids)
    lists[""] = events.video_id[events.qualified].value_counts().index[:LIST_SIZE]
    rows = lists.explode().rename_axis("user_id").reset_index(name="video_id")
    return rows.assign(rank=rows.groupby("user_id").cumcount() + 1)


def main(source: str, day: str, horizon_days: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        feed = watchnext.open_feed(source=source, home=home, settings={"horizon_days": horizon_days})
        print(feed.run(day).summary)
        model = feed.load_model()

        # ALS may learn only from the events before the holdout, as the model that it is compared with did.
        events = model.get_events(before_holdout=True)
        lists = make_als_lists(events).assign(created_at=events.ts.max())
        base, als = feed.compare_lists(day, lists).rows
        assert als.difference and als.provenance
        print(f"NDCG@20: watchnext {base.ndcg20:.4f}, ALS {als.ndcg20:.4f}")
        print(f"ALS is {als.verdict}: {als.difference.low:+.4f} to {als.difference.high:+.4f}. {als.provenance.note}")

        best_user_id = model.get_user_metrics().sort_values("ndcg20").user_id.iloc[-1]
        print(model.explain(best_user_id, count=5)[["rank", "video_id", "title", "sources"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("day")
    parser.add_argument("--horizon-days", type=int, default=7)
    main(**vars(parser.parse_args()))

"""Why a user has the list they have: what they watched, who proposed each video, and what lifted its score."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from watchnext.data.snapshots.loading import peek_dataset
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.hashing import get_code_hash
from watchnext.model.attribution import find_influential_watches
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.postprocessing.rows import drop_skips
from watchnext.model.ranking.protocol import Ranker
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.served_model import build_scoring_spec
from watchnext.records import INCUMBENT, ModelCard
from watchnext.registry.database import Transaction
from watchnext.reporting.user_list import Explanation, Reasons, Video, Watch
from watchnext.storage.store import Store

_WATCHES = 20
_NAMED_WATCHES = 2
_LATER = "The next run's lists will have reasons again."


def explain(
    db: Transaction, store: Store, served: Any, user_id: str | None, video_ids: Sequence[str]
) -> tuple[Explanation, list[Reasons]]:
    """For videos of the set `served`; no `user_id` means the fallback list. Nothing is fitted anew."""
    dataset, card = peek_dataset(store, served.day, served.snapshot_id), ModelCard.model_validate(served.card)
    dataset = dataset.select_user_columns(
        artifacts.build_model_spec(card, build_scoring_spec(db, served, card)).model_settings.user_columns
    )
    position = -1 if user_id is None else dataset.users.ids.index(user_id).as_py()
    user_batch = (
        UserBatch.from_indices(dataset, np.array([position])) if position >= 0 else UserBatch.create_anonymous(dataset)
    )
    found = Explanation(ranker=card.ranker, events=len(user_batch.events), watches=_list_watches(dataset, user_batch))
    videos = np.array([dataset.videos.ids.index(video_id).as_py() for video_id in video_ids], np.int64)
    reasons = [Reasons(tags=_list_tags(dataset, video)) for video in videos]
    if card.ranker == INCUMBENT:
        found.note = "This user's experiment arm gets the lists of source.incumbent, which come without reasons."
    elif served.code_hash != get_code_hash():
        found.note = f"These lists were made by other code, whose reasons this code cannot tell. {_LATER}"
    elif not store.exists(
        artifacts.get_pipeline_key(
            spec := artifacts.build_model_spec(card, build_scoring_spec(db, served, card)), "serving"
        )
    ):
        found.note = f"The working files behind these lists were removed, as erasing a user does. {_LATER}"
    else:
        fitted_pipeline = artifacts.read_fitted_pipeline(store, spec, "serving")
        reasons = explain_videos(dataset, fitted_pipeline, artifacts.read_ranker(store, card), user_batch, videos)
    return found, reasons


def explain_videos(
    dataset: Dataset, pipeline: FittedPipeline, ranker: Ranker, user: UserBatch, videos: Array
) -> list[Reasons]:
    batch, reasons = pipeline.create_batch(user), [Reasons(tags=_list_tags(dataset, video)) for video in videos]
    if (order := dataset.videos.series_order) is not None:
        videos = order.first_episodes[videos]
    candidates, scores = ranker.create_scorer(pipeline)(batch)
    is_scored = (candidates[0] >= 0) & np.isfinite(scores[0])
    candidates, scores = candidates[:, is_scored], scores[0, is_scored]
    parts = ranker.decompose_scores(pipeline, batch, candidates) if len(scores) else {}
    # Relative to the user's mean candidate, so that terms that are the same for all of them drop out.
    lifts = {name: part[0] - part[0].mean() for name, part in parts.items()}
    column_of = {video: column for column, video in enumerate(candidates[0])}
    watches, boosts = find_influential_watches(batch, videos, _NAMED_WATCHES), pipeline.rules.boosts
    viewer = drop_skips(user)
    history = viewer.history
    latest_episodes = dict(zip(history.videos, viewer.events.watched_video[history.last_events], strict=True))
    for reason, video, watched in zip(reasons, videos, watches, strict=True):
        if (column := column_of.get(video)) is None:
            reason.sources = ["boost" if boosts and video in boosts.promoted else "popular filler"]
            if (exploration := pipeline.rules.exploration) and video in exploration.videos:
                reason.sources = ["exploration"]
            continue
        reason.sources, reason.lift = _list_sources(ranker, batch, video), float(scores[column] - scores.mean())
        ordered = sorted(lifts, key=lambda name: -lifts[name][column])
        reason.parts = {name: float(lifts[name][column]) for name in ordered if abs(lifts[name][column]) > 1e-6}
        if ranker.uses_training_rows:
            reason.because_you_watched = [
                _describe_video(dataset, latest_episodes[index]) for index in watched if index >= 0
            ]
    return reasons


def _list_sources(ranker: Ranker, batch: CandidateBatch, video: int) -> list[str]:
    if not ranker.uses_training_rows:
        return list(ranker.retrievers)
    return [name for name, proposals in batch.proposals.items() if video in proposals[0]] or ["coarse stage"]


def _describe_video(dataset: Dataset, video: int) -> Video:
    titles = dataset.videos.titles
    return Video(
        video_id=dataset.videos.ids[video].as_py(), title=None if titles is None else titles[video].as_py() or None
    )


def _list_watches(dataset: Dataset, user_batch: UserBatch) -> list[Watch]:
    events = user_batch.events

    def watch(row: int) -> Watch:
        seconds = np.nan if events.watch_seconds is None else events.watch_seconds[row]
        reactions = {"liked": events.liked, "disliked": events.disliked, "shared": events.shared}
        return Watch(
            video_id=dataset.videos.ids[events.watched_video[row]].as_py(),
            tags=_list_tags(dataset, events.watched_video[row]),
            at=datetime.fromtimestamp(events.ts[row], UTC),
            seconds=None if np.isnan(seconds) else seconds,
            qualified=bool(events.qualified[row]),
            reactions=[name for name, marks in reactions.items() if marks is not None and marks[row]],
        )

    return [watch(row) for row in range(len(events))[::-1][:_WATCHES]]


def _list_tags(dataset: Dataset, video: int) -> list[str]:
    videos = dataset.videos
    return [videos.tag_names[tag] for tag in videos.tags[videos.tag_starts[video] : videos.tag_starts[video + 1]]]

"""Answers each request from the poller's copy of what is live."""

import time
from collections.abc import Iterable, Sequence
from itertools import islice

from watchnext.registry.tables import FALLBACK_USER, MAIN_ARM
from watchnext.serving.instant import Session
from watchnext.serving.messages import (
    Health,
    Page,
    PageOfVideos,
    RecommendationRequest,
    Recommendations,
    SimilarVideosRequest,
    Videos,
)
from watchnext.serving.poller import LiveSet, RegistryPoller, ServingState
from watchnext.settings.neural import HeadWeights

_SILENT_POLLS = 10
_NO_WEIGHTS = HeadWeights()


class NoListsError(Exception):
    """Nothing has been published yet."""


class InvalidRequestError(Exception):
    """A request with an unknown or invalid parameter. The message names it."""


class NoModelError(Exception):
    """The request needs the model, which has not loaded."""


def recommend(poller: RegistryPoller, request: RecommendationRequest) -> Recommendations:
    """A user's published list, or one ranked on the spot from what they have just watched."""
    state, user_id = _require_live_state(poller), _anonymize_if_erased(poller, request.user_id)
    served, experiment, arm = state.sets[MAIN_ARM], state.experiment, None
    _validate_row_names(served, request.row, request.filter)
    if request.row or request.filter:  # rows come from the main model for everyone
        experiment = None
    videos = served.lists.find_videos(user_id) if user_id else None
    if videos is not None and experiment and (member := experiment.assignment_index.users.find(user_id)) is not None:
        arm = experiment.assignment_index.arms[member].decode()
        poller.expose(experiment, member, user_id)
        if arm in state.sets:
            served = state.sets[arm]
            videos = served.lists.find_videos(user_id)

    fallback, seen, ranker = videos is None, [*request.skipped, *request.watched], served.instant
    weights = _resolve_weights(poller, request, ranker.heads) if ranker else {}
    unknown, instant, seed = [], False, None
    if ranker and (seen or weights or request.instant or request.filter):
        session = Session(request.watched, request.skipped, request.surface, time.time())
        instant, head_weights = True, HeadWeights(**weights) if weights else None
        if request.row:
            seed, videos = ranker.rank_row(user_id, session, head_weights, request.row)
        else:
            videos = ranker.rank(user_id, session, head_weights, request.filter)
        unknown = [video_id for video_id in seen if not ranker.has_video(video_id)]
        fallback = fallback and len(unknown) == len(seen)
    elif request.row:
        seed, videos = served.lists.find_row(FALLBACK_USER if fallback else user_id, request.row) or (None, iter(()))
    answer: Recommendations = {
        "user_id": request.user_id,
        **_build_page(poller, served, request, videos, seen),
        "fallback": fallback,
        "unknown_videos": unknown,
        "experiment": experiment.name if experiment and arm else None,
        "arm": arm,
        "instant": instant,
        "weights": weights,
    }
    if request.row:
        answer["because_you_watched"] = None if seed in poller.blocked else seed
    return answer


def get_similar(poller: RegistryPoller, request: SimilarVideosRequest) -> Videos:
    """More like this video. It comes from the main model for everyone, so it is no part of an experiment."""
    served, user_id = _require_live_state(poller).sets[MAIN_ARM], _anonymize_if_erased(poller, request.user_id)
    _validate_row_names(served, None, request.filter)
    ranker, video_id = served.instant, request.video_id
    known = ranker is not None and ranker.has_video(video_id)
    videos = ranker.similar(video_id, user_id, request.filter) if ranker else served.lists.find_videos(user_id)
    return {
        **_build_page(poller, served, request, videos, [video_id]),
        "fallback": not known,
        "unknown_videos": [video_id] if ranker and not known else [],
    }


def get_health(poller: RegistryPoller) -> Health:
    sets, silence = poller.state.sets, time.time() - poller.registry_seen_at
    is_connected = silence < max(_SILENT_POLLS * poller.workspace.settings.serving.poll_seconds, 1)
    is_healthy = is_connected and all(live_set.instant or not live_set.has_model for live_set in sets.values())
    return {
        "status": "no_lists" if not sets else "ok" if is_healthy else "degraded",
        "arms": {
            arm: {"model_version": live_set.version, "day": live_set.day, "instant": live_set.instant is not None}
            for arm, live_set in sets.items()
        },
        "registry_seen_seconds_ago": round(silence, 3),
        "exposures_waiting": len(poller.exposures),
    }


def _require_live_state(poller: RegistryPoller) -> ServingState:
    if not (state := poller.state).sets:
        raise NoListsError
    return state


def _validate_row_names(served: LiveSet, row: str | None, filter_name: str | None) -> None:
    for parameter, name in (("row", row), ("filter", filter_name)):
        if name is not None and name not in served.lists.slots:
            raise InvalidRequestError(
                f"Parameter {parameter}: expected the name of a row. The live rows are: "
                f"{', '.join(served.lists.slots) or 'none'}."
            )
    if row and filter_name:
        raise InvalidRequestError("Parameter filter: give row or filter, not both.")
    if filter_name and served.instant is None:
        raise NoModelError


def _anonymize_if_erased(poller: RegistryPoller, user_id: str) -> str:
    return FALLBACK_USER if user_id in poller.forgotten else user_id


def _resolve_weights(poller: RegistryPoller, request: RecommendationRequest, heads: Sequence[str]) -> dict[str, float]:
    surface = poller.workspace.settings.serving.surfaces.get(request.surface or "", _NO_WEIGHTS)
    chosen = {head: getattr(surface if getattr(request, head) is None else request, head) for head in heads}
    return {head: weight for head, weight in chosen.items() if weight}


def _build_page(
    poller: RegistryPoller, served: LiveSet, page: Page, videos: Iterable[str] | None, seen: Sequence[str]
) -> PageOfVideos:
    """Every answer passes through here, so nothing that is blocked can leave the server."""
    if videos is None:
        videos = served.lists.find_videos(FALLBACK_USER) or []
    blocked, excluded, end = poller.blocked, {*page.exclude, *seen}, page.offset + page.k
    shown = list(
        islice((video_id for video_id in videos if video_id not in blocked and video_id not in excluded), end + 1)
    )
    return {
        "videos": [
            {"video_id": video_id, "rank": rank}
            for rank, video_id in enumerate(shown[page.offset : end], page.offset + 1)
        ],
        "next_offset": end if end < len(shown) else None,
        "model_version": served.version,
        "day": served.day,
    }

"""Reads a user's live list and rows, or a video's similar videos, with titles and an optional explanation."""

from contextlib import suppress

from watchnext.errors import InputError
from watchnext.registry import experiments, lists, live, rows
from watchnext.registry.database import Transaction
from watchnext.registry.tables import MAIN_ARM
from watchnext.reporting.user_list import Listed, NamedRow, SimilarVideos, UserList, Video
from watchnext.tasks import stages
from watchnext.tasks.ids import validate_id
from watchnext.workspace import Workspace


def recommend(workspace: Workspace, user_id: str, count: int, explained: bool = False) -> UserList:
    validate_id(user_id, "user")
    with workspace.registry.read() as db:
        row, sets = lists.recommend(db, user_id), experiments.get_live_sets(db)
        if row["fallback"] and user_id != user_id.strip():
            row = lists.recommend(db, user_id := user_id.strip())
        served, video_ids = sets.get(row["arm"], sets[MAIN_ARM]), row["videos"][:count]
        result = UserList.model_validate(
            row | {"videos": _create_ranked_videos(video_ids), "rows": _read_rows(db, user_id, count)}
        )
        try:
            titles = stages.loading.load_titles(workspace.store, served.day, served.snapshot_id)
        except InputError:  # the registry can be read from a machine that does not hold the artifacts
            if explained:
                raise InputError(
                    f"This machine does not hold the snapshot of {served.day}, so it cannot explain the list. "
                    "Check WATCHNEXT_ARTIFACTS_URL and WATCHNEXT_HOME."
                ) from None
            return result
        if explained:
            explained_user_id = None if result.fallback else user_id
            result.explanation, reasons = stages.explain.explain(
                db, workspace.store, served, explained_user_id, video_ids
            )
            for video, video_reasons in zip(result.videos, reasons, strict=True):
                video.why = video_reasons
    in_rows = [video for named in result.rows for video in (named.because_you_watched, *named.videos) if video]
    for shown in (*result.videos, *in_rows, *(result.explanation.watches if result.explanation else ())):
        shown.title = titles.get(shown.video_id)
    return result


def find_similar(workspace: Workspace, video_id: str, count: int) -> SimilarVideos:
    validate_id(video_id, "video")
    with workspace.registry.read() as db:
        row, state = rows.read_similar(db, video_id), live.require_live_state(db)
    result = SimilarVideos.model_validate(row | {"videos": _create_ranked_videos(row["videos"][:count])})
    with suppress(InputError):  # this machine does not hold the artifacts
        titles = stages.loading.load_titles(workspace.store, state.day, state.snapshot_id)
        for shown in (result, *result.videos):
            shown.title = titles.get(shown.video_id)
    return result


def _read_rows(db: Transaction, user_id: str, count: int) -> list[NamedRow]:
    return [
        NamedRow(
            name=row.row_name,
            because_you_watched=row.because_you_watched and Video(video_id=row.because_you_watched),
            videos=_create_ranked_videos(row.videos[:count]),
        )
        for row in rows.read_user_rows(db, user_id)
    ]


def _create_ranked_videos(video_ids: list[str]) -> list[Listed]:
    return [Listed(rank=rank, video_id=video_id) for rank, video_id in enumerate(video_ids, 1)]

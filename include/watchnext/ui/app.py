"""The pages' routes. All are read-only, and require permission to read the feed's daily DAG."""

from datetime import date
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from watchnext.errors import WatchnextError, describe_outage
from watchnext.ui import access
from watchnext.ui.experiment import render_experiment_page
from watchnext.ui.form import FormRequest, QueryText, get_run_progress, render_form_page
from watchnext.ui.overview import WINDOW_DAY_COUNTS, render_overview_page
from watchnext.ui.plugin import AIRFLOW_PATH
from watchnext.ui.rendering import render_template
from watchnext.ui.run import render_run_page
from watchnext.ui.user import render_user_page

Feed = Annotated[access.FeedContext, Depends(access.open_feed)]
ActiveRunIds = Annotated[set[str], Depends(access.list_active_dag_run_ids)]

_NO_STORE = {"Cache-Control": "no-store"}
_ERROR_TITLES = {401: "Log in to Airflow first", 403: "Permission denied", 404: "There is no such page"}


class Page(HTMLResponse):
    def __init__(self, content: str, status_code: int = 200) -> None:
        super().__init__(content, status_code, _NO_STORE | {"Content-Security-Policy": "frame-ancestors 'self'"})


app = FastAPI(openapi_url=None, dependencies=[Depends(access.list_readable_feeds)])


@app.get("/")
def redirect_to_first_feed(readable: access.ReadableFeeds) -> RedirectResponse:
    return RedirectResponse(access.open_feed(next(iter(readable)), readable).links.get_overview_url())


@app.get("/dags/{dag_id}")
def redirect_to_dag_page(
    dag_id: QueryText, readable: access.ReadableFeeds, run_id: QueryText | None = None
) -> RedirectResponse:
    return RedirectResponse(access.get_dag_page_url(dag_id, run_id, readable))


@app.get("/feeds/{feed}")
def show_overview(
    context: Feed,
    active_run_ids: ActiveRunIds,
    days: Annotated[int, Query(ge=1, le=max(WINDOW_DAY_COUNTS))] = 90,
    until: Annotated[date | None, Query(ge=date(1970, 1, 1))] = None,
) -> Page:
    return Page(render_overview_page(context.workspace, context.links, days, until, active_run_ids))


@app.get("/feeds/{feed}/run")
def show_run(
    context: Feed,
    active_run_ids: ActiveRunIds,
    day: date | None = None,
    key: str | None = None,
    run_id: str | None = None,
) -> Page:
    return Page(render_run_page(context.workspace, context.links, day, key, run_id, active_run_ids))


@app.get("/feeds/{feed}/user", dependencies=[Depends(access.require_user_data_access)])
def show_user(context: Feed, user_id: Annotated[QueryText, Query(alias="id")] = "") -> Page:
    return Page(render_user_page(context.workspace, context.links, user_id))


@app.get("/feeds/{feed}/experiment")
def show_experiment(context: Feed, read: int | None = None) -> Page:
    return Page(render_experiment_page(context.workspace, context.links, read))


@app.get("/feeds/{feed}/form")
def show_form(context: Feed, active_run_ids: ActiveRunIds, request: Annotated[FormRequest, Query()]) -> Page:
    return Page(render_form_page(context.workspace, context.links, request, active_run_ids))


@app.get("/feeds/{feed}/progress")
def show_progress(context: Feed, run_id: str = "") -> JSONResponse:
    return JSONResponse(get_run_progress(context.workspace, context.links, run_id), headers=_NO_STORE)


@app.exception_handler(HTTPException)
def handle_http_error(request: Request, error: HTTPException) -> Page:
    title = _ERROR_TITLES.get(error.status_code, "This request is not supported")
    # Airflow answers a missing or expired token with 401, and an invalid one with 403.
    login_url = None
    if error.status_code in (401, 403):
        next_url = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        login_url = f"{AIRFLOW_PATH}/api/v2/auth/login?{urlencode({'next': next_url})}"
    return _create_error_page(error.status_code, title, error.detail, login_url)


@app.exception_handler(RequestValidationError)
def handle_invalid_request(request: Request, error: RequestValidationError) -> Page:
    details = " ".join(f"{detail['loc'][-1]}: {detail['msg']}." for detail in error.errors())
    return _create_error_page(400, "This address is invalid", details)


@app.exception_handler(WatchnextError)
def handle_configuration_error(request: Request, error: WatchnextError) -> Page:
    return _create_error_page(500, "This feed cannot be shown", str(error))


@app.exception_handler(Exception)
def handle_unexpected_error(request: Request, error: Exception) -> Page:
    """The server logs the error after this. Its text may name hosts and paths, so the page omits it."""
    if describe_outage(error):
        title = "The registry or the storage does not answer"
        return _create_error_page(503, title, "The API server's log has the cause.")
    return _create_error_page(500, "This page failed", "The API server's log has the traceback. No list was changed.")


def _create_error_page(status_code: int, title: str, text: str, login_url: str | None = None) -> Page:
    return Page(render_template("error.html", title=title, text=text, login_url=login_url), status_code)

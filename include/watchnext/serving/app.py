"""The HTTP API. Routes run on the event loop: their work is short, and a thread would cost more than it frees."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qs

from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.types import ASGIApp, Receive, Scope, Send

from watchnext.serving import handlers
from watchnext.serving.auth import AuthMiddleware
from watchnext.serving.messages import (
    ID_LISTS,
    Health,
    Page,
    RecommendationRequest,
    Recommendations,
    SimilarVideosRequest,
    Videos,
)
from watchnext.serving.metrics import MetricsMiddleware, create_collectors
from watchnext.serving.poller import RegistryPoller

Request = TypeVar("Request", bound=Page)

_ERROR_RESPONSES = {
    401: "The server has a token, and the request does not carry it.",
    403: "The server has no token, and was not addressed by a loopback name.",
    414: "The query is too long.",
    422: "A parameter is unknown, missing or past its limit, as `detail` says.",
    503: "No lists are live yet, or `filter` needs a model that has not loaded.",
}


def create_app(poller: RegistryPoller, token: str | None = None) -> ASGIApp:
    summary = "Repeat a parameter to give several ids, as in `watched=a&watched=b`."
    app, prometheus = (
        FastAPI(title="watchnext", version="1", description=summary, redoc_url=None),
        create_collectors(poller),
    )
    lists: dict[str, Callable[[Scope], Response]] = {}

    def add_list_route(
        path: str, request: type[Request], model: type, answer: Callable[[RegistryPoller, Request], Any]
    ) -> None:
        def respond(scope: Scope) -> Response:
            try:
                content = answer(poller, _parse_request(request, scope))
            except handlers.InvalidRequestError as rejection:
                return _create_json_response({"detail": str(rejection)}, 422)
            except handlers.NoListsError:
                return _create_json_response(
                    {"detail": "No lists are live yet. Run the daily DAG or `watchnext run`."}, 503
                )
            except handlers.NoModelError:
                return _create_json_response(
                    {"detail": "Parameter filter needs the model, which has not loaded. Retry, or use row."}, 503
                )
            scope["kind"] = _classify_response(content)
            return _create_json_response(content)

        lists[path] = respond
        name, description = path.rpartition("/")[2], answer.__doc__
        app.get(
            path,
            name=name,
            description=description,
            response_model=model,
            responses={status: {"description": cause} for status, cause in _ERROR_RESPONSES.items()},
            dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],  # for the docs: Guard checks it
            openapi_extra=_describe_parameters(request),
        )(_reject_non_get)

    add_list_route("/v1/recommendations", RecommendationRequest, Recommendations, handlers.recommend)
    add_list_route("/v1/similar", SimilarVideosRequest, Videos, handlers.get_similar)

    @app.get("/health", response_model=Health)
    async def health() -> Response:
        """200 for as long as there are lists to answer from, with or without the database."""
        answer = handlers.get_health(poller)
        return _create_json_response(answer, 503 if answer["status"] == "no_lists" else 200)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(prometheus), media_type=CONTENT_TYPE_LATEST)

    async def route_lists_first(scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's layers take as long as finding a stored list does, and these routes need none of them."""
        respond = lists.get(scope["path"]) if scope.get("method") == "GET" else None
        await (respond(scope) if respond else app)(scope, receive, send)

    return MetricsMiddleware(AuthMiddleware(route_lists_first, token), prometheus)


async def _reject_non_get() -> None:
    """A GET never comes this far. A HEAD shows no list, so it must not count as an exposure."""
    raise HTTPException(405, headers={"Allow": "GET"})


def _parse_request(kind: type[Request], scope: Scope) -> Request:
    given = parse_qs(scope["query_string"].decode(errors="replace"), keep_blank_values=True)
    if len(given.get("filter", ())) > 1:  # keeping only the last would drop a restriction
        raise handlers.InvalidRequestError(
            "Parameter filter: give it once. To combine filters, declare them in one row."
        )
    try:
        return kind.model_validate({name: values if name in ID_LISTS else values[-1] for name, values in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        is_unknown = problem["type"] == "extra_forbidden"
        message = f"unknown; the parameters are {', '.join(kind.model_fields)}" if is_unknown else problem["msg"]
        raise handlers.InvalidRequestError(f"Parameter {problem['loc'][0]}: {message}.") from None


def _classify_response(answer: Mapping[str, Any]) -> str:
    if "instant" not in answer:
        return "similar"
    return "instant" if answer["instant"] else "fallback" if answer["fallback"] else "stored"


def _describe_parameters(kind: type[Page]) -> dict[str, Any]:
    schema = kind.model_json_schema()
    parameters = [
        {
            "name": name,
            "in": "query",
            "required": name in schema["required"],
            "description": field.get("description", ""),
            "schema": field,
        }
        for name, field in schema["properties"].items()
    ]
    return {"parameters": parameters}


def _create_json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")

"""What every request must pass: the limit on its size, and the token or a local address."""

import hmac
import ipaddress
from functools import lru_cache

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from watchnext.serving.messages import MAX_QUERY_BYTES

_OPEN_PATHS = {"/health", "/docs", "/openapi.json"}


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._find_rejection(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _find_rejection(self, scope: Scope) -> JSONResponse | None:
        if len(scope["query_string"]) > MAX_QUERY_BYTES:
            return JSONResponse({"detail": f"The query is over {MAX_QUERY_BYTES:,} bytes. Send fewer ids."}, 414)
        if scope["path"] in _OPEN_PATHS:
            return None
        headers = dict(scope["headers"])
        if self._token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() == b"bearer" and hmac.compare_digest(given, self._token):
                return None
            detail = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        # A web page can point a name of its own at 127.0.0.1, and would then read everyone's lists.
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
            return None
        detail = "Without a token, the server answers only to a loopback name. Set WATCHNEXT_SERVE_TOKEN."
        return JSONResponse({"detail": detail}, 403)

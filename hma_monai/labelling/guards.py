"""What stands between the network and MONAI Label, whose own defaults let anyone do anything."""

import re
from ipaddress import ip_address
from secrets import compare_digest
from typing import Self

from pydantic import Field, PositiveFloat, model_validator
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.settings import Settings

TOKEN_VARIABLE = "HMA_MONAI_TOKEN"
_PUBLIC = re.compile(r"GET /(page/\w+\.(js|css))?")  # the page itself holds no data, and asks for the token
_OPEN = re.compile(
    r"GET /(info/|train/|datastore/|datastore/label|view/\w+)"
    r"|POST /((infer|activelearning|view)/\w+|train/\w*)"
    r"|(PUT|DELETE) /datastore/label"
)
"""All other routes are closed: they give out logs and weights, add and delete images, or start processes."""
_RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'; form-action 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class Access(Settings):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs a token."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any free port."""
    max_upload_mb: PositiveFloat = 100
    """The largest request."""
    token: str = Field("", repr=False)
    """What every request must bear. It comes from the environment, because others can read a command line."""

    @model_validator(mode="after")
    def _require_token(self) -> Self:
        if (self.token or not is_loopback(self.host)) and not re.fullmatch(r"[!-~]{16,}", self.token):
            raise ValueError(
                f"{TOKEN_VARIABLE} must hold 16 or more ASCII characters without spaces; any address but loopback "
                f"needs it. Try: export {TOKEN_VARIABLE}=$(openssl rand -hex 24)"
            )
        return self


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """ASGI middleware. It judges a request by its headers, before any of its body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        route = f"{scope['method']} {scope['path'].removeprefix(scope.get('root_path', ''))}"
        refusal = self.refusal(route, Headers(scope=scope), scope["server"][0])
        answer = JSONResponse({"detail": refusal[1]}, refusal[0]) if refusal else self.app
        await answer(scope, receive, send_guarded)

    def refusal(self, route: str, headers: Headers, address: str) -> tuple[int, str] | None:
        """The status and the reason, if a request that came in on our `address` is not to be served."""
        host, token, limit = headers.get("host", ""), self.access.token, self.access.max_upload_mb
        # A web page can point its own name at 127.0.0.1, and is then of the same origin. It cannot know the token.
        if not token and not (is_loopback(address) and is_loopback(re.sub(r":\d+$", "", host).strip("[]"))):
            return 403, "Without a token, this server answers only to localhost."
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            return 403, "Requests from other origins are refused."
        if _PUBLIC.fullmatch(route):
            return None
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):  # an <img> sends no origin
            return 403, "Requests from other origins are refused."
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if token and not (scheme.lower() == "bearer" and compare_digest(given.encode(), token.encode())):
            return 401, f"This server needs its token, the value of {TOKEN_VARIABLE}."
        if not _OPEN.fullmatch(route):
            return 404, "This route is closed."
        if "transfer-encoding" in headers:
            return 411, "A request must state its length."
        if int(headers.get("content-length", 0)) > limit * 1e6:
            return 413, f"The request is larger than {limit:g} MB. The server's --max_upload_mb sets that limit."
        return None

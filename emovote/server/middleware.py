"""Authentication, origin checks, size limits and timeouts for every request and WebSocket."""

import asyncio
import ipaddress
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from emovote.server.service import Limits

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; object-src 'none'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    # Another site's <audio> or <script> tag sends no Origin, so the browser must block the response.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# Without this the server would keep reading and discarding the body of a rejected request.
_CLOSE_CONNECTION = {"Connection": "close"}
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class AccessPolicy:
    """The token and the host names that the server accepts.

    `names` are the accepted host names, besides `localhost` and IP addresses. `proxies` has the name and port of each
    allowed host; a port of None matches any.
    """

    token: str | None = None
    names: frozenset[str] = frozenset()
    proxies: frozenset[tuple[str, int | None]] = frozenset()

    def accepts_host(self, name: str) -> bool:
        """Prevent DNS rebinding: another site can resolve its own name to this machine, but not an IP address."""
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback or self.token is not None
        return name == "localhost" or name in self.names

    def accepts_origin(self, origin: str, host: str) -> bool:
        """A proxy may drop the port from the Host header, or replace the header with the server's own address."""
        if origin in (f"http://{host}", f"https://{host}"):
            return True
        origin_url, host_url = parse_url(origin), parse_url(f"//{host}")
        if not origin_url or not host_url or origin_url.scheme not in _DEFAULT_PORTS:
            return False
        if (origin_url.hostname, origin_url.port or _DEFAULT_PORTS[origin_url.scheme]) in self.proxies:
            return True
        has_original_port = host_url.hostname == origin_url.hostname and host_url.port is not None
        return (origin_url.hostname, None) in self.proxies and not has_original_port

    def accepts_token(self, token: str) -> bool:
        return self.token is None or secrets.compare_digest(token.encode(), self.token.encode())


class SecurityMiddleware:
    """ASGI middleware that enforces an `AccessPolicy` and `Limits`, and adds the security headers."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, limits: Limits) -> None:
        self._app, self._access, self._limits = app, access, limits
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._handle_request(scope, receive, _add_security_headers(send))
        elif scope["type"] == "websocket" and self._check_request(HTTPConnection(scope)):
            await send({"type": "websocket.close"})  # before the handshake, this is HTTP's 403
        else:
            await self._app(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        error = self._check_request(connection)
        if error:
            response: ASGIApp = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        else:
            response = self._create_login_redirect(connection) or self._app
        with self._limit_body_size(_add_body_timeout(receive, self._limits)) as limited_receive:
            await response(scope, limited_receive, send)

    def _check_request(self, connection: HTTPConnection) -> HTTPException | None:
        headers = connection.headers
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        host_url = parse_url(f"//{host}")
        if not host_url or not self._access.accepts_host(host_url.hostname or ""):
            message = "The Host header does not name this server. To use another name, start it with --allow-host."
            return HTTPException(403, message)
        # Where a proxy hides the port, the browser's own header still identifies a page on another port.
        is_cross_origin = headers.get("sec-fetch-site") in ("same-site", "cross-site")
        if origin and (is_cross_origin or not self._access.accepts_origin(origin, host)):
            message = "Pages from other origins may not use this server. Behind a proxy, pass --allow-host NAME:PORT."
            return HTTPException(403, message)
        if connection.scope["path"] != "/healthz" and not self._access.accepts_token(_get_token(connection)):
            message = "This server requires its token. Open the URL that it printed, or send 'Authorization: Bearer'."
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self._limits.upload_bytes:
            return self._create_size_error()
        return None

    def _create_login_redirect(self, connection: HTTPConnection) -> Response | None:
        """Move a token from the URL into a cookie, which audio elements and WebSockets also send."""
        if not self._access.token or not _get_query_token(connection):
            return None
        response = RedirectResponse("./", 303)
        secure = connection.scope["scheme"] == "https"
        token = quote(self._access.token, safe="")
        # A strict cookie is withheld from this redirect when the link was clicked on another site, such as webmail.
        response.set_cookie(_get_cookie_name(connection), token, httponly=True, samesite="lax", secure=secure)
        return response

    @contextmanager
    def _limit_body_size(self, receive: Receive) -> Iterator[Receive]:
        """Limit the bytes received, per request and over all requests, because Content-Length is optional."""
        body_bytes = 0

        async def receive_within_limits() -> Message:
            nonlocal body_bytes
            message = await receive()
            chunk_bytes = len(message.get("body", b""))
            body_bytes += chunk_bytes
            self._buffered_bytes += chunk_bytes
            if body_bytes > self._limits.upload_bytes:
                raise self._create_size_error()
            if chunk_bytes and self._buffered_bytes > self._limits.requests * self._limits.upload_bytes:
                detail = "The server's upload buffer is full. Try again in a moment."
                raise HTTPException(503, detail, _CLOSE_CONNECTION | {"Retry-After": "1"})
            return message

        try:
            yield receive_within_limits
        finally:
            self._buffered_bytes -= body_bytes

    def _create_size_error(self) -> HTTPException:
        limit = self._limits.upload_bytes
        detail = (
            f"The upload is larger than the limit of {limit:,} bytes ({limit / 2**20:.4g} MB). Compress or split it."
        )
        return HTTPException(413, detail, _CLOSE_CONNECTION)


def _add_security_headers(send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(_SECURITY_HEADERS)
        await send(message)

    return send_with_headers


def parse_url(url: str) -> SplitResult | None:
    """Return None unless `url` has a host name and, if any, a valid port."""
    try:
        parts = urlsplit(url)
        return parts if parts.hostname and parts.port != 0 else None
    except ValueError:
        return None


def _get_token(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    return _get_query_token(connection) or unquote(connection.cookies.get(_get_cookie_name(connection), ""))


def _get_query_token(connection: HTTPConnection) -> str:
    return connection.query_params.get("token", "") if connection.scope["path"] == "/" else ""


def _get_cookie_name(connection: HTTPConnection) -> str:
    """Include the port, because browsers share cookies between the ports of one host."""
    _, port = connection.scope["server"]
    return f"emovote-{port}"


def _add_body_timeout(receive: Receive, limits: Limits) -> Receive:
    """Raise 408 when a body falls `idle_seconds` behind `min_bytes_per_second`, so single bytes cannot extend it."""
    remaining_seconds, has_more_body = limits.idle_seconds, True

    async def receive_with_timeout() -> Message:
        nonlocal remaining_seconds, has_more_body
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(remaining_seconds if has_more_body else None):
                message = await receive()
        except TimeoutError:
            detail = (
                f"The upload stalled for {limits.idle_seconds:g} s, "
                f"or was slower than {limits.min_bytes_per_second:,} bytes per second."
            )
            raise HTTPException(408, detail, _CLOSE_CONNECTION) from None
        extension_seconds = len(message.get("body", b"")) / limits.min_bytes_per_second
        elapsed_seconds = time.monotonic() - start_time
        remaining_seconds = min(remaining_seconds - elapsed_seconds + extension_seconds, limits.idle_seconds)
        has_more_body = message.get("more_body", False)
        return message

    return receive_with_timeout


def create_protocol_class(idle_seconds: float) -> type[asyncio.Protocol]:
    """Return an HTTP protocol that drops a connection after `idle_seconds` without a complete request header.

    Uvicorn's keep-alive timeout starts only after a response, and any byte cancels it.
    """

    class IdleTimeoutProtocol(H11Protocol):
        _idle_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._restart_timer()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._restart_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._cancel_timer()

        def _cancel_timer(self) -> None:
            if self._idle_timer:
                self._idle_timer.cancel()

        def _restart_timer(self) -> None:
            self._cancel_timer()
            if self in self.connections:
                unsent_bytes = self.transport.get_write_buffer_size()
                self._idle_timer = self.loop.call_later(idle_seconds, self._drop_if_idle, unsent_bytes)

        def _drop_if_idle(self, previous_unsent_bytes: int) -> None:
            is_websocket = self not in self.connections
            if is_websocket or (self.cycle and not self.cycle.response_complete):
                return
            if 0 < self.transport.get_write_buffer_size() < previous_unsent_bytes:  # still reading a large response
                self._restart_timer()
            else:
                self.transport.abort()

    return IdleTimeoutProtocol

"""Binds the listening socket and runs the application under Uvicorn."""

import asyncio
import ipaddress
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import uvicorn

from emovote.core.errors import EmovoteError
from emovote.inference.model import Model
from emovote.server.app import create_app
from emovote.server.middleware import AccessPolicy, create_protocol_class, parse_url
from emovote.server.service import Limits, Service

TOKEN_VARIABLE = "EMOVOTE_TOKEN"
_MIN_TOKEN_LENGTH = 16
_SHUTDOWN_TIMEOUT_SECONDS = 10


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Set `stopping` after the grace period, because a thread cannot be cancelled."""
        asyncio.get_running_loop().call_later(self._service.limits.grace_seconds, self._service.stopping.set)
        await super().shutdown(sockets)


class Server:
    """Binds its port on construction, so `url` is valid at once. `run` blocks until a signal or `stop`."""

    def __init__(
        self,
        model: Model,
        source: Path | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        allowed_hosts: Sequence[str] = (),
        limits: Limits | None = None,
        **annotation_options: Any,
    ) -> None:
        family, address = _resolve_address(host, port)
        self.access = create_access_policy(address[0], host, allowed_hosts, serves_corpus=source is not None)
        self.service = Service(model, limits or Limits())
        config = uvicorn.Config(
            create_app(self.service, self.access, source, **annotation_options),
            http=create_protocol_class(self.service.limits.idle_seconds),
            log_level="warning",  # the access log would contain the token
            server_header=False,
            ws_max_size=self.service.limits.message_bytes,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # a pong waits behind the audio of a client that sends faster than real time
            timeout_graceful_shutdown=round(self.service.limits.grace_seconds) + _SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._uvicorn = _UvicornServer(config, self.service)
        self._socket = _bind_socket(family, address)
        self.url = _format_url(self._socket)

    @property
    def page_url(self) -> str:
        """The web UI's URL. A token from the environment is omitted, because the output may be logged."""
        if self.access.token in (None, os.environ.get(TOKEN_VARIABLE)):
            return f"{self.url}/"
        return f"{self.url}/?{urlencode({'token': self.access.token})}"

    def run(self) -> None:
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def create_access_policy(
    address: str, host: str, allowed_hosts: Sequence[str], *, serves_corpus: bool = False
) -> AccessPolicy:
    """Create the policy. It has a token if other machines can connect, or local users could fetch a corpus's audio."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise EmovoteError(f"{TOKEN_VARIABLE} needs {_MIN_TOKEN_LENGTH} characters or more. Unset it to generate one.")
    proxies = frozenset(map(_parse_allowed_host, allowed_hosts))
    names = {host.lower(), *(name for name, _ in proxies)}
    is_reachable = bool(proxies) or not ipaddress.ip_address(address).is_loopback
    if is_reachable:
        names.add(socket.gethostname().lower())
    if is_reachable or serves_corpus:
        token = token or secrets.token_urlsafe(24)
    return AccessPolicy(token, frozenset(names), proxies)


def _parse_allowed_host(value: str) -> tuple[str, int | None]:
    """Return the name and the port of NAME, NAME:PORT or a URL."""
    with suppress(ValueError):
        return str(ipaddress.IPv6Address(value)), None
    url = parse_url(value if "://" in value else f"//{value}")
    if not url or not url.hostname:
        raise EmovoteError(f"`allowed_hosts` takes NAME or NAME:PORT, such as lab.example:8443; got '{value}'.")
    return url.hostname, url.port


def _resolve_address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise EmovoteError(f"`host` must be an IP address or a name of this machine; got '{host}'.") from None
    return min((family, address) for family, _, _, _, address in addresses)  # IPv4 comes first


def _bind_socket(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        server_socket = socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise EmovoteError(
            f"Cannot listen on {address[0]}, port {address[1]}: {cause}. Set `host` or `port`."
        ) from None
    # Connections inherit this. Without it, a response body waits 40 ms for the headers to be acknowledged.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def _format_url(server_socket: socket.socket) -> str:
    host, port = server_socket.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

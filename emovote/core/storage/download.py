"""HTTP downloads that resume after a broken connection, honor rate limits and trust the system's certificates."""

import logging
import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Self

import requests
import truststore
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from emovote import __version__

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS: tuple[float, ...] = (0.5, 2, 5)
_MAX_SERVER_DELAY_SECONDS = 600  # twice the model hub's rate-limit window
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 2**16


class DownloadError(Exception):
    """A failed download. `cause` is a phrase, and `advice` is a sentence, or empty if no remedy is known."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice


class RangeUnsupportedError(Exception):
    """The server answered a range request with the whole file."""


class RemoteFile:
    """A file on an HTTP server. `token` is sent as a bearer token, but not to a host that the server redirects to."""

    def __init__(self, url: str, *, token: str | None = None, timeout_seconds: float = 30) -> None:
        self._url, self._timeout_seconds = url, timeout_seconds
        self._session = requests.Session()
        self._session.mount("https://", _SystemTrustAdapter())
        # Some hosts reject the default User-Agent of requests.
        self._session.headers.update({"User-Agent": f"emovote/{__version__}", "Accept-Encoding": "identity"})
        if token:
            self._session.headers["Authorization"] = f"Bearer {token}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def read_range(self, start: int, stop: int | None = None) -> Iterator[bytes]:
        """Yield the bytes from offset `start` up to `stop`, or to the end of the file, in chunks.

        After a transient failure the request resumes at the current offset. Any progress resets the retry count.
        With `stop`, a server without range support raises `RangeUnsupportedError`.
        """
        retry_count = 0
        while True:
            try:
                for chunk in self._request_range(start, stop):
                    start, retry_count = start + len(chunk), 0
                    yield chunk
                return
            except requests.RequestException as error:
                status = getattr(error.response, "status_code", None)
                if status == HTTPStatus.UNAUTHORIZED and self._session.headers.pop("Authorization", None):
                    continue  # an expired token is rejected even for a public file
                delay_seconds = _parse_server_delay(error.response)
                is_transient = status in (None, *_TRANSIENT_STATUSES) and not _is_certificate_error(error)
                is_exhausted = retry_count == len(RETRY_DELAYS_SECONDS) or delay_seconds > _MAX_SERVER_DELAY_SECONDS
                if is_exhausted or not is_transient:
                    raise convert_http_error(error) from None
                if delay_seconds:
                    log.info("HTTP status %s: retrying the download in %.0f s.", status, delay_seconds)
                time.sleep(max(delay_seconds, RETRY_DELAYS_SECONDS[retry_count]))
                retry_count += 1

    def _request_range(self, start: int, stop: int | None) -> Iterator[bytes]:
        if start == stop:
            return
        headers = {"Range": f"bytes={start}-{stop - 1 if stop else ''}"} if start or stop else {}
        with self._session.get(self._url, headers=headers, stream=True, timeout=self._timeout_seconds) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and stop is None:
                return  # `start` is the end of the file
            response.raise_for_status()
            is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            if stop is not None and not is_partial:
                raise RangeUnsupportedError
            offset = start if is_partial else 0
            for chunk in response.iter_content(_CHUNK_BYTES):
                if requested := chunk[max(start - offset, 0) : None if stop is None else stop - offset]:
                    yield requested
                offset += len(chunk)
                if stop is not None and offset >= stop:
                    return
        if stop is not None:
            raise requests.ConnectionError("the response ended before the requested range did")


class _SystemTrustAdapter(HTTPAdapter):
    """Trusts the operating system's certificates and SSL_CERT_FILE, in addition to the bundle of requests."""

    def __init__(self) -> None:
        super().__init__()
        self._context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if certificate_file := os.environ.get("SSL_CERT_FILE"):
            with suppress(OSError):  # OpenSSL also ignores an unreadable one
                self._context.load_verify_locations(certificate_file)

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(request, verify, cert)
        return host_parameters, {**pool_options, "ssl_context": self._context}


def convert_http_error(error: BaseException) -> DownloadError:
    """Return the cause of, and the remedy for, an exception of requests or httpx."""
    if _is_certificate_error(error):
        return DownloadError(
            "the server's TLS certificate is not trusted",
            "Add its certificate authority to the system's certificates, or name it in SSL_CERT_FILE.",
        )
    response = find_http_response(error)
    if response is None:
        return DownloadError(type(error).__name__, "Check the network connection and HTTPS_PROXY, and try again.")
    status, advice = response.status_code, ""
    if status in _TRANSIENT_STATUSES:
        delay_seconds = _parse_server_delay(response)
        advice = f"Try again in {delay_seconds:.0f} s." if delay_seconds else "Try again later."
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = "The server or a proxy denied access."
    elif status == HTTPStatus.NOT_FOUND:
        advice = "The server has no such file."
    return DownloadError(f"HTTP status {status}", advice)


def find_http_response(error: BaseException) -> Any:
    """Return the response that `error` or one of its causes holds, or None."""
    responses = (getattr(cause, "response", None) for cause in _list_causes(error))
    return next((response for response in responses if response is not None), None)


def _parse_server_delay(response: Any) -> float:
    """Return the delay in seconds that the Retry-After or RateLimit header requests, or 0."""
    if response is None:
        return 0
    with suppress(KeyError, InvalidHeader):
        return Retry(0).parse_retry_after(response.headers["Retry-After"])
    # For example "resolvers";r=0;t=55, where r is the remaining quota and t the seconds until it is reset.
    reset = re.search(r";\s*r=0\s*;\s*t=(\d{1,9})", response.headers.get("RateLimit", ""))
    return int(reset[1]) if reset else 0


def _is_certificate_error(error: BaseException) -> bool:
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _list_causes(error))


def _list_causes(error: BaseException | None) -> list[BaseException]:
    causes = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes

"""Downloads of corpora, and the HTTP client that encoders share, against a mock server on the loopback interface."""

import hashlib
import io
import random
import shutil
import ssl
import subprocess
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from emovote import EmovoteError, __version__
from emovote.core.storage.download import RETRY_DELAYS_SECONDS, DownloadError, RemoteFile
from emovote.corpus.datasets.download import ARCHIVES, Archive, download_corpus

MEMBER = random.Random(0).randbytes(600_000)


class ArchiveHandler(BaseHTTPRequestHandler):
    """Sends each queued `(status, headers)` in `failures`, and then `content`, up to `max_bytes` per response."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.headers)
        start_byte = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        status, headers, body = 206 if start_byte else 200, {}, server.content[start_byte:]
        if failure := server.failures and server.failures.pop(0):
            (status, headers), body = failure, b""
        elif not body:
            status = 416
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        body = body[: server.max_bytes.pop(0)] if server.max_bytes else body
        server.sent_bytes += len(body)
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def start_server():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("wav/a.wav", MEMBER)

    def start_mock_server(context=None):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler))
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}/emodb.zip"
        server.content, server.supports_ranges, server.sent_bytes = buffer.getvalue(), True, 0
        server.requests, server.failures, server.max_bytes = [], [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start_mock_server


@pytest.fixture
def server(start_server, monkeypatch):
    server = start_server()
    checksum = hashlib.md5(server.content).hexdigest()
    monkeypatch.setitem(ARCHIVES, "emodb", Archive(server.url, f"md5:{checksum}", "a test"))
    return server


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr("emovote.core.storage.download.time", SimpleNamespace(sleep=delays.append))
    return delays


def download_member(directory):
    return (download_corpus("emodb", directory) / "wav" / "a.wav").read_bytes()


def read_url(url, **options):
    with RemoteFile(url, **options) as remote:
        return b"".join(remote.read_range(0))


def test_a_download_sends_its_user_agent_retries_and_reports_the_status(server, tmp_path):
    server.failures += [(429, {})] * (len(RETRY_DELAYS_SECONDS) + 1)
    with pytest.raises(EmovoteError, match="HTTP status 429"):
        download_corpus("emodb", tmp_path)
    server.failures += [(503, {}), (502, {})]
    assert download_member(tmp_path) == MEMBER
    assert {headers["User-Agent"] for headers in server.requests} == {f"emovote/{__version__}"}


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [({"Retry-After": "42"}, 42), ({"RateLimit": '"resolvers";r=0;t=55'}, 55), ({"Retry-After": "soon"}, 0.5)],
)
def test_a_rate_limit_sets_the_retry_delay(server, tmp_path, delays, headers, expected_seconds):
    server.failures.append((429, headers))
    assert (download_member(tmp_path), delays) == (MEMBER, [expected_seconds])


def test_retry_after_may_be_a_date(server, delays):
    server.failures.append((503, {"Retry-After": formatdate(time.time() + 300, usegmt=True)}))
    read_url(server.url)
    assert delays == [pytest.approx(300, abs=30)]


@pytest.mark.parametrize(
    ("failure", "advice"),
    [((429, {"Retry-After": "7200"}), "Try again in 7200 s"), ((404, {}), "no such file"), ((403, {}), "denied")],
)
def test_a_permanent_failure_is_not_retried_and_has_specific_advice(server, tmp_path, delays, failure, advice):
    server.failures.append(failure)
    with pytest.raises(EmovoteError, match=advice):
        download_corpus("emodb", tmp_path)
    assert (len(server.requests), delays) == (1, [])


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_a_download_resumes_after_a_disconnect_and_in_the_next_call(server, tmp_path, supports_ranges):
    server.supports_ranges, server.max_bytes, server.failures = supports_ranges, [2**17, 2**18], [None, None, (403, {})]
    with pytest.raises(EmovoteError, match="HTTP status 403"):
        download_corpus("emodb", tmp_path)
    assert not (tmp_path / "emodb").exists()
    assert download_member(tmp_path) == MEMBER
    assert (server.sent_bytes == len(server.content)) == supports_ranges
    assert not (tmp_path / ".emodb.partial").exists()


def test_an_interrupted_extraction_needs_no_second_download(server, tmp_path):
    (tmp_path / ".emodb.partial").write_bytes(server.content)
    (tmp_path / ".emodb.staging" / "leftover").mkdir(parents=True)
    assert (download_member(tmp_path), server.sent_bytes) == (MEMBER, 0)
    assert not (tmp_path / "emodb" / "leftover").exists()


def test_a_corrupt_partial_file_is_deleted(server, tmp_path):
    (tmp_path / ".emodb.partial").write_bytes(b"corrupt")
    with pytest.raises(EmovoteError, match="checksum"):
        download_corpus("emodb", tmp_path)
    assert download_member(tmp_path) == MEMBER


def test_concurrent_calls_download_once(server, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(download_member, [tmp_path] * 3)) == [MEMBER] * 3
    assert len(server.requests) == 1


def test_unwritable_cache_is_reported(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EmovoteError, match="could not be saved"):
        download_corpus("emodb", tmp_path / "file" / "corpora")


def test_a_token_does_not_follow_a_redirect_to_another_server(server, start_server):
    target = start_server()
    server.failures.append((302, {"Location": target.url}))
    assert read_url(server.url, token="secret") == target.content
    assert (server.requests[0]["Authorization"], target.requests[0]["Authorization"]) == ("Bearer secret", None)


@pytest.mark.skipif(not shutil.which("openssl"), reason="the certificate is generated by openssl")
def test_ssl_cert_file_is_honored_and_untrusted_certificate_is_reported(start_server, tmp_path, monkeypatch, delays):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()
    subprocess.run(["openssl", *options, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = start_server(context)
    with pytest.raises(DownloadError, match="SSL_CERT_FILE"):
        read_url(server.url)
    assert delays == []
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert read_url(server.url) == server.content
    with pytest.raises(DownloadError, match="not trusted"):  # the certificate does not name this host
        read_url(server.url.replace("127.0.0.1", "localhost"))

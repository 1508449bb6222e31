"""The HTTP and WebSocket API, tested against real servers on loopback."""

import http.client
import io
import json
import mimetypes
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import numpy as np
import psutil
import pytest
from support import RATE, encode_audio, resample_to, synthesize_tone, write_wav
from support.server import run_server
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import emovote
from emovote.audio import load_audio
from emovote.cli.commands import app
from emovote.inference.options import PredictionOptions
from emovote.server.http_server import TOKEN_VARIABLE, Server, create_access_policy
from emovote.server.middleware import SecurityMiddleware
from emovote.server.service import Limits

LIMITS = Limits(upload_bytes=3 * 2**20, upload_seconds=60, upload_files=3, requests=2, streams=2, grace_seconds=0.1)


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture(scope="module")
def shared_server(model):
    with run_server(model, limits=LIMITS) as server:
        yield server


@pytest.fixture
def server(shared_server, caplog, capfd):
    """Check after each test that the server logged no exception and released every slot."""
    yield shared_server
    wait_until(
        lambda: (
            not shared_server.service.request_pool.active_count and not shared_server.service.stream_pool.active_count
        )
    )
    assert "Traceback" not in capfd.readouterr().err
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def client(server):
    with create_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def two_sentences(table, tmp_path_factory):
    sentences = [load_audio(table.parent / f"male1_{label}_0.wav") for label in ("anger", "sadness")]
    return write_wav(
        tmp_path_factory.mktemp("talk") / "talk.wav", np.concatenate([np.pad(sentence, RATE) for sentence in sentences])
    )


def create_client(server):
    return httpx.Client(base_url=server.url, verify=False, trust_env=False, timeout=60)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def open_stream(server, query="sampling_rate=16000", **options):
    return connect(f"ws://{server.url.removeprefix('http://')}/v1/stream?{query}", **options)


def receive_messages(stream):
    """Return all remaining messages and the close code."""
    messages = []
    try:
        while True:
            messages.append(json.loads(stream.recv(30)))
    except ConnectionClosed as closed:
        return messages, closed.rcvd.code


@contextmanager
def start_upload(server, headers, body=b""):
    """Send only the headers and `body` of a request, and yield the open connection."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    try:
        connection.request("POST", "/v1/predict", headers=headers)
        connection.send(body)
        yield connection
    finally:
        connection.close()


@contextmanager
def block_decoding(monkeypatch):
    """Block uploads in their threads, as long recordings would. Yield the list of decoded blocks."""
    from emovote.server import uploads

    release_event, decoded_blocks, file_blocks = threading.Event(), [], uploads.iter_file_blocks

    def iter_blocks_slowly(*arguments):
        for block in file_blocks(*arguments):
            decoded_blocks.append(block)
            release_event.wait(30)
            yield block

    monkeypatch.setattr(uploads, "iter_file_blocks", iter_blocks_slowly)
    try:
        yield decoded_blocks
    finally:
        release_event.set()


def create_long_wav(tmp_path):
    return write_wav(tmp_path / "long.wav", synthesize_tone(seconds=50)).read_bytes()


@pytest.mark.parametrize(
    "options",
    [{}, {"timeline": True, "votes": True, "prior": "neutral=0.7", "pause": 3}, {"channel": "all", "track": 1}],
    ids=str,
)
def test_upload_returns_the_same_rows_as_predict(client, model, two_sentences, tmp_path, options):
    emovote.predict(two_sentences, tmp_path / "rows.jsonl", model=model, **options)
    expected = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    response = client.post(
        "/v1/predict", content=two_sentences.read_bytes(), params=options | {"name": str(two_sentences)}
    )
    assert (response.status_code, response.json()) == (200, expected)


def test_a_form_gets_a_row_per_file_and_names_stay_text(client, speech):
    names = ["../<b>ü.wav", "notes.txt", "../<b>ü.wav"]
    contents = [speech.read_bytes(), b"no audio", speech.read_bytes() + bytes(2**20)]
    rows = client.post("/v1/predict", files=[("file", pair) for pair in zip(names, contents, strict=True)]).json()
    assert [(row["file"], row["label"]) for row in rows] == list(zip(names, ["anger", None, "anger"], strict=True))
    assert rows[1]["error"].startswith("unreadable")


@pytest.mark.parametrize(("suffix", "codec"), [("ulaw", "mulaw"), ("alaw", "alaw")])
def test_a_headerless_telephone_upload_is_decoded_by_its_name(client, speech, tmp_path, suffix, codec):
    samples = resample_to(load_audio(speech), 8000)
    content = encode_audio(tmp_path / f"call.{suffix}", samples, codec, f"pcm_{codec}", 8000).read_bytes()
    assert len(content) == len(samples)
    response = client.post("/v1/audio", content=content, params={"name": f"call.{suffix}"})
    with wave.open(io.BytesIO(response.content)) as wav:
        decoded = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
    assert np.corrcoef(decoded[::2], samples)[0, 1] > 0.99


def test_channel_detection_does_not_count_an_upload_twice(client, two_sentences, tmp_path):
    samples = np.zeros((40 * RATE, 2), np.float32)
    sentences = load_audio(two_sentences)
    samples[: len(sentences), 0] = samples[-len(sentences) :, 1] = sentences
    response = client.post("/v1/predict?timeline=true", content=write_wav(tmp_path / "call.wav", samples).read_bytes())
    assert [(row["channel"], row["error"]) for row in response.json()] == [(1, None), (1, None), (2, None), (2, None)]


def test_an_upload_can_be_resampled_to_windows(client, model, two_sentences):
    rows = client.post("/v1/predict?window=0.5", content=two_sentences.read_bytes()).json()
    expected = [(row.start, row.end, row.label) for row in model.predict(two_sentences, window=0.5)]
    assert [(row["start"], row["end"], row["label"]) for row in rows] == expected
    response = client.post("/v1/predict?window=0", content=two_sentences.read_bytes())
    assert response.status_code == 422
    assert "window" in response.json()["detail"]


def test_the_model_and_the_routes_are_described(client, model):
    metadata = client.get("/v1/model").json()
    assert (metadata["task"], metadata["names"], metadata["limits"]["streams"]) == ("classes", model.classes, 2)
    predict = client.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]
    assert {"timeline", "prior", "channel"} <= {parameter["name"] for parameter in predict["parameters"]}
    assert "multipart/form-data" in predict["requestBody"]["content"]
    assert {"200", "413", "422", "503"} <= set(predict["responses"])


def test_audio_route_returns_16_khz_wav(client, tmp_path):
    flac = encode_audio(tmp_path / "a.flac", synthesize_tone(rate=48_000), "flac", "flac", 48_000)
    with wave.open(io.BytesIO(client.post("/v1/audio", content=flac.read_bytes()).content)) as wav:
        assert (wav.getframerate(), wav.getnframes()) == (RATE, RATE)
    assert client.post("/v1/audio", content=b"no audio").status_code == 422


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(synthesize_tone(seconds=0.05), "too short"), (np.zeros(RATE), "silent"), (synthesize_tone(), "no speech")],
)
def test_invalid_audio_is_rejected_with_its_cause(client, tmp_path, samples, cause):
    response = client.post("/v1/predict?name=a.wav", content=write_wav(tmp_path / "a.wav", samples).read_bytes())
    assert response.status_code == 422
    assert response.json()["detail"].startswith(f"a.wav: {cause}: ")


FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("request_parts", "cause"),
    [
        ({"content": b""}, "the file is empty"),
        ({"params": {"timelines": 1}}, "timelines: Extra"),
        ({"params": {"turns": "turns.rttm"}}, "turns: Extra"),
        ({"params": {"pause": "nan"}}, "pause"),
        ({"params": {"pause": 1000}}, "pause"),
        ({"params": {"classes": "anger,angry joy"}}, "Unknown class"),
        ({"params": {"channel": "left"}}, "'left'"),
        ({"files": {"timeline": (None, "true")}}, "options in the query string"),
        ({"files": [("file", ("a.wav", b"a"))] * 4}, "Too many files"),
        ({"content": b"", "headers": FORM_HEADERS}, "no file"),
        ({"content": b"this is no form", "headers": FORM_HEADERS}, "multipart"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, "boundary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_reports_its_cause(client, request_parts, cause):
    response = client.post("/v1/predict", **request_parts)
    assert response.status_code in (400, 422)
    assert cause in response.json()["detail"]


def test_no_path_or_address_in_a_request_is_followed(client, speech):
    with socket.create_server(("127.0.0.1", 0)) as other_socket:
        address = f"http://127.0.0.1:{other_socket.getsockname()[1]}/a.wav"
        for target in (str(speech), address):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            for body in (target, playlist, f"ffconcat version 1.0\nfile '{target}'\n"):
                for name in (target, "list.m3u8"):
                    response = client.post("/v1/predict", files={"file": (name, body.encode())})
                    assert "unreadable" in response.json()["detail"]
        other_socket.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_socket.accept()
    assert client.get("/static/%2e%2e/app.py").status_code == 404


def test_oversized_upload_is_rejected_before_it_completes(server):
    with start_upload(server, {"Content-Length": str(LIMITS.upload_bytes + 1)}) as declared:
        assert declared.getresponse().status == 413
    size = LIMITS.upload_bytes + 1
    for headers in ({}, FORM_HEADERS):
        start = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n'
        chunk = b"%x\r\n" % size + start.ljust(size, b"\0")
        with start_upload(server, headers | {"Transfer-Encoding": "chunked"}, chunk) as chunked:
            response = chunked.getresponse()
            assert (response.status, "3,145,728 bytes (3 MB)" in json.load(response)["detail"]) == (413, True)


def test_duration_limit_does_not_rely_on_file_headers(client, tmp_path):
    declared = encode_audio(tmp_path / "long.flac", np.zeros(61 * RATE), "flac", "flac").read_bytes()
    joined = 2 * encode_audio(tmp_path / "short.flac", np.zeros(31 * RATE), "flac", "flac").read_bytes()
    for content in (declared, joined):
        assert "over a limit" in client.post("/v1/predict", content=content).json()["detail"]


def test_full_queue_returns_503_and_the_server_stays_responsive(server, client, speech, monkeypatch):
    with ThreadPoolExecutor(2) as executor:
        with block_decoding(monkeypatch):
            futures = [executor.submit(client.post, "/v1/predict", content=speech.read_bytes()) for _ in range(2)]
            wait_until(lambda: server.service.request_pool.active_count == 2)
            rejected = client.post("/v1/predict", content=speech.read_bytes())
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            assert client.get("/healthz").json() == {"status": "ok"}
            with open_stream(server) as stream:
                assert json.loads(stream.recv(30)) == {"type": "ready"}
        assert [response.result().status_code for response in futures] == [200, 200]


def test_client_disconnect_releases_all_resources(server, tmp_path, monkeypatch):
    content, process = create_long_wav(tmp_path), psutil.Process()
    descriptors = process.num_fds()
    start = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n'
    for headers in ({}, FORM_HEADERS):
        with start_upload(server, headers | {"Content-Length": str(LIMITS.upload_bytes)}, start + content):
            wait_until(lambda: process.num_fds() >= descriptors + 3)  # two ends of a connection, and the upload
        wait_until(lambda: not server.service.request_pool.active_count and process.num_fds() <= descriptors)
    with block_decoding(monkeypatch) as decoded_blocks:
        with start_upload(server, {"Content-Length": str(len(content))}, content):
            wait_until(lambda: decoded_blocks)
        wait_until(lambda: process.num_fds() <= descriptors + 1)
        time.sleep(0.2)
    wait_until(lambda: not server.service.request_pool.active_count)
    assert len(decoded_blocks) == 1
    with open_stream(server) as stream:
        stream.recv(30)
        stream.send(content[44:200_000])
        stream.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: process.num_fds() <= descriptors)


def test_idle_client_times_out(model):
    with run_server(model, limits=replace(LIMITS, idle_seconds=0.2)) as server:
        with start_upload(server, {"Content-Length": "100"}) as upload:
            assert upload.getresponse().status == 408
        with open_stream(server) as stream:
            assert receive_messages(stream) == (
                [{"type": "ready"}, {"type": "error", "detail": "No message was received for 0.2 s."}],
                1008,
            )


def send_bytes_until_response(connection):
    """Send a byte every 50 ms until the server replies or closes the connection."""
    deadline = time.monotonic() + 10
    while not select.select([connection], [], [], 0.05)[0]:
        assert time.monotonic() < deadline
        connection.send(b"a")


def test_slow_uploads_do_not_fill_the_queue(server, client, speech):
    with ExitStack() as stack:
        for _ in range(LIMITS.requests + 1):
            stack.enter_context(start_upload(server, {"Content-Length": "1000"}, b"a"))
        assert client.get("/healthz").status_code == 200
        assert client.post("/v1/predict", content=speech.read_bytes()).status_code == 200


def test_the_total_size_of_uploads_in_progress_is_limited(server, client, speech):
    headers, body = {"Content-Length": str(LIMITS.upload_bytes)}, bytes(LIMITS.upload_bytes - 100)
    with start_upload(server, headers, body), start_upload(server, headers, body):
        wait_until(lambda: get_buffered_bytes(server) == 2 * len(body))
        assert client.post("/v1/predict", content=bytes(1000)).status_code == 503
    wait_until(lambda: get_buffered_bytes(server) == 0)
    assert client.post("/v1/predict", content=speech.read_bytes()).status_code == 200


def get_buffered_bytes(server):
    middleware = server._uvicorn.config.app.middleware_stack
    while not isinstance(middleware, SecurityMiddleware):
        middleware = middleware.app
    return middleware._buffered_bytes


def test_slow_and_idle_connections_time_out_but_active_ones_do_not(model, speech):
    def generate_slow_body():
        for chunk in np.array_split(np.frombuffer(speech.read_bytes(), np.uint8), 10):
            time.sleep(0.1)
            yield chunk.tobytes()

    with run_server(model, limits=replace(LIMITS, idle_seconds=0.5)) as server, create_client(server) as client:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        with socket.create_connection(address, 10) as silent, start_upload(server, {"Content-Length": "999"}) as upload:
            send_bytes_until_response(upload.sock)
            assert upload.getresponse().status == 408
            assert silent.recv(1) == b""
        with start_upload(server, {"Content-Length": "0"}) as reused:
            reused.getresponse().read()
            reused.sock.send(b"GET /healthz HTTP/1.1\r\nX-Unfinished: ")
            send_bytes_until_response(reused.sock)
        assert client.post("/v1/predict", content=generate_slow_body()).status_code == 200
        with open_stream(server) as stream:
            for _ in generate_slow_body():
                stream.send(bytes(320))
            stream.send("end")
            assert receive_messages(stream)[1] == 1000


def test_stream_returns_predictions_before_it_ends(server, model, two_sentences):
    samples = load_audio(two_sentences)
    columns = model.make_columns([], PredictionOptions(votes=True))
    first, second = map(columns.format_row, model.predict(two_sentences, timeline=True))
    split_offset = 4 * int((first["end"] + 0.5) * RATE) + 1
    with open_stream(server, "sampling_rate=16000&encoding=float32&votes=true") as stream:
        assert json.loads(stream.recv(30)) == {"type": "ready"}
        stream.send(samples.tobytes()[:split_offset])
        assert json.loads(stream.recv(30))["row"] == pytest.approx(first | {"file": "live"}, abs=1e-5)
        stream.send(samples.tobytes()[split_offset:])
        stream.send("end")
        (prediction, end), code = receive_messages(stream)
    assert prediction["row"] == pytest.approx(second | {"file": "live"}, abs=1e-5)
    assert (end, code) == ({"type": "end", "seconds": round(len(samples) / RATE, 3)}, 1000)


@pytest.mark.parametrize(
    ("query", "message", "cause"),
    [
        ("", None, "sampling_rate"),
        ("sampling_rate=16", None, "16 Hz"),
        ("sampling_rate=16000&channels=0", None, "channels"),
        ("sampling_rate=16000&encoding=mp3", None, "Unknown encoding"),
        ("sampling_rate=16000&channel=2", b"\0\0", "no such channel"),
        ("sampling_rate=16000", "hello", "binary messages"),
        ("sampling_rate=16000&encoding=float32", np.float32("nan").tobytes(), "not finite"),
    ],
)
def test_invalid_stream_reports_its_cause(server, query, message, cause):
    with open_stream(server, query) as stream:
        if message:
            stream.send(message)
        messages, code = receive_messages(stream)
    assert (cause in messages[-1]["detail"], code) == (True, 1008)


def test_streams_and_their_messages_are_limited(server):
    with open_stream(server) as first, open_stream(server) as second:
        assert first.recv(30) == second.recv(30)
        with open_stream(server) as third:
            assert receive_messages(third)[1] == 1013
        with pytest.raises(ConnectionClosed):
            first.send(bytes(LIMITS.message_bytes + 1))
            first.recv(30)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example"},
        {"Host": "192.0.2.1"},
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_unknown_host_or_origin_is_rejected(server, client, headers):
    assert client.get("/v1/model", headers=headers).status_code == 403
    port = int(server.url.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)) as connection, pytest.raises(InvalidStatus, match="403"):
        host = headers.get("Host", f"127.0.0.1:{port}")
        connect(f"ws://{host}/v1/stream?sampling_rate=16000", sock=connection, origin=headers.get("Origin"))


def test_same_origin_is_accepted_and_responses_have_a_content_security_policy(server, client):
    for host in (server.url.removeprefix("http://"), "localhost:9000", "[::1]:9000"):
        response = client.get("/v1/model", headers={"Host": host, "Origin": f"http://{host}"})
        assert response.status_code == 200
    for path in ("/v1/model", "/missing"):
        assert "default-src 'self';" in client.get(path).headers["content-security-policy"]


def test_non_loopback_server_requires_a_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    assert [create_access_policy(address, address, ()).token for address in ("127.0.0.1", "::1")] == [None, None]
    tokens = {create_access_policy(address, address, ()).token for address in ("0.0.0.0", "::", "192.0.2.1")}
    assert len(tokens) == 3
    assert min(map(len, tokens)) >= 32
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(emovote.EmovoteError, match="16 characters"):
        create_access_policy("0.0.0.0", "0.0.0.0", ())


def test_the_token_is_a_header_for_programs_and_a_cookie_for_browsers(model):
    with run_server(model, allowed_hosts=["Lab.example"]) as server, create_client(server) as client:
        bearer = {"Authorization": f"Bearer {server.access.token}"}
        assert client.get("/healthz").status_code == 200
        for path in ("/", "/?token=wr%C3%B6ng", "/v1/model", "/openapi.json", "/static/index.html"):
            assert client.get(path).status_code == 401
        assert client.get("/v1/model", headers=bearer | {"Host": "lab.example"}).status_code == 200
        assert client.get("/v1/model", headers=bearer | {"Host": "other.example"}).status_code == 403
        with pytest.raises(InvalidStatus):
            open_stream(server)
        redirect = client.get(server.page_url)
        assert (redirect.status_code, redirect.headers["location"]) == (303, "./")
        assert {"httponly", "samesite=lax"} <= set(redirect.headers["set-cookie"].lower().split("; "))
        assert client.get("/v1/model").status_code == 200
        with open_stream(server, additional_headers={"Cookie": redirect.headers["set-cookie"].split(";")[0]}) as stream:
            assert "ready" in stream.recv(30)


def test_a_proxy_may_drop_or_replace_the_port(model):
    """These are the headers that a proxy forwards. The requests go only to the test's own server."""
    allowed_hosts = ["Any.example", "one.example:8443", "https://tls.example:443/"]
    expected_statuses = {
        ("any.example", "https://any.example:8443"): 200,
        ("any.example:8443", "https://any.example:8443"): 200,
        ("any.example:8443", "https://any.example:9000"): 403,
        ("one.example", "https://one.example:8443"): 200,
        ("one.example:8443", "https://one.example:8443"): 200,
        ("127.0.0.1:8000", "https://one.example:8443"): 200,
        ("127.0.0.1:8000", "https://tls.example"): 200,
        ("one.example", "https://one.example:9000"): 403,
        ("one.example", "https://other.example:8443"): 403,
        ("localhost", "http://localhost:9000"): 403,
        ("any.example", "https://any.example:port"): 403,
    }
    with run_server(model, allowed_hosts=allowed_hosts) as server, create_client(server) as client:
        client.headers["Authorization"] = f"Bearer {server.access.token}"
        for (host, origin), expected in expected_statuses.items():
            headers = {"Host": host, "Origin": origin}
            assert client.get("/v1/model", headers=headers).status_code == expected, headers
        other_port = {"Host": "any.example", "Origin": "https://any.example:9000", "Sec-Fetch-Site": "same-site"}
        assert client.get("/v1/model", headers=other_port).status_code == 403
    with pytest.raises(emovote.EmovoteError, match="NAME:PORT"):
        create_access_policy("127.0.0.1", "127.0.0.1", ["lab.example:https"])


def test_media_types_do_not_depend_on_the_system_registry(client, monkeypatch):
    expected_types = {
        "/": "text/html",
        "/static/page.js": "text/javascript",
        "/static/page.css": "text/css",
        "/static/icon.svg": "image/svg+xml",
    }
    mimetypes.guess_type("page.js")  # loads the system's table
    for suffix in (".html", ".js", ".css", ".svg"):
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    assert mimetypes.guess_type("page.js")[0] == "text/plain"
    assert {path: client.get(path).headers["content-type"].split(";")[0] for path in expected_types} == expected_types


def test_a_port_in_use_is_a_clear_error(server, model):
    with pytest.raises(emovote.EmovoteError, match="already in use"):
        Server(model, port=int(server.url.rpartition(":")[2]))


def test_stopping_ends_long_work_with_503(model, tmp_path, monkeypatch):
    with run_server(model, limits=LIMITS) as server, create_client(server) as client, ThreadPoolExecutor(1) as executor:
        with block_decoding(monkeypatch) as decoded_blocks:
            response = executor.submit(client.post, "/v1/predict", content=create_long_wav(tmp_path))
            wait_until(lambda: decoded_blocks)
            server.stop()
            assert server.service.stopping.wait(30)
        assert (response.result().status_code, response.result().json()) == (503, {"detail": "The server is stopping."})


@pytest.mark.slow
def test_the_command_serves_and_stops_cleanly(model_file, speech):
    command = [sys.executable, "-m", "emovote", "serve", "--model", str(model_file), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.post(f"{url}v1/predict", content=speech.read_bytes()).json()[0]["label"] == "anger"
            with connect(f"ws{url.removeprefix('http')}v1/stream?sampling_rate=16000") as stream:
                stream.recv(30)
                stream.send(speech.read_bytes() + bytes(2 * RATE))
                process.send_signal(signal.SIGTERM)
                assert receive_messages(stream)[1] == 1012
            assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)
        finally:
            process.kill()


def test_missing_extra_reports_the_install_command(monkeypatch):
    monkeypatch.setattr("emovote.core.errors.find_spec", lambda module: None)
    with pytest.raises(emovote.EmovoteError, match=r'pip install ".\[serve\]"'):
        app(["serve"], standalone_mode=False)


def test_regression_model_is_served_on_all_routes(ratings_model_file, speech):
    with run_server(ratings_model_file) as server, create_client(server) as client, open_stream(server) as stream:
        metadata = client.get("/v1/model").json()
        (row,) = client.post("/v1/predict?timeline=true", content=speech.read_bytes()).json()
        stream.send(speech.read_bytes()[44:])
        stream.send("end")
        (_, prediction, _), _ = receive_messages(stream)
        assert client.post("/v1/predict?prior=equal", content=speech.read_bytes()).status_code == 422
    (expected,) = emovote.predict(speech, model=ratings_model_file, timeline=True)
    assert (metadata["task"], metadata["names"]) == ("numbers", ["arousal", "valence"])
    assert (row["arousal"], row["valence_low"]) == (expected.values["arousal"], expected.intervals["valence"][0])
    assert prediction["row"] == pytest.approx(row | {"file": "live"}, abs=1e-5)

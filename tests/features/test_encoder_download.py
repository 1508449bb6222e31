"""Encoder downloads from a mock hub on the loopback interface, which serves Whisper tiny."""

import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors import safe_open

from emovote import EmovoteError
from emovote.core.storage import download
from emovote.features.encoders import hub as encoder_hub
from emovote.features.encoders.registry import create_family, find_checkpoint

TINY = "openai/whisper-tiny"
REVISION = encoder_hub.load_pins()[TINY].revision
MEGABYTE = 10**6
FIRST_LAYER_BYTES = 11.55 * MEGABYTE  # with the convolutions and the positions


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.tokens.append(self.headers["Authorization"])
        if server.tokens[-1] == "Bearer expired":
            self.send_error(401)
            return
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with server.file.open("rb") as stream:
            stream.seek(start)
            body = server.transform_body(stream.read(last + 1 - start))
        server.paths.add(self.path)
        if server.sent_bytes >= server.quota_bytes:
            self.send_error(503)
            return
        server.sent_bytes += len(body[: server.disconnect_after_bytes])
        self.send_response(server.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.disconnect_after_bytes])

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def weights_file():
    return encoder_hub.download_snapshot(TINY, None) / "model.safetensors"


@pytest.fixture
def hub(weights_file, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        vars(server).update(
            file=weights_file, paths=set(), sent_bytes=0, quota_bytes=np.inf, disconnect_after_bytes=None, status=206
        )
        server.tokens = []
        server.transform_body, server.url = bytes, f"http://127.0.0.1:{server.server_port}"
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_layers_in_use_are_downloaded_and_only_once(hub, weights_file, caplog):
    with caplog.at_level(logging.DEBUG, "emovote"):
        weights = create_family(find_checkpoint(TINY)).load_weights(1)
    assert hub.sent_bytes == pytest.approx(FIRST_LAYER_BYTES, rel=0.01)
    assert hub.paths == {f"/{TINY}/resolve/{REVISION}/model.safetensors"}
    assert [record.progress[1:] for record in caplog.records[1:]] == [(completed, 12) for completed in range(13)]
    with safe_open(weights_file, "numpy") as stored:
        for name in ("conv2.weight", "layers.0.fc1.bias"):
            assert np.array_equal(weights[name], stored.get_tensor(f"model.encoder.{name}"))
    hub.quota_bytes = 0
    assert len(find_checkpoint(TINY).fetch_weights(1)) == 2


def test_a_download_resumes_after_disconnects_and_in_the_next_run(hub):
    hub.disconnect_after_bytes, hub.quota_bytes = MEGABYTE, 8 * MEGABYTE
    with pytest.raises(EmovoteError, match="HTTP status 503"):
        find_checkpoint(TINY).fetch_weights(1)
    hub.disconnect_after_bytes, hub.quota_bytes = None, np.inf
    find_checkpoint(TINY).fetch_weights(1)
    assert hub.sent_bytes < 1.05 * FIRST_LAYER_BYTES


def test_corrupt_cached_file_is_downloaded_again(hub):
    front_end, _ = find_checkpoint(TINY).fetch_weights(1)
    content = front_end.read_bytes()
    front_end.write_bytes(content[:-1])
    assert find_checkpoint(TINY).fetch_weights(1)[0].read_bytes() == content


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ({"transform_body": lambda body: body[::-1] if len(body) > MEGABYTE else body}, "does not match its checksum"),
        ({"transform_body": lambda body: b"<html>Please sign in</html>"}, "not a safetensors file"),
        ({"transform_body": lambda body: b""}, "ConnectionError"),
        ({"status": 403}, "HTTP status 403"),
    ],
)
def test_invalid_download_reports_its_cause_and_leaves_no_files(hub, tmp_path, failure, message):
    vars(hub).update(failure)
    with pytest.raises(EmovoteError, match=message):
        find_checkpoint(TINY).fetch_weights(1)
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.partial")]


def test_mirror_without_range_requests_falls_back_to_a_full_download(hub, weights_file, monkeypatch):
    hub.status = 200
    monkeypatch.setattr(encoder_hub, "download_snapshot", lambda name, revision: weights_file.parent)
    assert find_checkpoint(TINY).fetch_weights(1) == (weights_file,)


def create_snapshot(tmp_path, name, revision):
    snapshot = tmp_path / "hub" / f"models--{name.replace('/', '--')}" / "snapshots" / revision
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "wav2vec2", "num_hidden_layers": 1}')
    return snapshot


def test_complete_file_in_the_hub_cache_is_used_unless_corrupt(hub, weights_file, tmp_path):
    copy = create_snapshot(tmp_path, TINY, REVISION) / "model.safetensors"
    copy.symlink_to(weights_file)
    assert (find_checkpoint(TINY).fetch_weights(1), hub.sent_bytes) == ((copy,), 0)
    copy.unlink()
    copy.write_bytes(b"damaged")
    assert copy not in find_checkpoint(TINY).fetch_weights(1)


def test_partially_cached_shards_trigger_a_download(hub, tmp_path, monkeypatch):
    snapshot = create_snapshot(tmp_path, "someone/model", "a" * 40)
    (snapshot / "model-00001-of-00002.safetensors").touch()

    def download_remaining_shard(name, revision):
        (snapshot / "model-00002-of-00002.safetensors").touch()
        return snapshot

    monkeypatch.setattr(encoder_hub, "download_snapshot", download_remaining_shard)
    checkpoint = find_checkpoint("someone/model", "a" * 40)
    assert (len(checkpoint.fetch_weights(1)), checkpoint.revision) == (2, "a" * 40)


def test_hub_environment_variables_are_honored(hub, tmp_path):
    def run_download(offline):
        code = f"from emovote.features.encoders.registry import find_checkpoint as f; f({TINY!r}).fetch_weights(1)"
        directories = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ASSETS_CACHE": str(tmp_path / "assets")}
        environment = os.environ | directories | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": offline}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    message = run_download(offline="1").stderr
    assert f"https://huggingface.co/{TINY}" in message
    assert "model=DIRECTORY" in message
    assert hub.sent_bytes == 0
    assert run_download(offline="0").returncode == run_download(offline="1").returncode == 0
    assert hub.sent_bytes == pytest.approx(FIRST_LAYER_BYTES, rel=0.01)


@pytest.mark.parametrize(("token", "last_header"), [("valid", "Bearer valid"), ("expired", None)])
def test_the_token_is_sent_and_an_expired_one_does_not_block_a_public_file(hub, monkeypatch, token, last_header):
    monkeypatch.setenv("HF_TOKEN", token)
    assert len(find_checkpoint(TINY).fetch_weights(1)) == 2
    assert (hub.tokens[0], hub.tokens[-1]) == (f"Bearer {token}", last_header)


COMMIT = "c" * 40


class RepositoryHandler(BaseHTTPRequestHandler):
    """The part of the hub's API that its client uses to download the model `someone/model`."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.requests.append((path, self.headers["User-Agent"]))
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        if self.headers["Authorization"] or "/someone/model" not in path:
            status = 401
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "someone/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif (name := path.rpartition("/")[2]) in files:
            body, headers["ETag"] = files[name], f'"{hashlib.sha256(files[name]).hexdigest()}"'
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def repository(tmp_path):
    """A mock hub. Its `run_client` prints a model's preprocessor settings from a new process."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RepositoryHandler) as server:
        server.requests = []
        server.files = {"config.json": b'{"model_type": "hubert", "num_hidden_layers": 1}', "model.safetensors": b"0"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}

        def run_client(name="someone/model", **variables):
            code = f"""
from huggingface_hub import constants
from emovote.features.encoders.registry import find_checkpoint
settings = dict(vars(constants))
print(find_checkpoint({name!r}).read_preprocessor())
assert vars(constants) == settings
"""
            command = [sys.executable, "-c", code]
            return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

        server.run_client = run_client
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("settings", [{}, {"do_normalize": False}])
def test_a_snapshot_download_has_no_telemetry_and_survives_huge_timeouts_and_an_expired_token(repository, settings):
    if settings:
        repository.files["preprocessor_config.json"] = json.dumps(settings).encode()
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), str(10**12))
    result = repository.run_client(HF_TOKEN="expired", **timeouts)
    assert (result.returncode, result.stdout) == (0, f"{settings}\n"), result.stderr
    assert all("/someone/model" in path and "torch" not in agent for path, agent in repository.requests)
    repository.requests.clear()
    assert (repository.run_client().stdout, repository.requests) == (f"{settings}\n", [])


def test_a_wrong_name_and_a_model_without_safetensors_get_specific_advice(repository):
    message = repository.run_client("someone/misspelled").stderr
    assert "(HTTP status 401). Check the name and revision" in message
    repository.files["pytorch_model.bin"] = repository.files.pop("model.safetensors")
    message = repository.run_client().stderr
    assert "refs/pr/" in message
    assert "save_pretrained" in message
    assert not any(path.endswith(".bin") for path, _ in repository.requests)

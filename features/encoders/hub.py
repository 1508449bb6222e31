"""Checkpoints from the model hub: the required layers of a pinned one, and a full snapshot of any other."""

import logging
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants

from emovote.core.errors import EmovoteError
from emovote.core.runtime.process import SharedSetting
from emovote.features.encoders.store import (
    build_write_error,
    get_checksum,
    get_store_directory,
    is_sha256,
    lock_directory,
)

log = logging.getLogger(__name__)

WEIGHTS_FILE, SHARD_PATTERN = "model.safetensors", "model-*-of-*.safetensors"
# poll() takes its timeout as 32-bit milliseconds, so the hub client raises OverflowError beyond 24 days.
_MAX_TIMEOUT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Pin:
    """An entry of pins.toml."""

    revision: str
    checksum: str
    shard_checksums: list[str]
    config: dict[str, Any]


@cache
def load_pins() -> dict[str, Pin]:
    entries = tomllib.loads(Path(__file__).with_name("pins.toml").read_text("utf-8"))
    return {name: Pin(**entry) for name, entry in entries.items()}


def fetch_pinned_weights(name: str, pin: Pin, layer_count: int) -> tuple[Path, ...]:
    """Return verified files with the first `layer_count` layers: shards, or a full copy in the hub's cache."""
    directory = get_store_directory() / name.replace("/", "--")
    shard_files = [directory / f"{checksum}.safetensors" for checksum in pin.shard_checksums[: layer_count + 1]]
    if not _find_missing_shards(shard_files):
        return tuple(shard_files)
    for revision in (pin.revision, None):
        snapshot = find_cached_snapshot(name, revision)
        if snapshot and _has_checksum(snapshot / WEIGHTS_FILE, pin.checksum):
            return (snapshot / WEIGHTS_FILE,)
    if _download_missing_shards(name, pin, shard_files):
        return tuple(shard_files)
    file = download_snapshot(name, pin.revision) / WEIGHTS_FILE
    verify_cached_file(file, pin.checksum)
    return (file,)


def _has_checksum(file: Path, checksum: str) -> bool:
    return file.is_file() and get_checksum(file) == checksum


def _find_missing_shards(shard_files: list[Path]) -> dict[int, Path]:
    return {index: file for index, file in enumerate(shard_files) if not _has_checksum(file, file.stem)}


def _download_missing_shards(name: str, pin: Pin, shard_files: list[Path]) -> bool:
    """Return False if the server, such as a simple mirror, does not support range requests."""
    from emovote.core.storage.download import DownloadError, RangeUnsupportedError, RemoteFile
    from emovote.features.encoders.shards import download_shards

    _require_online(name)
    url, directory = huggingface_hub.hf_hub_url(name, WEIGHTS_FILE, revision=pin.revision), shard_files[0].parent
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else huggingface_hub.get_token()
    timeout_seconds = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        with lock_directory(directory), RemoteFile(url, token=token, timeout_seconds=timeout_seconds) as remote:
            # Another process may have downloaded some shards while this one waited for the lock.
            download_shards(name, remote, _find_missing_shards(shard_files))
    except RangeUnsupportedError:
        return False
    except DownloadError as error:
        raise _build_download_error(name, error.cause, error.advice) from None
    except OSError as error:
        raise build_write_error(directory, f"the encoder {name}", error) from None
    return True


def find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the model's directory in the hub's cache. Its name is the commit hash."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    name_error = EmovoteError(f"{name}: this is neither a folder nor a hub name such as openai/whisper-base.")
    if "/" not in name:
        raise name_error
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise name_error from None
    config_file = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config_file).parent if isinstance(config_file, str) else None


def download_snapshot(name: str, revision: str | None) -> Path:
    """Download the model's config.json and safetensors weights into the hub's cache, and return their directory."""
    log.info("Downloading the encoder %s.", name)
    patterns = ["config.json", WEIGHTS_FILE, SHARD_PATTERN]
    download = partial(huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=patterns)
    return Path(_call_hub_client(name, download))


@cache
def fetch_optional_file(name: str, commit: str, file_name: str) -> Path | None:
    """Return a file of the model at `commit`, or None if it has none. The hub's cache records either outcome."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    cached_file = huggingface_hub.try_to_load_from_cache(name, file_name, revision=commit)
    if cached_file is not None:
        return Path(cached_file) if isinstance(cached_file, str) else None

    def download_file(token: bool | None) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file_name, revision=commit, token=token))
        except RemoteEntryNotFoundError:
            return None

    return _call_hub_client(name, download_file)


def _call_hub_client(name: str, download: Callable[..., Any], token: bool | None = None) -> Any:
    """Call `download(token=...)`, and once more anonymously if the hub rejects the stored token."""
    from emovote.core.storage.download import convert_http_error, find_http_response

    _require_online(name)
    try:
        with HUB_CLIENT_SETTINGS:
            return download(token=token)
    except Exception as error:  # the hub client raises its HTTP library's errors, which share no base with its own
        status = getattr(find_http_response(error), "status_code", None)
        if status == HTTPStatus.UNAUTHORIZED and token is None and huggingface_hub.get_token():
            return _call_hub_client(name, download, token=False)
        if status is None and isinstance(error, OSError) and error.filename:
            raise build_write_error(Path(constants.HF_HUB_CACHE), f"the encoder {name}", error) from None
        failure = convert_http_error(error)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            failure.advice = "Check the name and revision. A private or gated model needs a valid HF_TOKEN."
        raise _build_download_error(name, failure.cause, failure.advice) from None


@contextmanager
def _configure_hub_client() -> Iterator[None]:
    """Disable the hub client's telemetry and cap its timeouts. It has no per-call parameters for these."""
    settings = {
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS),
        "HF_HUB_DOWNLOAD_TIMEOUT": min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS),
    }
    original_settings = {name: getattr(constants, name) for name in settings}
    vars(constants).update(settings)
    try:
        yield
    finally:
        vars(constants).update(original_settings)


HUB_CLIENT_SETTINGS = SharedSetting(_configure_hub_client)


def verify_cached_file(file: Path, checksum: str | None = None) -> None:
    """The hub's cache links to a blob that is named after its expected checksum, but never verifies it."""
    expected = checksum or file.resolve().name
    if is_sha256(expected) and not _has_checksum(file, expected):
        raise EmovoteError(f"{file.resolve()}: these weights do not match their checksum. Delete them and try again.")


def _require_online(name: str) -> None:
    if constants.HF_HUB_OFFLINE:
        raise _build_download_error(name, "HF_HUB_OFFLINE is set", "Unset it to allow the download.")


def _build_download_error(name: str, cause: str, advice: str) -> EmovoteError:
    alternative = (
        f"You can also save the JSON files and model.safetensors from https://huggingface.co/{name} in a directory, "
        "and name it: --set features.encoder.encoder.model=DIRECTORY for a recipe, or --encoder DIRECTORY for predict."
    )
    summary = f"The encoder {name} is not on this machine and could not be downloaded ({cause})."
    return EmovoteError(" ".join(filter(None, (summary, advice, alternative))))

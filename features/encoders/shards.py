"""Downloading single layers of a Whisper encoder from a remote safetensors file, by range requests.

Shard 0 is the front end, and shard N is layer N. Each is saved as a safetensors file that is named after its SHA-256.
"""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emovote.core.runtime.progress import report_progress
from emovote.core.storage.download import DownloadError, RemoteFile
from emovote.core.storage.files import compute_file_digest

log = logging.getLogger(__name__)

_FRONT_END_PREFIXES = ("model.encoder.conv", "model.encoder.embed_positions.")
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
_MAX_HEADER_BYTES = 2**20
_MAX_SHARD_BYTES = 2**28
_MEGABYTE = 10**6


@dataclass(frozen=True)
class Shard:
    """A safetensors file that consists of `header` and the remote file's bytes from `start` up to `stop`."""

    header: bytes
    start: int
    stop: int

    @property
    def size(self) -> int:
        return len(self.header) + self.stop - self.start


def locate_shards(remote: RemoteFile, indices: Iterable[int]) -> list[Shard]:
    """Read the header of the remote safetensors file, and return the shard with each of the `indices`."""
    format_error = DownloadError(
        "the response is not a safetensors file", "Check HF_ENDPOINT, and whether a proxy requires a login."
    )
    header_length = int.from_bytes(b"".join(remote.read_range(0, _LENGTH_BYTES)), "little")
    if not 0 < header_length <= _MAX_HEADER_BYTES:
        raise format_error
    data_offset = _LENGTH_BYTES + header_length
    try:
        tensors = json.loads(b"".join(remote.read_range(_LENGTH_BYTES, data_offset)))
        return [_locate_shard(index, tensors, data_offset) for index in indices]
    except (ValueError, KeyError, TypeError, IndexError):
        raise format_error from None


def _locate_shard(index: int, tensors: dict[str, Any], data_offset: int) -> Shard:
    """The format sorts tensors by name, so those of one shard are contiguous."""
    prefixes = f"model.encoder.layers.{index - 1}." if index else _FRONT_END_PREFIXES
    selected = {name: dict(tensors[name]) for name in tensors if name.startswith(prefixes)}
    start = min(tensor["data_offsets"][0] for tensor in selected.values())
    stop = max(tensor["data_offsets"][1] for tensor in selected.values())
    if not 0 < stop - start <= _MAX_SHARD_BYTES:
        raise ValueError
    for tensor in selected.values():
        tensor["data_offsets"] = [offset - start for offset in tensor["data_offsets"]]
    header = json.dumps(selected, sort_keys=True).encode()
    return Shard(len(header).to_bytes(_LENGTH_BYTES, "little") + header, data_offset + start, data_offset + stop)


def download_shards(name: str, remote: RemoteFile, files: Mapping[int, Path]) -> None:
    """Download each shard index in `files` to its path, which is created only once the shard is verified."""
    if not files:
        return
    shards = locate_shards(remote, files)
    count_bytes = _create_progress_counter(name, sum(shard.size for shard in shards))
    for shard, file in zip(shards, files.values(), strict=True):
        _download_shard(remote, shard, file, count_bytes)


def _download_shard(remote: RemoteFile, shard: Shard, file: Path, count_bytes: Callable[[int], None]) -> None:
    partial_file = file.with_suffix(".partial")
    if not partial_file.exists() or not len(shard.header) <= partial_file.stat().st_size <= shard.size:
        partial_file.write_bytes(shard.header)
    with partial_file.open("ab") as stream:
        count_bytes(stream.tell())
        for chunk in remote.read_range(shard.start + stream.tell() - len(shard.header), shard.stop):
            count_bytes(stream.write(chunk))
    if compute_file_digest(partial_file) != file.stem:
        partial_file.unlink()
        raise DownloadError("a layer does not match its checksum", "It was deleted. Try again.")
    partial_file.replace(file)


def _create_progress_counter(name: str, total_bytes: int) -> Callable[[int], None]:
    """Return a function that accumulates a byte count, and reports progress once per megabyte."""
    total_megabytes = math.ceil(total_bytes / _MEGABYTE)
    received_bytes, reported_megabytes = 0, -1

    def count_bytes(byte_count: int) -> None:
        nonlocal received_bytes, reported_megabytes
        received_bytes += byte_count
        megabytes = total_megabytes * received_bytes // total_bytes
        if megabytes > reported_megabytes:
            report_progress(f"Downloading {name} (MB)", megabytes, total_megabytes)
            reported_megabytes = megabytes

    log.info("Downloading %d MB of the encoder %s. It is kept for later runs.", total_megabytes, name)
    count_bytes(0)
    return count_bytes

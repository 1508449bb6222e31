"""The cache of extracted features, unsupervised transforms and training checkpoints. It never holds predictions."""

import atexit
import errno
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Self

from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import FileInUseError, WriteError
from emovote.core.storage.state import State, read_state, write_state

log = logging.getLogger(__name__)

_READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
_FORMAT: dict[str, Any] = {"kind": "emovote cache entry", "version": 1}
_DEFAULT_GIGABYTES = 20.0
_ABANDONED_SECONDS = 3600
_TIMESTAMP_RESOLUTION_SECONDS = 2  # the timestamp resolution of some file systems
# The cache directory may also hold a user's files, so only files with these names are managed.
_ENTRY_NAME = re.compile(r"([0-9a-f]{16}-)?[0-9a-f]{32}[a-z]*\.entry")
_PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial\.entry")


def compute_cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True, order=True)
class _CacheFile:
    last_used: float
    size: int
    path: Path


@dataclass(frozen=True)
class Cache:
    """Entries are atomic and have checksums, so processes can share a cache, and a damaged entry is only a miss.

    Entries are grouped by `namespace`, such as an extractor's name. If `root` is read-only, new entries go to
    `temporary_root`, which is deleted when the process exits.
    """

    root: Path
    limit_bytes: int
    temporary_root: Path | None = None

    @classmethod
    def from_environment(cls) -> Self:
        gigabytes = os.environ.get("EMOVOTE_CACHE_GB") or _DEFAULT_GIGABYTES
        try:
            limit_bytes = int(float(gigabytes) * 2**30)
        except (ValueError, OverflowError):
            raise EmovoteError(f"EMOVOTE_CACHE_GB must be a number of gigabytes; got '{gigabytes}'.") from None
        root = os.environ.get("EMOVOTE_CACHE") or user_cache_path("emovote")
        return cls(Path(root).expanduser().absolute(), limit_bytes, _reserve_temporary_root())

    @property
    def download_directory(self) -> Path:
        return self.root / "corpora"

    def has_entry(self, namespace: str, key: str) -> bool:
        return any(map(os.path.isfile, self._list_paths(namespace, key)))

    def count_entries(self, namespace: str, max_count: int) -> int:
        """Return the number of entries in `namespace`, counting no further than `max_count`."""
        try:
            with os.scandir(self.root / "entries" / namespace) as entries:
                return sum(1 for _ in islice(entries, max_count))
        except OSError:
            return 0

    def get(self, namespace: str, key: str) -> State | None:
        for path in self._list_paths(namespace, key):
            try:
                entry = read_state(path, **_FORMAT)
            except (OSError, EmovoteError):
                continue
            with suppress(OSError):  # the cache may be read-only, or the entry may just have been pruned
                os.utime(path)
            return entry
        return None

    def put(self, namespace: str, key: str, entry: State) -> None:
        try:
            write_state(self._list_paths(namespace, key)[0], entry, **_FORMAT)
        except FileInUseError:  # another run is reading the same entry
            pass
        except WriteError as error:
            if error.cause.errno not in _READ_ONLY_ERRNOS or not self.temporary_root:
                advice = "Free some space, or move" if error.cause.errno in (errno.ENOSPC, errno.EDQUOT) else "Move"
                raise EmovoteError(f"{error} {advice} the cache with EMOVOTE_CACHE.") from None
            with suppress(FileExistsError):
                self.temporary_root.mkdir(mode=0o700)
                log.warning("The cache %s is read-only, so new features are not cached for later runs.", self.root)
            Cache(self.temporary_root, self.limit_bytes).put(namespace, key, entry)

    def measure_usage(self) -> dict[str, dict[str, int]]:
        usage: dict[str, dict[str, int]] = {}
        for file in self._iter_files(_ENTRY_NAME):
            counts = usage.setdefault(file.path.parent.name, {"entries": 0, "bytes": 0})
            counts["entries"] += 1
            counts["bytes"] += file.size
        return dict(sorted(usage.items()))

    def has_grown_since(self, timestamp: float) -> bool:
        return any(
            directory.stat().st_mtime > timestamp - _TIMESTAMP_RESOLUTION_SECONDS
            for directory in self._list_directories()
        )

    def prune(self, limit_bytes: int | None = None) -> None:
        """Delete abandoned partial files, and the least recently used entries until the rest fit in `limit_bytes`."""
        for file in self._iter_files(_PARTIAL_NAME):
            if file.last_used < time.time() - _ABANDONED_SECONDS:
                with suppress(OSError):  # another run may have deleted it, or the cache is read-only
                    file.path.unlink()
        entries = sorted(self._iter_files(_ENTRY_NAME))
        excess_bytes = sum(file.size for file in entries) - (self.limit_bytes if limit_bytes is None else limit_bytes)
        for file in entries:
            if excess_bytes <= 0:
                break
            if _has_entry_header(file.path):
                with suppress(OSError):  # another run may have deleted it, or on Windows may be reading it
                    file.path.unlink()
                excess_bytes -= file.size

    def clear(self) -> None:
        """Delete every entry, and raise if one remains because the cache is read-only."""
        self.prune(0)
        for file in self._iter_files(_ENTRY_NAME):
            if _has_entry_header(file.path):
                try:
                    file.path.unlink(missing_ok=True)
                except OSError as error:
                    raise EmovoteError(f"{file.path}: the cache could not be cleared ({error.strerror}).") from None

    def _list_paths(self, namespace: str, key: str) -> list[Path]:
        return [
            root.joinpath("entries", namespace, f"{key}.entry") for root in (self.root, self.temporary_root) if root
        ]

    def _list_directories(self) -> Iterable[Path]:
        return self.root.glob("entries/*/")

    def _iter_files(self, pattern: re.Pattern[str]) -> Iterator[_CacheFile]:
        for directory in self._list_directories():
            for file_name in filter(pattern.fullmatch, os.listdir(directory)):  # noqa: PTH208 - names are far cheaper
                with suppress(FileNotFoundError):  # another run may be pruning too
                    status = (directory / file_name).stat()
                    yield _CacheFile(status.st_mtime, status.st_size, directory / file_name)


@cache
def _reserve_temporary_root() -> Path | None:
    """Return an unguessable path for this process and its workers. It is created only when it is needed."""
    try:
        root = Path(tempfile.gettempdir(), f"emovote-{uuid.uuid4().hex}")
    except FileNotFoundError:  # a read-only container, in which `predict` needs neither directory
        return None
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _has_entry_header(path: Path) -> bool:
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == _FORMAT["kind"]
    except (OSError, SafetensorError):
        return False

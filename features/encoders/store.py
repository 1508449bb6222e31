"""The on-disk store of encoders: downloaded shards, compiled ONNX graphs and the cached checksums of large files."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from huggingface_hub import constants

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import compute_file_digest


def get_store_directory() -> Path:
    """Return our directory in the hub client's assets cache, which HF_HOME and HF_ASSETS_CACHE configure."""
    return Path(constants.HF_ASSETS_CACHE, "emovote", "encoders")


def build_write_error(directory: Path, description: str, error: OSError) -> EmovoteError:
    return EmovoteError(
        f"{directory}: {description} could not be saved ({error.strerror}). "
        "Set HF_HOME to a writable directory with free space."
    )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and hold an inter-process lock on it."""
    from filelock import FileLock

    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        yield


def get_checksum(file: Path) -> str:
    """Return the SHA-256 of `file`. It is cached on disk until the file is modified or replaced."""
    try:
        status = file.stat()
        return _load_checksum(file.resolve(), (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise EmovoteError(f"{file}: the encoder's weights cannot be read ({error.strerror}).") from None


@cache
def _load_checksum(file: Path, file_status: tuple[int, ...]) -> str:
    key = hashlib.sha256(ascii((str(file), file_status)).encode()).hexdigest()
    cache_file = get_store_directory() / "checksums" / key
    with suppress(OSError, ValueError):
        cached_checksum = cache_file.read_text("ascii")
        if is_sha256(cached_checksum):
            return cached_checksum
    checksum = compute_file_digest(file)
    with suppress(OSError):  # on a read-only disk, the next process hashes the file again
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(checksum, "ascii")
    return checksum


def is_sha256(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))

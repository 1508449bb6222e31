"""File primitives: atomic replacement, inter-process locks, digests and temporary copies."""

import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock

from emovote.core.errors import EmovoteError

# Windows error codes for "access denied" and "sharing violation", raised when another process has the target open.
_IN_USE_CODES = (5, 32)
# The total delay covers a virus scanner or a concurrent read, but not a file that is open in an editor.
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)


class FileInUseError(EmovoteError):
    """The file cannot be replaced while another program has it open."""


class WriteError(EmovoteError):
    """A failed write. `cause` has the operating system's error."""

    def __init__(self, path: str | os.PathLike[str], cause: OSError) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: could not be written ({self.cause.strerror or self.cause})."


@contextmanager
def translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise `WriteError` for `path`. An `OSError` would name a temporary file or, for a full disk, no file."""
    try:
        yield
    except OSError as error:
        raise WriteError(path, error) from None
    except WriteError as error:
        raise WriteError(path, error.cause) from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path` that replaces it only if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            replace_file(temporary_path, path)
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and retry while another process has `target` open."""
    for delay_seconds in (0, *_RETRY_SECONDS):
        if delay_seconds:
            time.sleep(delay_seconds)
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE_CODES:
                raise
    raise FileInUseError(f"{target}: it cannot be replaced, since another program has it open. Close it there.")


def validate_replaceable(path: Path) -> None:
    """Raise if `path` cannot be replaced. Renaming a file to itself fails in the same cases, and changes nothing."""
    try:
        replace_file(path, path)
    except OSError as error:
        raise EmovoteError(f"{path}: it cannot be replaced ({error.strerror or error}).") from None


@contextmanager
def acquire_lock(path: Path, *, blocking: bool) -> Iterator[None]:
    """Hold the lock file `path`. Without `blocking`, raise `filelock.Timeout` if another holder has it.

    Missing parent directories are created, and are removed afterwards if they are empty.
    """
    created_directories = list(takewhile(lambda parent: not os.path.lexists(parent), path.absolute().parents))
    lock = FileLock(path, timeout=-1 if blocking else 0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot unlink an open file; there, filelock does so on release
                    path.unlink()
    finally:
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


def compute_file_digest(path: str | Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of the file at `path`, reading it in constant memory."""
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def is_in_memory(source: object) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def read_content(source: Any) -> bytes:
    content = source.read() if hasattr(source, "read") else source
    return content.encode() if isinstance(content, str) else bytes(content)


@contextmanager
def create_temporary_file(content: bytes, name: str) -> Iterator[Path]:
    """Yield a temporary file for readers that need a path. Errors name it by `name`, without its directory."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        path.write_bytes(content)
        try:
            yield path
        except EmovoteError as error:
            raise EmovoteError(str(error).replace(directory + os.sep, "")) from None

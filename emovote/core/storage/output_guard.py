"""The one guard through which every command writes its outputs."""

import hashlib
import logging
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import Timeout

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import acquire_lock, compute_file_digest, replace_file, translate_write_errors
from emovote.core.storage.manifest import (
    FILE_RECORDS_NAME,
    MANIFEST_NAME,
    FileRecords,
    read_file_records,
    write_file_records,
)
from emovote.core.storage.output_paths import (
    INTERNAL_PREFIX,
    OutputPath,
    publish_directory,
    reject_empty_paths,
    validate_outputs,
    validate_publication,
)
from emovote.core.storage.state import read_state

log = logging.getLogger(__name__)

FileWriter = Callable[[Path], object]

_DIRECTORY_STAGING_PREFIX = f"{INTERNAL_PREFIX}partial-"
_EMPTY_FILE_DIGEST = hashlib.sha256().hexdigest()


class OutputConflictError(EmovoteError):
    """Another program created or changed an output after the command had started."""


class OutputGuard:
    """Locks and validates a command's outputs on entry, and validates each again before its final rename.

    Parameters
    ----------
    files : the output files. None is skipped.
    shared_files : output files that are too many to lock. Only the final rename detects a conflict on them.
    directories : the output directories, each of which holds one result.
    names : the files and subdirectories that each of `directories` will get.
    inputs : all that the command reads. No output may replace one of them.
    overwrite : whether to replace what emovote wrote earlier, provided that nobody has edited it.
    """

    def __init__(
        self,
        *,
        files: Sequence[OutputPath] = (),
        shared_files: Sequence[Path] = (),
        directories: Sequence[OutputPath] = (),
        names: Sequence[str] = (),
        inputs: Iterable[object] = (),
        overwrite: bool,
    ) -> None:
        reject_empty_paths(output=[*files, *directories])
        self._files = [Path(file) for file in files if file]
        self._shared_files = shared_files
        self._directories = [Path(directory) for directory in directories if directory]
        self._names, self._inputs, self._overwrite = names, inputs, overwrite
        self._initial_digests: dict[Path, str | None] = {}
        self._conflicts: list[str] = []
        self._locks = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as locks:
            locks.enter_context(self.lock_outputs())
            self.reserve_files([*self._files, *self._shared_files], overwrite=self._overwrite)
            self._locks = locks.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._locks.__exit__(*exception)

    @contextmanager
    def lock_outputs(self) -> Iterator[None]:
        """Like entering the guard, for a caller that calls `reserve_files` itself."""
        inputs = list(self._inputs)
        reject_empty_paths(input=inputs)
        self.validate_paths(inputs)
        with ExitStack() as locks:
            for file in self._files:
                locks.enter_context(lock_output(file, get_internal_path(file, "lock")))
            for directory in self._directories:
                locks.enter_context(lock_output(directory, directory / f"{INTERNAL_PREFIX}lock"))
                self._initial_digests[directory] = _get_digest(directory / MANIFEST_NAME)
            # Another command may have finished there before the lock was acquired.
            validate_outputs(directories=self._directories, names=self._names, overwrite=self._overwrite)
            yield
        if self._conflicts:
            raise OutputConflictError(" ".join(self._conflicts))

    def validate_paths(self, inputs: Iterable[object] = ()) -> None:
        """Reject outputs that collide or cannot be written. Call it again when more `inputs` are known."""
        files = [*self._files, *self._shared_files]
        validate_outputs(
            files=files, directories=self._directories, names=self._names, inputs=inputs, overwrite=self._overwrite
        )

    def reserve_files(self, paths: Iterable[Path], *, overwrite: bool, batch_id: str = "") -> None:
        """Reject existing files that may not be replaced, and record the state that the final rename expects.

        A file that the batch `batch_id` wrote may be replaced without `overwrite`.
        """
        read_records = cache(read_file_records)
        for path in paths:
            digest = self._initial_digests[path] = _get_digest(path)
            if digest is None:
                continue
            batch_ids = read_records(path.parent).get(path.name, {})
            if not (digest in batch_ids or digest == _EMPTY_FILE_DIGEST or _is_intact_model(path)):
                cause = "was changed after emovote wrote it" if batch_ids else "is not on record as emovote's output"
                raise EmovoteError(
                    f"{path} exists and {cause}, so not even `overwrite=True` replaces it. "
                    "Move or delete it, or name another path."
                )
            if not (overwrite or (batch_id and batch_ids.get(digest) == batch_id)):
                raise EmovoteError(f"{path} exists. Pass `overwrite=True` to replace it, or name another file.")

    def expect_digest(self, path: Path, digest: str) -> None:
        """Declare the content of an output that this command has itself written in place."""
        self._initial_digests[path] = digest

    def write_file(self, path: Path, write: FileWriter, *, batch_id: str = "") -> None:
        """Write one output. If `path` was taken meanwhile, keep the result under another name.

        That conflict is raised on leaving the guard, so that the command still writes its other outputs.
        """
        try:
            self.write_files({path: write}, batch_id=batch_id)
        except OutputConflictError as error:
            fallback_path = find_free_path(path, path.suffix)
            self._initial_digests[fallback_path] = None
            self.write_files({fallback_path: write})
            self._conflicts.append(f"{error} This command's result is in {fallback_path}.")

    def write_files(self, writers: Mapping[Path, FileWriter], *, batch_id: str = "") -> None:
        """Call each writer with a staging path, and publish what they create, one directory at a time."""
        paths_by_directory = defaultdict(list)
        for path in writers:
            paths_by_directory[path.parent].append(path)
        # In one order for all commands, so that of two with the same outputs only the first publishes any.
        for directory, paths in sorted(paths_by_directory.items()):
            with ExitStack() as stack:
                with translate_write_errors(paths[0]):
                    stack.enter_context(acquire_lock(directory / f"{INTERNAL_PREFIX}staging.lock", blocking=True))
                    staging = stack.enter_context(_create_staging(directory / f"{INTERNAL_PREFIX}staging"))
                for path in paths:
                    with translate_write_errors(path):
                        writers[path](staging / path.name)
                if staged_paths := [path for path in paths if (staging / path.name).exists()]:
                    with translate_write_errors(staged_paths[0]):
                        self._publish_files(staging, staged_paths, batch_id)

    def _publish_files(self, staging: Path, paths: Sequence[Path], batch_id: str) -> None:
        """The records are valid for the old and the new files throughout, so a kill orphans neither."""
        directory = staging.parent
        for path in paths:
            self._validate_unchanged(path, path)
        existing_names = {entry.name for entry in directory.iterdir()}
        old = {name: record for name, record in read_file_records(directory).items() if name in existing_names}
        new = {path.name: {compute_file_digest(staging / path.name): batch_id} for path in paths}
        both: FileRecords = {name: old.get(name, {}) | record for name, record in new.items()}
        # All that needs disk space comes first, so a full disk leaves the earlier files whole.
        pending_records, final_records = staging / f"{INTERNAL_PREFIX}pending", staging / f"{INTERNAL_PREFIX}final"
        write_file_records(pending_records, old | both)
        write_file_records(final_records, old | new)
        with suppress(PermissionError):  # reported below
            replace_file(pending_records, directory / FILE_RECORDS_NAME)
        for path in paths:
            self._validate_unchanged(path, path)
            replace_file(staging / path.name, path)
        try:
            replace_file(final_records, directory / FILE_RECORDS_NAME)
        except PermissionError:  # in a sticky directory such as /tmp
            log.warning("%s is another user's, so `overwrite=True` will not recognize this output.", FILE_RECORDS_NAME)

    @contextmanager
    def stage_directory(self, directory: Path) -> Iterator[Path]:
        """Yield a staging directory, whose files then move into `directory`, or on a conflict into a new one."""
        with translate_write_errors(directory):
            for abandoned in directory.glob(f"{_DIRECTORY_STAGING_PREFIX}*"):  # the lock excludes a live command's
                shutil.rmtree(abandoned, ignore_errors=True)
            with _create_staging(directory / f"{_DIRECTORY_STAGING_PREFIX}result") as staging:
                yield staging
                try:
                    self._validate_unchanged(directory, directory / MANIFEST_NAME)
                    validate_publication(staging, directory)
                except EmovoteError as error:
                    fallback_directory = find_free_path(directory.resolve(), "")
                    fallback_directory.mkdir()
                    publish_directory(staging, fallback_directory)
                    raise OutputConflictError(f"{error} This command's result is in {fallback_directory}.") from None
                publish_directory(staging, directory)

    def _validate_unchanged(self, output: Path, file: Path) -> None:
        if _get_digest(file) not in (None, self._initial_digests[output]):
            raise OutputConflictError(f"{output} was created or changed while this command ran, so it is not replaced.")


@contextmanager
def lock_output(output: Path, lock_path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with translate_write_errors(output):
            try:
                stack.enter_context(acquire_lock(lock_path, blocking=False))
            except Timeout:
                raise EmovoteError(
                    f"{output}: another emovote command is writing this output. Wait for it, or name another path."
                ) from None
        yield


def get_internal_path(output: Path, purpose: str) -> Path:
    """Return a hidden path beside `output`. Its name is short, however long the output's is."""
    name_digest = hashlib.sha256(os.fsencode(output.name.casefold())).hexdigest()[:16]
    return output.with_name(f"{INTERNAL_PREFIX}{name_digest}.{purpose}")


def find_free_path(path: Path, suffix: str) -> Path:
    """Return the first of NAME-2, NAME-3 and so on, with `suffix` after the number, that does not exist."""
    stem = path.name.removesuffix(suffix)
    candidates = (path.with_name(f"{stem}-{index}{suffix}") for index in count(2))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


@contextmanager
def _create_staging(staging: Path) -> Iterator[Path]:
    """The caller holds a lock, so whatever is at `staging` was left by a killed command."""
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _get_digest(path: Path) -> str | None:
    """Return None if nothing is at `path`, and "" for a symbolic link, a directory or an unreadable file."""
    if not os.path.lexists(path):
        return None
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            return compute_file_digest(path)
    return ""


def _is_intact_model(path: Path) -> bool:
    """A model carries its own checksum, so one that was copied, or that an earlier release wrote, needs no record."""
    try:
        return not path.is_symlink() and bool(read_state(path, kind="emovote model", version=sys.maxsize))
    except (OSError, EmovoteError):
        return False

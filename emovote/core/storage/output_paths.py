"""The checks on a command's output paths, and the publication of an output directory. `OutputGuard` applies them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import compute_file_digest, replace_file, validate_replaceable
from emovote.core.storage.manifest import MANIFEST_NAME, Manifest

OutputPath = str | os.PathLike[str] | None
# Locks, staging directories, journals and records all start with this.
INTERNAL_PREFIX = ".emovote-"


def validate_outputs(
    *,
    files: Iterable[OutputPath] = (),
    directories: Iterable[OutputPath] = (),
    names: Sequence[str] = (),
    inputs: Iterable[object] = (),
    overwrite: bool = False,
) -> None:
    """Validate a command's output paths before its work starts. Nothing is written.

    `names` are the files and subdirectories that each output directory will receive. `inputs` is all that the command
    reads; a run directory stands for its files. None outputs and non-path inputs are skipped. `overwrite` applies
    to the directories only: the caller decides whether an existing file may be replaced.
    """
    file_paths = [Path(file) for file in files if file]
    directory_paths = [Path(directory) for directory in directories if directory]
    try:
        write_sets = [(file, [file]) for file in file_paths]
        write_sets += [(directory, _list_affected_paths(directory, names)) for directory in directory_paths]
        _validate_disjoint(write_sets)
        _validate_not_inputs([*directory_paths, *(path for _, paths in write_sets for path in paths)], inputs)
        for file in file_paths:
            _validate_file(file)
        for directory in directory_paths:
            _validate_directory(directory, names, overwrite)
    except OSError as error:
        raise EmovoteError(f"{error.filename}: the result cannot be written there ({error.strerror}).") from None


def reject_empty_paths(**paths: object) -> None:
    """Raise for a parameter that is or contains "", which `Path` would read as the working directory."""
    for parameter, value in paths.items():
        values = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(path, str) and not path.strip() for path in values):
            raise EmovoteError(f"{parameter} must be a path, but is an empty string.")


def _list_affected_paths(directory: Path, names: Sequence[str]) -> list[Path]:
    """List the paths that writing a result to `directory` would replace or remove."""
    return [directory / name for name in (MANIFEST_NAME, *names, *Manifest.read(directory).digests)]


def _validate_disjoint(write_sets: Sequence[tuple[Path, list[Path]]]) -> None:
    """Raise if two outputs collide. Each is paired with the paths that it writes."""
    canonicalize = cache(_normalize_path)
    index_by_key: dict[object, int] = {}
    for index, (output, _) in enumerate(write_sets):
        for key in filter(None, (canonicalize(output), _get_file_id(output))):
            if index_by_key.setdefault(key, index) != index:
                other = write_sets[index_by_key[key]][0]
                raise EmovoteError(f"{other} and {output}: two results cannot go to one path. Give each its own.")
    writer_indices = defaultdict(set)
    for index, (_, written_paths) in enumerate(write_sets):
        for path in written_paths:
            writer_indices[canonicalize(path)].add(index)
    for index, (output, _) in enumerate(write_sets):
        for path in (canonicalize(output), *canonicalize(output).parents):
            if other_indices := writer_indices.get(path, set()) - {index}:
                other = write_sets[min(other_indices)][0]
                raise EmovoteError(f"{output}: {other} would be written there too. Give one of them another path.")


def _normalize_path(path: Path) -> Path:
    """Normalize links, Unicode and case, since results are copied to case-insensitive file systems."""
    return Path(unicodedata.normalize("NFC", os.path.realpath(path)).casefold())


def _get_file_id(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the device and inode of an existing file, which all its links share."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a corpus's files would triple the time
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _validate_not_inputs(outputs: Sequence[Path], inputs: Iterable[object]) -> None:
    existing = {_get_file_id(path): path for path in outputs}
    existing.pop(None, None)
    if not existing:
        return
    for source in _iter_input_paths(inputs):
        output = existing.get(_get_file_id(source))
        if output:
            raise EmovoteError(f"{output}: this is also an input. Name another path for the result.")


def _iter_input_paths(inputs: Iterable[object]) -> Iterator[str | os.PathLike[str]]:
    for source in inputs:
        if not isinstance(source, str | os.PathLike):
            continue
        yield source
        if os.path.isdir(source):  # noqa: PTH112 - unlike Path's, it takes any text without raising
            directory = Path(source)
            yield from _list_affected_paths(directory, ())
            yield from directory.glob("*.safetensors")  # a run opens from this file alone, without its manifest


def _validate_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise EmovoteError(f"{path}: this is a {'directory' if path.is_dir() else 'device or a pipe'}; name a file.")
    _validate_writable(path.parent)
    if os.path.lexists(path):
        validate_replaceable(path)


def _validate_directory(directory: Path, names: Sequence[str], overwrite: bool) -> None:
    _validate_writable(directory)
    if not directory.is_dir():
        return
    manifest = Manifest.read(directory)
    if not overwrite:
        _validate_unused(manifest)
    for name in names:
        if (directory / name).is_dir():
            _validate_managed(manifest, [file for file in manifest.digests if file.startswith(f"{name}/")])
        else:
            _validate_managed(manifest, [name])


def _validate_unused(manifest: Manifest) -> None:
    """Raise unless the directory is empty or holds only the files of an unfinished run."""
    entries = {entry.name for entry in manifest.directory.iterdir() if not entry.name.startswith(INTERNAL_PREFIX)}
    managed_entries = {MANIFEST_NAME, *(Path(name).parts[0] for name in manifest.digests)}
    if manifest.finished or entries - managed_entries:
        contents = "an earlier result" if manifest.finished else "other files"
        raise EmovoteError(
            f"{manifest.directory} exists and holds {contents}. Pass `overwrite=True` to write there, "
            "or name another directory."
        )


def _validate_managed(manifest: Manifest, names: Iterable[str]) -> None:
    """Raise if a user created or edited any of the files `names`."""
    for name in names:
        path = manifest.directory / name
        if not os.path.lexists(path):
            continue
        if not manifest.is_managed(name):
            cause = "was changed after emovote wrote it" if name in manifest.digests else "was not written by emovote"
            raise EmovoteError(
                f"{path}: this {cause}, so not even `overwrite=True` replaces it. Move it, or name another directory."
            )
        validate_replaceable(path)


def _validate_writable(directory: Path) -> None:
    nearest = next(
        ancestor for ancestor in (directory.absolute(), *directory.absolute().parents) if os.path.lexists(ancestor)
    )
    if not nearest.is_dir():
        raise EmovoteError(f"{nearest}: this is a file, where a directory is needed for the result.")
    if not os.access(nearest, os.W_OK):
        raise EmovoteError(f"{nearest}: there is no permission to write the result here.")


def validate_publication(staging: Path, directory: Path) -> None:
    """Raise if a file of `staging` would replace one in `directory` that a user created or edited."""
    names = [file.relative_to(staging).as_posix() for file in sorted(staging.rglob("*")) if file.is_file()]
    _validate_managed(Manifest.read(directory), names)


def publish_directory(staging: Path, directory: Path) -> None:
    """Move the files of `staging` into `directory`, replacing the previous result and keeping the user's files."""
    staged = sorted(file for file in staging.rglob("*") if file.is_file())
    new = {file.relative_to(staging).as_posix(): [compute_file_digest(file)] for file in staged}
    previous = Manifest.read(directory)
    old = {name: [compute_file_digest(directory / name)] for name in previous.digests if previous.is_managed(name)}
    combined = {name: old.get(name, []) + new.get(name, []) for name in old | new}
    # All that needs disk space comes first, so a full disk leaves the earlier result whole.
    Manifest(directory, combined, finished=False).write(staging / "moving")
    Manifest(directory, new, finished=True).write(staging / "moved")
    for name in new:
        _validate_writable((directory / name).parent)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    replace_file(staging / "moving", directory / MANIFEST_NAME)
    for name in new:
        replace_file(staging / name, directory / name)
    for name in old.keys() - new.keys():
        _remove_file(directory, name)
    replace_file(staging / "moved", directory / MANIFEST_NAME)


def _remove_file(directory: Path, name: str) -> None:
    """Remove a file and the subdirectories that become empty."""
    (directory / name).unlink(missing_ok=True)
    with suppress(OSError):
        for subdirectory in Path(name).parents[:-1]:
            (directory / subdirectory).rmdir()

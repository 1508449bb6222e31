"""Index the files below a directory, and normalize and match their paths."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from emovote.audio.io.containers import AUDIO_SUFFIXES
from emovote.core.text import format_count, format_list

# Files that identify an audformat database and a Kaldi data directory.
DATABASE_FILES = ("db.yaml", "wav.scp")

_SYSTEM_FILE_NAMES = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir", "Thumbs.db", "desktop.ini"}
_HIDDEN_PREFIXES = (".", "~$")  # "~$" starts a Microsoft Office lock file


@dataclass
class DirectoryIndex:
    """The absolute paths below `root`, sorted. The files in `duplicate_directories` are excluded."""

    root: Path
    audio_files: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    duplicate_directories: set[Path] = field(default_factory=set)

    def get_subdirectories(self, file: Path) -> tuple[str, ...]:
        return file.parts[len(self.root.parts) : -1]


def make_absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would replace the name of a symlink


def resolve_path(directory: Path, name: str) -> Path:
    """Resolve a POSIX or Windows path against `directory`, without following symlinks."""
    return Path(join_path(os.fspath(directory.absolute()), name))


def join_path(directory: str, name: str) -> str:
    """Like `resolve_path`, for strings. This runs for each row, and `Path` is ten times slower."""
    return os.path.normpath(os.path.join(directory, os.path.expanduser(name.replace("\\", "/"))))  # noqa: PTH111, PTH118


def split_audio_suffix(name: str) -> tuple[str, str]:
    """Return the stem and the lower-case audio suffix. Any other suffix stays in the stem."""
    stem, dot, suffix = name.rpartition(".")
    suffix = dot + suffix.lower()
    return (stem, suffix) if suffix in AUDIO_SUFFIXES else (name, "")


def has_audio_suffix(name: str) -> bool:
    return bool(split_audio_suffix(name)[1])


def get_relative_name(file: str | Path, directory: Path) -> str:
    """Return `file` relative to `directory`, with forward slashes. A path outside it is not shortened."""
    return os.fspath(file).removeprefix(os.fspath(directory).rstrip(os.sep) + os.sep).replace(os.sep, "/")


def is_excluded(file: str | Path, directory: Path, globs: Sequence[str]) -> bool:
    """Return whether a glob matches `file`, one of its parents below `directory`, or its path as typed in a shell."""
    name, full_path = get_relative_name(file, directory).casefold(), Path(file).as_posix().casefold()
    for glob in globs:
        pattern = glob.replace("\\", "/").casefold().removeprefix("./").replace("**/", "").strip("/")
        if fnmatchcase(f"/{name}/", f"*/{pattern}/*"):
            return True
        if (
            "/" in pattern
            and pattern[0] != "*"
            and fnmatchcase(f"{full_path}/", f"{make_absolute(glob).as_posix().casefold()}/*")
        ):
            return True
    return False


def index_directory(directory: Path, exclude: Sequence[str] = (), *, strict: bool = True) -> DirectoryIndex:
    """Index `directory`, without hidden and system files. With `strict`, an unreadable directory is an error."""
    index, excluded_count = DirectoryIndex(make_absolute(directory)), 0
    for file in sorted(_iter_files(index.root, strict), key=lambda file: file.parts):
        if exclude and is_excluded(file, index.root, exclude):
            excluded_count += 1
        elif has_audio_suffix(file.name):
            index.audio_files.append(file)
        else:
            index.other_files.append(file)
    if exclude:
        index.notes.append(f"`exclude` matched {format_count(excluded_count, 'file')}.")
    return index


def _iter_files(directory: Path, strict: bool) -> Iterator[Path]:
    def handle_error(error: OSError) -> None:
        if strict:
            raise error

    visited = set()
    for parent, subdirectories, names in os.walk(directory, onerror=handle_error, followlinks=True):
        visited.add(os.path.realpath(parent))
        visible_names = filter(_is_visible, sorted(subdirectories))
        subdirectories[:] = [name for name in visible_names if os.path.realpath(Path(parent, name)) not in visited]
        yield from map(Path(parent).joinpath, filter(_is_visible, names))


def _is_visible(name: str) -> bool:
    return not name.startswith(_HIDDEN_PREFIXES) and name not in _SYSTEM_FILE_NAMES


def describe_skipped_files(files: Sequence[Path]) -> list[str]:
    """Return a note on the non-audio `files`, or an empty list if there are none."""
    if not files:
        return []
    suffixes = sorted({file.suffix.lower() or "no extension" for file in files})
    return [f"Skipped {format_count(len(files), 'file')} with a non-audio extension ({format_list(suffixes, 6)})."]

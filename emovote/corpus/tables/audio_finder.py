"""Resolve the file names in a table to audio files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from emovote.corpus.files import (
    get_relative_name,
    index_directory,
    is_excluded,
    join_path,
    make_absolute,
    split_audio_suffix,
)
from emovote.corpus.formats.subdirectories import exclude_duplicate_directories

# Toolkits keep tables a few levels below the base directory of their paths, as in data/emodb/fold_1.
_MAX_PARENT_LEVELS = 3
_URL_PREFIX = re.compile(r"^[a-z][a-z0-9]+://[^/]*|.*\?d=")
_ANNOTATION_SUFFIX = re.compile(r"\.(eaf|textgrid)$", re.IGNORECASE)  # ELAN's exports name the annotation file
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds this to each file's name


class SearchStrategy(NamedTuple):
    """A lookup strategy. `find` returns all files that match a name, and `note` reports a non-default strategy."""

    find: Callable[[str], list[str]]
    note: str = ""
    is_heuristic: bool = False


def _normalize_key(name: str) -> str:
    """Normalize case and Unicode composition, which the file systems of Windows and macOS ignore."""
    return unicodedata.normalize("NFC", name).casefold()


class AudioFinder:
    """Find files relative to `root` or below it. The directory is indexed only if a name is not an existing path.

    With `confined`, the user specified the audio directory, so a path outside it is not followed.
    """

    def __init__(self, root: Path, exclude: Sequence[str] = (), *, confined: bool = False) -> None:
        self.root, self.exclude, self.confined = make_absolute(root), exclude, confined
        self._root_name = os.fspath(self.root)
        self._stems_by_directory: dict[str, dict[str, list[str]]] = {}

    def resolve_name(self, name: str) -> str:
        """Return the path that `name` literally denotes, whether or not it exists."""
        return join_path(self._root_name, name)

    def select_strategy(self, names: Sequence[str]) -> SearchStrategy:
        """Return the strategy that finds most `names`. A column has one strategy, so a missing file stays missing."""
        best_search, best_count = SearchStrategy(self._find_under_root), 0
        for search in (best_search, *self._list_fallback_searches()):
            count = sum(1 for name in names if search.find(name))
            if count > best_count:
                best_search, best_count = search, count
            if best_count == len(names):
                break
        if best_count:
            return best_search
        if not any(map(self._find_relocated, names)):
            return best_search._replace(
                note=f"The listed files are not in {self.root}. Set `audio` to their directory."
            )
        return SearchStrategy(
            self._find_relocated,
            f"The listed paths do not exist, so the files were found by name in {self.root}.",
            is_heuristic=True,
        )

    def _find_literal(self, name: str) -> list[str]:
        path = self.resolve_name(name)
        return [path] if self._is_allowed_path(path) and os.path.isfile(path) else []  # noqa: PTH113

    def _is_allowed_path(self, path: str) -> bool:
        return not self.confined or path.startswith(self._root_name.rstrip(os.sep) + os.sep)

    def _find_under_root(self, name: str) -> list[str]:
        files = self._find_literal(name)
        if files:
            return files
        stem, suffix = split_audio_suffix(name.replace("\\", "/").removeprefix("./"))
        directory, base_name = os.path.split(self.resolve_name(stem))
        if "/" in stem and self._is_allowed_path(self.resolve_name(stem)) and os.path.isdir(directory):  # noqa: PTH112
            files = self._index_stems(directory).get(_normalize_key(base_name), [])
        else:
            files = self._files_by_tail.get(_normalize_key(stem), [])
        return [file for file in files if file.lower().endswith(suffix)]

    def _list_fallback_searches(self) -> list[SearchStrategy]:
        bases = [] if self.confined else dict.fromkeys([*self.root.parents[:_MAX_PARENT_LEVELS], Path.cwd()])
        return [
            SearchStrategy(partial(_find_relative_to, os.fspath(base)), f"The listed paths are relative to {base}.")
            for base in bases
        ]

    def _find_relocated(self, name: str) -> list[str]:
        """Match by the longest trailing path. `name` may be from another machine, be a URL, or have another suffix."""
        if _URL_PREFIX.match(name):
            name = unquote(_URL_PREFIX.sub("", name).partition("?")[0])
        stem, suffix = split_audio_suffix(_ANNOTATION_SUFFIX.sub("", name).replace("\\", "/"))
        *directories, base_name = _normalize_key(stem).split("/")
        files = self._match_longest_tail(directories, base_name)
        if not files and _UPLOAD_PREFIX.match(base_name):
            files = self._match_longest_tail([], _UPLOAD_PREFIX.sub("", base_name))
        return [file for file in files if file.lower().endswith(suffix)] or files

    def _match_longest_tail(self, directories: list[str], base_name: str) -> list[str]:
        for start in range(len(directories) + 1):
            files = self._files_by_tail.get("/".join([*directories[start:], base_name]))
            if files:
                # If the directory anger exists, anger/1.wav is missing, and must not match sadness/1.wav.
                return [] if start and directories[start - 1] in self._subdirectory_names else files
        return []

    def _index_stems(self, directory: str) -> dict[str, list[str]]:
        if directory not in self._stems_by_directory:
            stems = self._stems_by_directory[directory] = defaultdict(list)
            for file in sorted(Path(directory).glob("*")):
                stem, suffix = split_audio_suffix(file.name)
                if suffix and not is_excluded(file, self.root, self.exclude):
                    stems[_normalize_key(stem)].append(os.fspath(file))
        return self._stems_by_directory[directory]

    @cached_property
    def _audio_files(self) -> list[Path]:
        return exclude_duplicate_directories(index_directory(self.root, self.exclude, strict=False)).audio_files

    @cached_property
    def _files_by_tail(self) -> dict[str, list[str]]:
        """The files by their trailing paths: a/b/c.wav is under c, b/c and a/b/c."""
        files = defaultdict(list)
        for file in map(os.fspath, self._audio_files):
            parts = _normalize_key(split_audio_suffix(get_relative_name(file, self.root))[0]).split("/")
            for start in range(len(parts)):
                files["/".join(parts[start:])].append(file)
        return files

    @cached_property
    def _subdirectory_names(self) -> set[str]:
        return {_normalize_key(file.parent.name) for file in self._audio_files if file.parent != self.root}


def _find_relative_to(base: str, name: str) -> list[str]:
    path = join_path(base, name)
    return [path] if os.path.isfile(path) else []  # noqa: PTH113

"""Interpret the subdirectories of a corpus as classes, speakers, partitions, wrappers or duplicates."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from emovote.core.storage.files import compute_file_digest
from emovote.core.text import format_count
from emovote.corpus.columns.partitions import find_directory_partition, is_partitioning, parse_partition
from emovote.corpus.files import DirectoryIndex, get_relative_name
from emovote.corpus.labels import get_canonical_emotion
from emovote.corpus.records import Cells

# The directory names between the corpus root and a file.
PathParts = tuple[str, ...]

_WRAPPER_NAME = re.compile("audios?|wavs?|flac|mp3|data|clips|files|recordings|sounds|speech|samples", re.IGNORECASE)
# If all top-level directories match one pattern, they fill its column instead of the label.
_NON_LABEL_PATTERNS = {
    "speaker": re.compile(r"(actor|speaker|spk|spkr|subject|participant|talker)[\W_]*[a-z]?\d+", re.IGNORECASE),
    "session": re.compile(r"(session|ses)[\W_]*\d+", re.IGNORECASE),
    "fold": re.compile(r"fold[\W_]*\d+", re.IGNORECASE),
    "folder": _WRAPPER_NAME,
}
_COPY_NAME = re.compile(r"(copy of )?(?P<name>.+?)([ _-]+(copy|kopie|backup|bak|old))?( ?\(\d+\)| \d)?")


def strip_wrappers(paths: Collection[PathParts]) -> dict[PathParts, PathParts]:
    """Map each path to itself without its partition and without the directories that contain the whole corpus."""
    is_partitioned = is_partitioning({find_directory_partition(path) for path in paths})
    stripped = {path: tuple(name for name in path if not (is_partitioned and parse_partition(name))) for path in paths}
    while _has_wrapper([path for path in stripped.values() if path]):
        stripped = {path: parts[1:] for path, parts in stripped.items()}
    return stripped


def _has_wrapper(paths: Collection[PathParts]) -> bool:
    """Return whether the only top-level directory is a wrapper and not a class.

    It is a class if it is an emotion, or if it directly contains files and is not named like `audio`.
    """
    top_names = {path[0] for path in paths}
    if len(top_names) != 1 or any(map(get_canonical_emotion, top_names)):
        return False
    return any(map(_WRAPPER_NAME.fullmatch, top_names)) or all(len(path) > 1 for path in paths)


def parse_subdirectories(paths: Collection[PathParts]) -> tuple[dict[PathParts, Cells], list[str]]:
    """Return the cells that each path assigns to its files, and notes for the user."""
    stripped = strip_wrappers(paths)
    top_names = {parts[0] for parts in stripped.values() if parts}
    depth = _find_emotion_depth(stripped.values())
    for column, pattern in _NON_LABEL_PATTERNS.items():
        if all(map(pattern.fullmatch, top_names)):
            return _build_cells(stripped, {column: 0, "label": depth or 1}), []
    if depth and _has_repeated_emotions(stripped.values(), depth):
        note = 'The classes are the inner directories. If the outer ones are speakers, pass `speaker="folder"`.'
        return _build_cells(stripped, {"folder": 0, "label": depth}), [note]
    return _build_cells(stripped, {"label": 0}), _describe_compound_names(top_names)


def _describe_compound_names(names: Collection[str]) -> list[str]:
    """Return a note if the directories are named SPEAKER_EMOTION, as in TESS."""
    emotions = list(filter(None, (get_canonical_emotion(name.partition("_")[2]) for name in sorted(names))))
    if 2 * len(emotions) > len(names) and len(set(emotions)) < len(emotions):
        return [
            "Each directory is a class. If the names consist of a speaker and a class, pass "
            "`pattern='{speaker}_{label}/*'`."
        ]
    return []


def _has_repeated_emotions(paths: Collection[PathParts], depth: int) -> bool:
    """Return whether an emotion is under several top-level directories. Otherwise, those group the emotions."""
    pairs = {(path[0], path[depth].casefold()) for path in paths if len(path) > depth}
    return len(pairs) > len({emotion for _, emotion in pairs})


def _find_emotion_depth(paths: Collection[PathParts]) -> int:
    """Return the first depth at which most directory names are emotions, or 0."""
    for depth in range(max(map(len, paths))):
        names = {path[depth] for path in paths if len(path) > depth}
        if 2 * sum(1 for name in names if get_canonical_emotion(name)) > len(names):
            return depth
    return 0


def _build_cells(stripped: Mapping[PathParts, PathParts], depth_by_column: Mapping[str, int]) -> dict[PathParts, Cells]:
    return {
        path: {column: parts[depth] for column, depth in depth_by_column.items() if depth < len(parts)}
        for path, parts in stripped.items()
    }


def exclude_duplicate_directories(index: DirectoryIndex) -> DirectoryIndex:
    """Return `index` without the directories whose audio is a byte-for-byte copy of another directory's."""
    duplicates = _find_duplicate_directories(index)
    if not duplicates:
        return index
    audio_files = [file for file in index.audio_files if file.parent not in duplicates]
    other_files = [file for file in index.other_files if file.parent not in duplicates]
    duplicate, original = (get_relative_name(directory, index.root.parent) for directory in min(duplicates.items()))
    note = (
        f"Skipped {format_count(len(index.audio_files) - len(audio_files), 'file')} in duplicate directories: "
        f"{duplicate} is a copy of {original}."
    )
    return DirectoryIndex(index.root, audio_files, other_files, [*index.notes, note], set(duplicates))


def _find_duplicate_directories(index: DirectoryIndex) -> dict[Path, Path]:
    """Map each duplicate to its original, which is the directory with the shortest path."""
    names_by_directory = defaultdict(list)
    for file in index.audio_files:
        names_by_directory[file.parent].append(file.name)
    directories_by_names = defaultdict(list)
    for directory in sorted(names_by_directory, key=lambda path: (len(path.parts), len(str(path)), path)):
        directories_by_names[tuple(names_by_directory[directory])].append(directory)
    duplicates = {}
    for names, directories in directories_by_names.items():
        for original, candidate in _iter_candidate_pairs(directories, names[0]):
            if _is_likely_copy(index, original, candidate) and _has_identical_files(original, candidate, names):
                duplicates[candidate] = original
    return duplicates


def _iter_candidate_pairs(directories: Sequence[Path], file_name: str) -> Iterator[tuple[Path, Path]]:
    """Yield pairs of directories in which `file_name` has one digest. Comparing all pairs would be quadratic."""
    if len(directories) < 2:
        return
    first_by_digest: dict[str, Path] = {}
    for directory in directories:
        file = directory / file_name
        if file.is_file() and file.stat().st_size and os.access(file, os.R_OK):
            original = first_by_digest.setdefault(compute_file_digest(file), directory)
            if original != directory:
                yield original, directory


def _is_likely_copy(index: DirectoryIndex, original: Path, candidate: Path) -> bool:
    """Compare names and locations. Identical audio in another class or partition is a data issue to report."""
    partitions = {find_directory_partition(path.parts[len(index.root.parts) :]) for path in (original, candidate)}
    if len(partitions) > 1:
        return False
    name = candidate.name.casefold()
    match = _COPY_NAME.fullmatch(name)
    return original in candidate.parents or original.name.casefold() in (name, match and match["name"])


def _has_identical_files(original: Path, candidate: Path, names: Sequence[str]) -> bool:
    identical_names, _, _ = filecmp.cmpfiles(original, candidate, names, shallow=False)
    return len(identical_names) == len(names)

"""Find and read the metadata table, or the set of tables, that lists a directory's audio."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.storage.prediction_files import is_output_table
from emovote.core.text import format_count, format_list, normalize_name
from emovote.corpus.columns.names import has_labels, list_columns, sample_evenly
from emovote.corpus.columns.partitions import find_directory_partition, find_partition_in_name
from emovote.corpus.files import DirectoryIndex, get_relative_name
from emovote.corpus.records import CorpusOptions, NotACorpusTableError, RawCorpus
from emovote.corpus.tables.audio_finder import AudioFinder
from emovote.corpus.tables.audio_paths import create_finder, read_table_corpus, set_partition
from emovote.corpus.tables.readers import is_table
from emovote.corpus.tables.spreadsheets import WORKBOOK_SUFFIXES

# Most files with these suffixes are not tables, so one that does not parse is skipped.
_GENERIC_SUFFIXES = (".txt", ".json")
_MAX_DEPTH = 3
_MAX_TABLE_COUNT = 2000
_SAMPLED_ROW_COUNT = 40


def read_metadata_tables(index: DirectoryIndex, options: CorpusOptions) -> RawCorpus | None:
    """Read the shallowest tables that reference existing audio. Return None if there are none."""
    finders: dict[Path, AudioFinder] = {}
    tables = [path for path in index.other_files if is_table(path) and path.is_file()]
    selected_paths = _select_tables(tables, index, options.table)
    table_options = replace(options, table=()) if selected_paths else options
    for paths in [selected_paths] if selected_paths else _group_by_depth(tables, index):
        corpora = {
            path: _read_candidate_table(path, index, table_options, finders, is_selected=bool(selected_paths))
            for path in paths
        }
        preferred = _select_preferred(
            {path: raw_corpus for path, raw_corpus in corpora.items() if raw_corpus}, index, options
        )
        if preferred:
            return _merge_corpora(preferred, index, is_selected=bool(options.table))
    if options.table:
        raise EmovoteError(f"{index.root}: the table '{options.table[0]}' references no existing audio file.")
    return None


def _select_tables(tables: Sequence[Path], index: DirectoryIndex, globs: Sequence[str]) -> list[Path]:
    """Return the tables that match `globs`. If there is a workbook, an unmatched glob may name one of its sheets."""
    selected_paths = [path for path in tables if _match_table_name(get_relative_name(path, index.root), globs)]
    if globs and not selected_paths and not any(path.suffix.lower() in WORKBOOK_SUFFIXES for path in tables):
        table_names = format_list(get_relative_name(path, index.root) for path in tables)
        raise EmovoteError(f"{index.root}: it has no table '{globs[0]}'. Tables: {table_names}.")
    return selected_paths


def _group_by_depth(tables: Sequence[Path], index: DirectoryIndex) -> list[list[Path]]:
    """Group the tables by depth. A file named after a recording is its transcript or annotation, and is skipped."""
    stems = {file.stem for file in index.audio_files}
    tables_by_depth = defaultdict(list)
    for path in tables:
        if path.name.partition(".")[0] not in stems and path.stem not in stems:
            tables_by_depth[len(index.get_subdirectories(path))].append(path)
    return [
        tables_by_depth[depth]
        for depth in sorted(tables_by_depth)
        if depth <= _MAX_DEPTH and len(tables_by_depth[depth]) <= _MAX_TABLE_COUNT
    ]


def _match_table_name(name: str, globs: Sequence[str]) -> bool:
    name = normalize_name(name)
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in map(normalize_name, globs))


def _read_candidate_table(
    path: Path, index: DirectoryIndex, options: CorpusOptions, finders: dict[Path, AudioFinder], *, is_selected: bool
) -> RawCorpus | None:
    """Read a table whose paths are relative to its own directory or, failing that, to the corpus root."""
    for directory in dict.fromkeys([path.parent, index.root]):
        finder = finders.setdefault(directory, create_finder(directory, options))
        try:
            raw_corpus = read_table_corpus(path, options, finder)
        except NotACorpusTableError:
            continue
        except EmovoteError as error:
            if path.suffix.lower() in _GENERIC_SUFFIXES and not _contains_audio_names(path, index):
                return None
            raise EmovoteError(f"{error} If this is not the corpus's table, pass `exclude={path.name!r}`.") from None
        if _has_existing_audio(raw_corpus):
            # Predictions saved next to the audio are not labels, unless `table` selects them.
            return None if is_output_table(list_columns(raw_corpus.rows[:1])) and not is_selected else raw_corpus
    return None


def _contains_audio_names(path: Path, index: DirectoryIndex) -> bool:
    with path.open("rb") as file:
        words = set(re.findall(r"[\w.-]+", file.read(2**16).decode(errors="ignore")))
    return sum(1 for file in index.audio_files if file.name in words) > 2


def _has_existing_audio(raw_corpus: RawCorpus) -> bool:
    sample = sample_evenly(raw_corpus.rows, _SAMPLED_ROW_COUNT)
    return any(row.audio is not None or os.path.isfile(row.file) for row in sample)  # noqa: PTH113


def _select_preferred(
    corpora: dict[Path, RawCorpus], index: DirectoryIndex, options: CorpusOptions
) -> dict[Path, RawCorpus]:
    """Prefer tables with labels. A table without labels must list most of the audio, unlike a list of rejects."""
    if options.table:
        return corpora
    labeled = {
        path: raw_corpus
        for path, raw_corpus in corpora.items()
        if has_labels(list_columns(raw_corpus.rows), options.label)
    }
    if not labeled and 2 * len(_collect_files(corpora)) <= len(index.audio_files):
        return {}
    corpora = labeled or corpora
    corpora = {
        path: raw_corpus for path, raw_corpus in corpora.items() if not _is_duplicate_table(raw_corpus, index)
    } or corpora
    return {path: corpora[path] for path in corpora if path.stem.lower() == "metadata"} or _deduplicate_tables(corpora)


def _is_duplicate_table(raw_corpus: RawCorpus, index: DirectoryIndex) -> bool:
    """Return whether the table was copied along with a duplicate directory."""
    return all(
        Path(row.file).parent in index.duplicate_directories
        for row in sample_evenly(raw_corpus.rows, _SAMPLED_ROW_COUNT)
    )


def _collect_files(corpora: Mapping[Path, RawCorpus]) -> set[str]:
    return {row.file for raw_corpus in corpora.values() for row in raw_corpus.rows}


def _deduplicate_tables(corpora: Mapping[Path, RawCorpus]) -> dict[Path, RawCorpus]:
    """Keep one copy of a table that was saved in several formats."""
    distinct: dict[Path, RawCorpus] = {}
    first_by_stem: dict[Path, RawCorpus] = {}
    for path, raw_corpus in corpora.items():
        first = first_by_stem.setdefault(path.with_suffix(""), raw_corpus)
        if first is raw_corpus or [row.cells for row in first.rows] != [row.cells for row in raw_corpus.rows]:
            distinct[path] = raw_corpus
    return distinct


def _merge_corpora(corpora: Mapping[Path, RawCorpus], index: DirectoryIndex, *, is_selected: bool) -> RawCorpus:
    names = [get_relative_name(path, index.root) for path in corpora]
    partitions = {
        path: find_partition_in_name(path.name) or find_directory_partition(index.get_subdirectories(path))
        for path in corpora
    }
    if len(corpora) > 1 and not is_selected and not _is_sharded_corpus(corpora, partitions):
        raise EmovoteError(
            f"{index.root}: several tables list its audio: {format_list(names, 6)}. "
            "Pass one of them as the corpus, or set `table` or `exclude`."
        )
    combined = RawCorpus(
        f"the table {names[0]}" if len(names) == 1 else f"the tables {format_list(names, 3)}", index.root
    )
    for path, raw_corpus in corpora.items():
        if len(set(partitions.values())) > 1:
            set_partition(raw_corpus, partitions[path])
        combined.extend(raw_corpus)
    files = _collect_files(corpora)
    unlisted_files = [file for file in index.audio_files if str(file) not in files]
    if unlisted_files:
        example = get_relative_name(unlisted_files[0], index.root)
        combined.notes.append(
            f"Skipped {format_count(len(unlisted_files), 'audio file')} that no row references, such as {example}."
        )
    return combined


def _is_sharded_corpus(corpora: Mapping[Path, RawCorpus], partitions: Mapping[Path, str]) -> bool:
    """Return whether the tables are disjoint partitions or shards, named alike except for numbers and partitions."""
    names_by_partition = defaultdict(set)
    corpora_by_partition: dict[str, dict[Path, RawCorpus]] = defaultdict(dict)
    for path, partition in partitions.items():
        names_by_partition[partition].add(re.sub(r"-[0-9a-f]{16}|\d+", "", path.name))
        corpora_by_partition[partition][path] = corpora[path]
    is_partly_partitioned = "" in names_by_partition and len(names_by_partition) > 1
    if is_partly_partitioned or any(len(names) > 1 for names in names_by_partition.values()):
        return False
    return all(map(_has_disjoint_files, corpora_by_partition.values()))


def _has_disjoint_files(corpora: Mapping[Path, RawCorpus]) -> bool:
    file_counts = [len({row.file for row in raw_corpus.rows}) for raw_corpus in corpora.values()]
    return len(_collect_files(corpora)) == sum(file_counts)

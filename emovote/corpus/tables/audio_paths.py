"""Find the column of a table that names the audio, and resolve each row's audio file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, format_list, truncate_text
from emovote.corpus.columns.names import (
    DIRECTORY_COLUMNS,
    FILE_COLUMNS,
    SPEAKER_COLUMNS,
    find_columns,
    find_metadata_columns,
    require_column,
    sample_evenly,
    split_column_names,
)
from emovote.corpus.columns.partitions import find_directory_partition, find_partition_in_name
from emovote.corpus.columns.time_parsing import find_time_columns
from emovote.corpus.files import get_relative_name, has_audio_suffix, is_excluded, make_absolute
from emovote.corpus.records import Cells, CorpusOptions, DataIssue, NotACorpusTableError, RawCorpus, RawRow, RawTable
from emovote.corpus.tables.audio_finder import AudioFinder, SearchStrategy
from emovote.corpus.tables.readers import read_tables

_SAMPLED_ROW_COUNT = 40
_MAX_PATH_LENGTH = 4096
_SUMMARY_CAPTION = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|average|mean) ?:?", re.IGNORECASE)


def _list_requested_columns(options: CorpusOptions) -> list[str]:
    columns = (options.file_column, options.label, *split_column_names(options.label), options.speaker, options.rater)
    return [column for column in columns if column]


def create_finder(directory: Path, options: CorpusOptions) -> AudioFinder:
    if options.audio is None:
        return AudioFinder(directory, options.exclude)
    if not options.audio.is_dir():
        raise EmovoteError(f"`audio` must be an existing directory; got {options.audio}.")
    return AudioFinder(options.audio, options.exclude, confined=True)


def read_table_corpus(path: Path, options: CorpusOptions, finder: AudioFinder | None = None) -> RawCorpus:
    """Read a table file. Several sheets form one corpus if they are named as partitions or are in `options.table`."""
    finder = finder or create_finder(path.parent, options)
    tables = read_tables(path, _list_requested_columns(options), options.table)
    titles = [table.title for table in tables]
    if len(tables) > 1 and not options.table and not all(map(find_partition_in_name, titles)):
        raise EmovoteError(f"{path}: several sheets list recordings: {format_list(titles)}. Select one with `table`.")
    raw_corpus = RawCorpus("a table", finder.root, sources=[make_absolute(path)])
    for table in tables:
        sheet = resolve_table_audio(table, finder, options)
        if len(tables) > 1:
            set_partition(sheet, find_partition_in_name(table.title))
        raw_corpus.extend(sheet)
    return raw_corpus


def set_partition(raw_corpus: RawCorpus, partition: str) -> None:
    """Assign all rows to `partition`, unless they have a `split` value."""
    if partition:
        for row in raw_corpus.rows:
            row.cells.setdefault("split", partition)


def resolve_table_audio(table: RawTable, finder: AudioFinder, options: CorpusOptions) -> RawCorpus:
    if not table.records:
        return RawCorpus("a table", finder.root)
    column, notes = _select_file_column(table, finder, options.file_column)
    raw_corpus = RawCorpus("a table", finder.root, notes=notes, file_columns=[column])
    if column in table.audio:
        _add_embedded_rows(raw_corpus, table, column)
    else:
        _add_file_rows(raw_corpus, table, column, finder)
    if options.exclude:
        retained = [row for row in raw_corpus.rows if not is_excluded(row.file, finder.root, options.exclude)]
        raw_corpus.notes.append(f"`exclude` removed {format_count(len(raw_corpus.rows) - len(retained), 'row')}.")
        raw_corpus.rows = retained
    return raw_corpus


def _add_embedded_rows(raw_corpus: RawCorpus, table: RawTable, column: str) -> None:
    """Add the rows of embedded audio, named as files under the table. A repeated name with other audio is numbered."""
    audio_by_name: dict[str, object] = {}
    for index, (location, cells) in enumerate(table.records):
        audio = table.audio[column].get(index)
        if audio is None:
            raw_corpus.excluded.append(DataIssue(location, "missing", "the row holds no audio"))
            continue
        name = cells[column].replace("\\", "/").rpartition("/")[2] or f"row {index + 1}"
        earlier = audio_by_name.setdefault(name, audio)
        if earlier is not audio and not (isinstance(audio, bytes) and earlier == audio):
            name = f"{name} (row {index + 1})"
        raw_corpus.rows.append(RawRow(str(Path(table.source, name)), cells, location, audio))


def _add_file_rows(raw_corpus: RawCorpus, table: RawTable, column: str, finder: AudioFinder) -> None:
    directory_column = _find_directory_column(table, column, finder)
    names = [_get_file_name(cells, column, directory_column) for _, cells in table.records]
    distinct_names = list(dict.fromkeys(filter(None, names)))
    search = finder.select_strategy(sample_evenly(distinct_names, _SAMPLED_ROW_COUNT))
    files = {name: _resolve_file(table, name, search, finder) for name in distinct_names}
    if search.is_heuristic:
        _validate_distinct_files(table, files)
    if search.note:
        raw_corpus.notes.append(search.note)
    for (location, cells), name in zip(table.records, names, strict=True):
        if caption := _find_summary_caption(cells, name, search):
            raw_corpus.notes.append(
                f"{location}: skipped '{caption}' as a summary row, because it names no audio file."
            )
            continue
        if not name:
            raise EmovoteError(f"{location}: the row names no file in '{column}'. Fill it in or delete the row.")
        raw_corpus.rows.append(RawRow(files[name], cells, location))


def _find_summary_caption(cells: Cells, name: str, search: SearchStrategy) -> str:
    """Return the caption of a summary row, such as `Total`, or "". A row whose file exists is never a summary."""
    caption = name or next(filter(None, cells.values()), "")
    return caption if _SUMMARY_CAPTION.fullmatch(caption) and not (name and search.find(name)) else ""


def _resolve_file(table: RawTable, name: str, search: SearchStrategy, finder: AudioFinder) -> str:
    """Return the file that `name` denotes, or else the literal path, which is reported as missing later."""
    files = search.find(name)
    partition = find_partition_in_name(table.title) if len(files) > 1 else ""
    if partition:
        files = [file for file in files if _infer_file_partition(file, finder.root) == partition] or files
    if len(files) > 1:
        first, second = (get_relative_name(file, finder.root) for file in files[:2])
        raise EmovoteError(
            f"{table.source}: '{name}' matches {len(files)} files, such as {first} and {second}. "
            "Set `audio` to one directory, or skip files with `exclude`."
        )
    if files:
        return files[0]
    return finder.resolve_name(name.replace("\\", "/").lstrip("/") if finder.confined else name)


def _infer_file_partition(file: str, directory: Path) -> str:
    return find_directory_partition(get_relative_name(file, directory).split("/")[:-1])


def _validate_distinct_files(table: RawTable, files: dict[str, str]) -> None:
    names: dict[str, str] = {}
    for name, file in files.items():
        if names.setdefault(file, name) != name:
            raise EmovoteError(
                f"{table.source}: neither '{names[file]}' nor '{name}' exists, and {file} could be either. "
                "Correct the paths, or set `audio` to the audio directory."
            )


@dataclass(frozen=True)
class _ColumnMatch:
    """The candidate files for one column's cell in each sampled row."""

    column: str
    files: list[list[str]]

    @property
    def match_count(self) -> int:
        return sum(1 for files in self.files if files)

    def has_same_files(self, other: "_ColumnMatch") -> bool:
        pairs = zip(self.files, other.files, strict=True)
        return all(set(files) & set(other_files) for files, other_files in pairs if files and other_files)


def _get_file_name(cells: Cells, column: str, directory_column: str | None) -> str:
    """Return a row's file name, prefixed with the value of `directory_column` if the name has no directory."""
    name = cells.get(column, "")
    if name and directory_column and cells.get(directory_column) and "/" not in name.replace("\\", "/"):
        return f"{cells[directory_column]}/{name}"
    return name


def _find_directory_column(table: RawTable, column: str, finder: AudioFinder) -> str | None:
    """Return the column of directories in which the files of `column` exist, or None."""
    sample = [cells for _, cells in sample_evenly(table.records, _SAMPLED_ROW_COUNT)]
    for candidate in find_columns(sample[0], DIRECTORY_COLUMNS):
        names = [_get_file_name(cells, column, candidate) for cells in sample if cells.get(column)]
        if any(map(finder.select_strategy(names).find, names)):
            return candidate
    return None


def _select_file_column(table: RawTable, finder: AudioFinder, requested_column: str | None) -> tuple[str, list[str]]:
    """Return `requested_column` or else the column whose cells name existing audio, and notes on other candidates."""
    columns = table.list_columns()
    if requested_column:
        return require_column(table.source, requested_column, columns), []
    if table.audio:
        return _select_candidate(table, list(table.audio))
    sample = [cells for _, cells in sample_evenly(table.records, _SAMPLED_ROW_COUNT)]
    suffixed_columns = [column for column in columns if _has_audio_suffixes(sample, column)]
    likely_columns = list(dict.fromkeys([*find_columns(columns, FILE_COLUMNS), *suffixed_columns]))
    matches = _match_columns(sample, columns, likely_columns, suffixed_columns, finder)
    if matches:
        return _select_candidate(table, _rank_candidates(matches))
    if likely_columns:
        # No file exists. Each row of the most likely column is reported as missing later.
        candidates = find_columns(suffixed_columns, FILE_COLUMNS) or suffixed_columns or likely_columns
        return candidates[0], []
    raise NotACorpusTableError(
        f"{table.source}: no column names audio that is in {finder.root} or below it. Set `audio` to the audio "
        f"directory, or `file_column` to the column. Columns: {format_list(columns)}."
    )


def _has_audio_suffixes(sample: Sequence[Cells], column: str) -> bool:
    names = [cells[column] for cells in sample if cells.get(column)]
    return 2 * sum(map(has_audio_suffix, names)) > len(names)


def _match_columns(
    sample: Sequence[Cells],
    columns: list[str],
    likely_columns: list[str],
    suffixed_columns: list[str],
    finder: AudioFinder,
) -> list[_ColumnMatch]:
    """Return the columns that name existing audio.

    Names without a suffix count only if no column with suffixes matches: next to a file column, take 3 is not 3.wav.
    """
    candidates = [_match_column(sample, column, finder) for column in likely_columns]
    matches = [match for match in candidates if match.match_count]
    if any(match.column in suffixed_columns for match in matches):
        return matches
    reserved_columns = {*likely_columns, *find_metadata_columns(columns), *find_time_columns(columns)}
    matches += _match_unconventional_columns(
        sample, [column for column in columns if column not in reserved_columns], finder
    )
    if matches or likely_columns:
        return matches
    return _match_unconventional_columns(sample, find_columns(columns, SPEAKER_COLUMNS), finder)


def _match_unconventional_columns(
    sample: Sequence[Cells], columns: Sequence[str], finder: AudioFinder
) -> list[_ColumnMatch]:
    matches = []
    for column in columns:
        match = _match_column(sample, column, finder)
        audio_match_count = sum(1 for files in match.files if files and has_audio_suffix(files[0]))
        if 2 * audio_match_count > len(sample):
            matches.append(match)
    return matches


def _match_column(sample: Sequence[Cells], column: str, finder: AudioFinder) -> _ColumnMatch:
    names = [cells.get(column, "")[:_MAX_PATH_LENGTH] for cells in sample]
    search = finder.select_strategy(list(filter(None, names)))
    return _ColumnMatch(column, [search.find(name) if name else [] for name in names])


def _rank_candidates(matches: Sequence[_ColumnMatch]) -> list[str]:
    """Return the column with the most unique matches, then those that match different files about as often."""
    best = max(matches, key=lambda match: (sum(len(files) == 1 for files in match.files), match.match_count))
    frequent = [match for match in matches if 2 * match.match_count > best.match_count]
    return [best.column, *(match.column for match in frequent if not match.has_same_files(best))]


def _select_candidate(table: RawTable, candidates: Sequence[str]) -> tuple[str, list[str]]:
    if len(candidates) == 1:
        return candidates[0], []
    conventional = find_columns(candidates, FILE_COLUMNS)
    quoted = " and ".join(f"'{truncate_text(column)}'" for column in candidates[:4])
    if len(conventional) == 1:
        return conventional[0], [
            f"The columns {quoted} name different audio. '{conventional[0]}' is read; `file_column` selects another."
        ]
    raise EmovoteError(f"{table.source}: the columns {quoted} name different audio. Select one with `file_column`.")

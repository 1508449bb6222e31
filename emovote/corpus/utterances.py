"""Build utterances from raw rows, by parsing their time ranges, channels, speakers and partitions."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from emovote.core.text import format_list, normalize_name
from emovote.corpus.columns.channels import CHANNEL, TRACK, read_selector_columns
from emovote.corpus.columns.names import (
    GENDER_COLUMNS,
    SPEAKER_COLUMNS,
    find_columns,
    find_label_columns,
    find_rater_column,
    find_vote_columns,
    list_columns,
    require_column,
)
from emovote.corpus.columns.partitions import find_directory_partition, parse_partition, read_partitions
from emovote.corpus.columns.time_ranges import OptionalTimeRange, read_time_ranges, reject_unrecognized_times
from emovote.corpus.columns.values import is_missing
from emovote.corpus.files import get_relative_name
from emovote.corpus.labels import unify_case
from emovote.corpus.records import CorpusOptions, RawCorpus, RawRow, Utterance
from emovote.corpus.speakers import UNKNOWN_GROUP, read_speakers

_GENDERS = {"m": "male", "f": "female"}


def build_utterances(
    source: str, raw_corpus: RawCorpus, labels: Sequence[str], options: CorpusOptions
) -> list[Utterance]:
    """Return one utterance per row of `raw_corpus`. Rows that select the same audio get the same id."""
    rows, columns = raw_corpus.rows, list_columns_in_use(raw_corpus, options)
    rater_column = find_rater_column(source, rows, columns, options)
    columns = [column for column in columns if column != rater_column or column == normalize_name(options.group or "")]
    time_ranges, channels, tracks = _read_audio_selection(source, raw_corpus, columns, options, rater_column)
    speakers = _read_id_column(source, rows, columns, options.speaker, SPEAKER_COLUMNS, raw_corpus.notes)
    groups = _read_id_column(source, rows, columns, options.group, ()) if options.group else speakers
    if any(speakers) and groups == speakers:
        groups = [speaker or UNKNOWN_GROUP for speaker in speakers]
    genders, folds = _read_genders(source, rows, columns), _read_folds(source, raw_corpus, columns)
    # Ids are relative to the labelled files' common directory, so a directory and a table of it give the same ids.
    labelled_files = [row.file for row, label in zip(rows, labels, strict=True) if label]
    root = find_common_directory(labelled_files or [row.file for row in rows])
    utterances = []
    for row, label, (start, end), channel, track, speaker, gender, group, fold in zip(
        rows, labels, time_ranges, channels, tracks, speakers, genders, groups, folds, strict=True
    ):
        utterance = Utterance(
            id=_build_utterance_id(row.file, root, (start, end), channel, track),
            file=row.file,
            label=label,
            start=start,
            end=end,
            speaker=speaker,
            gender=gender,
            group=group,
            fold=fold,
            channel=channel,
            track=track,
            columns=row.cells,
            audio=row.audio,
        )
        utterances.append(utterance)
    return utterances


def _read_audio_selection(
    source: str, raw_corpus: RawCorpus, columns: Sequence[str], options: CorpusOptions, rater_column: str | None
) -> tuple[list[OptionalTimeRange], list[int | None], list[int | None]]:
    """Return each row's time range, channel and track."""
    rows = raw_corpus.rows
    reserved_columns = {
        *raw_corpus.file_columns,
        *find_label_columns(columns, options.label),
        *find_vote_columns(columns),
        *map(normalize_name, options.target),
    }
    columns = [column for column in columns if column not in reserved_columns]
    time_ranges = read_time_ranges(rows, columns, options.time_unit, validate=True)
    channels = read_selector_columns(source, rows, columns, CHANNEL, options.first_channel, raw_corpus.notes)
    tracks = read_selector_columns(source, rows, columns, TRACK, options.first_channel, raw_corpus.notes)
    if not any(channels) and not any(tracks):
        reject_unrecognized_times(source, rows, time_ranges, columns, rater_column)
    return time_ranges, channels, tracks


def _read_genders(source: str, rows: Sequence[RawRow], columns: Sequence[str]) -> list[str]:
    cells = _read_id_column(source, rows, columns, None, GENDER_COLUMNS)
    gender_by_cell = {cell: _GENDERS.get(cell.lower(), cell.lower()) for cell in set(cells)}
    return [gender_by_cell[cell] for cell in cells]


def deduplicate_ids(utterances: Iterable[Utterance]) -> list[Utterance]:
    """Append `#2`, `#3` and so on to repeated ids."""
    used_ids: set[str] = set()
    repeat_counts, unique = Counter[str](), []
    for utterance in utterances:
        utterance_id = utterance.id
        while utterance_id in used_ids:
            repeat_counts[utterance.id] += 1
            utterance_id = f"{utterance.id}#{repeat_counts[utterance.id] + 1}"
        used_ids.add(utterance_id)
        unique.append(utterance if utterance_id == utterance.id else replace(utterance, id=utterance_id))
    return unique


def list_columns_in_use(raw_corpus: RawCorpus, options: CorpusOptions) -> list[str]:
    ignored = set(map(normalize_name, options.ignore_columns))
    return [column for column in list_columns(raw_corpus.rows) if column not in ignored]


def _get_cells(rows: Sequence[RawRow], column: str) -> list[str]:
    return [row.cells.get(column, "") for row in rows]


def _read_id_column(
    source: str,
    rows: Sequence[RawRow],
    columns: Collection[str],
    requested_column: str | None,
    default_names: Sequence[str],
    notes: list[str] | None = None,
) -> list[str]:
    """Read the ids in `requested_column`, or else in the first non-empty column of `default_names`.

    Merged spellings are reported in `notes`.
    """
    for column in (
        [require_column(source, requested_column, columns)]
        if requested_column
        else find_columns(columns, default_names)
    ):
        cells = _get_cells(rows, column)
        values = read_speakers(cells)
        if any(values):
            pairs = dict(zip(cells, values, strict=True)).items()
            merged = [
                f"{cell} as {value}" for cell, value in pairs if value and normalize_name(cell) != normalize_name(value)
            ]
            if merged and notes is not None:
                notes.append(
                    f"Spellings of one id in the column '{column}' are one speaker: read {format_list(merged, 4)}."
                )
            return values
    return [""] * len(rows)


def _read_folds(source: str, raw_corpus: RawCorpus, columns: Collection[str]) -> list[str]:
    """Return each row's partition if the corpus has partitions, and otherwise its value in the column `fold`."""
    rows = raw_corpus.rows
    fold_values = (
        unify_case("" if is_missing(cell) else cell for cell in _get_cells(rows, "fold"))
        if "fold" in columns
        else [""] * len(rows)
    )
    partitions = read_partitions(
        source, rows, columns, [] if any(fold_values) else _infer_directory_partitions(raw_corpus)
    )
    if partitions is None or (any(fold_values) and len(set(partitions)) < 2):
        return fold_values
    if not any(map(parse_partition, set(fold_values))) and any(fold_values):
        raw_corpus.notes.append("The table's train and test partitions are used, and its column 'fold' is not.")
    return partitions


def _infer_directory_partitions(raw_corpus: RawCorpus) -> list[str]:
    directories = [row.file.rpartition(os.sep)[0] + os.sep for row in raw_corpus.rows]
    common_prefix = find_common_directory(directories)
    partition_by_directory = {}
    for directory in set(directories):
        # Directories above the corpus root are not partitions.
        is_under_root = directory.startswith(f"{raw_corpus.root}{os.sep}")
        relative_path = (
            get_relative_name(directory, raw_corpus.root)
            if is_under_root
            else directory.removeprefix(common_prefix).replace(os.sep, "/")
        )
        partition_by_directory[directory] = find_directory_partition(relative_path.split("/"))
    return [partition_by_directory[directory] for directory in directories]


def find_common_directory(files: Sequence[str]) -> str:
    """Return the common directory of `files` with a trailing separator, or "" if they are on different drives."""
    prefix = os.path.commonprefix(list(files))  # noqa: RUF071 - truncated to a whole directory below
    return prefix[: prefix.rfind(os.sep) + 1]


def _build_utterance_id(
    file: str, root: str, time_range: OptionalTimeRange, channel: int | None, track: int | None
) -> str:
    name = file.removeprefix(root).replace(os.sep, "/")
    if time_range != (None, None):
        start, end = ("" if time is None else f"{time:.4f}".rstrip("0").rstrip(".") for time in time_range)
        name += f"@{start}-{end}"
    if track:
        name += f"#track{track}"
    if channel:
        name += f"#channel{channel}"
    return name

"""Read one annotation file per recording: a TextGrid, Audacity labels, or a table of times such as ELAN's export."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.storage.prediction_files import PREDICTION_MARKER, is_prediction_file
from emovote.core.text import format_count, normalize_name, read_text, truncate_text
from emovote.corpus.columns.names import FILE_COLUMNS, find_columns, find_label_columns
from emovote.corpus.columns.time_parsing import find_time_columns
from emovote.corpus.columns.values import is_missing
from emovote.corpus.files import (
    DirectoryIndex,
    get_relative_name,
    has_audio_suffix,
    index_directory,
    make_absolute,
    split_audio_suffix,
)
from emovote.corpus.formats.subdirectories import parse_subdirectories
from emovote.corpus.formats.textgrid import build_tier_records, read_tiers, select_label_tiers
from emovote.corpus.labels import get_canonical_emotion, match_class
from emovote.corpus.records import CorpusOptions, RawCorpus, RawRow, TableRecord
from emovote.corpus.tables.spreadsheets import DELIMITED_SUFFIXES, read_delimited

_TEXTGRID_SUFFIX = ".textgrid"
_AUDACITY_LINE = re.compile(r"(\d+[.,]\d+)\t(\d+[.,]\d+)(?:\t(.*))?")
_HEAD_BYTES = 4096
_SAMPLED_FILE_COUNT = 5
_DECIMAL = re.compile(r"\d+\.\d+")
_VAD_FRAME_MS = 32
_CONCLUSIVE_BOUNDARY_COUNT = 5

Annotations = dict[Path, list[TableRecord]]


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` annotates a recording with the same stem."""
    if path.suffix.lower() == _TEXTGRID_SUFFIX:
        return True
    if path.suffix.lower() not in DELIMITED_SUFFIXES or not _has_numeric_cells(path):
        return False
    sibling_recordings = (file for file in path.parent.iterdir() if has_audio_suffix(file.name))
    return any(_normalize_stem(file) == _normalize_stem(path) for file in sibling_recordings) and bool(
        _read_timed_records(path)
    )


def read_annotation_file(path: Path, options: CorpusOptions) -> RawCorpus:
    index = index_directory(options.audio or path.parent, options.exclude, strict=False)
    recordings = _match_recordings([make_absolute(path)], index)
    if not recordings:
        raise EmovoteError(f"{path}: no recording with that name is in {index.root}. Set `audio` to its directory.")
    raw_corpus = _build_raw_corpus(index, recordings, options, has_classes=False)
    if raw_corpus is None:
        raise EmovoteError(f"{path}: no label tier was found. Set `tier` to its name.")
    return raw_corpus


def select_annotation_files(index: DirectoryIndex, globs: Sequence[str]) -> list[Path]:
    """Return the annotation files that match `globs`, the values of `table`. Other tables list recordings."""
    patterns = [normalize_name(glob) for glob in globs]
    paths = [
        path
        for path in (index.other_files if globs else ())
        if any(fnmatchcase(normalize_name(get_relative_name(path, index.root)), pattern) for pattern in patterns)
    ]
    return [
        path
        for path in (_match_recordings(paths, index) if paths else ())
        if path.suffix.lower() == _TEXTGRID_SUFFIX or _is_audacity_file(path) or _is_prediction_table(path)
    ]


def _is_prediction_table(path: Path) -> bool:
    return path.suffix.lower() in DELIMITED_SUFFIXES and is_prediction_file(path)


def read_annotations(index: DirectoryIndex, options: CorpusOptions, notes: list[str]) -> RawCorpus | None:
    """Return None if the recordings have no annotations, or only transcriptions or predictions.

    A note on skipped predictions is appended to `notes`.
    """
    selected_paths = select_annotation_files(index, options.table)
    paths = [path for path in index.other_files if path.suffix.lower() in (_TEXTGRID_SUFFIX, *DELIMITED_SUFFIXES)]
    cells_by_path, _ = parse_subdirectories({index.get_subdirectories(file) for file in index.audio_files})
    has_classes = len({cells["label"] for cells in cells_by_path.values() if "label" in cells}) > 1
    recordings = _match_recordings(selected_paths or paths, index)
    if not selected_paths:
        recordings = _exclude_predictions(recordings, index, options.tier, notes)
    raw_corpus = _build_raw_corpus(index, recordings, options, has_classes=has_classes and not selected_paths)
    if raw_corpus is None:
        if options.tier:
            raise EmovoteError(
                f"{index.root}: `tier` requires TextGrids named after their recordings, and there are none."
            )
        if selected_paths:
            raise EmovoteError(
                f"{index.root}: the files that match `table={options.table[0]!r}` have no labels for its "
                "recordings. Name them after their recordings, or set `tier`."
            )
        return None
    cells_by_file = {str(file): cells_by_path[index.get_subdirectories(file)] for file in index.audio_files}
    if not (selected_paths or options.tier or options.label):
        directory_labels = {file: cells.get("label", "") for file, cells in cells_by_file.items()}
        has_class_directories = has_classes and _has_class_names(set(directory_labels.values()), raw_corpus.rows)
        if has_class_directories:
            _validate_agreement(raw_corpus, directory_labels)
        if unmarked_files := _find_unmarked_predictions(raw_corpus.rows):
            description = f"{format_count(len(unmarked_files), 'annotation file')}, such as that of {unmarked_files[0]}"
            if not has_class_directories:
                raise EmovoteError(
                    f"{index.root}: {description}, look like predictions of emovote 0.3.0 or earlier: their inner "
                    f"boundaries are multiples of {_VAD_FRAME_MS} ms, and their ends are whole milliseconds. "
                    f"{_describe_choices(raw_corpus)}"
                )
            notes.append(f"Skipped the annotations: {description}, look like predictions of emovote 0.3.0 or earlier.")
            return None
    for row in raw_corpus.rows:
        speaker = cells_by_file[row.file].get("speaker")
        if speaker:
            row.cells.setdefault("speaker", speaker)
    annotated_files = {row.file for row in raw_corpus.rows}
    unannotated_files = [file for file in index.audio_files if str(file) not in annotated_files]
    if unannotated_files:
        example = get_relative_name(unannotated_files[0], index.root)
        raw_corpus.notes.append(
            f"Skipped {format_count(len(unannotated_files), 'recording')} without annotations, such as {example}."
        )
    return raw_corpus


def _exclude_predictions(
    recordings: dict[Path, list[Path]], index: DirectoryIndex, tiers: Sequence[str], notes: list[str]
) -> dict[Path, list[Path]]:
    """Return `recordings` without emovote's marked files. `tiers` selects them only if no other TextGrid has one."""
    marked_paths = dict.fromkeys(filter(is_prediction_file, recordings))
    if not marked_paths:
        return recordings
    unmarked = {path: files for path, files in recordings.items() if path not in marked_paths}
    tier_names = set(map(normalize_name, tiers))
    grid_paths = (path for path in unmarked if path.suffix.lower() == _TEXTGRID_SUFFIX)
    if tiers and all(tier_names.isdisjoint(read_tiers(path)) for path in grid_paths):
        notes.append(f"`tier` selects TextGrids that are marked '{PREDICTION_MARKER}'.")
        return recordings
    example = next(iter(marked_paths))
    notes.append(
        f"Skipped {format_count(len(marked_paths), 'file')} with emovote's own predictions, such as "
        f"{get_relative_name(example, index.root)}. To use them as labels, pass `table='*{example.suffix}'`."
    )
    return unmarked


def _iter_labels(rows: Iterable[RawRow]) -> Iterator[tuple[RawRow, str]]:
    for row in rows:
        for column in find_label_columns(row.cells)[:1]:
            if not is_missing(row.cells[column]):
                yield row, row.cells[column]


def _has_class_names(directory_names: set[str], rows: Sequence[RawRow]) -> bool:
    """Return whether the directories are named after emotions or the rows' labels, and not speakers or days."""
    labels = sorted({label for _, label in _iter_labels(rows)})
    return any(get_canonical_emotion(name) or match_class(name, labels) for name in directory_names)


def _validate_agreement(raw_corpus: RawCorpus, directory_labels: Mapping[str, str]) -> None:
    """Raise an error if an annotation's label differs from the class directory of its recording."""
    conflicts = [
        (row, label)
        for row, label in _iter_labels(raw_corpus.rows)
        if directory_labels[row.file] and not match_class(label, [directory_labels[row.file]])
    ]
    if conflicts:
        row, label = conflicts[0]
        raise EmovoteError(
            f"{raw_corpus.root}: the class directories and the annotations disagree for "
            f"{format_count(len({row.file for row, _ in conflicts}), 'recording')}: {row.location} has the label "
            f"'{truncate_text(label)}', but its recording is in '{directory_labels[row.file]}'. "
            f"{_describe_choices(raw_corpus)}"
        )


def _describe_choices(raw_corpus: RawCorpus) -> str:
    suffix = raw_corpus.sources[0].suffix
    is_selectable = suffix.lower() == _TEXTGRID_SUFFIX or _is_audacity_file(raw_corpus.sources[0])
    selection = f"`table='*{suffix}'`" if is_selectable else "`label=COLUMN`"
    return f"To ignore the annotations, pass `exclude='*{suffix}'`. To use them as labels, pass {selection}."


def _find_unmarked_predictions(rows: Sequence[RawRow]) -> list[str]:
    """Return the recordings whose annotations have the segment boundaries of emovote's voice activity detector.

    Releases up to 0.3.0 wrote no marker. One boundary is on the detector's grid by chance, so the evidence must be
    several boundaries in one file, or a few in a corpus where most files fit the grid. Where an interval is the whole
    recording, the evidence is its end: emovote rounds it to milliseconds, and Praat and Audacity do not.
    """
    times_by_file: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        cells = (row.cells.get(column, "") for column in ("start (s)", "end (s)"))
        times_by_file[row.file] += [float(cell) for cell in cells if _DECIMAL.fullmatch(cell)]
    evidence_by_file = {}
    for file, times in times_by_file.items():
        boundaries_ms = {round(1000 * time, 3) for time in times[:-1]}  # the last may be the end of the recording
        end_ms = round(1000 * times[-1], 3) if times else math.nan
        if end_ms.is_integer() and all(time_ms % _VAD_FRAME_MS == 0 for time_ms in boundaries_ms):
            evidence_by_file[file] = {time_ms for time_ms in boundaries_ms if time_ms % 100}
            if boundaries_ms == {0} and end_ms % 10:
                evidence_by_file[file].add(end_ms)
    if 2 * len(evidence_by_file) > len(times_by_file) and len(set().union(*evidence_by_file.values())) > 1:
        return list(evidence_by_file)
    return [file for file, evidence in evidence_by_file.items() if len(evidence) >= _CONCLUSIVE_BOUNDARY_COUNT]


def _is_audacity_file(path: Path) -> bool:
    if path.suffix.lower() != ".txt" or not path.is_file() or not _has_numeric_cells(path):
        return False
    return bool(_AUDACITY_LINE.fullmatch(read_text(path).splitlines()[0]))


def _normalize_stem(path: Path) -> str:
    """Return the normalized stem. The annotation of call.wav may be call.TextGrid or call.wav.TextGrid."""
    return normalize_name(split_audio_suffix(path.stem)[0])


def _match_recordings(annotations: Iterable[Path], index: DirectoryIndex) -> dict[Path, list[Path]]:
    """Map each annotation to the recordings with its stem: those in its directory, or else those in any directory."""
    by_stem, by_directory_and_stem = defaultdict(list), defaultdict(list)
    for file in index.audio_files:
        by_stem[_normalize_stem(file)].append(file)
        by_directory_and_stem[file.parent, _normalize_stem(file)].append(file)
    recordings = {
        path: by_directory_and_stem.get((path.parent, _normalize_stem(path))) or by_stem.get(_normalize_stem(path))
        for path in annotations
    }
    return {path: files for path, files in recordings.items() if files and path.is_file()}


def _build_raw_corpus(
    index: DirectoryIndex, recordings: Mapping[Path, list[Path]], options: CorpusOptions, *, has_classes: bool
) -> RawCorpus | None:
    description, annotations = _read_textgrids(index, recordings, options, has_classes)
    if not annotations:
        description, annotations = (
            "one table of times per recording",
            _read_time_tables(recordings, options, has_classes),
        )
    if not annotations:
        return None
    raw_corpus = RawCorpus(description, index.root, sources=list(annotations))
    for path, records in annotations.items():
        file, *other_matches = recordings[path]
        if other_matches:
            raise EmovoteError(f"{path}: it matches both {file} and {other_matches[0]}. Set `exclude` to one of them.")
        name = split_audio_suffix(get_relative_name(file, index.root))[0]
        raw_corpus.rows += [RawRow(str(file), {"recording": name} | cells, location) for location, cells in records]
    return raw_corpus


def _read_textgrids(
    index: DirectoryIndex, paths: Iterable[Path], options: CorpusOptions, has_classes: bool
) -> tuple[str, Annotations]:
    """Select the label tiers on a sample first: a corpus may have thousands of grids with only words and phones."""
    paths = [path for path in paths if path.suffix.lower() == _TEXTGRID_SUFFIX]
    sample = paths if options.tier else paths[:_SAMPLED_FILE_COUNT]
    grids = {path: read_tiers(path) for path in sample}
    names = list(dict.fromkeys(name for tiers in grids.values() for name in tiers))
    label_tiers = select_label_tiers(index.root, names, options.tier, allow_any_name=not has_classes) if grids else []
    if not label_tiers:
        return "", {}
    annotations = {path: build_tier_records(path, grids.get(path) or read_tiers(path), label_tiers) for path in paths}
    return f"the TextGrids' tier {', '.join(label_tiers)}", annotations


def _read_time_tables(paths: Iterable[Path], options: CorpusOptions, has_classes: bool) -> Annotations:
    """Read the tables of times. With class directories, they count only if they contain emotions or `label` is set."""
    tables = {
        path: _read_timed_records(path)
        for path in paths
        if path.suffix.lower() != _TEXTGRID_SUFFIX and _has_numeric_cells(path)
    }
    annotations = {path: records for path, records in tables.items() if records}
    if has_classes and not options.label and not any(map(_has_emotion_labels, annotations.values())):
        return {}
    return annotations


def _has_emotion_labels(records: list[TableRecord]) -> bool:
    labels = [cells[column] for _, cells in records for column in find_label_columns(cells)]
    return 2 * sum(1 for label in labels if get_canonical_emotion(label)) > len(labels)


def _has_numeric_cells(path: Path) -> bool:
    """Check the first bytes for a delimiter and a digit, which avoids parsing each transcript as a table."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")
    return bool(re.search(rb"[\t,;|][ \"]*\d", head))


def _read_timed_records(path: Path) -> list[TableRecord]:
    """Return the rows of a table of times for one recording, or an empty list for any other file."""
    lines = read_text(path).splitlines()
    if lines and _AUDACITY_LINE.fullmatch(lines[0]):
        return _parse_audacity_labels(path, lines)
    if not any(find_time_columns(map(normalize_name, re.split(r"[\t,;|]", line))) for line in lines[:5]):
        return []
    table = read_delimited(path, ())
    columns = table.list_columns()
    has_start = any(column.role == "start" for column in find_time_columns(columns).values())
    return table.records if has_start and not _has_other_file_names(path, table.records) else []


def _has_other_file_names(path: Path, records: list[TableRecord]) -> bool:
    file_columns = find_columns(records[0][1], FILE_COLUMNS)
    for _, cells in records:
        names = [cell for column, cell in cells.items() if column in file_columns or has_audio_suffix(cell)]
        if any(_normalize_stem(Path(name.replace("\\", "/"))) != _normalize_stem(path) for name in names):
            return True
    return False


def _parse_audacity_labels(path: Path, lines: list[str]) -> list[TableRecord]:
    """Parse Audacity labels. Point labels are skipped, as are frequency lines, which start with a backslash."""
    records = []
    for line_number, line in enumerate(lines, 1):
        match = _AUDACITY_LINE.fullmatch(line)
        if match:
            if match[1] != match[2]:
                cells = {"start (s)": match[1], "end (s)": match[2], "label": (match[3] or "").strip()}
                records.append((f"{path}, line {line_number}", cells))
        elif line.strip() and not line.startswith("\\"):
            raise EmovoteError(f"{path}, line {line_number}: expected a start, an end and a label, separated by tabs.")
    return records

"""Select the reader for a corpus source: a DataFrame, a dataset name, a file, a database or a directory of audio."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.text import format_count
from emovote.corpus.columns.patterns import add_pattern_fields
from emovote.corpus.datasets.download import ARCHIVES, download_corpus
from emovote.corpus.datasets.known import KnownCorpus, add_sentences, detect_known_corpus, match_naming_scheme
from emovote.corpus.files import DATABASE_FILES, DirectoryIndex, describe_skipped_files, index_directory
from emovote.corpus.formats.annotations import (
    is_annotation_file,
    read_annotation_file,
    read_annotations,
    select_annotation_files,
)
from emovote.corpus.formats.audformat import get_audformat_table_name, read_audformat
from emovote.corpus.formats.kaldi import find_kaldi_directories, read_kaldi
from emovote.corpus.formats.metadata_tables import read_metadata_tables
from emovote.corpus.formats.subdirectories import exclude_duplicate_directories, parse_subdirectories, strip_wrappers
from emovote.corpus.options import CorpusConfig
from emovote.corpus.records import Cells, CorpusOptions, DataIssue, RawCorpus, RawRow
from emovote.corpus.tables.audio_paths import create_finder, read_table_corpus, resolve_table_audio
from emovote.corpus.tables.objects import read_data_frame
from emovote.corpus.tables.readers import is_table

_LOSSLESS_SUFFIXES = (".wav", ".flac")


def read_source(config: CorpusConfig, download_directory: Path | None) -> RawCorpus:
    """Return the rows of a corpus, at least one. With `download_directory=None`, nothing is downloaded."""
    source, options = config.source, config.options
    if not isinstance(source, str | os.PathLike):
        raw_corpus = _apply_pattern(
            resolve_table_audio(read_data_frame(source), create_finder(Path(), options), options), options
        )
    elif download_directory and not Path(source).exists() and str(source).lower() in ARCHIVES:
        raw_corpus = _read_directory(download_corpus(str(source).lower(), download_directory), options)
    else:
        raw_corpus = _read_path(Path(source), options)
    if not raw_corpus.rows:
        causes = [f"{issue.file}: {issue.reason}." for issue in raw_corpus.excluded[:1]] or raw_corpus.notes[-1:]
        raise EmovoteError(" ".join([f"{config.source_name}: it lists no recordings.", *causes]))
    if config.file:
        raw_corpus.sources.append(config.file)
    add_sentences(raw_corpus.rows)
    return raw_corpus


def _read_path(path: Path, options: CorpusOptions) -> RawCorpus:
    if not path.exists():
        raise EmovoteError(f"{path}: no such file or directory. Corpora to download by name: {', '.join(ARCHIVES)}.")
    if path.is_dir() and options.pattern and not options.table:
        return _read_directory(path, options)
    table_name = get_audformat_table_name(path)
    if table_name:
        options = replace(options, table=[table_name])
    if table_name or path.name in DATABASE_FILES:
        path = path.parent
    if not path.is_dir():
        return _apply_pattern(_read_file(path, options), options)
    if (path / "db.yaml").is_file():
        return _apply_pattern(read_audformat(path, options), options)
    if find_kaldi_directories(path):
        return _apply_pattern(read_kaldi(path, options), options)
    return _read_directory(path, options)


def _read_file(path: Path, options: CorpusOptions) -> RawCorpus:
    if path.is_file() and is_annotation_file(path):
        return read_annotation_file(path, options)
    if path.is_file() and is_table(path):
        return read_table_corpus(path, options)
    raise EmovoteError(
        f"{path}: a corpus is a directory, a corpus.toml, or a table: CSV, TSV, xlsx, Parquet, JSON or JSON Lines."
    )


def _apply_pattern(raw_corpus: RawCorpus, options: CorpusOptions) -> RawCorpus:
    return add_pattern_fields(raw_corpus, options.pattern) if options.pattern else raw_corpus


def _read_directory(directory: Path, options: CorpusOptions) -> RawCorpus:
    index = exclude_duplicate_directories(index_directory(directory, options.exclude))
    raw_corpus = _read_indexed_files(index, options)
    skipped_files = sorted(set(index.other_files) - set(raw_corpus.sources))
    raw_corpus.notes[:0] = [*index.notes, *describe_skipped_files(skipped_files)]
    return raw_corpus


def _read_indexed_files(index: DirectoryIndex, options: CorpusOptions) -> RawCorpus:
    """Use the first source of labels that applies: a pattern, a known corpus, tables, annotations, subdirectories."""
    if options.pattern and index.audio_files:
        return add_pattern_fields(_read_pattern_rows(index, options), options.pattern)
    known_corpus = detect_known_corpus([file.stem for file in index.audio_files])
    if known_corpus and not (options.table or options.file_column or options.tier):
        return _read_known_corpus(index, known_corpus)
    raw_corpus = None if _is_annotation_request(index, options) else read_metadata_tables(index, options)
    if raw_corpus is None and not index.audio_files:
        causes = [*index.notes, *describe_skipped_files(index.other_files)]
        raise EmovoteError(" ".join([f"{index.root}: no audio files in this directory or below it.", *causes]))
    if raw_corpus:
        return raw_corpus
    notes: list[str] = []
    raw_corpus = read_annotations(index, options, notes) or _read_class_directories(index)
    raw_corpus.notes += notes
    if notes and raw_corpus.missing_labels_message:
        raw_corpus.missing_labels_message += f" {' '.join(notes)}"
    return raw_corpus


def _is_annotation_request(index: DirectoryIndex, options: CorpusOptions) -> bool:
    return bool(options.tier or select_annotation_files(index, options.table))


def _read_pattern_rows(index: DirectoryIndex, options: CorpusOptions) -> RawCorpus:
    """Return the rows to apply `options.pattern` to. Tables and tiers are read only on request."""
    raw_corpus = None
    if _is_annotation_request(index, options):
        notes: list[str] = []
        raw_corpus = read_annotations(index, options, notes)
        if raw_corpus:
            raw_corpus.notes += notes
    elif options.table:
        raw_corpus = read_metadata_tables(index, options)
    return raw_corpus or RawCorpus("", index.root, [RawRow(str(file), {}, str(file)) for file in index.audio_files])


def _read_class_directories(index: DirectoryIndex) -> RawCorpus:
    cells_by_path, notes = parse_subdirectories({index.get_subdirectories(file) for file in index.audio_files})
    rows = [
        RawRow(str(file), dict(cells_by_path[index.get_subdirectories(file)]), str(file)) for file in index.audio_files
    ]
    has_classes = any("label" in cells for cells in cells_by_path.values())
    description = "one subdirectory per class" if has_classes else "a directory of audio"
    raw_corpus = RawCorpus(description, index.root, rows, notes=notes)
    raw_corpus.missing_labels_message = (
        f"the names of its {len(rows)} files, such as '{index.audio_files[0].name}', give no labels."
        f"{_describe_scheme_mismatch(index)} Use one subdirectory per class, pass a table with the columns file and "
        "emotion, or pass `pattern='{speaker}_{label}_*'`."
    )
    return raw_corpus


def _describe_scheme_mismatch(index: DirectoryIndex) -> str:
    stems = [file.stem for file in index.audio_files]
    known_corpus = match_naming_scheme(stems)
    invalid_stems = known_corpus.find_invalid_stems(stems) if known_corpus else []
    if invalid_stems:
        return f" They follow the naming scheme of a known corpus, but that corpus has no '{invalid_stems[0]}'."
    return ""


def _read_known_corpus(index: DirectoryIndex, known_corpus: KnownCorpus) -> RawCorpus:
    files = _deduplicate_formats(index.audio_files)
    cells_by_file = {file: known_corpus.parse_stem(file.stem) for file in files}
    class_by_file = _find_class_directories(index, {file: cells for file, cells in cells_by_file.items() if cells})
    genders = known_corpus.read_genders(index.root)
    scheme_name = f"{known_corpus.name}'s file names"
    description = f"{scheme_name}, with one subdirectory per class" if class_by_file else scheme_name
    raw_corpus = RawCorpus(description, index.root, dataset_name=known_corpus.name)
    if duplicate_count := len(index.audio_files) - len(files):
        raw_corpus.notes.append(
            f"Skipped {format_count(duplicate_count, 'file')}: the same recordings in another format."
        )
    for file, cells in cells_by_file.items():
        if cells is None:
            raw_corpus.excluded.append(DataIssue(str(file), "misnamed", f"its name does not match {scheme_name}"))
            continue
        cells |= {"emotion": class_by_file.get(file, cells["emotion"]), "gender": genders.get(cells["speaker"], "")}
        raw_corpus.rows.append(RawRow(str(file), cells, str(file)))
        if known_corpus.well_formed_pattern and not known_corpus.well_formed_pattern.fullmatch(file.stem):
            raw_corpus.warnings.append(DataIssue(str(file), "misnamed", "its name is irregular, but was parsed"))
    return raw_corpus


def _deduplicate_formats(files: Sequence[Path]) -> list[Path]:
    """Keep one format per stem, lossless if possible. CREMA-D ships each recording as WAV, MP3 and video."""
    suffix_by_stem: dict[str, str] = {}
    for file in sorted(files, key=lambda file: file.suffix.lower() not in _LOSSLESS_SUFFIXES):
        suffix_by_stem.setdefault(file.stem, file.suffix)
    return [file for file in files if file.suffix == suffix_by_stem[file.stem]]


def _find_class_directories(index: DirectoryIndex, cells_by_file: Mapping[Path, Cells]) -> dict[Path, str]:
    """Return each file's top-level directory as its class, if these group the emotions, as in high and low arousal."""
    stripped = strip_wrappers({index.get_subdirectories(file) for file in cells_by_file})
    directories = {file: "".join(stripped[index.get_subdirectories(file)][:1]) for file in cells_by_file}
    is_by_emotion, is_by_speaker = (_is_grouped_by(name, cells_by_file, directories) for name in ("emotion", "speaker"))
    return directories if is_by_emotion and not is_by_speaker else {}


def _is_grouped_by(column: str, cells_by_file: Mapping[Path, Cells], directories: Mapping[Path, str]) -> bool:
    """Return whether there are several directories, and each value of `column` occurs in only one."""
    pairs = {(cells[column], directories[file]) for file, cells in cells_by_file.items()}
    return len(pairs) == len({value for value, _ in pairs}) and len(set(directories.values()) - {""}) > 1

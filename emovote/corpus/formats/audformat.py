"""Read audformat databases: `db.yaml` with CSV or Parquet tables. Pickled tables are never opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError
from emovote.core.text import format_list, normalize_name, read_text
from emovote.corpus.columns.names import SPEAKER_COLUMNS, find_columns, find_label_columns
from emovote.corpus.columns.partitions import find_partition_in_name, strip_partition
from emovote.corpus.columns.time_parsing import find_time_columns
from emovote.corpus.columns.time_ranges import OptionalTimeRange, read_time_ranges
from emovote.corpus.files import make_absolute
from emovote.corpus.records import Cells, CorpusOptions, RawCorpus, RawRow, RawTable, TableRecord
from emovote.corpus.tables.audio_paths import create_finder, resolve_table_audio
from emovote.corpus.tables.readers import read_table

_INDEX_COLUMNS = ("file", "start", "end")

SegmentKey = tuple[str, OptionalTimeRange]


@dataclass(frozen=True)
class _TableHeader:
    """The description of one table in `db.yaml`. `schemes` maps each column to its scheme id."""

    name: str
    schemes: dict[str, str]
    partition: str
    segmented: bool


def get_audformat_table_name(path: Path) -> str:
    """Return the table name if `path` belongs to a database, or "". Read alone, such a table has no speakers."""
    in_database = (
        path.name.startswith("db.") and path.suffix in (".csv", ".parquet") and path.with_name("db.yaml").is_file()
    )
    return path.stem.removeprefix("db.") if in_database else ""


def read_audformat(directory: Path, options: CorpusOptions) -> RawCorpus:
    """Return the rows of the label tables, joined with the other tables' metadata on files and speakers."""
    directory = make_absolute(directory)
    try:
        database = _read_yaml(directory / "db.yaml")
        headers = [_parse_table_header(name, table, database) for name, table in database["tables"].items()]
        speaker_column, speakers = _read_speaker_metadata(directory, database, headers)
    except (AttributeError, KeyError, TypeError, StopIteration) as error:
        raise EmovoteError(f"{directory / 'db.yaml'}: this is not an audformat header ({error}).") from None
    selected_headers, label = _select_tables(directory, headers, options)
    metadata = _read_metadata(
        directory, [header for header in headers if header.schemes and header not in selected_headers], label
    )
    table = RawTable(str(directory / "db.yaml"), directory.name)
    for (file, time_range), (location, cells) in _read_label_records(directory, selected_headers, label).items():
        cells = metadata.get((file, (None, None)), {}) | metadata.get((file, time_range), {}) | cells
        table.records.append((location, speakers.get(cells.get(speaker_column, ""), {}) | cells))
    raw_corpus = resolve_table_audio(
        table, create_finder(directory, options), CorpusOptions(file_column="file", exclude=options.exclude)
    )
    raw_corpus.description = f"an audformat database ({format_list((header.name for header in selected_headers), 4)})"
    raw_corpus.sources = sorted(directory.glob("db.*"))
    return raw_corpus


def _read_yaml(path: Path) -> Any:
    import yaml

    try:
        return yaml.load(read_text(path), yaml.BaseLoader)  # constructs only strings, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        raise EmovoteError(f"{path}: this is not an audformat header ({' '.join(str(error).split())}).") from None


def _parse_table_header(name: str, table: Any, database: Any) -> _TableHeader:
    schemes = {
        normalize_name(column): (attributes or {}).get("scheme_id", column)
        for column, attributes in table.get("columns", {}).items()
    }
    split = database.get("splits", {}).get(table.get("split_id"), {})
    partition = find_partition_in_name(split.get("type", "")) or find_partition_in_name(name)
    return _TableHeader(name, schemes, partition, table.get("type") == "segmented")


def _select_tables(
    directory: Path, headers: Sequence[_TableHeader], options: CorpusOptions
) -> tuple[list[_TableHeader], str]:
    """Return the tables to read and the label column. `emotion` also selects emotion.train and emotion.test."""
    candidates = []
    for name in options.table:
        glob_matches = [header for header in headers if fnmatchcase(header.name, name)]
        matches = glob_matches or [header for header in headers if strip_partition(header.name) == name]
        if not matches:
            raise EmovoteError(
                f"{directory}: it has no table '{name}'. Tables: {format_list(header.name for header in headers)}."
            )
        candidates += matches
    candidates = candidates or list(headers)
    labels = find_label_columns([column for header in candidates for column in header.schemes], options.label)
    if not labels:
        filewise_headers = [header for header in headers if not header.segmented]
        return (candidates if options.table else filewise_headers or candidates), ""
    selected_headers = [header for header in candidates if labels[0] in header.schemes]
    if not options.table and len({header.segmented for header in selected_headers}) > 1:
        raise _build_ambiguity_error(
            f"{directory}: some tables label whole files, and others label segments", selected_headers
        )
    return selected_headers, labels[0]


def _build_ambiguity_error(cause: str, headers: Sequence[_TableHeader]) -> EmovoteError:
    return EmovoteError(f"{cause}. Set `table` to one of: {format_list(header.name for header in headers)}.")


def _read_label_records(
    directory: Path, selected_headers: Sequence[_TableHeader], label: str
) -> dict[SegmentKey, TableRecord]:
    """Join the label tables, which must agree. If they span several partitions, these fill the column `split`."""
    records: dict[SegmentKey, TableRecord] = {}
    partitions: dict[SegmentKey, str] = {}
    for header in selected_headers:
        for key, (location, cells) in _read_keyed_records(directory, header.name):
            first_location, merged_cells = records.setdefault(key, (location, cells))
            if merged_cells.get(label) and cells.get(label) and merged_cells[label] != cells[label]:
                raise _build_ambiguity_error(f"{location}: its {label} differs from {first_location}", selected_headers)
            if header.partition and partitions.setdefault(key, header.partition) != header.partition:
                raise _build_ambiguity_error(
                    f"{location}: it is in {header.partition} here, and in {partitions[key]} in another table",
                    selected_headers,
                )
            merged_cells |= {column: cell for column, cell in cells.items() if cell and not merged_cells.get(column)}
    if len(set(partitions.values())) > 1:
        for key, (_, cells) in records.items():
            cells["split"] = partitions.get(key, "")
    return records


def _read_metadata(directory: Path, headers: Sequence[_TableHeader], label: str) -> dict[SegmentKey, Cells]:
    """Return the other tables' metadata, without their labels and times, which do not describe the selected rows."""
    metadata: dict[SegmentKey, Cells] = {}
    for header in headers:
        excluded_columns = {label, *find_label_columns(header.schemes), *find_time_columns(header.schemes)}
        metadata_columns = [column for column in header.schemes if column not in excluded_columns]
        for key, (_, cells) in _read_keyed_records(directory, header.name) if metadata_columns else ():
            metadata.setdefault(key, {}).update(
                {column: cells[column] for column in metadata_columns if cells.get(column)}
            )
    return metadata


def _read_keyed_records(directory: Path, name: str) -> list[tuple[SegmentKey, TableRecord]]:
    records = _read_records(directory, name, "file")
    rows = [RawRow(cells["file"], cells, location) for location, cells in records]
    time_ranges = read_time_ranges(rows, _INDEX_COLUMNS, "s")
    return [
        ((row.file, time_range), record) for row, time_range, record in zip(rows, time_ranges, records, strict=True)
    ]


def _read_speaker_metadata(
    directory: Path, database: Any, headers: Sequence[_TableHeader]
) -> tuple[str, dict[str, Cells]]:
    """Return the speaker column and each speaker's metadata, which the scheme's labels contain or name a table of."""
    schemes = {column: scheme for header in headers for column, scheme in header.schemes.items()}
    column = next(iter(find_columns(schemes, SPEAKER_COLUMNS)), "")
    labels = database.get("schemes", {}).get(schemes.get(column), {}).get("labels")
    if isinstance(labels, str):
        level = normalize_name(next(iter(database["misc_tables"][labels]["levels"])))
        return column, {cells.pop(level): cells for _, cells in _read_records(directory, labels, level)}
    if isinstance(labels, dict):
        metadata_by_speaker = {speaker: metadata for speaker, metadata in labels.items() if isinstance(metadata, dict)}
        return column, {
            speaker: {normalize_name(key): str(value) for key, value in metadata.items()}
            for speaker, metadata in metadata_by_speaker.items()
        }
    return column, {}


def _read_records(directory: Path, name: str, key_column: str) -> list[TableRecord]:
    for suffix in ("parquet", "csv"):
        path = directory / f"db.{name}.{suffix}"
        if path.is_file():
            return read_table(path, [key_column])
    raise EmovoteError(
        f"{directory}: the table '{name}' exists neither as Parquet nor as CSV. A pickle can run code, so it is never "
        "opened: save the database with storage_format='csv'."
    )

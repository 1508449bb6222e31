"""Convert typed rows from JSON, Parquet or a DataFrame to a table of text and embedded audio."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name, truncate_text
from emovote.corpus.columns.names import find_label_columns
from emovote.corpus.formats.label_studio import unwrap_label_studio_cell
from emovote.corpus.records import Cells, EmbeddedAudio, RawTable, validate_row_count
from emovote.corpus.tables.spreadsheets import format_cell

DATA_FRAME = "DataFrame"
MAX_PARQUET_BYTES = 8 * 2**30

_BATCH_ROW_COUNT = 256
# The fields under these keys are not prefixed: custom.emotion is the column emotion.
_WRAPPER_KEYS = frozenset({"custom", "meta", "metadata", "data", "labels", "attributes", "info", "annotation"})
_MAX_DEPTH = 5
# Longer lists are features or alignments, which no column parser reads.
_MAX_LIST_LENGTH = 50
_MAX_TEXT_BYTES = 1024

RowObject = Mapping[Any, Any]

_normalize_column_name = lru_cache(maxsize=4096)(normalize_name)


def build_table_from_objects(source: str, title: str, objects: Iterable[tuple[str, RowObject]]) -> RawTable:
    """Build a table from `(location, fields)` pairs, flattening nested fields."""
    table = RawTable(source, title)
    for location, row_object in objects:
        for fields in _expand_segments({key: unwrap_label_studio_cell(value) for key, value in row_object.items()}):
            cells, audio = _flatten_fields(location, fields)
            for column, content in audio.items():
                table.audio.setdefault(column, {})[len(table.records)] = content
            if audio or any(cells.values()):
                table.records.append((location, cells))
        validate_row_count(source, len(table.records))
    return table


def _expand_segments(fields: RowObject) -> list[RowObject]:
    """Expand a recording with a list of labelled segments to one row per segment."""
    for key, value in fields.items():
        if isinstance(value, list) and value and all(map(_is_labelled_segment, value)):
            recording_fields = {name: other for name, other in fields.items() if name != key}
            return [recording_fields | _drop_default_channel(segment, value) for segment in value]
    return [fields]


def _is_labelled_segment(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = [_normalize_column_name(str(key)) for key in value]
    return bool(find_label_columns(names)) and any(
        name.startswith(("start", "begin", "onset", "offset")) for name in names
    )


def _drop_default_channel(segment: dict[str, Any], segments: list[dict[str, Any]]) -> dict[str, Any]:
    """Drop the channel 0 that Label Studio writes on every region, even if all channels were played together."""
    if segment.keys() & {"labels", "taxonomy"} and all(str(other.get("channel")) == "0" for other in segments):
        return {key: value for key, value in segment.items() if key != "channel"}
    return segment


def _flatten_fields(location: str, fields: RowObject) -> tuple[Cells, dict[str, EmbeddedAudio]]:
    cells: Cells = {}
    audio: dict[str, EmbeddedAudio] = {}
    for column, value in _iter_leaves(fields, "", 1):
        content = None if isinstance(value, str) else _extract_audio(value)
        if content is not None:
            audio[column] = content
        text = _format_field(value) if content is None or isinstance(value, dict) else ""
        if cells.setdefault(column, text) != text:
            raise EmovoteError(f"{location}: '{column}' occurs twice, with different values. Rename one.")
    return cells, audio


def _iter_leaves(fields: RowObject, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        name = _normalize_column_name(str(key))
        if prefix and (prefix[:-1] not in _WRAPPER_KEYS or name == "id"):
            name = prefix + name
        if not isinstance(value, dict) or value.keys() & {"bytes", "array"}:
            yield name, value
        elif {"file", "start", "stop"} <= value.keys():  # a SpeechBrain segment
            yield from ((name, value["file"]), ("start (samples)", value["start"]), ("stop (samples)", value["stop"]))
        elif depth < _MAX_DEPTH:
            yield from _iter_leaves(value, f"{name}.", depth + 1)


def _extract_audio(value: Any) -> EmbeddedAudio | None:
    """Return embedded audio, or None. Hugging Face stores it as `{bytes, path}` or `{array, sampling_rate}`."""
    if isinstance(value, dict):
        if value.get("array") is not None and str(value.get("sampling_rate")).isdecimal():
            return _convert_samples(value["array"]), int(value["sampling_rate"])
        value = value.get("bytes")
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], np.ndarray):
        return value
    return value if isinstance(value, bytes) and not _is_text(value) else None


def _convert_samples(values: Any) -> np.ndarray:
    try:
        return values if isinstance(values, np.ndarray) else np.asarray(values, np.float32)
    except (TypeError, ValueError):
        return np.empty(0, np.float32)  # rejected later, during decoding


def _is_text(content: bytes) -> bool:
    """Return whether `content` is short printable text, which some programs store as bytes."""
    return len(content) <= _MAX_TEXT_BYTES and content.decode(errors="surrogateescape").isprintable()


def _format_field(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, dict):
        return format_cell(value.get("path"))
    if isinstance(value, bytes):
        return value.decode().strip()
    if isinstance(value, list | tuple | np.ndarray):
        scalars = [item for item in value[:_MAX_LIST_LENGTH] if np.isscalar(item)]
        return ";".join(format_cell(item) for item in scalars)
    return format_cell(value)


def is_data_frame(source: object) -> bool:
    pandas = sys.modules.get("pandas")  # a caller with a DataFrame has already imported pandas
    return pandas is not None and isinstance(source, pandas.DataFrame)


def read_data_frame(frame: Any) -> RawTable:
    """Convert a DataFrame. Named index levels become columns, as audformat's tables require."""
    validate_row_count(DATA_FRAME, len(frame))
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if frame.index.names == [None] and "index" not in frame.columns and frame.index.inferred_type == "string":
        frame, levels = frame.rename_axis("index"), ["index"]
    frame = frame.reset_index(levels) if levels else frame
    if frame.columns.has_duplicates:
        raise EmovoteError(f"{DATA_FRAME}: the column '{frame.columns[frame.columns.duplicated()][0]}' occurs twice.")
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    names = list(frame.columns)
    objects = (
        (f"{DATA_FRAME}, row {row_number}", dict(zip(names, row, strict=True))) for row_number, row in enumerate(rows)
    )
    return build_table_from_objects(DATA_FRAME, DATA_FRAME, objects)


def read_parquet(path: Path) -> RawTable:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
            _validate_parquet_size(path, file.metadata)
            return build_table_from_objects(str(path), path.stem, _iter_parquet_rows(path, file))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise EmovoteError(
            f"{path}: this is not a Parquet table, or it is damaged ({truncate_text(str(error), 80)})."
        ) from None


def _validate_parquet_size(path: Path, metadata: Any) -> None:
    validate_row_count(path, metadata.num_rows)
    if sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)) > MAX_PARQUET_BYTES:
        raise EmovoteError(f"{path}: its uncompressed size is over the limit of {MAX_PARQUET_BYTES // 2**30} GB.")


def _iter_parquet_rows(path: Path, file: Any) -> Iterator[tuple[str, RowObject]]:
    class_names = _read_class_names(file.schema_arrow.metadata or {})
    rows = (row for batch in file.iter_batches(_BATCH_ROW_COUNT, use_threads=False) for row in batch.to_pylist())
    for row_number, row in enumerate(rows, 1):
        for column, names in class_names.items():
            if isinstance(row.get(column), int):
                row[column] = names.get(row[column], row[column])
        yield f"{path}, row {row_number}", row


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Return the names of each Hugging Face ClassLabel column by integer code; -1 is a missing label."""
    names = {}
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # without names, the codes are the classes
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            if isinstance(feature, dict) and "names" in feature:
                names[column] = {-1: ""} | dict(enumerate(feature["names"]))
    return names

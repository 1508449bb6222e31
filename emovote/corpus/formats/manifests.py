"""Read JSON and JSON Lines manifests of NeMo, SpeechBrain, EmoBox, Lhotse, Label Studio and pandas.

A Lhotse source that is a command is never run.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError
from emovote.core.text import MAX_TEXT_BYTES, decode_text, normalize_name, read_text
from emovote.corpus.columns.names import FILE_COLUMNS, find_columns, find_metadata_columns
from emovote.corpus.columns.partitions import parse_partition
from emovote.corpus.formats.label_studio import build_task_rows, is_label_studio_task
from emovote.corpus.records import NotACorpusTableError, RawTable
from emovote.corpus.tables.objects import RowObject, build_table_from_objects

MANIFEST_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz")

_VALUE_SEPARATOR = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_LHOTSE_CUT_TYPES = ("MonoCut", "MultiCut", "Cut")
_LHOTSE_POSITION_KEYS = ("start", "duration", "channel", "alignment")

LocatedValues = Iterator[tuple[str, Any]]


def _validate_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"'{key}' occurs twice, with different values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_validate_unique_keys, strict=False)


def read_manifest(path: Path) -> RawTable:
    return build_table_from_objects(str(path), path.name.partition(".json")[0], _iter_rows(path))


def _iter_rows(path: Path) -> Iterator[tuple[str, RowObject]]:
    recordings = _read_lhotse_recordings(path)
    for location, entry in _iter_entries(path):
        try:
            if is_label_studio_task(entry):
                rows = build_task_rows(entry)
            elif _is_lhotse_entry(entry):
                rows = _build_lhotse_rows(location, entry, recordings)
            else:
                rows = [entry]
        except (AttributeError, LookupError, TypeError) as error:
            raise EmovoteError(f"{location}: this is not a valid Label Studio or Lhotse entry ({error!r}).") from None
        yield from ((location, row) for row in rows)


def _read_lhotse_recordings(path: Path) -> dict[str, RowObject]:
    """Read the recordings manifest that Lhotse stores next to a supervisions manifest, if it exists."""
    recordings_path = path.with_name(path.name.replace("supervisions", "recordings"))
    if recordings_path == path or not recordings_path.is_file():
        return {}
    return {str(entry.get("id")): entry for _, entry in _iter_entries(recordings_path)}


def _iter_entries(path: Path) -> LocatedValues:
    values = _iter_json_values(path)
    first_two = list(islice(values, 2))
    entries = _iter_document_entries(path, *first_two[0]) if len(first_two) == 1 else chain(first_two, values)
    for location, entry in entries:
        if not isinstance(entry, dict):
            raise NotACorpusTableError(f'{location}: expected an object such as {{"file": "a.wav", "label": "anger"}}.')
        yield location, entry


def _iter_json_values(path: Path) -> LocatedValues:
    """Yield each top-level JSON value. The suffix does not determine their count: NeMo names JSON Lines files .json."""
    text = _decompress_text(path) if path.suffix.lower() == ".gz" else read_text(path)
    start, line_number = _skip_separators(text, 0), 1 + text.count("\n", 0, _skip_separators(text, 0))
    while start < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise EmovoteError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError) as error:
            raise EmovoteError(f"{path}, from line {line_number} on: {error}.") from None
        yield f"{path}, line {line_number}", value
        next_start = _skip_separators(text, end)
        start, line_number = next_start, line_number + text.count("\n", start, next_start)


def _skip_separators(text: str, position: int) -> int:
    separator = _VALUE_SEPARATOR.match(text, position)
    return separator.end() if separator else position


def _decompress_text(path: Path) -> str:
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise EmovoteError(f"{path}: this is not a gzip file, or it is corrupt ({error}).") from None
    if len(content) > MAX_TEXT_BYTES:
        raise EmovoteError(f"{path}: its decompressed size exceeds the limit of {MAX_TEXT_BYTES // 2**20} MB.")
    return decode_text(content, path)


def _iter_document_entries(path: Path, location: str, document: Any) -> LocatedValues:
    """Yield the entries of a file that contains a single JSON value."""
    if isinstance(document, dict) and _is_keyed_by_id(document):
        for key, entry in document.items():
            yield f"{path}, '{key}'", {"id": key} | entry
        return
    entries = _extract_entries(document)
    if entries is None:
        yield location, document
    for entry_number, entry in enumerate(entries or [], 1):
        yield f"{path}, entry {entry_number}", entry


def _has_column_names(document: RowObject) -> bool:
    names = [normalize_name(key) for key in document if not parse_partition(key)]
    return bool(find_columns(names, FILE_COLUMNS) or find_metadata_columns(names))


def _is_keyed_by_id(document: RowObject) -> bool:
    return all(isinstance(entry, dict) for entry in document.values()) and not _has_column_names(document)


def _extract_entries(document: Any) -> list[Any] | None:
    """Return the entries of a list, a wrapped list or a column-oriented table. Return None for a single entry."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if is_label_studio_task(document) or _is_lhotse_entry(document) or _is_lhotse_recording(document):
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [_build_row_object(document["columns"], row) for row in document["data"]]
    if any(isinstance(document[key], str) for key in document if find_columns([normalize_name(key)], FILE_COLUMNS)):
        return None
    lists = {key: value for key, value in document.items() if _is_list_of_objects(value)}
    if lists and all(map(parse_partition, lists)):
        return [{"split": partition} | entry for partition, entries in lists.items() for entry in entries]
    if len(lists) == 1:
        return next(iter(lists.values()))
    return _transpose_columns(document)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)


def _build_row_object(names: list[Any], row: Any) -> Any:
    return dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row


def _transpose_columns(document: RowObject) -> list[Any] | None:
    """Transpose a mapping from column names to cells, which are a list or are keyed by row."""
    if not all(isinstance(cells, list | dict) for cells in document.values()):
        return None
    rows: dict[Any, dict[str, Any]] = {}
    for column, cells in document.items():
        for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(key, {})[column] = cell
    return list(rows.values())


def _is_lhotse_entry(entry: RowObject) -> bool:
    return _is_lhotse_cut(entry) or {"recording_id", "start", "duration", "channel"} <= entry.keys()


def _is_lhotse_recording(entry: RowObject) -> bool:
    return {"id", "sources"} <= entry.keys()


def _is_lhotse_cut(entry: RowObject) -> bool:
    return str(entry.get("type")).endswith("Cut") or {"supervisions", "recording"} <= entry.keys()


def _build_lhotse_rows(location: str, entry: RowObject, recordings: Mapping[str, RowObject]) -> list[dict[str, Any]]:
    """Return one row per supervision. Within a cut, a supervision's times are relative to the cut's start."""
    if not _is_lhotse_cut(entry):
        return [_build_supervision_row(location, entry, recordings.get(entry["recording_id"]), 0)]
    if entry.get("type", "Cut") not in _LHOTSE_CUT_TYPES:
        raise EmovoteError(
            f"{location}: a {entry['type']} is not a single segment of a recording. Save its audio first."
        )
    whole_cut = {"start": 0, "duration": entry["duration"], "channel": entry["channel"]}
    rows = []
    for supervision in entry.get("supervisions") or [whole_cut]:
        custom = (entry.get("custom") or {}) | (supervision.get("custom") or {})
        fields = {"channel": entry["channel"]} | supervision | {"custom": custom}
        rows.append(_build_supervision_row(location, fields, entry["recording"], entry["start"]))
    return rows


def _build_supervision_row(
    location: str, supervision: RowObject, recording: RowObject | None, offset_seconds: float
) -> dict[str, Any]:
    row = {key: value for key, value in supervision.items() if key not in _LHOTSE_POSITION_KEYS}
    row |= {"start (s)": offset_seconds + supervision["start"], "duration (s)": supervision["duration"]}
    channels = supervision["channel"] if isinstance(supervision["channel"], list) else [supervision["channel"]]
    if recording is None:
        return row | {"channel (from 0)": channels}
    for transform in recording.get("transforms") or ():
        if transform["name"] != "Resample":  # times are in seconds, so resampling does not affect them
            raise EmovoteError(
                f"{location}: its recording has the transform {transform['name']}, which changes the audio or the "
                "times at load time. Save its audio first."
            )
    source = _find_lhotse_source(location, recording, channels)
    channel_indices = (
        [] if channels == source["channels"] else [source["channels"].index(channel) for channel in channels]
    )
    return row | {"file": source["source"], "channel (from 0)": channel_indices}


def _find_lhotse_source(location: str, recording: RowObject, channels: list[int]) -> RowObject:
    """Return the source that contains `channels`. A recording may store each channel in a separate file."""
    for source in recording["sources"]:
        if set(channels) <= set(source["channels"]):
            if source["type"] != "file":
                raise EmovoteError(
                    f"{location}: its source is a {source['type']}. Only files are read; nothing is run."
                )
            return source
    raise EmovoteError(f"{location}: no single file of its recording has the channels {channels}.")

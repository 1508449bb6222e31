"""Find the speaker turns in the JSON of a transcription or diarization service.

One rule covers all services. Every object with a start or an end is an entry, and inherits the speaker, channel and
recording of the objects around it. Entries with the same key path form a candidate list, and the best list is used.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby, pairwise
from statistics import median
from typing import Any

from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name
from emovote.corpus.columns.names import FILE_COLUMNS, SPEAKER_COLUMNS, find_columns, strip_separators
from emovote.corpus.columns.time_parsing import find_time_columns
from emovote.corpus.columns.values import is_missing
from emovote.corpus.files import has_audio_suffix
from emovote.corpus.records import Cells, CorpusOptions, TableRecord
from emovote.corpus.tables.spreadsheets import format_cell

TURN_SPEAKER_COLUMNS = (
    "speaker_display_name",
    *SPEAKER_COLUMNS,
    *("speaker_label", "speaker_tag", "participant_role"),
)
TEXT_COLUMNS = ("text", "transcript", "content", "sentence", "punctuated_word", "word")
RECORDING_COLUMNS = (
    *FILE_COLUMNS,
    *(name + suffix for name in ("recording", "call", "meeting", "conversation") for suffix in ("", "_id", "_name")),
    *("uri", "file_id", "audio_id"),
)
# Cells that only this module writes. Tables have lower-case column names, so they cannot collide.
OPEN_END_CELL = "Open end"
RECORDING_SECONDS_CELL = "Recording seconds"

_CHANNEL_COLUMNS = ("channel", "channel_tag", "channel_label", "channel_id", "channel_index")
_ZERO_BASED_CHANNEL = "channel (from 0)"
# Keys whose value is [start, end] or an object with the times, and their unit. whisper.cpp has `offsets`.
_TIME_CONTAINERS = {"timestamp": "", "timestamps": "", "time": "", "segment": "", "offsets": "ms"}
_PROTOBUF_DURATION = re.compile(r"\d+(\.\d+)?s")
_MAX_DEPTH = 12
# Highlights and search hits also have times, but cover little of the speech. Words cover less time than sentences.
_MIN_TIME_FRACTION, _MIN_TEXT_FRACTION = 0.5, 0.9


@dataclass(frozen=True)
class _Entry:
    """An object with times, or the context that such objects inherit. `end` is None where the JSON has null."""

    location: str = ""
    start: str = ""
    end: str | None = ""
    start_column: str = "start"
    end_column: str = "end"
    speaker: str = ""
    channel: str = ""
    channel_column: str = "channel"
    recording: str = ""
    text: str = ""
    words: Sequence["_Entry"] = field(default=(), repr=False)

    @property
    def has_times(self) -> bool:
        return bool(self.start or self.end)


def read_json_turns(source: str, text: str, options: CorpusOptions) -> list[TableRecord] | None:
    """Return the turns in JSON or JSON Lines, or None if it is invalid or has no entries with speakers or channels."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        try:
            document = [json.loads(line) for line in text.splitlines() if line.strip()]
        except (ValueError, RecursionError):
            return None  # the table reader reports the line of the syntax error
    return find_turns(source, document, options)


def find_turns(source: str, document: Any, options: CorpusOptions) -> list[TableRecord] | None:
    """Return the turns in a parsed document, or None if it is a flat list that must be read as a table."""
    collector = _EntryCollector(options)
    collector.visit_value(document, (), _Entry())
    candidates = [_deduplicate_entries(entries) for entries in collector.entries_by_path.values()]
    candidates = [entries for entries in candidates if _has_speakers(entries) or _has_channels(entries)]
    if not candidates:
        if isinstance(document, Mapping) and any(document.get(key) == [] for key in ("segments", "utterances")):
            return []
        if isinstance(document, Mapping) or any(collector.entries_by_path.keys() - {()}):
            cause = "has no speaker labels" if collector.entries_by_path else "has no entries with a start and an end"
            raise EmovoteError(
                f"{source}: it {cause}. Transcribe with speaker diarization and word or segment timestamps, "
                "or set `speaker` to the key that contains the speaker."
            )
        return None
    entries = [
        subentry for entry in _close_open_ends(_select_entries(candidates)) for subentry in _split_by_words(entry)
    ]
    shared_cells = {RECORDING_SECONDS_CELL: _get_recording_seconds(document)}
    return [(f"{source}, {entry.location}", _convert_to_cells(entry, options) | shared_cells) for entry in entries]


class _EntryCollector:
    """Walk a document, and group its entries by their key path without list indices."""

    def __init__(self, options: CorpusOptions) -> None:
        self.entries_by_path: dict[tuple[str, ...], list[_Entry]] = defaultdict(list)
        self._ignored_keys = set(map(normalize_name, options.ignore_columns))
        self._speaker_keys = (normalize_name(options.speaker),) if options.speaker else TURN_SPEAKER_COLUMNS
        self._recording_keys = (normalize_name(options.file_column),) if options.file_column else RECORDING_COLUMNS

    def visit_value(self, value: Any, path: tuple[str, ...], context: _Entry) -> list[_Entry]:
        """Collect the entries in `value` at any depth. Return those that are `value` itself or its items."""
        if len(path) > _MAX_DEPTH:
            return []
        if isinstance(value, Mapping):
            return self._visit_object(value, path, context)
        if not isinstance(value, list):
            return []
        key, entries = "".join(path[-1:]), []
        for index, item in enumerate(value[:1] if key == "alternatives" else value):
            if isinstance(item, Mapping):
                location = f"{context.location}[{index}]" if path else f"turn {index + 1}"
                item_context = replace(context, location=location)
                if key == "channels":
                    item_context = replace(item_context, channel=str(index), channel_column=_ZERO_BASED_CHANNEL)
                elif "sentence_info" in item and len(value) > 1:  # FunASR has one result per recording
                    item_context = replace(item_context, recording=format_cell(item.get("key")))
                entries += self._visit_object(item, path, item_context)
        return entries

    def _visit_object(self, value: Mapping[Any, Any], path: tuple[str, ...], context: _Entry) -> list[_Entry]:
        fields = {
            _normalize_key(key): item for key, item in value.items() if _normalize_key(key) not in self._ignored_keys
        }
        if isinstance(fields.get("channels"), list):  # `channel` is then an index into that list
            context = replace(context, channel_column=_ZERO_BASED_CHANNEL)
        times = _read_times(fields)
        fields = _merge_first_alternative(fields)
        context = self._update_context(fields, context, is_entry=bool(times))
        entry = replace(context, text=_get_first_text(fields, TEXT_COLUMNS), **times)
        if entry.has_times:
            self.entries_by_path[path].append(entry)
        entry_index = len(self.entries_by_path.get(path, ())) - 1
        for key, item in value.items():
            if not isinstance(item, Mapping | list) or _normalize_key(key) in _TIME_CONTAINERS:
                continue
            item_context = replace(context, location=f"{context.location}.{key}".lstrip("."))
            if has_audio_suffix(str(key)):  # Google's batch results are keyed by the recording's URI
                self.visit_value(item, (*path, "*"), replace(item_context, recording=key))
                continue
            if entry.has_times and key == "words" and self._has_own_speakers(item):
                item_context = replace(item_context, speaker="")  # an unassigned word is no speaker change
            children = self.visit_value(item, (*path, _normalize_key(key)), item_context)
            if entry.has_times and key == "words":
                self.entries_by_path[path][entry_index] = entry = replace(entry, words=children)
        return [entry] if entry.has_times else []

    def _has_own_speakers(self, words: Any) -> bool:
        return any(isinstance(word, Mapping) and _get_first_text(word, self._speaker_keys) for word in words)

    def _update_context(self, fields: Mapping[str, Any], context: _Entry, *, is_entry: bool) -> _Entry:
        """Return `context` with the speaker, channel and recording that `fields` give."""
        # Outside an entry, `subject` is the title of a meeting. Google numbers its tags from 1, and 0 means none.
        fields = {
            key: value
            for key, value in fields.items()
            if (is_entry or key != "subject") and not (key.endswith("tag") and value == 0)
        }
        if speaker := _get_first_text(fields, self._speaker_keys):
            context = replace(context, speaker=speaker)
        if channel := _get_first_text(fields, _CHANNEL_COLUMNS):
            column = _ZERO_BASED_CHANNEL if channel.startswith("ch_") else context.channel_column
            context = replace(context, channel=channel, channel_column=column)
        match fields.get("channel_index"):
            case [int(index), _]:  # Deepgram's streaming results have [index, count]
                context = replace(context, channel=str(index), channel_column=_ZERO_BASED_CHANNEL)
        recording = _get_first_text(fields, self._recording_keys)
        # Outside an entry, an id such as `meeting_id` is the service's own.
        if recording and (is_entry or has_audio_suffix(recording) or self._recording_keys is not RECORDING_COLUMNS):
            context = replace(context, recording=recording)
        return context


@lru_cache(maxsize=4096)
def _normalize_key(key: object) -> str:
    return normalize_name(str(key))


@lru_cache(maxsize=1024)
def _match_keys(keys: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return find_columns(keys, names)


def _get_first_text(fields: Mapping[str, Any], names: tuple[str, ...]) -> str:
    """Return the first non-empty scalar under one of `names`. An object stands for its `name` or `id`."""
    for key in _match_keys(tuple(fields), names):
        value = fields[key]
        if isinstance(value, Mapping):
            value = value.get("name") or value.get("id")
        if not isinstance(value, Mapping | list | bool) and (text := format_cell(value).strip()):
            return text
    return ""


def _merge_first_alternative(fields: dict[str, Any]) -> dict[str, Any]:
    """Merge the first of `alternatives` into `fields`. Amazon Transcribe stores a word's text there."""
    match fields.get("alternatives"):
        case [Mapping() as alternative, *_]:
            return {**{_normalize_key(key): value for key, value in alternative.items()}, **fields}
    return fields


@lru_cache(maxsize=1024)
def _find_time_keys(keys: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Return the key and its unit for each role. In `BeginOffsetMillis` and `endOffset`, the offset is a time."""
    key_by_name = {re.sub(r"^(start|begin|end)offset", r"\1", strip_separators(key)): key for key in keys}
    columns = find_time_columns(key_by_name).values()
    ranked = sorted(columns, key=lambda column: (column.unit in ("s", "ms"), not column.unit, -len(column.name)))
    return {column.role: (key_by_name[column.name], column.unit) for column in ranked}


def _read_times(fields: Mapping[str, Any], default_unit: str = "") -> dict[str, Any]:
    """Return an object's times as fields of `_Entry`. A duration without a start is not a time range."""
    keys = _find_time_keys(tuple(key for key in fields if key not in _TIME_CONTAINERS))
    end_role = "end" if "end" in keys else "duration"
    if "start" in keys or "end" in keys:
        times: dict[str, Any] = {}
        for name, role in (("start", "start"), ("end", end_role)):
            if role in keys:
                key, unit = keys[role]
                times[name] = None if fields[key] is None and role == "end" else _format_time(fields[key])
                unit = unit or default_unit
                times[f"{name}_column"] = f"{role} ({unit.replace('uncertain', 'ticks')})" if unit else role
        if "start" not in keys and _PROTOBUF_DURATION.fullmatch(times["end"] or ""):
            times["start"] = "0s"  # protobuf omits a field whose value is zero
        return times
    for key, unit in _TIME_CONTAINERS.items():
        match fields.get(key):
            case [start, end] if not isinstance(start, Mapping | list):
                return _read_times({"start": start, "end": end}, unit)
            case Mapping() as container:
                return _read_times({_normalize_key(name): value for name, value in container.items()}, unit)
    return {}


def _format_time(value: Any) -> str:
    """Return a time as a table cell. Google's client libraries write a duration as `{seconds, nanos}`."""
    if isinstance(value, Mapping) and value.keys() <= {"seconds", "nanos"}:
        return f"{value.get('seconds') or 0}.{format_cell(value.get('nanos')).zfill(9)}s"
    return "" if isinstance(value, Mapping | list) else format_cell(value).strip()


def _deduplicate_entries(entries: Sequence[_Entry]) -> list[_Entry]:
    """Remove duplicate entries. Google's last result repeats every word, with its speaker."""
    if not _has_channels(entries):
        entries = [replace(entry, channel="") for entry in entries]
    attributed = {(entry.recording, entry.start, entry.end, entry.text) for entry in entries if entry.speaker}
    distinct = {
        (entry.recording, entry.start, entry.end, entry.channel, entry.speaker): entry
        for entry in entries
        if entry.speaker or (entry.recording, entry.start, entry.end, entry.text) not in attributed
    }
    return list(distinct.values())


def _has_speakers(entries: Sequence[_Entry]) -> bool:
    return any(not is_missing(entry.speaker) for entry in entries)


def _has_channels(entries: Sequence[_Entry]) -> bool:
    return len({entry.channel for entry in entries} - {""}) > 1


def _measure_text(entries: Sequence[_Entry]) -> int:
    return sum(len("".join(entry.text.split())) for entry in entries)


def _measure_time(entries: Sequence[_Entry]) -> float:
    """Return the total length of the entries whose times are plain numbers, in the document's unit."""
    total = 0.0
    for entry in entries:
        with suppress(ValueError):
            start = float(entry.start.rstrip("s")) if entry.end_column.startswith("end") else 0.0
            total += float((entry.end or "").rstrip("s")) - start
    return total


def _select_entries(candidates: Sequence[list[_Entry]]) -> list[_Entry]:
    """Return the best list: with channels, with speakers, complete, with text, of sentences, and first in the file."""
    full_time, full_text_length = max(map(_measure_time, candidates)), max(map(_measure_text, candidates))

    def rank_candidate(entries: list[_Entry]) -> tuple[bool, ...]:
        return (
            _has_channels(entries),
            _has_speakers(entries),
            _measure_time(entries) >= _MIN_TIME_FRACTION * full_time,
            _measure_text(entries) >= _MIN_TEXT_FRACTION * full_text_length,
            median(len(entry.text.split()) for entry in entries) > 1 or any(entry.words for entry in entries),
        )

    return max(candidates, key=rank_candidate)


def _close_open_ends(entries: Sequence[_Entry]) -> Iterator[_Entry]:
    """End an entry whose end is null where the next one starts. The last one stays open."""
    for entry, next_entry in pairwise([*entries, _Entry()]):
        is_same_signal = (entry.recording, entry.channel) == (next_entry.recording, next_entry.channel)
        yield (
            replace(entry, end=next_entry.start) if entry.end is None and next_entry.start and is_same_signal else entry
        )


def _split_by_words(entry: _Entry) -> list[_Entry]:
    """Split an entry at the speaker changes of its words. WhisperX assigns one speaker to a whole segment."""
    words = [word for word in entry.words if word.start and word.end and word.speaker]
    runs = [list(run) for _, run in groupby(words, key=lambda word: word.speaker)]
    if len(runs) < 2:
        return [entry]
    subentries = [
        replace(entry, start=run[0].start, end=run[-1].end, speaker=run[0].speaker, text=_join_words(run))
        for run in runs
    ]
    return [replace(subentries[0], start=entry.start), *subentries[1:-1], replace(subentries[-1], end=entry.end)]


def _join_words(words: Sequence[_Entry]) -> str:
    return " ".join(word.text for word in words).strip()


def _get_recording_seconds(document: Any) -> str:
    """Return the recording's duration as Deepgram or AssemblyAI state it, or an empty string."""
    match document:
        case {"metadata": {"duration": int(seconds) | float(seconds)}, "results": {"channels": _}}:
            return str(seconds)
        case {"audio_duration": int(seconds) | float(seconds)}:
            return str(seconds)
    return ""


def _convert_to_cells(entry: _Entry, options: CorpusOptions) -> Cells:
    cells = {
        entry.start_column: entry.start,
        entry.end_column: entry.end or "",
        normalize_name(options.speaker or "speaker"): entry.speaker,
        normalize_name(options.file_column or "recording"): entry.recording,
        "text": entry.text,
    }
    if entry.channel:
        cells[entry.channel_column] = entry.channel
    if entry.end is None:
        cells[OPEN_END_CELL] = "yes"
    return cells

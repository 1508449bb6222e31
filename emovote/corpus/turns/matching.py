"""Match speaker turns to their recordings."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, cast

from emovote.audio.decoding import MAX_RECORDING_SECONDS
from emovote.audio.segmentation.turns import SpeakerChannel, Turn
from emovote.core.errors import EmovoteError
from emovote.core.storage.files import is_in_memory, read_content
from emovote.core.storage.prediction_files import is_prediction_file
from emovote.core.text import format_count, format_list, normalize_name
from emovote.corpus.columns.channels import CHANNEL, read_selector_columns
from emovote.corpus.columns.names import find_columns, list_columns, require_column
from emovote.corpus.columns.time_parsing import find_time_columns
from emovote.corpus.columns.time_ranges import read_time_ranges
from emovote.corpus.columns.values import is_missing
from emovote.corpus.files import index_directory, make_absolute, split_audio_suffix
from emovote.corpus.records import CorpusOptions, EmbeddedAudio, RawRow, TableRecord, Utterance
from emovote.corpus.speakers import read_speakers
from emovote.corpus.tables.objects import DATA_FRAME, is_data_frame, read_data_frame
from emovote.corpus.turns.json_transcripts import (
    OPEN_END_CELL,
    RECORDING_COLUMNS,
    RECORDING_SECONDS_CELL,
    TEXT_COLUMNS,
    TURN_SPEAKER_COLUMNS,
    find_turns,
)
from emovote.corpus.turns.readers import TURN_SUFFIXES, convert_segments, read_turn_bytes, read_turn_file
from emovote.corpus.turns.validation import (
    RecordingProbe,
    is_other_recording,
    normalize_channels,
    validate_sibling_recording,
    validate_stated_duration,
    validate_turn_times,
)

log = logging.getLogger(__name__)

# A path, bytes, a file object, a directory, a DataFrame, parsed JSON, or a list of (start, end, speaker).
TurnSource = Any

MAX_SPEAKER_COUNT = 200
_UNKNOWN_SPEAKER = "unknown"
# Few turns last this many seconds, and few words last fewer milliseconds.
_MIN_MEDIAN_LENGTH_MS = 60
# The recording names that pyannote writes for in-memory audio.
_PLACEHOLDER_NAMES = ("waveform", "stream")


class _TurnGroup(NamedTuple):
    """The turns of one recording. `name` is stated by the turns, or else is the turn file's path without its suffix."""

    source: str
    name: str
    is_stated: bool
    records: list[TableRecord]


def list_turn_files(source: TurnSource) -> list[Path]:
    """Return the turn files of `source`. Only one format in a directory is read, since WhisperX writes five."""
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise EmovoteError(f"{path}: no such file or directory of speaker turns.")
    other_files = index_directory(path).other_files
    for suffix in TURN_SUFFIXES:
        files = [file for file in other_files if file.suffix.lower() == suffix and not is_prediction_file(file)]
        if files:
            return files
    raise EmovoteError(f"{path}: this directory has no files of speaker turns, such as .rttm, .TextGrid or .json.")


def match_turns(source: TurnSource, utterances: Sequence[Utterance], options: CorpusOptions) -> dict[str, list[Turn]]:
    """Return the turns by `Utterance.file`. Raise an error if they match no utterance."""
    source_name = str(source) if isinstance(source, str | os.PathLike) else "turns"
    groups = [
        group
        for name, records in _read_records(source, options)
        for group in _group_by_recording(name, records, options)
    ]
    if not groups:
        raise EmovoteError(f"{source_name}: it contains no speaker turns.")
    is_directory = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    matches = ({} if is_directory else _match_single_recording(groups, utterances)) or _match_by_name(
        groups, utterances
    )
    matched_ids = {id(group) for group in matches.values()}
    unmatched_names = [
        group.name if group.is_stated else Path(group.name).name for group in groups if id(group) not in matched_ids
    ]
    if not matches:
        recordings = _describe_recordings(utterances, groups)
        raise EmovoteError(
            f"{source_name}: its turns are for {format_list(unmatched_names, 4)}, but the recordings are {recordings}. "
            "Name the turns after their recording."
        )
    if unmatched_names:
        message = "%s: the turns for %s were not used, since no input recording has such a name: %s."
        log.warning(message, source_name, format_count(len(unmatched_names), "name"), format_list(unmatched_names, 4))
    return _build_turns_by_file(matches, {utterance.file: utterance for utterance in utterances}, options)


def _describe_recordings(utterances: Sequence[Utterance], groups: Sequence[_TurnGroup]) -> str:
    """List the recordings' names, with their directories if the turns state directories."""
    has_directories = any(group.is_stated and re.search(r"[/\\]", group.name) for group in groups)
    paths = (make_absolute(utterance.file) for utterance in utterances)
    return format_list(
        dict.fromkeys(f"{path.parent.name}/{path.name}" if has_directories else path.name for path in paths), 4
    )


def _read_records(source: TurnSource, options: CorpusOptions) -> list[tuple[str, list[TableRecord]]]:
    if is_data_frame(source):
        return [(DATA_FRAME, read_data_frame(source).records)]
    if isinstance(source, str | os.PathLike):
        return [(str(file), read_turn_file(file, options)) for file in list_turn_files(source)]
    if is_in_memory(source):
        return [("turns", read_turn_bytes(read_content(source), options))]
    if isinstance(source, Mapping):
        return [("turns", find_turns("turns", source, options) or [])]
    if not isinstance(source, Iterable):
        raise EmovoteError("`turns` must be a file, directory, DataFrame, dict, or list of (start, end, speaker).")
    return [("turns", convert_segments("turns", source, options))]


def _group_by_recording(source: str, records: Sequence[TableRecord], options: CorpusOptions) -> Iterator[_TurnGroup]:
    columns = {column for _, cells in records for column in cells}
    candidates = find_columns(columns, [normalize_name(options.file_column or "")]) or find_columns(
        sorted(columns), RECORDING_COLUMNS
    )
    records_by_name = defaultdict(list)
    for location, cells in records:
        name = cells.get(candidates[0], "") if candidates else ""
        records_by_name["" if is_missing(name) or name.lower() in _PLACEHOLDER_NAMES else name].append(
            (location, cells)
        )
    for name, named_records in records_by_name.items():
        yield _TurnGroup(source, name or str(Path(source).with_suffix("")), bool(name), named_records)


def _match_single_recording(groups: Sequence[_TurnGroup], utterances: Sequence[Utterance]) -> dict[str, _TurnGroup]:
    """Match a single recording to the only group of turns, unless both have names to compare."""
    if len(groups) > 1 or len({utterance.file for utterance in utterances}) != 1:
        return {}
    in_memory = utterances[0].audio is not None
    if in_memory and len(utterances) > 1:
        raise EmovoteError("In-memory recordings have no names to match turns by. Pass them one at a time.")
    return {utterances[0].file: groups[0]} if in_memory or not groups[0].is_stated else {}


def _match_by_name(groups: Sequence[_TurnGroup], utterances: Sequence[Utterance]) -> dict[str, _TurnGroup]:
    """Match each group to the recording whose path shares the longest trailing part with its name."""
    files = dict.fromkeys(utterance.file for utterance in utterances)
    files_by_key = defaultdict(list)
    for file in files:
        for key in _list_match_keys(str(make_absolute(file))):
            files_by_key[key].append(file)
    candidates_by_file = defaultdict(list)
    for group in groups:
        matching_keys = [key for key in _list_match_keys(group.name) if key in files_by_key]
        candidates = files_by_key[matching_keys[0]] if matching_keys else []
        if group.is_stated:
            candidates = [file for file in candidates if not is_other_recording(group.name, group.source, file)]
        if candidates:
            candidates_by_file[_require_single_file(group, candidates)].append((len(matching_keys[0]), group))
    return {file: _select_longest_match(file, scored_groups) for file, scored_groups in candidates_by_file.items()}


def _list_match_keys(name: str) -> list[str]:
    """Return a path's trailing parts, longest first, with and without the audio suffix. RTTM writes spaces as `_`."""
    parts = normalize_name(name).replace("\\", "/").replace(" ", "_").split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return list(dict.fromkeys(key for tail in tails for key in (tail, split_audio_suffix(tail)[0])))


def _require_single_file(group: _TurnGroup, files: Sequence[str]) -> str:
    if len(files) > 1:
        raise EmovoteError(
            f"{group.source}: the turns for '{Path(group.name).name}' match both {files[0]} and {files[1]}. "
            "State the recording's directory and extension, or set `exclude` to one of them."
        )
    return files[0]


def _select_longest_match(file: str, scored_groups: Sequence[tuple[int, _TurnGroup]]) -> _TurnGroup:
    """Return the group with the longest match. Each candidate is (matched character count, group)."""
    max_length = max(length for length, _ in scored_groups)
    best, *tied_groups = [group for length, group in scored_groups if length == max_length]
    if tied_groups:
        first, second = best.records[0][0], tied_groups[0].records[0][0]
        raise EmovoteError(f"{file}: two sets of turns match it, at {first} and at {second}. Keep one.")
    return best


def _build_turns_by_file(
    matches: Mapping[str, _TurnGroup], utterances: Mapping[str, Utterance], options: CorpusOptions
) -> dict[str, list[Turn]]:
    """Parse and validate the turns. A source's rows are parsed together, since they share columns and units."""
    probes = {file: RecordingProbe(utterances[file]) for file in matches}
    rows_by_source: dict[str, list[RawRow]] = defaultdict(list)
    for file, group in matches.items():
        if not group.is_stated and utterances[file].audio is None:
            validate_sibling_recording(Path(group.source), probes[file])
        validate_stated_duration(
            group.source, float(group.records[0][1].get(RECORDING_SECONDS_CELL) or 0), probes[file]
        )
        audio = cast(EmbeddedAudio | None, utterances[file].audio)
        rows = [RawRow(file, cells, location, audio) for location, cells in group.records]
        rows_by_source[group.source] += _clean_rows(rows)
    turns = defaultdict(list)
    for source, rows in rows_by_source.items():
        for row, turn in zip(rows, _parse_turns(source, rows, options, probes), strict=True):
            turns[row.file].append(turn)
    for file, file_turns in turns.items():
        if len({turn.voice.speaker for turn in file_turns}) > MAX_SPEAKER_COUNT:
            raise EmovoteError(
                f"{matches[file].source}: {file} has more speakers than the limit of {MAX_SPEAKER_COUNT}."
            )
        validate_turn_times(matches[file].source, file_turns, probes[file])
    return {
        file: normalize_channels(matches[file].source, file_turns, probes[file]) for file, file_turns in turns.items()
    }


def _clean_rows(rows: Sequence[RawRow]) -> list[RawRow]:
    """Drop zero-length turns, and clamp a start between -1 and 0 to 0. Some diarizers write both."""
    names = {column.role: column.name for column in find_time_columns(list_columns(rows)).values()}
    cleaned_rows = []
    for row in rows:
        start, end, duration = (row.cells.get(names.get(role, ""), "") for role in ("start", "end", "duration"))
        if (start and start == end) or (duration and not duration.strip("0.,:")):
            continue
        cleaned_rows.append(row._replace(cells=row.cells | {names["start"]: "0"}) if start.startswith("-0") else row)
    return cleaned_rows


def _parse_turns(
    source: str, rows: Sequence[RawRow], options: CorpusOptions, probes: Mapping[str, RecordingProbe]
) -> Iterator[Turn]:
    if not rows:
        return
    ignored = {*map(normalize_name, options.ignore_columns), OPEN_END_CELL, RECORDING_SECONDS_CELL}
    columns = [column for column in list_columns(rows) if column not in ignored]
    channels = read_selector_columns(source, rows, columns, CHANNEL, options.first_channel, [])
    speakers = _read_turn_speakers(source, rows, columns, options.speaker, has_channels=len(set(channels)) > 1)
    text_column = next(iter(find_columns(columns, TEXT_COLUMNS)), "")
    _validate_starts(rows, columns)
    unit = options.time_unit or ("ms" if text_column and _is_in_milliseconds(rows, text_column, probes) else None)
    time_ranges = read_time_ranges(rows, columns, unit)
    for row, (start, end), channel, speaker in zip(rows, time_ranges, channels, speakers, strict=True):
        if end is None and OPEN_END_CELL not in row.cells:
            raise EmovoteError(
                f"{row.location}: a turn needs a start, and an end or a duration. Columns: {format_list(columns)}."
            )
        yield Turn(
            start or 0.0, end or MAX_RECORDING_SECONDS, SpeakerChannel(channel, speaker), row.cells.get(text_column, "")
        )


def _validate_starts(rows: Sequence[RawRow], columns: Sequence[str]) -> None:
    """Require a start. The default for corpus rows, 0, would attribute other speakers' speech to the turn."""
    start_columns = [column.name for column in find_time_columns(columns).values() if column.role == "start"]
    for row in rows:
        if all(is_missing(row.cells.get(column, "")) for column in start_columns):
            cause = "its start is empty" if start_columns else f"it has no start. Columns: {format_list(columns)}"
            raise EmovoteError(f"{row.location}: {cause}. A turn needs a start, and an end or a duration.")


def _is_in_milliseconds(rows: Sequence[RawRow], text_column: str, probes: Mapping[str, RecordingProbe]) -> bool:
    """Detect the unitless milliseconds that AssemblyAI, FunASR and whisper.cpp write under `start` and `end`."""
    closed_rows = [row for row in rows if OPEN_END_CELL not in row.cells]
    cells = [(row.cells.get("start", ""), row.cells.get("end", "")) for row in closed_rows]
    if not cells or not all(start.isdecimal() and end.isdecimal() for start, end in cells):
        return False
    if median(float(end) - float(start) for start, end in cells) <= _MIN_MEDIAN_LENGTH_MS:
        return False
    last_row = max(closed_rows, key=lambda row: float(row.cells["end"]))
    probe = probes[last_row.file]
    has_text = any(row.cells.get(text_column) for row in rows)
    return has_text and (probe.format is None or probe.is_past_end(float(last_row.cells["end"]) / 2))


def _read_turn_speakers(
    source: str, rows: Sequence[RawRow], columns: Sequence[str], speaker_column: str | None, *, has_channels: bool
) -> list[str]:
    """Return each row's speaker: "unknown" where the diarizer assigned none, or "" if channels identify speakers."""
    for column in (
        [require_column(source, speaker_column, columns)]
        if speaker_column
        else find_columns(columns, TURN_SPEAKER_COLUMNS)
    ):
        speakers = read_speakers([row.cells.get(column, "") for row in rows])
        if any(speakers):
            return [speaker or _UNKNOWN_SPEAKER for speaker in speakers]
    if has_channels:
        return [""] * len(rows)
    raise EmovoteError(
        f"{source}: it has no speaker labels. Pass a diarized file, such as the .json of WhisperX with --diarize, "
        f"or set `speaker` to the speaker column. Columns: {format_list(columns)}."
    )

"""Read speaker turns from RTTM, TextGrids, WebVTT, SRT, label files, JSON and tables, as rows of strings."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import create_temporary_file
from emovote.core.text import format_list, normalize_name, normalize_whitespace, read_text, truncate_text
from emovote.corpus.columns.names import find_columns, find_label_columns
from emovote.corpus.formats.textgrid import Interval, is_transcription, read_named_tiers
from emovote.corpus.records import CorpusOptions, TableRecord
from emovote.corpus.tables.objects import build_table_from_objects
from emovote.corpus.tables.readers import is_table, read_tables
from emovote.corpus.turns.json_transcripts import TURN_SPEAKER_COLUMNS, find_turns, read_json_turns

# In order of preference: the most informative formats come first.
TURN_SUFFIXES = (".rttm", ".textgrid", ".json", ".srt", ".vtt", ".lab", ".jsonl", ".csv", ".tsv", ".xlsx", ".txt")

# The names of the recording and the speaker may contain spaces, although the format forbids it.
_RTTM_LINE = re.compile(r"SPEAKER\s+(.+?)\s+(\S+)\s+(-?[\d.]\S*)\s+([\d.]\S*)\s+[^\d\s]\S*\s+\S+\s+(.+)")
_RTTM_SCORE = re.compile(r"<NA>|NA|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_LABEL_LINE = re.compile(r"(\d+(?:[.,]\d+)?)[ \t]+(\d+(?:[.,]\d+)?)(?:[ \t]+(\S.*))?")
_MAX_LABEL_NAME_WORD_COUNT = 4
_SIGNATURES = {
    ".vtt": rb"WEBVTT|(\d+\s+|\[)?[\d:,.]+\s*-->",
    ".json": rb"[\[{]",
    ".TextGrid": rb"File type",
    ".rttm": rb";;|SPKR-",
}
_SPEAKER_TIER_NAMES = (*TURN_SPEAKER_COLUMNS, "speakers", "turn", "turns", "diarization", "diarisation")
_NUMBERED_SPEAKER = re.compile(r"(speaker|spk)[ _-]?\w+", re.IGNORECASE)
_SILENCE_LABELS = frozenset({"", "sil", "sp", "silent", "silence", "<p:>", "<sil>"})

_TIMESTAMP = r"(?:\d{1,5}:)?\d{1,5}:\d{1,2}(?:[.,]\d{1,9})?"
# whisper.cpp prints the times in brackets, with the text on the same line.
_TIMING_LINE = re.compile(rf"^[ \t]*\[?({_TIMESTAMP})[ \t]*-->[ \t]*({_TIMESTAMP})(?:\](.*)|[ \t].*)?$", re.MULTILINE)
_UNPADDED_FIELD = re.compile(r":\d(?!\d)")
_NEXT_SPEAKER_IN_CUE = re.compile(r"(?=<v[ \t.])|\n(?=- |>>|&gt;&gt;)")
_VOICE_TAG = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]*)>")
_MARKUP = re.compile(r"</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")
_NUMBERED_PREFIX = r"(?:speaker|spk)(?:[ _-]?(?:\d+|\?)|[ _-][a-z]\b)"
# [Ann]:, [[Ann]], [SPEAKER_00], (speaker 0) or Speaker 1:
_EXPLICIT_PREFIX = re.compile(
    rf"\[([^\[\]]+)\]:|\[\[([^\]]+)\]\]|[\[(]({_NUMBERED_PREFIX})[\])]:?|({_NUMBERED_PREFIX}) ?[:\uff1a]", re.IGNORECASE
)
_NAME_PREFIX = re.compile(r"([^:\uff1a]{1,80}?) ?(?::(?: |$)|\uff1a)")
_NAME_PARTICLES = frozenset("al bin da de del der di du la le van von".split())
_MAX_NAME_WORD_COUNT = 8
# A file has speaker prefixes if one of its first cues has a name, or at least this fraction of all cues.
_LEADING_CUE_COUNT, _MIN_NAMED_FRACTION = 3, 0.25


class Cue(NamedTuple):
    """Times are in seconds. `text` is as in the file, with its markup and speaker prefix."""

    line_number: int
    start: float
    end: float
    text: str


class SpokenText(NamedTuple):
    speaker: str
    text: str


def read_turn_file(path: Path, options: CorpusOptions) -> list[TableRecord]:
    """Read one file. `options` may select a table's speaker column or sheet, or a TextGrid's tier."""
    suffix = path.suffix.lower()
    if suffix == ".textgrid":
        return _read_textgrid_turns(path, options.tier)
    if suffix in (".json", ".jsonl", ".ndjson"):
        records = read_json_turns(str(path), read_text(path), options)
        if records is not None:
            return records
    if suffix in (".txt", ".tsv") or not is_table(path):
        records = _parse_text_turns(path, read_text(path))
        if records is not None:
            return records
    if not is_table(path):
        raise EmovoteError(f"{path}: this is not a file of speaker turns. Pass RTTM, a TextGrid, subtitles or a table.")
    key_columns = [options.speaker] if options.speaker else TURN_SPEAKER_COLUMNS
    return [record for table in read_tables(path, key_columns, options.table) for record in table.records]


def read_turn_bytes(content: bytes, options: CorpusOptions) -> list[TableRecord]:
    """Like `read_turn_file`, for bytes. The format is detected from the first bytes."""
    head = content[:200].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \r\n")
    suffix = next((suffix for suffix, signature in _SIGNATURES.items() if re.match(signature, head)), ".txt")
    with create_temporary_file(content, f"turns{suffix}") as path:
        return [(location.replace(str(path), "turns"), cells) for location, cells in read_turn_file(path, options)]


def convert_segments(source: str, segments: Iterable[Any], options: CorpusOptions) -> list[TableRecord]:
    """Convert segments to records. A segment is a mapping with a speaker and times, or `(start, end, speaker)`."""
    objects = {}
    for turn_number, segment in enumerate(segments, 1):
        location = f"{source}, turn {turn_number}"
        if isinstance(segment, tuple | list) and len(segment) == 3:
            segment = dict(zip(("start", "end", "speaker"), segment, strict=True))
        if not isinstance(segment, Mapping):
            raise EmovoteError(f"{location}: expected (start, end, speaker), but got {truncate_text(repr(segment))}.")
        objects[location] = segment
    records = find_turns(source, list(objects.values()), options)
    return build_table_from_objects(source, source, objects.items()).records if records is None else records


def _build_record(location: str, start: object, end: object, speaker: str, text: str = "") -> TableRecord:
    return location, {
        "start (s)": str(start),
        "end (s)": str(end),
        "speaker": normalize_whitespace(speaker),
        "text": text,
    }


def _parse_text_turns(path: Path, text: str) -> list[TableRecord] | None:
    """Parse RTTM, subtitles, or lines of start, end and speaker. Return None for any other text."""
    lines = {f"{path}, line {line_number}": line.strip() for line_number, line in enumerate(text.splitlines(), 1)}
    lines = {location: line for location, line in lines.items() if line and not line.startswith((";", "#", "\\"))}
    if path.suffix.lower() == ".rttm" or _RTTM_LINE.fullmatch(next(iter(lines.values()), "")):
        return _parse_rttm(lines)
    if path.suffix.lower() in (".srt", ".vtt") or any(map(_TIMING_LINE.fullmatch, lines.values())):
        return _parse_subtitles(path, text)
    return _parse_label_lines(lines)


def _parse_label_lines(lines: Mapping[str, str]) -> list[TableRecord] | None:
    """Parse label lines, and skip point labels. A label is the speaker's name, unless the labels are a transcript."""
    matches = {location: match for location, line in lines.items() if (match := _LABEL_LINE.fullmatch(line))}
    if len(matches) < len(lines):
        return None
    matches = {location: match for location, match in matches.items() if match[1] != match[2]}
    texts = [match[3] or "" for match in matches.values()]
    spoken_texts = _split_speaker_prefixes(texts)
    is_transcript = any(speaker or len(text.split()) > _MAX_LABEL_NAME_WORD_COUNT for speaker, text in spoken_texts)
    labels = zip(matches.items(), spoken_texts if is_transcript else [(text, "") for text in texts], strict=True)
    return [_build_record(location, match[1], match[2], speaker, text) for (location, match), (speaker, text) in labels]


def _parse_rttm_speaker(fields: str) -> str:
    """Return the name without the confidence and lookahead fields after it. `Speaker 1` keeps its number."""
    words = fields.split()
    name_length = 2 if words[0].lower() in ("speaker", "spk") and "".join(words[1:2]).isdecimal() else 1
    if "<NA>" in words[name_length:-2]:  # some tools append further fields
        words = words[: words.index("<NA>", name_length) + 2]
    for _ in range(2):
        if len(words) > name_length and _RTTM_SCORE.fullmatch(words[-1]):
            words.pop()
    return " ".join(words)


def _parse_rttm(lines: Mapping[str, str]) -> list[TableRecord]:
    records = []
    for location, line in lines.items():
        match = _RTTM_LINE.fullmatch(line.removeprefix("\ufeff"))
        if match:
            recording, channel, start, duration, speaker = match.groups()
            cells = {"recording": recording, "channel": channel, "speaker": _parse_rttm_speaker(speaker)}
            records.append((location, cells | {"start (s)": start, "duration (s)": duration}))
        elif line.startswith("SPEAKER") or not re.match(r"[A-Z_/-]{2,}\s", line):  # other types are words and noises
            raise EmovoteError(f"{location}: expected SPEAKER recording channel start duration <NA> <NA> speaker.")
    return records


def _parse_subtitles(path: Path, text: str) -> list[TableRecord]:
    cues = _parse_cues(str(path), text)
    spoken_texts = _split_speaker_prefixes([cue.text for cue in cues])
    speakers = _fill_speakers([speaker for speaker, _ in spoken_texts])
    return [
        _build_record(f"{path}, line {cue.line_number}", cue.start, cue.end, speaker, cue_text)
        for cue, speaker, (_, cue_text) in zip(cues, speakers, spoken_texts, strict=True)
    ]


def _read_textgrid_turns(path: Path, requested_tiers: Sequence[str]) -> list[TableRecord]:
    """Read turns from a tier whose texts are the speakers, or else from one tier per speaker."""
    tiers = [(name, _remove_silence(intervals)) for name, intervals in read_named_tiers(path)]
    names = [normalize_name(name) for name, _ in tiers]
    if requested_tiers and normalize_name(requested_tiers[0]) not in names:
        raise EmovoteError(f"{path}: it has no interval tier '{requested_tiers[0]}'. Tiers: {format_list(names)}.")
    speaker_tiers = [normalize_name(name) for name in requested_tiers] or find_columns(names, _SPEAKER_TIER_NAMES)
    turns = tiers[names.index(speaker_tiers[0])][1] if speaker_tiers else _merge_speaker_tiers(path, tiers)
    return [_build_record(f"{path}, at {start:g} s", start, end, speaker) for start, end, speaker in turns]


def _remove_silence(intervals: Sequence[Interval]) -> list[Interval]:
    return [interval for interval in intervals if normalize_name(interval.text) not in _SILENCE_LABELS]


def _merge_speaker_tiers(path: Path, tiers: Sequence[tuple[str, list[Interval]]]) -> list[Interval]:
    speakers = [(_parse_tier_speaker(name), intervals) for name, intervals in tiers]
    distinct_speakers = {speaker for speaker, _ in speakers if speaker}
    if len(distinct_speakers) < 2 and not any(map(_NUMBERED_SPEAKER.fullmatch, distinct_speakers)):
        raise EmovoteError(
            f"{path}: expected one tier per speaker, or a tier whose texts are the speakers. Set `tier` to select "
            f"the latter. Tiers: {format_list(name for name, _ in tiers)}."
        )
    return [interval._replace(text=speaker) for speaker, intervals in speakers if speaker for interval in intervals]


def _parse_tier_speaker(name: str) -> str:
    """Return a tier's speaker: Ann for the Montreal Forced Aligner's `Ann - words`, and "" for plain `words`."""
    speaker, _, content = name.rpartition(" - ")
    if is_transcription(normalize_name(content)) or find_label_columns([normalize_name(content)]):
        return speaker
    return name


def _parse_cues(source: str, text: str) -> list[Cue]:
    """Return one cue per voice. A timing line that does not parse is an error, since its cue would be lost."""
    lines = text.splitlines()
    timings = {index: _TIMING_LINE.fullmatch(line) for index, line in enumerate(lines) if "-->" in line}
    for index, timing in timings.items():
        if not timing and re.match(r"[\s\[\d:.,-]*-->", lines[index]):
            raise EmovoteError(
                f"{source}, line {index + 1}: expected times such as 00:00:01.500 --> 00:00:03.000, "
                f"but got '{truncate_text(lines[index])}'."
            )
    matches = {index: timing for index, timing in timings.items() if timing}
    # Older Teams exports pad no field, so 0:0:9.90 is 9 s and 90 ms.
    is_unpadded = any(_UNPADDED_FIELD.search(match[1] + " " + match[2]) for match in matches.values())
    cues = []
    for index, next_index in pairwise([*matches, len(lines)]):
        match = matches[index]
        start, end = (_parse_timestamp(match[group], is_unpadded=is_unpadded) for group in (1, 2))
        payload = match[3] or "\n".join(_iter_payload_lines(lines[index + 1 : next_index], next_index < len(lines)))
        voice_texts = [
            voice_text
            for voice_text in _NEXT_SPEAKER_IN_CUE.split(payload)
            if _MARKUP.sub("", voice_text).strip("- \t\n")
        ]
        cues += [Cue(index + 1, start, end, voice_text) for voice_text in voice_texts]
    return cues


def _iter_payload_lines(lines: Sequence[str], has_next_cue: bool) -> Iterator[str]:
    """Yield the lines up to the first blank one. Without a blank line, a last number is the next cue's."""
    for index, line in enumerate(lines):
        if not line.strip() or (has_next_cue and index == len(lines) - 1 and line.strip().isdecimal()):
            return
        yield line


def _parse_timestamp(timestamp: str, *, is_unpadded: bool) -> float:
    whole_seconds, _, fraction = timestamp.replace(",", ".").partition(".")
    seconds = sum(int(value) * 60**power for power, value in enumerate(reversed(whole_seconds.split(":"))))
    return float(f"{seconds}.{fraction.zfill(3) if is_unpadded else fraction}")


def _split_speaker_prefixes(texts: Sequence[str]) -> list[SpokenText]:
    """Separate the speaker's name from each text of one file. The speaker is empty where a text names none.

    `Ann: ` may also be the start of a sentence, so such prefixes are classified using all `texts`.
    """
    parsed = [_split_explicit_prefix(text) for text in texts]
    matches = [None if speaker else _NAME_PREFIX.match(text) for speaker, text in parsed]
    prefix_counts = Counter(match[1] for match in matches if match)
    explicit_count = sum(1 for speaker, _ in parsed if speaker)
    is_always_named = explicit_count + prefix_counts.total() == len(texts) > 1
    results = []
    for spoken_text, match in zip(parsed, matches, strict=True):
        if match:
            name, remainder = match[1], spoken_text.text[match.end() :].strip()
            is_name = is_always_named or prefix_counts[name] > 1 or _is_likely_name(name, remainder)
            if is_name and len(name.split()) <= _MAX_NAME_WORD_COUNT:
                results.append(SpokenText(name, remainder))
                continue
        results.append(spoken_text)
    names = [speaker for speaker, _ in results if speaker]
    starts_with_name = any(speaker for speaker, _ in results[:_LEADING_CUE_COUNT]) and len(set(names)) > 1
    is_often_named = len(names) > 1 and len(names) >= _MIN_NAMED_FRACTION * len(texts)
    return results if explicit_count or starts_with_name or is_often_named or len(names) == len(texts) else parsed


def _split_explicit_prefix(raw_text: str) -> SpokenText:
    voice = _VOICE_TAG.search(raw_text)
    text = normalize_whitespace(html.unescape(_MARKUP.sub("", raw_text))).removeprefix("- ").removeprefix(">>").lstrip()
    prefix = _EXPLICIT_PREFIX.match(text)
    speaker = "".join(prefix.groups("")) if prefix else ""
    if voice:
        speaker = normalize_whitespace(html.unescape(voice[1]))
    # whisper.cpp writes "speaker ?" for a cue that it cannot assign.
    return SpokenText("?" if speaker.endswith("?") else speaker, text[prefix.end() :].strip() if prefix else text)


def _is_likely_name(prefix: str, remainder: str) -> bool:
    """Distinguish `Ann Lee: Yes.` from `The thing is: we` and `Note: it`."""
    words = [word for word in re.sub(r"\(.*\)", "", prefix).split() if word not in _NAME_PARTICLES]
    if any(word.islower() for word in words):
        return all(word.islower() for word in words) and len(words) < 3 and remainder[:1].isupper()
    return len(words) > 1 or not remainder[:1].islower()


def _fill_speakers(speakers: Sequence[str]) -> list[str]:
    """Give each unnamed cue the previous speaker, unless the file repeats the name on a speaker's consecutive cues."""
    repeat_count = sum(1 for previous, speaker in pairwise(speakers) if speaker and speaker == previous)
    if repeat_count >= speakers.count(""):
        return list(speakers)
    filled = [""]
    for speaker in speakers:
        filled.append(speaker or filled[-1])
    return filled[1:]

"""Check that speaker turns describe the recording that they were matched to."""

import filecmp
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from emovote.audio.clip import Format
from emovote.audio.decoding import MAX_RECORDING_SECONDS
from emovote.audio.segmentation.turns import SpeakerChannel, Turn
from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, normalize_name
from emovote.corpus.files import has_audio_suffix, make_absolute, resolve_path, split_audio_suffix
from emovote.corpus.records import RawRow, Utterance

# Covers rounded times, a codec's padding and the last cue of a meeting.
_END_TOLERANCE_SECONDS = 2.0
# Whisper pads the audio to windows of 30 s, and its last segment may end anywhere in the padding.
_TRANSCRIPT_END_TOLERANCE_SECONDS = 30.0
_DURATION_RELATIVE_TOLERANCE = 0.02
_DURATION_PRECISION_SECONDS = 0.1


class RecordingProbe:
    """Determine a recording's format and duration by decoding a few short excerpts."""

    def __init__(self, utterance: Utterance) -> None:
        audio = utterance.audio
        self.file, self._track = utterance.file, utterance.track
        self._row = RawRow(self.file, {}, self.file, audio if isinstance(audio, bytes | tuple) else None)
        self._is_seekable = self._row.audio is not None or (audio is None and Path(self.file).is_file())

    @cached_property
    def format(self) -> Format | None:
        """None for a stream, which can be read only once, and for a file that does not decode."""
        return self._row.probe_audio(track=self._track) if self._is_seekable else None

    def is_past_end(self, seconds: float) -> bool:
        """Return whether the recording is known to have no audio at that time."""
        if seconds <= 0 or self.format is None:
            return False
        return seconds >= MAX_RECORDING_SECONDS or self._row.probe_audio(at_seconds=seconds, track=self._track) is None

    def measure_duration_seconds(self) -> float:
        """Find the duration by bisection, since a header's duration may be absent or wrong."""
        lower, upper = 0.0, 1.0
        while self.format and not self.is_past_end(upper):
            lower, upper = upper, 2 * upper
        while upper - lower > _DURATION_PRECISION_SECONDS:
            middle = (lower + upper) / 2
            lower, upper = (lower, middle) if self.is_past_end(middle) else (middle, upper)
        return upper

    def has_different_duration(self, seconds: float) -> bool:
        """Return whether the recording is known to be clearly shorter or longer than `seconds`."""
        tolerance = max(_END_TOLERANCE_SECONDS, _DURATION_RELATIVE_TOLERANCE * seconds)
        return bool(self.format) and (
            self.is_past_end(seconds - tolerance) or not self.is_past_end(seconds + tolerance)
        )


def is_other_recording(name: str, source: str, file: str) -> bool:
    """Return whether the path `name`, which the turn file `source` states, is a file other than `file`.

    An absolute path or URL that does not exist here is from another machine, and its directories may differ.
    """
    stated_parts = [part for part in _normalize_path(name).split("/")[:-1] if part not in ("", ".", "..")]
    if not stated_parts:
        return False
    recording = make_absolute(file)
    stated_paths = [resolve_path(directory, name) for directory in (Path(source).parent, Path())]
    existing_paths = [path for path in stated_paths if path.is_file()]
    if existing_paths and recording.is_file():
        return not any(path.parent == recording.parent or filecmp.cmp(path, recording) for path in existing_paths)
    actual_parts = _normalize_path(str(recording)).split("/")[:-1]
    is_absolute = bool(PureWindowsPath(name).root) or "://" in name
    pairs = zip(reversed(stated_parts), reversed(actual_parts), strict=False)
    for depth, (stated, actual) in enumerate(pairs):
        if stated != actual:
            return (depth == 0 and not is_absolute) or _is_numbered_variant(stated, actual)
    return False


def _normalize_path(path: str) -> str:
    return normalize_name(path).replace("\\", "/").replace(" ", "_")


def _is_numbered_variant(first: str, second: str) -> bool:
    """Return whether only numbers differ, as in day1 and day2. Sampling rates, as in wav8k and wav16k, do not count."""
    return first != second and re.sub(r"\d+(?![\dk])", "0", first) == re.sub(r"\d+(?![\dk])", "0", second)


def validate_sibling_recording(source: Path, probe: RecordingProbe) -> None:
    """Raise an error if the turn file is next to another recording with the same stem.

    A converted or denoised copy of that recording has the same duration, and may use its turns.
    """
    recording, stem = make_absolute(probe.file), split_audio_suffix(source.stem)[0]
    if (
        make_absolute(source).with_name(stem) == recording.with_name(split_audio_suffix(recording.name)[0])
        or not probe.format
    ):
        return
    for suffix in dict.fromkeys([recording.suffix, split_audio_suffix(source.stem)[1], ".wav"]):
        sibling = make_absolute(source).with_name(stem + suffix)
        if not (has_audio_suffix(sibling.name) and sibling.is_file()) or filecmp.cmp(sibling, recording):
            continue
        sibling_probe = RecordingProbe(Utterance(str(sibling), str(sibling)))
        if _is_numbered_variant(str(sibling), str(recording)) or (
            sibling_probe.format and probe.has_different_duration(sibling_probe.measure_duration_seconds())
        ):
            raise EmovoteError(
                f"{source}: its turns are for {sibling}, which is in the same directory, not for {probe.file}."
            )


def validate_stated_duration(source: str, stated_seconds: float, probe: RecordingProbe) -> None:
    """Raise an error if the transcript states a duration that the recording does not have."""
    if stated_seconds and probe.has_different_duration(stated_seconds):
        raise EmovoteError(
            f"{source}: it describes a recording of {stated_seconds:.1f} s, but the duration of {probe.file} is "
            f"{probe.measure_duration_seconds():.1f} s. Pass this recording's own turns."
        )


def validate_turn_times(source: str, turns: Sequence[Turn], probe: RecordingProbe) -> None:
    """Raise an error if a turn is past the end of the recording."""

    def get_required_seconds(turn: Turn) -> float:
        end_tolerance = _TRANSCRIPT_END_TOLERANCE_SECONDS if turn.text else _END_TOLERANCE_SECONDS
        end = 0.0 if turn.end == MAX_RECORDING_SECONDS else turn.end
        return max(turn.start - _END_TOLERANCE_SECONDS, end - end_tolerance)

    last_turn = max(turns, key=get_required_seconds)
    if probe.is_past_end(get_required_seconds(last_turn)):
        end_text = "" if last_turn.end == MAX_RECORDING_SECONDS else f" to {last_turn.end:g} s"
        raise EmovoteError(
            f"{source}: the turn from {last_turn.start:g} s{end_text} is past the end of {probe.file}, whose duration "
            f"is {probe.measure_duration_seconds():.1f} s. Pass this recording's own turns, or set `time_unit`."
        )


def normalize_channels(source: str, turns: Sequence[Turn], probe: RecordingProbe) -> list[Turn]:
    """Return the turns with channels that the recording has. On a mono mix, a channel identifies the speaker."""
    voices = {turn.voice for turn in turns}
    channels = {voice.channel for voice in voices}
    if len(channels) == 1:  # diarizers write one channel on every turn, although they processed the mix
        return [turn._replace(voice=SpeakerChannel(None, turn.voice.speaker)) for turn in turns]
    highest_channel = max(channel or 0 for channel in channels)
    if probe.format is None or highest_channel <= probe.format.channels:
        return list(turns)
    if probe.format.channels > 1:
        raise EmovoteError(
            f"{source}: its turns name channel {highest_channel}, but {probe.file} has "
            f"{format_count(probe.format.channels, 'channel')}. Pass this recording's own turns, "
            "or set `first_channel`."
        )
    are_names_unique = len({voice.speaker for voice in voices} - {""}) == len(voices)
    return [
        turn._replace(voice=SpeakerChannel(None, turn.voice.speaker if are_names_unique else str(turn.voice)))
        for turn in turns
    ]

"""Read a recording of several speakers and yield the speech segments of each speaker track, in one pass."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emovote.audio.clip import SAMPLING_RATE, Clip, Format
from emovote.audio.decoding import MAX_RECORDING_SECONDS, MIN_SECONDS, stream_audio, stream_channels
from emovote.audio.dsp.crosstalk import CrosstalkGate
from emovote.audio.dsp.silence import STEP_SAMPLES, compute_step_power, detect_active_steps
from emovote.audio.segmentation.channel_separation import has_separate_channels
from emovote.audio.segmentation.detector import SegmentDetector
from emovote.audio.segmentation.reader import SegmentReader
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.audio.segmentation.segments import SpeechSegment
from emovote.audio.segmentation.turns import SpeakerChannel, TimeRangeSet, Turn, find_competing_speech, merge_turns
from emovote.core.errors import AudioError, Rejection

# A segment extends up to this far beyond its speech.
MARGIN_SECONDS = 0.2
# A segment is not `mixed` if its speaker is alone for this long, or for half of its duration.
_MIN_SOLO_SECONDS = 0.75
_MIN_TURN_SECONDS = 0.3
_ACTIVE_RANGE_DB, _IDLE_FRACTION = 30.0, 0.1

# The next samples of each channel, by channel number. The key None is the downmix.
BlocksByChannel = dict[int | None, np.ndarray]


class _PaddedTurn(NamedTuple):
    """A turn and the sample range that is read for it. The range includes the onset and decay that diarizers omit."""

    start_index: int
    stop_index: int
    turn: Turn


class ConversationReader(SegmentReader):
    """Segment each turn separately, so that no segment extends into the next speaker's turn.

    With `by_channel`, each channel is segmented separately. The times of `turns` are relative to the clip's start.
    """

    def __init__(
        self, clip: Clip, segmentation: Segmentation, *, by_channel: bool = False, turns: Sequence[Turn] | None = None
    ) -> None:
        super().__init__(clip, segmentation)
        self._by_channel, self._turns = by_channel, turns
        self._detectors: dict[SpeakerChannel, SegmentDetector] = {}
        self._pending_turns: deque[_PaddedTurn] = deque()
        self._open_turns: list[_PaddedTurn] = []
        self._merged_turns: list[Turn] = []
        self._competing_speech: dict[SpeakerChannel, TimeRangeSet] = {}
        # Turns without a channel are read from their speaker's channel, but their segments still have no channel.
        self._infers_channels = bool(turns) and not by_channel and has_separate_channels(clip)

    def _iter_segments(self) -> Iterator[SpeechSegment]:
        for blocks in self._iter_blocks():
            if not self._statistics.sample_count:
                self._schedule_turns(list(blocks))
            yield from self._segment_blocks(blocks)
            self._accumulate_block(max(blocks.values(), key=np.ptp))
        self._statistics.validate_signal(self._clip)
        for _, _, turn in self._open_turns:
            yield from self._clip_to_turn(turn, self._detectors[turn.voice].close())
        if not self._segment_infos and (refusal := reject_short_turns(self._merged_turns)):
            raise AudioError(refusal.kind, refusal.reason)

    def _iter_blocks(self) -> Iterator[BlocksByChannel]:
        if not self._by_channel and not self._infers_channels:
            yield from ({self._clip.channel: block} for block in stream_audio(self._clip, self._format))
            return
        gate = CrosstalkGate()
        for blocks in stream_channels(self._clip, self._format):
            yield dict(enumerate(gate.apply_to_blocks(blocks), 1))

    def _schedule_turns(self, channels: list[int | None]) -> None:
        """Assign the turns to `channels`. A turn whose channel is not among them is read from each."""
        turns = self._turns
        if turns is None:
            turns = (Turn(0, MAX_RECORDING_SECONDS, SpeakerChannel()),)
        elif self._infers_channels:
            turns = _assign_channels(turns, self._clip)
        turns_by_channel = defaultdict(list)
        for turn in turns:
            for channel in [turn.voice.channel] if turn.voice.channel in channels else channels:
                turns_by_channel[channel].append(turn._replace(voice=SpeakerChannel(channel, turn.voice.speaker)))
        padded_turns: list[_PaddedTurn] = []
        for channel_turns in turns_by_channel.values():
            merged_turns = merge_turns(channel_turns, self._segmentation.pause)
            self._competing_speech |= find_competing_speech(merged_turns)
            self._merged_turns += merged_turns
            padded_turns += _pad_turns(merged_turns)
        self._pending_turns = deque(sorted(padded_turns, key=lambda padded_turn: padded_turn.start_index))
        self._detectors = {voice: SegmentDetector(self._segmentation, self._format) for voice in self._competing_speech}

    def _segment_blocks(self, blocks: BlocksByChannel) -> Iterator[SpeechSegment]:
        block_start = self._statistics.sample_count
        block_stop = block_start + len(next(iter(blocks.values())))
        active_turns, self._open_turns = self._open_turns, []
        while self._pending_turns and self._pending_turns[0].start_index < block_stop:
            active_turns.append(self._pending_turns.popleft())
        for padded_turn in active_turns:
            start_index, stop_index, turn = padded_turn
            detector, block = self._detectors[turn.voice], blocks[turn.voice.channel]
            if start_index >= block_start:
                detector.resume_at(start_index / SAMPLING_RATE)
            segments = detector.feed(block[max(start_index - block_start, 0) : stop_index - block_start])
            if stop_index <= block_stop:
                segments += detector.close()
            else:
                self._open_turns.append(padded_turn)
            yield from self._clip_to_turn(turn, segments)

    def _clip_to_turn(self, turn: Turn, segments: Sequence[SpeechSegment]) -> Iterator[SpeechSegment]:
        """Limit the segments' times to `turn`, label them with its speaker track, and remove louder overlap."""
        channel = None if self._infers_channels else turn.voice.channel
        for segment in segments:
            start, end = max(segment.start, turn.start), min(segment.end, turn.end)
            if end - start < MIN_SECONDS:
                continue
            overlaps = self._competing_speech[turn.voice].intersect(segment.start, segment.end)
            solo_seconds = end - start - sum(overlap.seconds for overlap in overlaps)
            mixed = solo_seconds < min(_MIN_SOLO_SECONDS, (end - start) / 2)
            slices = [slice(*(_to_sample_index(time - segment.start) for time in overlap)) for overlap in overlaps]
            info = replace(segment.info, start=start, end=end, channel=channel, speaker=turn.voice.speaker, mixed=mixed)
            yield SpeechSegment(info, segment.samples if mixed else _remove_louder_overlap(segment.samples, slices))


def reject_short_turns(turns: Sequence[Turn]) -> Rejection | None:
    """Return a rejection if all `turns` are too short for voice activity detection."""
    longest_seconds = max((turn.end - turn.start for turn in turns), default=0)
    if not 0 < longest_seconds < _MIN_TURN_SECONDS:
        return None
    return Rejection(
        "too short", f"the longest speaker turn lasts {longest_seconds:.2f} s; at least {_MIN_TURN_SECONDS} s is needed"
    )


def _assign_channels(turns: Sequence[Turn], clip: Clip) -> list[Turn]:
    """Assign each turn to the channel on which its speaker is active longest, unless that is idle during the turn."""
    gate, pending, power_blocks = CrosstalkGate(), None, []
    for blocks in stream_channels(clip, Format()):
        samples = np.array(gate.apply_to_blocks(blocks))
        samples = samples if pending is None else np.hstack([pending, samples])
        power_blocks.append([compute_step_power(channel) for channel in samples])
        pending = samples[:, samples.shape[1] // STEP_SAMPLES * STEP_SAMPLES :]
    powers = np.hstack(power_blocks)
    is_active = np.array([detect_active_steps(power, _ACTIVE_RANGE_DB) for power in powers])
    step_counts = [
        is_active[:, _to_sample_index(turn.start) // STEP_SAMPLES : _to_sample_index(turn.end) // STEP_SAMPLES].sum(1)
        for turn in turns
    ]
    totals: dict[SpeakerChannel, np.ndarray] = defaultdict(lambda: np.zeros(len(powers)))
    for turn, counts in zip(turns, step_counts, strict=True):
        totals[turn.voice] += counts
    assigned_turns = []
    for turn, counts in zip(turns, step_counts, strict=True):
        main_index = totals[turn.voice].argmax()
        index = counts.argmax() if counts[main_index] < _IDLE_FRACTION * counts.max() else main_index
        assigned_turns.append(turn._replace(voice=turn.voice._replace(channel=int(index) + 1)))
    return assigned_turns


def _pad_turns(turns: Sequence[Turn]) -> Iterator[_PaddedTurn]:
    """Extend each turn by half of the silence on either side, up to `MARGIN_SECONDS`."""
    speech, search_seconds = TimeRangeSet((turn.start, turn.end) for turn in turns), 2 * MARGIN_SECONDS
    for turn in turns:
        speech_before = speech.intersect(turn.start - search_seconds, turn.start)
        speech_after = speech.intersect(turn.end, turn.end + search_seconds)
        silence_start = speech_before[-1].end if speech_before else turn.start - search_seconds
        silence_end = speech_after[0].start if speech_after else turn.end + search_seconds
        start_index = _to_sample_index((silence_start + turn.start) / 2)
        yield _PaddedTurn(max(start_index, 0), _to_sample_index((turn.end + silence_end) / 2), turn)


def _remove_louder_overlap(samples: np.ndarray, overlaps: Sequence[slice]) -> np.ndarray:
    """Remove the `overlaps` whose power exceeds that of the speaker alone. Quieter overlap does less harm."""
    if not overlaps:
        return samples
    mask = np.ones(len(samples), bool)
    for overlap in overlaps:
        mask[overlap] = False
    solo_power = np.mean(samples[mask] ** 2)
    for overlap in overlaps:
        mask[overlap] = np.sum(samples[overlap] ** 2) <= solo_power * len(samples[overlap])
    return samples[mask]


def _to_sample_index(seconds: float) -> int:
    return round(seconds * SAMPLING_RATE)

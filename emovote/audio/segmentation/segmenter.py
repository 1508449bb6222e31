"""Split a 16 kHz mono stream into speech segments. The result is independent of the stream's length and block size."""

import math
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.decoding import MAX_UTTERANCE_SECONDS
from emovote.audio.segmentation.segments import SpeechSegment
from emovote.audio.segmentation.vad import (
    FRAME_SAMPLES,
    LOOKAHEAD_FRAMES,
    VoiceActivityDetector,
    can_start_speech,
    compute_frame_levels,
    detect_audible_frames,
    detect_speech_frames,
    is_speech,
)
from emovote.core.errors import AudioError

# A frame lasts 32 ms.
_MARGIN_FRAMES = 6
_MIN_SEGMENT_FRAMES = 4
# A frame next to the speech belongs to another sound if it is nearly as loud, or rises well above the nearer frames.
_NEAR_PEAK_DB, _RISE_DB, _INAUDIBLE_DB = 15, 8, 35
# If a segment ends at most this much later than its provisional end, the remainder is discarded.
_MIN_REMAINDER_SECONDS = 0.4


@dataclass(frozen=True)
class Segmentation:
    """The settings of the segmenter, which are the recipe's `segmenter` keys.

    Attributes
    ----------
    pause : float
        A gap of more than this many seconds ends a segment.
    longest : float
        The maximum duration of a segment in seconds. Models are trained on sentences.
    speech_only : bool
        If false, voice activity detection is skipped and every sound is kept, as laughter or song requires.
    band : float
        The cutoff in Hz of a low-pass filter that equalizes recordings of different bandwidths.
    """

    pause: Annotated[float, Ge(0.05), Le(30)] = 0.4
    longest: Annotated[float, Ge(1), Le(1800)] = 10.0
    speech_only: bool = True
    band: Annotated[float, Ge(2000), Le(8000)] = 8000.0

    @property
    def cache_identity(self) -> list[Any]:
        return [float(self.pause), float(self.longest), self.speech_only, float(self.band)]

    def create_segmenter(self) -> "Segmenter":
        return Segmenter(self)


@dataclass(frozen=True)
class JoinedSegmentation(Segmentation):
    """For acoustic measurements: one segment with all the speech, or with the whole signal if there is no speech."""

    pause: float = 2.0
    longest: float = MAX_UTTERANCE_SECONDS

    @property
    def cache_identity(self) -> list[Any]:
        return ["joined", *super().cache_identity]

    def create_segmenter(self) -> "Segmenter":
        return _JoiningSegmenter(self)


@dataclass(frozen=True)
class LowLatencySegmentation(Segmentation):
    """For streaming: each segment is returned as soon as its pause has passed."""

    def create_segmenter(self) -> "Segmenter":
        return _LowLatencySegmenter(self)


class Segmenter:
    """Return each segment once later audio cannot change it. Only the samples of the open segment are buffered."""

    def __init__(self, settings: Segmentation) -> None:
        self._pause_frames = int(settings.pause * SAMPLING_RATE / FRAME_SAMPLES)
        self._max_frames = int(settings.longest * SAMPLING_RATE / FRAME_SAMPLES)
        self._vad = VoiceActivityDetector() if settings.speech_only else None
        self._samples = np.empty(0, np.float32)
        # One level per complete frame of the samples, and one speech probability per analyzed frame.
        self._levels, self._probabilities = np.empty(0), np.empty(0)
        self._dropped_frame_count = 0

    @property
    def earliest_open_seconds(self) -> float:
        """No later segment starts before this time."""
        return self._dropped_frame_count * FRAME_SAMPLES / SAMPLING_RATE

    def feed(self, block: np.ndarray) -> list[SpeechSegment]:
        self._samples = np.concatenate([self._samples, block])
        self._analyze_frames(
            self._samples[: len(self._samples) // FRAME_SAMPLES * FRAME_SAMPLES], lookahead_frames=LOOKAHEAD_FRAMES
        )
        return self._pop_segments(is_final=False)

    def close(self) -> list[SpeechSegment]:
        self._analyze_frames(np.pad(self._samples, (0, -len(self._samples) % FRAME_SAMPLES)), lookahead_frames=0)
        return self._pop_segments(is_final=True)

    def peek_segments(self) -> tuple[list[SpeechSegment], int]:
        """Analyze the newest frames without lookahead, and without changing the segmenter's state.

        Return the segments that have provisionally ended, and the number of frames before another one can end.
        """
        clone = copy(self)  # arrays are replaced and never mutated, so the clone can share them
        clone._vad = deepcopy(self._vad)
        clone._analyze_frames(self._samples[: len(self._samples) // FRAME_SAMPLES * FRAME_SAMPLES], lookahead_frames=0)
        required_gap = max(self._pause_frames + 1, min(self._pause_frames + 1 + _MARGIN_FRAMES, 2 * _MARGIN_FRAMES))
        speech_indices = np.flatnonzero(detect_speech_frames(clone._probabilities))
        gap = len(clone._probabilities) - 1 - int(speech_indices[-1]) if len(speech_indices) else 0
        if gap < required_gap:
            return clone._pop_segments(is_final=False), required_gap - gap
        if can_start_speech(clone._probabilities[-1]):
            return [], 1
        return clone._pop_segments(is_final=True), required_gap

    def _analyze_frames(self, samples: np.ndarray, lookahead_frames: int) -> None:
        """Extend the levels to all frames of `samples`, and the probabilities to all but `lookahead_frames`."""
        frames, analyzed_count = samples.reshape(-1, FRAME_SAMPLES), len(self._probabilities)
        self._levels = np.concatenate([self._levels, compute_frame_levels(frames[len(self._levels) :])])
        new_frames = frames[analyzed_count : max(len(frames) - lookahead_frames, 0)]
        if not len(new_frames):
            return
        levels = self._levels[analyzed_count:]
        probabilities = (
            self._vad.predict_frames(new_frames, levels)
            if self._vad
            else detect_audible_frames(levels[: len(new_frames)])
        )
        self._probabilities = np.concatenate([self._probabilities, probabilities])

    def _pop_segments(self, *, is_final: bool) -> list[SpeechSegment]:
        segments = []
        while frame_range := self._find_first_segment(is_final):
            start, stop = frame_range
            samples = self._samples[start * FRAME_SAMPLES : stop * FRAME_SAMPLES]
            is_long_enough = stop - start >= _MIN_SEGMENT_FRAMES
            if is_long_enough and (not self._vad or is_speech(samples, self._probabilities[start:stop])):
                start_seconds = (self._dropped_frame_count + start) * FRAME_SAMPLES / SAMPLING_RATE
                segments.append(SpeechSegment.from_samples(start_seconds, samples))
            self._drop_frames(stop)
        return segments

    def _find_first_segment(self, is_final: bool) -> tuple[int, int] | None:
        """Return the frame range of the first complete segment. An empty range skips frames without speech."""
        speech_indices, analyzed_count = (
            np.flatnonzero(detect_speech_frames(self._probabilities)),
            len(self._probabilities),
        )
        if not len(speech_indices):
            return (analyzed_count - 2 * _MARGIN_FRAMES,) * 2 if analyzed_count > 2 * _MARGIN_FRAMES else None
        gaps = np.diff(speech_indices, append=math.inf if is_final else analyzed_count - _MARGIN_FRAMES) - 1
        pause_indices = np.flatnonzero(gaps > self._pause_frames)
        start, stop = int(speech_indices[0]), int(speech_indices[pause_indices[0] if len(pause_indices) else -1]) + 1
        levels_before = self._levels[:start][::-1]
        if stop - start > self._max_frames - 2 * _MARGIN_FRAMES:
            stop = self._find_split_frame(start)
            return start - self._count_margin_frames(levels_before, start, stop), stop
        if not len(pause_indices):
            return None
        # Half of the gap is reserved for the margin of the next segment.
        available_frames = int(min(gaps[pause_indices[0]], self._pause_frames + 1 + _MARGIN_FRAMES) // 2)
        levels_after = self._levels[stop : stop + available_frames]
        return (
            start - self._count_margin_frames(levels_before, start, stop),
            stop + self._count_margin_frames(levels_after, start, stop),
        )

    def _find_split_frame(self, start: int) -> int:
        """Return the least speech-like frame in the middle of a segment that exceeds the maximum duration."""
        earliest, latest = start + self._max_frames // 4, start + 3 * (self._max_frames - 2 * _MARGIN_FRAMES) // 4
        scores = self._probabilities if self._vad else self._levels
        return earliest + int(scores[earliest:latest].argmin())

    def _count_margin_frames(self, outward_levels: np.ndarray, start: int, stop: int) -> int:
        """Count the adjacent frames that hold the speech's onset or decay but no other sound. The nearest is first."""
        levels, peak_db = outward_levels[:_MARGIN_FRAMES], self._levels[start:stop].max()
        is_rising = levels > np.maximum(np.minimum.accumulate(levels) + _RISE_DB, peak_db - _INAUDIBLE_DB)
        is_loud = levels > peak_db - _NEAR_PEAK_DB
        is_loud[:2] = False  # voice activity detection often lags by two frames
        other_sound_indices = np.flatnonzero(is_rising | is_loud)
        return int(other_sound_indices[0]) if len(other_sound_indices) else len(levels)

    def _drop_frames(self, frame_count: int) -> None:
        self._samples = self._samples[frame_count * FRAME_SAMPLES :]
        self._levels, self._probabilities = self._levels[frame_count:], self._probabilities[frame_count:]
        self._dropped_frame_count += frame_count


class _JoiningSegmenter(Segmenter):
    def __init__(self, settings: Segmentation) -> None:
        super().__init__(settings)
        self._blocks: list[np.ndarray] = []

    def feed(self, block: np.ndarray) -> list[SpeechSegment]:
        self._blocks.append(block)
        if sum(map(len, self._blocks)) > MAX_UTTERANCE_SECONDS * SAMPLING_RATE:
            minutes = MAX_UTTERANCE_SECONDS // 60
            raise AudioError("over a limit", f"longer than {minutes} minutes; cut it with start and end")
        return []

    def close(self) -> list[SpeechSegment]:
        signal = np.concatenate(self._blocks)
        segments = super().feed(signal) + super().close()
        samples = np.concatenate([segment.samples for segment in segments] or [signal])
        return [SpeechSegment.from_samples(0.0, samples, has_speech=bool(segments))]


class _LowLatencySegmenter(Segmenter):
    """Return provisional segments.

    Voice activity detection sets its gain from the next half second, so a segment is final only a second after its
    end. The segmenter's state is the same as for a file, so a wrong provisional end changes one segment and no later
    one. The times of peeking depend only on the audio, so the block size changes nothing.
    """

    def __init__(self, settings: Segmentation) -> None:
        super().__init__(settings)
        self._pending = np.empty(0, np.float32)
        self._samples_until_peek = FRAME_SAMPLES
        self._returned_until_seconds = 0.0

    @property
    def earliest_open_seconds(self) -> float:
        return max(super().earliest_open_seconds, self._returned_until_seconds)

    def feed(self, block: np.ndarray) -> list[SpeechSegment]:
        self._pending = np.concatenate([self._pending, block])
        segments = []
        while len(self._pending) >= self._samples_until_peek:
            samples, self._pending = np.split(self._pending, [self._samples_until_peek])
            final_segments = super().feed(samples)
            provisional_segments, frame_count = self.peek_segments()
            self._samples_until_peek = min(frame_count, LOOKAHEAD_FRAMES) * FRAME_SAMPLES
            segments += self._trim_returned_audio([*final_segments, *provisional_segments])
        return segments

    def close(self) -> list[SpeechSegment]:
        return self._trim_returned_audio([*super().feed(self._pending), *super().close()])

    def _trim_returned_audio(self, segments: list[SpeechSegment]) -> list[SpeechSegment]:
        new_segments = []
        for segment in segments:
            returned_count = round((self._returned_until_seconds - segment.start) * SAMPLING_RATE)
            remainder = segment
            if returned_count > 0:
                remainder = SpeechSegment.from_samples(self._returned_until_seconds, segment.samples[returned_count:])
            if returned_count <= 0 or len(remainder.samples) > _MIN_REMAINDER_SECONDS * SAMPLING_RATE:
                new_segments.append(remainder)
                self._returned_until_seconds = remainder.end
        return new_segments

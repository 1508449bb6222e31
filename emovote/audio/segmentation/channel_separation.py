"""Detect whether the channels of a recording hold different voices, or are several signals of the same sound."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from emovote.audio.clip import SAMPLING_RATE, Clip, Format
from emovote.audio.decoding import count_channels, stream_channels
from emovote.audio.dsp.crosstalk import measure_spectral_similarity
from emovote.audio.segmentation.vad import FRAME_SAMPLES, VoiceActivityDetector, compute_frame_levels
from emovote.core.errors import AudioError

# Audio is analysed in steps of about 0.5 s, each with the preceding steps as context.
_STEP_FRAMES, _WINDOW_FRAMES = 16, 48
# A channel's frame may be a copy of another channel's frame that is up to this many frames earlier or later.
_MAX_LAG_FRAMES = 2
# The slowest decay of reverberation that is expected: 60 dB in 1.3 s.
_DECAY_DB_PER_FRAME = 1.5
# A frame is dominant if it exceeds every other channel by this much.
_DOMINANCE_DB = 3.0
# The leads of two channels must add up to this. A sum does not depend on the gain of either channel.
_MIN_LEAD_SUM_DB = 14.0
# Frames that are this far below the peak of their window are pauses.
_ACTIVE_RANGE_DB = 25.0
_SILENCE_DB = -85.0
_SPEECH_PROBABILITY = 0.5
_MIN_DOMINANT_FRAMES = 5
_MAX_LEAD_DB = 60
# Each party must have this fraction of the frames that all channels share: one panned word is no second party.
_MIN_FRACTION_OF_SHARED = 0.02
# Two channels with speech are unrelated below this spectral similarity, in this many consecutive steps.
_UNRELATED_SIMILARITY, _MIN_UNRELATED_STEPS = 0.17, 2
_SAME_SOUND_SIMILARITY = 0.35
_IDENTICAL_CORRELATION = 0.9


@dataclass
class _ChannelEvidence:
    """`lead_counts[d]` is the number of speech frames in which the channel led all others by d dB."""

    detector: VoiceActivityDetector
    lead_counts: np.ndarray

    def get_lead_db(self, frame_count: float) -> int:
        """Return the greatest lead that `frame_count` frames reach, or 0."""
        reached = np.flatnonzero(np.cumsum(self.lead_counts[::-1])[::-1] >= frame_count)
        return int(reached[-1]) if len(reached) else 0


class SeparationDetector:
    """Collect evidence of different voices from 16 kHz channels. The result does not depend on the block sizes.

    `is_separate` becomes true, and stays true, once two channels have each led the others with speech, or have held
    unrelated speech at the same time.
    """

    def __init__(self, channel_count: int) -> None:
        self.is_separate = False
        self._evidence = [
            _ChannelEvidence(VoiceActivityDetector(), np.zeros(_MAX_LEAD_DB + 1, int)) for _ in range(channel_count)
        ]
        self._window = np.zeros((channel_count, _WINDOW_FRAMES * FRAME_SAMPLES), np.float32)
        self._pending = np.empty((channel_count, 0), np.float32)
        self._shared_frame_count = self._unrelated_step_count = 0

    @property
    def sole_channel(self) -> int | None:
        """The number, from 1, of the channel that has led all others in most of the speech so far, if any has."""
        frame_count = max(_MIN_DOMINANT_FRAMES, self._shared_frame_count)
        leads = [evidence.get_lead_db(frame_count) for evidence in self._evidence]
        return int(np.argmax(leads)) + 1 if 2 * max(leads) >= _MIN_LEAD_SUM_DB else None

    @property
    def shared_seconds(self) -> float:
        """The duration of the sound that two channels have held at similar levels."""
        return self._shared_frame_count * FRAME_SAMPLES / SAMPLING_RATE

    def feed(self, samples: np.ndarray) -> None:
        """`samples` has the shape (channel_count, sample_count)."""
        self._pending = np.hstack([self._pending, samples])
        step_length = _STEP_FRAMES * FRAME_SAMPLES
        while self._pending.shape[1] >= step_length and not self.is_separate:
            self._window = np.hstack([self._window[:, step_length:], self._pending[:, :step_length]])
            self._pending = self._pending[:, step_length:]
            self._analyze_window()
        if self.is_separate:
            self._pending = self._pending[:, :0]

    def close(self) -> None:
        """Analyse the last, incomplete step."""
        self.feed(np.zeros((len(self._window), (_STEP_FRAMES + _MAX_LAG_FRAMES) * FRAME_SAMPLES), np.float32))

    def _analyze_window(self) -> None:
        # The first difference suppresses hum and room modes, which differ between two microphones.
        differences = np.diff(self._window, prepend=self._window[:, :1])
        levels = compute_frame_levels(differences.reshape(-1, FRAME_SAMPLES)).reshape(len(differences), -1)
        step = slice(-_STEP_FRAMES - _MAX_LAG_FRAMES, -_MAX_LAG_FRAMES)
        is_active = (levels > np.maximum(levels.max(1, keepdims=True) - _ACTIVE_RANGE_DB, _SILENCE_DB))[:, step]
        if not is_active.any():
            return
        leads, peaks = _measure_leads(levels)[:, step], levels.max(1)
        loudest, second = np.argsort(-peaks, kind="stable")[:2].tolist()
        similarity = _measure_similarity(self._window[loudest], self._window[second])
        is_dominant = is_active & (leads >= _DOMINANCE_DB)
        if similarity > _SAME_SOUND_SIMILARITY:
            is_shared = is_active[loudest] & (np.abs(levels[loudest] - levels[second])[step] < _MIN_LEAD_SUM_DB / 2)
            self._shared_frame_count += int(np.count_nonzero(is_shared))
        if similarity > _UNRELATED_SIMILARITY:
            # A delayed or reverberant copy leads its source after every word, but not over a whole window.
            is_dominant[second] = False
            is_dominant[loudest] &= peaks[loudest] - peaks[second] >= _DOMINANCE_DB
        may_be_unrelated = similarity <= _UNRELATED_SIMILARITY and is_active[[loudest, second]].any(1).all()
        is_speech = np.zeros_like(is_active)
        for index, evidence in enumerate(self._evidence):
            if is_dominant[index].any() or (may_be_unrelated and index in (loudest, second)):
                frames = self._window[index].reshape(-1, FRAME_SAMPLES)
                probabilities = evidence.detector.predict_frames(
                    frames[step], compute_frame_levels(frames[step.start :])
                )
                is_speech[index] = is_active[index] & (probabilities > _SPEECH_PROBABILITY)
                speech_leads = leads[index, is_dominant[index] & is_speech[index]]
                np.add.at(evidence.lead_counts, np.minimum(speech_leads, _MAX_LEAD_DB).astype(int), 1)
        is_unrelated = may_be_unrelated and is_speech[[loudest, second]].sum(1).min() >= _STEP_FRAMES // 3
        self._unrelated_step_count = self._unrelated_step_count + 1 if is_unrelated else 0
        self.is_separate = self._unrelated_step_count >= _MIN_UNRELATED_STEPS or self._have_two_channels_led()

    def _have_two_channels_led(self) -> bool:
        frame_count = max(_MIN_DOMINANT_FRAMES, _MIN_FRACTION_OF_SHARED * self._shared_frame_count)
        second, first = sorted(evidence.get_lead_db(frame_count) for evidence in self._evidence)[-2:]
        return second > 0 and first + second >= _MIN_LEAD_SUM_DB


def has_separate_channels(clip: Clip) -> bool:
    """Whether `clip` selects no channel, and its channels hold different voices. Decoding stops at the first proof."""
    if clip.channel is not None:
        return False
    detector = None
    try:
        if count_channels(clip) == 1:
            return False
        for blocks in stream_channels(clip, Format()):
            if len(blocks) == 1:  # some codecs declare another channel count than they decode to
                return False
            detector = detector or SeparationDetector(len(blocks))
            detector.feed(np.array(blocks))
            if detector.is_separate:
                return True
    except AudioError:  # decoding the downmix reports the error, or succeeds if only the channel count changes
        return False
    if detector:
        detector.close()
    return bool(detector and detector.is_separate)


def _measure_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Return the spectral similarity, with shortcuts for a silent channel and for a scaled copy."""
    first_changes, second_changes = np.diff(first), np.diff(second)
    scale = first_changes.std() * second_changes.std()
    if not scale:
        return 0.0
    if abs(np.mean(first_changes * second_changes)) > _IDENTICAL_CORRELATION * scale:
        return 1.0
    return measure_spectral_similarity(first, second)


def _measure_leads(levels: np.ndarray) -> np.ndarray:
    """Return by how many dB each frame exceeds all that a delayed or reverberant copy of another channel explains."""
    padded = np.pad(levels, ((0, 0), (_MAX_LAG_FRAMES, _MAX_LAG_FRAMES)), mode="edge")
    nearby = sliding_window_view(padded, 2 * _MAX_LAG_FRAMES + 1, axis=1).max(2)
    decay = _DECAY_DB_PER_FRAME * np.arange(levels.shape[1])
    explained = np.maximum.accumulate(nearby + decay, axis=1) - decay
    second, highest = np.sort(explained, axis=0)[-2:]
    return levels - np.where(explained == highest, second, highest)

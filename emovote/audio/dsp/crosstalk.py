"""Crosstalk suppression: mute a channel while it holds only an attenuated copy of another, such as line echo.

Voice activity detection is level-independent, so it would attribute the copy to the channel's own speaker. A channel
without detected crosstalk is not changed.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp.downmix import compute_cross_correlation
from emovote.audio.segmentation.segments import SegmentInfo
from emovote.audio.segmentation.vad import FRAME_SAMPLES, compute_frame_levels

# A second of one channel is a copy of another if it is this much fainter and, at some delay, correlates this well.
_MIN_ATTENUATION_DB, _MIN_CORRELATION, _MAX_DELAY_SECONDS = 6, 0.4, 0.3
_COUPLING_HISTORY_LENGTH = 15
# A frame is the channel's own if it is this much louder than a copy would be.
_HEADROOM_DB = 8
# In frames: the longest delay and decay of a copy, and the margin kept on each side of a channel's own sound.
_DECAY_FRAMES, _MARGIN_FRAMES = 12, 4
_SILENCE_DB = -120.0
_HOPS_PER_FRAME = 2
_TAPER = np.hanning(FRAME_SAMPLES).astype(np.float32)
_TELEPHONE_BINS = slice(6, 110)
_ENVELOPE_BINS = 9
# A reverberant or transcoded copy has another waveform, but reaches this spectral similarity.
_COPY_SIMILARITY = 0.3
# A live stream is gated in steps of 4 frames, and its last 20 frames are searched for copies in every other step.
_STEP_FRAMES, _SEARCH_FRAMES, _STEPS_PER_SEARCH = 4, 20, 2
_HISTORY_FRAMES = 1000
_MIN_OWN_FRAMES = 3


class CrosstalkGate:
    """Estimates the coupling between the channels of one recording, and gates them block by block."""

    def __init__(self) -> None:
        # By (source, copy): the level of the latest detected copies relative to their source, in dB.
        self._couplings: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_COUPLING_HISTORY_LENGTH)
        )
        self._previous_levels = np.empty((0, _DECAY_FRAMES))

    def apply_to_blocks(self, blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
        for second in np.array_split(np.array(blocks), max(len(blocks[0]) // SAMPLING_RATE, 1), axis=1):
            self._update_couplings(second)
        levels = np.array([_compute_block_levels(block) for block in blocks])
        copy_levels = self._update_copy_levels(levels)
        return [_apply_frame_mask(block, own) for block, own in zip(blocks, levels > copy_levels, strict=True)]

    def _update_couplings(self, channels: np.ndarray) -> None:
        if channels.shape[1] < SAMPLING_RATE // 2:  # too little to tell a copy from chance
            return
        differences = np.diff(channels)  # pre-emphasis: any two voices may correlate at low frequencies
        norms = np.linalg.norm(differences, axis=1)
        levels, source = compute_frame_levels(channels), int(norms.argmax())
        for other in np.flatnonzero((levels < levels[source] - _MIN_ATTENUATION_DB) & (norms > 0)).tolist():
            correlations = compute_cross_correlation(
                differences[other], differences[source], int(_MAX_DELAY_SECONDS * SAMPLING_RATE)
            )
            is_correlated = np.abs(correlations).max() > _MIN_CORRELATION * norms[other] * norms[source]
            if is_correlated or measure_spectral_similarity(channels[other], channels[source]) > _COPY_SIMILARITY:
                self._couplings[source, other].append(levels[other] - levels[source])

    def _update_copy_levels(self, levels: np.ndarray) -> np.ndarray:
        """For each channel and frame, the level up to which the other channels explain its sound."""
        if len(self._previous_levels) != len(levels):
            self._previous_levels = np.full((len(levels), _DECAY_FRAMES), _SILENCE_DB)
        extended_levels = np.hstack([self._previous_levels, levels])
        self._previous_levels = extended_levels[:, -_DECAY_FRAMES:]
        return self._predict_copy_levels(extended_levels)

    def _predict_copy_levels(self, levels: np.ndarray) -> np.ndarray:
        """The first `_RINGING` frames of `levels` are context, and get no result."""
        recent_peaks = sliding_window_view(levels, _DECAY_FRAMES + 1, axis=1).max(2)
        explained = np.full(recent_peaks.shape, -np.inf)
        for (source, other), couplings in self._couplings.items():
            explained[other] = np.maximum(
                explained[other], recent_peaks[source] + min(median(couplings) + _HEADROOM_DB, 0)
            )
        return explained


class StreamingCrosstalkGate(CrosstalkGate):
    """Gate a live stream in steps of `step_length` samples, by the copies that the preceding audio has shown."""

    step_length = _STEP_FRAMES * FRAME_SAMPLES

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self._recent_samples = np.empty((channel_count, 0), np.float32)
        self._level_history = np.full((channel_count, _DECAY_FRAMES), _SILENCE_DB)
        self._step_count = self._frame_count = 0

    def apply(self, step: np.ndarray) -> list[np.ndarray]:
        """`step` has the shape (channel_count, step_length). The last one may be shorter."""
        self._recent_samples = np.hstack([self._recent_samples, step])[:, -_SEARCH_FRAMES * FRAME_SAMPLES :]
        self._step_count += 1
        if self._step_count % _STEPS_PER_SEARCH == 0:
            self._update_couplings(self._recent_samples)
        levels = np.array([_compute_block_levels(samples) for samples in step])
        self._frame_count += levels.shape[1]
        self._level_history = np.hstack([self._level_history, levels])[:, -_HISTORY_FRAMES:]
        # One step of context keeps the gate open for as long after a channel's own sound as in a file.
        is_own = self._find_own_frames(2 * _STEP_FRAMES)
        masks = [mask[-levels.shape[1] :] | mask[: -levels.shape[1]].any() for mask in is_own]
        return [_apply_frame_mask(samples, mask) for samples, mask in zip(step, masks, strict=True)]

    def is_crosstalk(self, span: SegmentInfo) -> bool:
        """Whether a channel's segment is only a copy that passed the gate before it was found."""
        if span.channel is None:
            return False
        first, last = (round(seconds * SAMPLING_RATE / FRAME_SAMPLES) for seconds in (span.start, span.end))
        if self._frame_count - first > _HISTORY_FRAMES - _DECAY_FRAMES:
            return False
        is_own = self._find_own_frames(self._frame_count - first)[span.channel - 1, : last - first]
        return int(np.count_nonzero(is_own)) < _MIN_OWN_FRAMES

    def _find_own_frames(self, frame_count: int) -> np.ndarray:
        """Return, for the last `frame_count` frames of each channel, whether no copy explains them."""
        levels = self._level_history[:, -frame_count - _DECAY_FRAMES :]
        return levels[:, _DECAY_FRAMES:] > self._predict_copy_levels(levels)


def measure_spectral_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two signals' spectrograms at the best lag, from -1 to 1.

    Unlike the correlation of the waveforms, it stays high under reverberation and lossy codecs.
    """
    first, second = _compute_spectral_changes(first), _compute_spectral_changes(second)
    products = first @ second.T
    lags = range(-_DECAY_FRAMES * _HOPS_PER_FRAME, _DECAY_FRAMES * _HOPS_PER_FRAME + 1)
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(max(products.trace(lag) for lag in lags) / scale) if scale else 0.0


def _compute_spectral_changes(samples: np.ndarray) -> np.ndarray:
    """Return the harmonics of a compressed spectrogram: without the mean of each bin, and without the envelope."""
    frames = sliding_window_view(samples, FRAME_SAMPLES)[:: FRAME_SAMPLES // _HOPS_PER_FRAME]
    magnitudes = np.sqrt(np.abs(fft.rfft(frames * _TAPER)[:, _TELEPHONE_BINS]))
    magnitudes -= magnitudes.mean(0)
    padded = np.pad(magnitudes, ((0, 0), (_ENVELOPE_BINS // 2,) * 2), mode="edge")
    envelope = np.sum([padded[:, offset:][:, : magnitudes.shape[1]] for offset in range(_ENVELOPE_BINS)], axis=0)
    return magnitudes - envelope / _ENVELOPE_BINS


def _compute_block_levels(block: np.ndarray) -> np.ndarray:
    return compute_frame_levels(np.pad(block, (0, -len(block) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES))


def _apply_frame_mask(block: np.ndarray, own_frames: np.ndarray) -> np.ndarray:
    """Fade out all frames except `own_frames` and their margins."""
    if own_frames.all():
        return block
    mask = sliding_window_view(np.pad(own_frames, _MARGIN_FRAMES), 2 * _MARGIN_FRAMES + 1).max(1)
    gains = np.interp(np.arange(len(block)), (np.arange(len(mask)) + 0.5) * FRAME_SAMPLES, mask)
    return block * gains.astype(np.float32)

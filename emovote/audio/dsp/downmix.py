"""Downmixing to mono without phase cancellation."""

from collections import deque

import numpy as np

from emovote.audio.clip import BLOCK_SAMPLES

# Correlation thresholds: below the first, a channel cancels part of the mix; above the second, it duplicates the mix.
_INVERTED_CORRELATION = -0.3
_DUPLICATE_CORRELATION = 0.85
# A channel 13 dB below the loudest, such as the echo in a call, causes negligible cancellation.
_MIN_ENERGY_RATIO = 0.05
# The largest delay between the microphones of a stereo pair.
_STEREO_DELAY_SECONDS = 0.001
_MAX_DELAY_SECONDS = 0.05
_MIN_EVIDENCE_SECONDS = 0.25
_FADE_SECONDS = 0.005
_ANALYSIS_RATE = 8000
_STREAMING_STEP_SECONDS = 0.5


class Downmixer:
    """Downmixes the blocks of one recording. Polarity is estimated per block, since it may change at any time."""

    def __init__(self) -> None:
        self._signs = np.empty(0, np.float32)

    def mix(self, samples: np.ndarray, sampling_rate: int) -> np.ndarray:
        if samples.shape[1] == 1:
            return samples[:, 0]
        previous = self._signs
        has_same_channels = len(previous) == samples.shape[1]
        if not has_same_channels or len(samples) >= _MIN_EVIDENCE_SECONDS * sampling_rate:
            self._signs = compute_channel_signs(samples, sampling_rate)
        mixed = _average_channels(samples, self._signs)
        if has_same_channels and not np.array_equal(previous, self._signs):
            fade = np.linspace(0, 1, round(_FADE_SECONDS * sampling_rate), dtype=np.float32)
            mixed[: len(fade)] = fade * mixed[: len(fade)] + (1 - fade) * _average_channels(
                samples[: len(fade)], previous
            )
        return mixed


class StreamingDownmixer:
    """Downmixes a stream causally. Polarity is estimated every 0.5 s from the preceding block of audio."""

    def __init__(self, sampling_rate: int, channels: int) -> None:
        self._sampling_rate, self.channels = sampling_rate, channels
        self._step = round(_STREAMING_STEP_SECONDS * sampling_rate)
        self._previous_steps: deque[np.ndarray] = deque(maxlen=max(BLOCK_SAMPLES // self._step, 1))
        self._current_step, self._filled_count = np.empty((self._step, channels), np.float32), 0
        self._signs = np.ones(channels, np.float32)

    def mix(self, samples: np.ndarray) -> np.ndarray:
        mixed = []
        for chunk in np.split(samples, range(self._step - self._filled_count, len(samples), self._step)):
            mixed.append(_average_channels(chunk, self._signs))
            self._buffer_samples(chunk)
        return np.concatenate(mixed)

    def _buffer_samples(self, chunk: np.ndarray) -> None:
        self._current_step[self._filled_count : self._filled_count + len(chunk)] = chunk
        self._filled_count = (self._filled_count + len(chunk)) % self._step
        if len(chunk) and not self._filled_count:
            self._previous_steps.append(self._current_step.copy())
            self._signs = compute_channel_signs(np.concatenate(self._previous_steps), self._sampling_rate)


def compute_channel_signs(samples: np.ndarray, sampling_rate: int) -> np.ndarray:
    """Return each channel's downmix coefficient: 1 to include it, -1 to invert it, or 0 to exclude it."""
    step = max(sampling_rate // _ANALYSIS_RATE, 1)
    if len(samples) < 2 * step:
        return np.ones(samples.shape[1], np.float32)
    usable = len(samples) // step * step
    channels = np.array(np.sum([samples[first:usable:step].T for first in range(step)], axis=0), np.float64, order="C")
    channels -= channels.mean(axis=1, keepdims=True)
    energies = np.square(channels).sum(axis=1)
    audible = np.flatnonzero(energies > _MIN_ENERGY_RATIO * energies.max())
    # Channels of similar level keep their order, so that all blocks use the same reference channel.
    loud_first = sorted(audible, key=lambda channel: energies[channel] < energies.max() / 2)
    signs = np.ones(len(channels), np.float32)
    mixed = np.zeros(channels.shape[1])
    for channel in loud_first:
        signs[channel] = _estimate_sign(channels[channel], mixed, sampling_rate / step)
        mixed += signs[channel] * channels[channel]
    return signs


def _estimate_sign(channel: np.ndarray, mixed: np.ndarray, sampling_rate: float) -> int:
    scale = np.sqrt(np.square(channel).sum() * np.square(mixed).sum())
    if not scale:
        return 1
    undelayed = (channel * mixed).sum() / scale
    if undelayed > 0.95:
        return 1
    max_delay = round(_MAX_DELAY_SECONDS * sampling_rate)
    correlations = compute_cross_correlation(channel, mixed, max_delay) / scale
    best = int(np.abs(correlations).argmax())
    is_delayed = abs(best - max_delay) / sampling_rate > _STEREO_DELAY_SECONDS
    # A delayed duplicate causes comb filtering at either polarity, and adds no information.
    if abs(correlations[best]) > _DUPLICATE_CORRELATION and (
        correlations[best] < 0 or is_delayed or undelayed < _INVERTED_CORRELATION
    ):
        return 0
    return -1 if undelayed < _INVERTED_CORRELATION else 1


def compute_cross_correlation(first: np.ndarray, second: np.ndarray, max_delay: int) -> np.ndarray:
    size = 1 << (len(first) + 2 * max_delay).bit_length()
    circular = np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size).conj(), size)
    return np.concatenate([circular[-max_delay:], circular[: max_delay + 1]])


def _average_channels(samples: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """FFmpeg's own downmix would make two identical channels 1.41 times louder."""
    if len(signs) == 2:  # NumPy is slow to sum along so short an axis
        return (signs[0] * samples[:, 0] + signs[1] * samples[:, 1]) / np.float32(np.count_nonzero(signs))
    return (samples * signs).sum(axis=1) / np.float32(np.count_nonzero(signs))

"""Silence removal, level normalization and noise masking. Thresholds are relative, so gain has no effect."""

from collections.abc import Callable
from functools import cache

import numpy as np

from emovote.audio.clip import SAMPLING_RATE

STEP_SAMPLES = 160  # samples: 10 ms
_RANGE_DB = 35.0
_MARGIN_STEPS = 10
_TARGET_RMS = 0.05


def compute_step_power(samples: np.ndarray) -> np.ndarray:
    """Return the variance of each whole 10 ms step."""
    return samples[: len(samples) // STEP_SAMPLES * STEP_SAMPLES].reshape(-1, STEP_SAMPLES).var(axis=1)


def detect_active_steps(power: np.ndarray, range_db: float = _RANGE_DB) -> np.ndarray:
    """Mark the steps within `range_db` of the fifth-loudest step, which ignores clicks."""
    reference_power = np.sort(power)[-min(5, len(power))] or power.max()
    return power >= reference_power * 10 ** (-range_db / 10)


def _dilate_mask(mask: np.ndarray, step_count: int) -> np.ndarray:
    return np.convolve(mask, np.ones(2 * step_count + 1))[step_count:-step_count] > 0


def trim_silence(samples: np.ndarray) -> np.ndarray:
    """Remove leading and trailing silence, keeping a margin of 0.1 s."""
    active_indices = np.flatnonzero(_dilate_mask(detect_active_steps(compute_step_power(samples)), _MARGIN_STEPS))
    return samples[active_indices[0] * STEP_SAMPLES : (active_indices[-1] + 1) * STEP_SAMPLES]


def remove_silence(samples: np.ndarray) -> np.ndarray:
    """Remove all silence, pauses included, keeping margins of 30 ms."""
    mask = _dilate_mask(detect_active_steps(compute_step_power(samples)), 3)
    return samples[: len(mask) * STEP_SAMPLES].reshape(-1, STEP_SAMPLES)[mask].ravel()


def normalize_level(samples: np.ndarray) -> np.ndarray:
    """Remove the DC offset, and scale the active steps to an RMS of -26 dBFS."""
    power = compute_step_power(samples)
    return (samples - samples.mean()) * np.float32(
        _TARGET_RMS / np.sqrt(max(power[detect_active_steps(power)].mean(), 1e-12))
    )


_EDGE_DB, _NOISE_DB = 25, 31
_MASK_MARGIN_STEPS, _MIN_MASKED_STEPS = 5, 10
_PINK_CORNER_HZ = 50


def mask_background_noise(samples: np.ndarray) -> np.ndarray:
    """Trim the ends that are 25 dB below the loud speech, and add pink noise 31 dB below the speech.

    Fainter background noise then has little effect on features. The added noise is fixed, so the result is too.
    """
    power = compute_step_power(samples)
    speech = np.flatnonzero(detect_active_steps(power, _EDGE_DB))
    trimmed = samples[
        max(speech[0] - _MASK_MARGIN_STEPS, 0) * STEP_SAMPLES : (speech[-1] + 1 + _MASK_MARGIN_STEPS) * STEP_SAMPLES
    ]
    if len(trimmed) < _MIN_MASKED_STEPS * STEP_SAMPLES:
        trimmed = samples
    level = np.sqrt(power[speech].mean()) * 10 ** (-_NOISE_DB / 20)
    return trimmed + np.resize(_generate_pink_noise(), len(trimmed)) * np.float32(level)


def apply_after_masking(function: Callable[[np.ndarray], np.ndarray], samples: np.ndarray) -> np.ndarray:
    return function(mask_background_noise(samples))


@cache
def _generate_pink_noise() -> np.ndarray:
    """Return 4 s of periodic pink noise with unit variance."""
    # Saved models depend on these exact samples, and only the legacy generator guarantees a stable stream.
    white = np.random.RandomState(0).standard_normal(4 * SAMPLING_RATE)
    frequencies_hz = np.fft.rfftfreq(len(white), 1 / SAMPLING_RATE)
    pink = np.fft.irfft(np.fft.rfft(white) / np.sqrt(frequencies_hz + _PINK_CORNER_HZ))
    return (pink / pink.std()).astype(np.float32)

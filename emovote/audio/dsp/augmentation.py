"""Data augmentation for training sets. Each is seeded by the samples, so its features can be cached."""

import zlib
from collections.abc import Callable

import numpy as np
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp.silence import compute_step_power, detect_active_steps
from emovote.audio.io.resampling import resample_blocks

# Part of the cache key: increment it when the output of an augmentation changes.
VERSION = 2

_TELEPHONE_RATE = 8000
_MU = 255

Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def apply_augmentation(name: str, samples: np.ndarray) -> np.ndarray:
    """Apply the augmentation `name`. The empty name is the identity."""
    if not name:
        return samples
    rng = np.random.default_rng([zlib.crc32(samples.tobytes()), zlib.crc32(name.encode())])
    return _ALL_AUGMENTATIONS[name](samples, rng).astype(np.float32)


def _apply_filter(samples: np.ndarray, gain: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    size = fft.next_fast_len(len(samples) + 512, real=True)
    return fft.irfft(fft.rfft(samples, size) * gain(fft.rfftfreq(size, 1 / SAMPLING_RATE) + 1), size)[: len(samples)]


def _resample_array(samples: np.ndarray, source: int, target: int) -> np.ndarray:
    return np.concatenate(list(resample_blocks([samples.astype(np.float32)], source, target)))


def limit_bandwidth(samples: np.ndarray, bandwidth: float = _TELEPHONE_RATE / 2) -> np.ndarray:
    """Limit 16 kHz samples to `bandwidth` Hz, by resampling to twice that frequency and back."""
    rate = 50 * round(bandwidth / 25)  # a round rate keeps the resampler's filter bank small
    return _resample_array(_resample_array(samples, SAMPLING_RATE, rate), rate, SAMPLING_RATE)


def _simulate_telephone(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """8 kHz and 8-bit mu-law, through a band that lies between the full one and a landline's 300 to 3400 Hz."""
    low, high = rng.uniform(1, 300), rng.uniform(3400, 4600)
    band = _apply_filter(
        samples, lambda frequency_hz: (1 + (low / frequency_hz) ** 8 + (frequency_hz / high) ** 24) ** -0.5
    )
    narrow = _resample_array(band, SAMPLING_RATE, _TELEPHONE_RATE)
    gain = rng.uniform(0.05, 0.9) / max(np.abs(narrow).max(), 1e-9)
    codes = np.rint(127 * np.log1p(_MU * gain * np.abs(narrow)) / np.log1p(_MU))
    return _resample_array(
        np.sign(narrow) * np.expm1(codes / 127 * np.log1p(_MU)) / (_MU * gain), _TELEPHONE_RATE, SAMPLING_RATE
    )


def _add_noise(
    samples: np.ndarray, rng: np.random.Generator, snr_range_db: tuple[float, float] = (8, 28)
) -> np.ndarray:
    """Add noise with a random slope between white and brown, at an SNR drawn from `snr_range_db`."""
    tilt, power = rng.uniform(0, 1), compute_step_power(samples)
    noise = _apply_filter(
        rng.standard_normal(len(samples)), lambda frequency_hz: np.maximum(frequency_hz, 100) ** -tilt
    )
    scaled = noise / noise.std() * np.sqrt(power[detect_active_steps(power)].mean())
    return samples + scaled * 10 ** (-rng.uniform(*snr_range_db) / 20)


def _add_reverberation(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convolve with decaying noise: an RT60 of 0.15 to 0.7 s, at 0 to 12 dB below the direct sound."""
    length = int(rng.uniform(0.15, 0.7) * SAMPLING_RATE)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response *= 10 ** (-rng.uniform(0, 12) / 20) / np.linalg.norm(response)
    response[0] = 1
    size = fft.next_fast_len(len(samples) + length, real=True)
    return fft.irfft(fft.rfft(samples, size) * fft.rfft(response, size), size)[: len(samples)]


def _degrade_randomly(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random mix of degradations: music at the edges, noise, a band limit or a telephone channel."""
    channel = rng.choice(["full", "lost band", "telephone"], p=[0.6, 0.15, 0.25])
    if rng.random() < 0.3:
        samples = np.concatenate([_synthesize_chord(samples, rng), samples, _synthesize_chord(samples, rng)])
    if channel == "full" or rng.random() < 0.5:
        # Noise fills a segment's margins too, which a clean recording's extractors would have cut off as silence.
        samples = _add_noise(np.pad(samples, rng.integers(SAMPLING_RATE // 4, size=2)), rng, (2, 32))
    if channel == "lost band":
        return limit_bandwidth(samples, rng.uniform(3800, 7000))
    if channel == "telephone":
        lowest = rng.uniform(100, 350)  # a landline cuts off the fundamental of most voices
        return _simulate_telephone(
            _apply_filter(samples, lambda frequency_hz: (1 + (lowest / frequency_hz) ** 12) ** -0.5), rng
        )
    return samples


def _synthesize_chord(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Up to 0.15 s of a chord: as much as the segmenter may keep of music that touches the speech."""
    time = np.arange(rng.integers(400, 2400)) / SAMPLING_RATE
    chord = rng.random(6) @ np.sin(2 * np.pi * np.outer(60 * 50 ** rng.random(6), time))
    return chord / chord.std() * speech.std() * rng.uniform(0.3, 1)


def _make_speed_perturbation(speed: float) -> Augmentation:
    """Return a speed perturbation, which shifts pitch, formants and tempo together."""
    return lambda samples, rng: _resample_array(np.pad(samples, (0, 160)), round(speed * SAMPLING_RATE), SAMPLING_RATE)


AUGMENTATIONS: dict[str, Augmentation] = {
    "telephone": _simulate_telephone,
    "noise": _add_noise,
    "reverberation": _add_reverberation,
    "faster": _make_speed_perturbation(1.07),
    "slower": _make_speed_perturbation(0.93),
}
_ALL_AUGMENTATIONS: dict[str, Augmentation] = AUGMENTATIONS | {
    "degraded": _degrade_randomly,
    "narrowed": lambda samples, rng: limit_bandwidth(samples),
}

"""Estimation of a recording's effective bandwidth, independent of its sampling rate."""

import math
from statistics import fmean

import numpy as np
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE

FULL_BAND = SAMPLING_RATE / 2

_FRAME_SAMPLES = 256
_TAPER = (np.blackman(_FRAME_SAMPLES) / np.linalg.norm(np.blackman(_FRAME_SAMPLES))).astype(np.float32)
_MAX_FRAMES = 4000
_BAND_WIDTH_HZ = 250
# The following constants are in bands. Anti-aliasing attenuates the 2 bands above 7500 Hz; a filter rolls off over 3.
_BAND_COUNT = 30
_ROLL_OFF_BANDS = 3
_SPEECH_BANDS = slice(1, 14)
_EDGES = range(12, _BAND_COUNT - _ROLL_OFF_BANDS)
# Soft speech has weak high bands, and loud speech may roll off steeply, but only a low-pass filter causes both. The
# contrast is the sum of two attenuations above an edge: relative to the speech, and to the bands below the edge.
_EMPTY_DB = 80
# Stationary noise above an edge needs less contrast, and noise at the level of 16-bit dither the least.
_HISS_DB = 68
_DITHER_DB = 50
_DITHER_POWER = 10 ** (-90 / 10)
_STATIONARY_DB = 0.6
_TELEPHONE_NYQUIST_HZ = 4000.0
# 2000 to 3400 Hz: the part of the telephone band whose image is strongest.
_MIRRORED_BINS = np.arange(32, 55)
_MIRROR_COHERENCE, _MIN_MIRROR_FRAMES = 0.5, 8


def bandwidth(samples: np.ndarray) -> float:
    """Estimate the highest frequency at which a recording has content.

    Parameters
    ----------
    samples : ndarray of shape (sample_count,)
        Speech at 16 kHz, at its stored level, from which dither is recognized.

    Returns
    -------
    float
        The frequency in Hz, in steps of 250 Hz: 8000 for the full band, about 5500 for audio that was once sampled
        at 11 kHz, and 4000 or less for telephone audio.
    """
    spectra = _compute_spectra(samples)
    if not len(spectra):
        return FULL_BAND
    edge_hz = _find_band_edge(_compute_band_power(spectra))
    is_upsampled = (
        edge_hz > _TELEPHONE_NYQUIST_HZ + _BAND_WIDTH_HZ and _measure_mirror_coherence(spectra) > _MIRROR_COHERENCE
    )
    return _TELEPHONE_NYQUIST_HZ if is_upsampled else edge_hz


def _measure_mirror_coherence(spectra: np.ndarray) -> float:
    """Return a value near 1 if the band above 4 kHz mirrors the band below, and near 0 if it has its own content.

    Upsampling from 8 kHz without a low-pass filter leaves such an image. The product of the spectrum at f and at
    8000 - f then has one phase in all bins, which changes little from one frame to the next.
    """
    products = spectra[:, _MIRRORED_BINS] * spectra[:, _FRAME_SAMPLES // 2 - _MIRRORED_BINS]
    magnitudes = np.sqrt(np.abs(products))
    by_frame, weights = (products / np.maximum(magnitudes, 1e-30)).sum(1), magnitudes.sum(1)
    if len(spectra) < _MIN_MIRROR_FRAMES or not weights.any():
        return 0.0
    coherences, pair_weights = by_frame / np.maximum(weights, 1e-30), np.sqrt(np.minimum(weights[1:], weights[:-1]))
    return float(pair_weights @ (coherences[1:] * coherences[:-1].conj()).real / max(pair_weights.sum(), 1e-30))


def _find_band_edge(power: np.ndarray) -> float:
    levels = _remove_clicks(power).mean(axis=0).tolist()
    speech = fmean(levels[_SPEECH_BANDS])
    for edge in _EDGES:
        above = max(levels[edge + _ROLL_OFF_BANDS :])
        contrast = _to_decibels(speech, above) + _to_decibels(fmean(levels[edge - 6 : edge - 2]), above)
        could_be_hiss = contrast > (_DITHER_DB if above < _DITHER_POWER else _HISS_DB)
        if contrast > _EMPTY_DB or (could_be_hiss and _is_stationary(power[:, edge + _ROLL_OFF_BANDS :].sum(axis=1))):
            return float(edge * _BAND_WIDTH_HZ)
    return FULL_BAND


def _compute_spectra(samples: np.ndarray) -> np.ndarray:
    """Return the frames' spectra, without the loudest frames: clipping would spread energy over all bands."""
    frames = samples[: len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    frames = frames[:: max(math.ceil(len(frames) / _MAX_FRAMES), 1)]
    peaks = np.abs(frames).max(axis=1)
    if not peaks.any():
        return np.empty((0, _FRAME_SAMPLES // 2 + 1))
    frames = frames[(peaks > 0) & (peaks <= max(0.7 * peaks.max(), np.median(peaks[peaks > 0])))]
    return fft.rfft(frames * _TAPER)


def _compute_band_power(spectra: np.ndarray) -> np.ndarray:
    """Return the power, of shape (frame_count, band_count)."""
    bins_per_band = _FRAME_SAMPLES * _BAND_WIDTH_HZ // SAMPLING_RATE
    power = np.square(np.abs(spectra[:, : _BAND_COUNT * bins_per_band]))
    return np.mean([power[:, first::bins_per_band] for first in range(bins_per_band)], axis=0)


def _remove_clicks(power: np.ndarray) -> np.ndarray:
    """Drop the strongest 1/60 of the frames in each band."""
    return np.sort(power, axis=0)[: len(power) - len(power) // 60]


def _is_stationary(power: np.ndarray) -> bool:
    return _to_decibels(_remove_clicks(power).mean(), np.median(power)) < _STATIONARY_DB


def _to_decibels(power: float, reference: float) -> float:
    return 10 * math.log10(max(float(power), 1e-30) / max(float(reference), 1e-30))

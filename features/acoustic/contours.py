"""Functionals of spectral and voicing contours: a large feature set that takes 1 to 2 ms per second of audio."""

import math
from functools import cache, partial

import numpy as np
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp.silence import normalize_level, trim_silence
from emovote.audio.dsp.spectrum import build_mel_filterbank, compute_deltas, map_spectra
from emovote.features.acoustic.pitch import find_pitch_jumps

_BAND_COUNT, _CEPSTRUM_COUNT = 32, 16
_LOW_BANDS, _MIDDLE_BANDS = slice(11), slice(11, 27)  # up to 1 kHz, and from there to 5 kHz
_BELOW_2_KHZ, _ABOVE_2_KHZ = slice(17), slice(17, 27)
# Some 55 dB under level-normalised speech: above the rounding noise of a quiet 16-bit recording.
_POWER_FLOOR = 2e-5
_QUANTILES = np.array([0.02, 0.2, 0.5, 0.8, 0.98])
_SPECTRAL_WINDOW, _SPECTRAL_SIZE = 400, 512
_PITCH_WINDOW, _PITCH_SIZE = 640, 1024
_PITCH_BINS = 257  # up to 4 kHz
# A voiced frame has this autocorrelation or more, and lies within 30 dB of the loudest.
_VOICED_CORRELATION, _VOICED_LEVEL_RANGE = 0.55, np.log(1000)
_MIN_PITCH_FRAMES = 6
_JUMP_SEMITONES = 3
_RHYTHM_REGIONS, _RHYTHM_EDGES_HZ = 8, [0.5, 2, 3.5, 6, 10, 16, 28]


def compute_contour_statistics(
    samples: np.ndarray, *, step: float, pitch_range: tuple[float, float], remove_jumps: bool
) -> np.ndarray:
    samples = trim_silence(normalize_level(samples))
    floor, ceiling = pitch_range
    lags = range(math.ceil(SAMPLING_RATE / ceiling), math.floor(SAMPLING_RATE / floor))
    analyse = partial(map_spectra, samples, step=round(step * SAMPLING_RATE))
    spectral = analyse(_compute_spectral_contours, window=_SPECTRAL_WINDOW, size=_SPECTRAL_SIZE)
    voicing_function = partial(_compute_voicing_contours, lags=lags, skip_first_lobe=remove_jumps)
    voice = analyse(voicing_function, window=_PITCH_WINDOW, size=_PITCH_SIZE)
    semitones, correlation, level = voice[:, 0], voice[:, 1], spectral[:, -1]
    voiced = (correlation > _VOICED_CORRELATION) & (level > level.max() - _VOICED_LEVEL_RANGE)
    pitched = _mask_pitch_jumps(semitones, correlation, voiced, step) if remove_jumps else voiced
    contours = np.hstack([spectral, voice[:, 1:]])
    contour_deltas = compute_deltas(contours)
    feature_groups = [
        _compute_functionals(contours),
        _compute_functionals(contour_deltas),
        _compute_moments(contours[voiced], contour_deltas[voiced]),
        _compute_moments(contours[~voiced], contour_deltas[~voiced]),
        _compute_timing_features(voiced),
        _compute_jump_fraction(_select_pitched_frames(semitones, voiced)),
        _compute_pitch_features(_select_pitched_frames(semitones, pitched)),
        _compute_dct_terms(contours),
        _compute_modulation_spectrum(spectral[:, :_BAND_COUNT], step),
    ]
    return np.concatenate(feature_groups, dtype=np.float32)


def _compute_spectral_contours(power: np.ndarray) -> np.ndarray:
    """Return each frame's log-mel bands, cepstra and spectral shape descriptors, with the log level last."""
    mel = power @ build_mel_filterbank(_BAND_COUNT, _SPECTRAL_SIZE) + np.float32(_POWER_FLOOR)
    log_mel, level = np.log(mel), np.log(mel.sum(1))
    cepstra = fft.dct(log_mel, norm="ortho")[:, 1 : _CEPSTRUM_COUNT + 1]
    band_loudness = np.cbrt(mel)
    loudness = band_loudness.sum(1)
    loudness_fractions = band_loudness / loudness[:, None]
    position = np.linspace(0, 1, _BAND_COUNT, dtype=np.float32)
    centroid = loudness_fractions @ position
    spread = np.sqrt(np.maximum(loudness_fractions @ position**2 - centroid**2, 0))
    entropy = -(loudness_fractions * np.log(loudness_fractions)).sum(1)
    flatness = log_mel.mean(1) - level
    alpha_ratio = np.log(mel[:, _MIDDLE_BANDS].sum(1) / mel[:, _LOW_BANDS].sum(1))
    hammarberg_index = log_mel[:, _BELOW_2_KHZ].max(1) - log_mel[:, _ABOVE_2_KHZ].max(1)
    shape = [centroid, spread, entropy, flatness, alpha_ratio, hammarberg_index]
    return np.column_stack([log_mel, cepstra, *shape, loudness, level])


@cache
def _build_autocorrelation_weights(lags: range) -> np.ndarray:
    """Lags x bins: what turns a power spectrum into its autocorrelation, corrected for the window's own."""
    window = fft.irfft(np.abs(fft.rfft(np.hanning(_PITCH_WINDOW), _PITCH_SIZE)) ** 2)
    cosines = np.cos(2 * np.pi * np.outer(lags, fft.rfftfreq(_PITCH_SIZE)))
    return (cosines * window[0] / window[lags, None]).astype(np.float32)


def _estimate_periods(power: np.ndarray, lags: range, skip_first_lobe: bool) -> np.ndarray:
    """Return each frame's period in samples. Spectral flattening suppresses peaks due to a strong F1."""
    correlation = fft.irfft(np.cbrt(power[:, :_PITCH_BINS]), _PITCH_SIZE)[:, : lags.stop]
    if skip_first_lobe:
        # A low-frequency hum correlates at every short lag. A true period comes after a zero crossing.
        first_negative = (correlation < 0).argmax(1)
        correlation[np.arange(lags.stop) < first_negative[:, None]] = -np.inf
    return lags.start + correlation[:, lags.start :].argmax(1)


def _compute_voicing_contours(power: np.ndarray, lags: range, skip_first_lobe: bool) -> np.ndarray:
    """Pitch in semitones, its autocorrelation, the cepstral peak, and the levels of the first harmonics."""
    power = power + np.float32(_POWER_FLOOR / 8)
    period = _estimate_periods(power, lags, skip_first_lobe)
    semitones = 12 * np.log2(SAMPLING_RATE / period, dtype=np.float32)
    correlation = np.einsum("fb,fb->f", power, _build_autocorrelation_weights(lags)[period - lags.start]) / power.sum(1)
    log_power = np.log(power)
    cepstral_peak = fft.irfft(log_power)[:, lags.start : lags.stop].max(1)
    harmonic_bins = np.rint(np.outer([1, 2, 3], _PITCH_SIZE / period)).astype(int)
    first, second, third = log_power[np.arange(len(power)), harmonic_bins]
    harmonics = [first - second, first - third, first - log_power.max(1)]
    return np.column_stack([semitones, correlation, cepstral_peak, *harmonics])


def _mask_pitch_jumps(semitones: np.ndarray, correlation: np.ndarray, voiced: np.ndarray, step: float) -> np.ndarray:
    """Mark the voiced frames whose pitch is plausible."""
    pitch_hz = np.where(voiced, np.exp2(semitones / 12), np.nan)
    plausible = voiced.copy()
    plausible[find_pitch_jumps(pitch_hz, correlation, step=step).frames] = False
    return plausible


def _compute_functionals(contours: np.ndarray) -> np.ndarray:
    """Mean, deviation, skew, kurtosis, quantiles and one quantile range of each column."""
    ordered = np.sort(np.ascontiguousarray(contours.T))
    quantiles = ordered[:, np.rint(_QUANTILES * (len(contours) - 1)).astype(int)].T
    mean = ordered.mean(1)
    centered = ordered - mean[:, None]
    deviation = np.sqrt(np.square(centered).mean(1))
    scores = centered / (deviation[:, None] + 1e-4)
    squares = np.square(scores)
    skew, kurtosis = np.arcsinh((squares * scores).mean(1)), np.log1p(np.square(squares).mean(1))
    return np.concatenate([mean, deviation, skew, kurtosis, quantiles.ravel(), quantiles[3] - quantiles[1]])


def _compute_moments(contours: np.ndarray, contour_deltas: np.ndarray) -> np.ndarray:
    if len(contours) < 2:
        return np.full(3 * contours.shape[1], np.nan)
    return np.concatenate([contours.mean(0), contours.std(0), np.abs(contour_deltas).mean(0)])


def _compute_timing_features(voiced: np.ndarray) -> np.ndarray:
    """Return the log duration, the voiced fraction, the rate of voicing onsets, and the mean length of voiced runs."""
    onsets = np.count_nonzero(np.diff(voiced.astype(int), prepend=0) > 0)
    run_length = voiced.sum() / max(onsets, 1)
    return np.array([np.log(len(voiced)), voiced.mean(), onsets / len(voiced), np.log1p(run_length)])


def _select_pitched_frames(semitones: np.ndarray, pitched: np.ndarray) -> np.ndarray:
    """Select the frames with a valid pitch, or all frames if there are too few, as in a whisper."""
    return semitones[pitched] if pitched.sum() >= _MIN_PITCH_FRAMES else semitones


def _compute_pitch_steps(semitones: np.ndarray) -> np.ndarray:
    return np.diff(semitones, prepend=semitones[0])


def _compute_jump_fraction(semitones: np.ndarray) -> np.ndarray:
    """Return the fraction of jumps in the uncorrected pitch track, which indicates a rough or creaky voice."""
    return np.mean(np.abs(_compute_pitch_steps(semitones)) >= _JUMP_SEMITONES, keepdims=True)


def _compute_pitch_features(semitones: np.ndarray) -> np.ndarray:
    """The pitch contour's level, shape and movement."""
    from_median = (semitones - np.median(semitones)).clip(-12, 12)
    steps = _compute_pitch_steps(semitones)
    # A jump between adjacent frames is a tracking error or spans an unvoiced gap.
    movement = np.where(np.abs(steps) < _JUMP_SEMITONES, steps, 0)
    contours = np.column_stack([semitones, from_median, movement, np.abs(movement)])
    return np.concatenate([_compute_functionals(contours), _compute_dct_terms(contours)])


def _compute_dct_terms(contours: np.ndarray) -> np.ndarray:
    """Return the first 2 DCT coefficients of each contour: its slope and its curvature over time."""
    time = (np.arange(len(contours), dtype=np.float32) + 0.5) / len(contours)
    cosines = np.cos(np.pi * np.outer([1, 2], time), dtype=np.float32)
    return (cosines @ contours).ravel() / len(contours)


def _compute_modulation_spectrum(log_mel: np.ndarray, step: float) -> np.ndarray:
    """The modulation spectrum: how much eight frequency regions fluctuate at each of seven rates."""
    regions = log_mel.reshape(len(log_mel), _RHYTHM_REGIONS, -1).mean(2)
    size = fft.next_fast_len(max(len(regions), 256), real=True)
    power = np.abs(fft.rfft(regions - regions.mean(0), size, axis=0)) ** 2 / (size * len(regions))
    edges = np.searchsorted(fft.rfftfreq(size, step), _RHYTHM_EDGES_HZ)
    return np.log(np.add.reduceat(power, edges) + 1e-6).ravel()

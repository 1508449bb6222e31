"""The ANN paper's 85 statistics of pitch, intensity, formants, duration and voice quality, measured by Praat."""

import math
from dataclasses import dataclass

import numpy as np
import parselmouth
from numpy.lib.stride_tricks import sliding_window_view
from parselmouth.praat import call, run
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp import silence
from emovote.features.acoustic.pitch import compute_quartiles, find_pitch_jumps

_FORMANT_COUNT, _FORMANT_CEILING = 5, 5500
_FORMANT_WINDOW = 0.05  # seconds: the whole of a Gaussian window whose effective length is 25 ms
_INTENSITY_RANGE_DB = 50
_VOICING_THRESHOLD = 0.45
_UNDEFINED_HNR = -200
# One script, since each call to Praat costs as much as a measurement. The numbers are its defaults: the whole sound,
# the shortest and the longest period, and the largest ratio of neighbouring periods and of their amplitudes.
_JITTER_AND_SHIMMER = """
shimmer_local = Get shimmer (local): 0, 0, 0.0001, 0.02, 1.3, 1.6
shimmer_apq3 = Get shimmer (apq3): 0, 0, 0.0001, 0.02, 1.3, 1.6
selectObject: selected("PointProcess")
jitter_local = Get jitter (local): 0, 0, 0.0001, 0.02, 1.3
jitter_rap = Get jitter (rap): 0, 0, 0.0001, 0.02, 1.3
"""


@dataclass(frozen=True)
class AnalysisSettings:
    """The resolution of Praat's analyses. Their cost grows with the sampling rates, which are multiples of 500 Hz."""

    sampling_rate: int
    pitch_sampling_rate: int
    steps_per_formant_frame: int = 1
    splices_vowels: bool = False
    derives_hnr: bool = False


# Five formants lie below half of 11 kHz, and the harmonics that settle the pitch below half of 4 kHz.
ANALYSES = {
    "full": AnalysisSettings(SAMPLING_RATE, SAMPLING_RATE),
    "reduced": AnalysisSettings(11_000, 11_000, steps_per_formant_frame=3, derives_hnr=True),
    "fast": AnalysisSettings(11_000, 4_000, steps_per_formant_frame=4, splices_vowels=True, derives_hnr=True),
}

_STATISTICS = (
    *("mean", "median", "deviation", "minimum", "maximum", "range"),
    *("peak_ratio", "dip_ratio", "deviation_ratio"),
)


def _list_statistic_names(contour: str) -> list[str]:
    return [f"{contour}_{statistic}" for statistic in _STATISTICS]


FEATURE_NAMES = (
    *_list_statistic_names("pitch"),
    *_list_statistic_names("pitch_slope"),
    *("pitch_trend", "pitch_quartile_range", "pitch_movement"),
    *_list_statistic_names("intensity"),
    *_list_statistic_names("intensity_slope"),
    "intensity_trend",
    *_list_statistic_names("f1"),
    *_list_statistic_names("f2"),
    *_list_statistic_names("f3"),
    *_list_statistic_names("f4"),
    *("duration_total", "duration_voiced_share"),
    *("hnr_mean", "hnr_deviation", "hnr_maximum"),
    *("jitter_local", "jitter_rap", "shimmer_local", "shimmer_apq3"),
)


def compute_prosody_statistics(
    samples: np.ndarray,
    *,
    analysis: AnalysisSettings,
    step: float,
    pitch_range: tuple[float, float],
    remove_jumps: bool,
    normalize_level: bool,
    trim_silence: bool,
) -> np.ndarray:
    """Return the values of `FEATURE_NAMES`."""
    if normalize_level:
        samples = silence.normalize_level(samples)
    if trim_silence:
        samples = silence.trim_silence(samples)
    sounds = _build_sounds(samples, {analysis.sampling_rate, analysis.pitch_sampling_rate})
    sound, pitch_sound = sounds[analysis.sampling_rate], sounds[analysis.pitch_sampling_rate]
    floor, ceiling = pitch_range
    pitch = pitch_sound.to_pitch_ac(step, floor, pitch_ceiling=ceiling)
    if remove_jumps:
        _remove_jumps(pitch)
    frequencies_hz, correlation = _get_pitch_track(pitch)
    voiced = np.isfinite(frequencies_hz)
    hnr = _derive_hnr(correlation[voiced]) if analysis.derives_hnr else _measure_hnr(sound, step, floor)
    find_formants = _track_formants_in_vowels if analysis.splices_vowels else _track_formants_in_sound
    formants = find_formants(sound, pitch, voiced, analysis.steps_per_formant_frame)
    pulses = call([pitch_sound, pitch], "To PointProcess (cc)")
    statistics = [
        *_compute_pitch_statistics(frequencies_hz, step),
        *_compute_intensity_statistics(sound, step),
        *_compute_formant_statistics(formants),
        *(sound.duration, voiced.mean()),
        *_compute_hnr_statistics(hnr),
        *_measure_jitter_and_shimmer(sound, pulses),
    ]
    return np.array(statistics, np.float32)


def _build_sounds(samples: np.ndarray, sampling_rates: set[int]) -> dict[int, parselmouth.Sound]:
    """Resample to each rate by truncating the spectrum. Praat's resampling costs as much as its formant analysis."""
    if sampling_rates == {SAMPLING_RATE}:
        return {SAMPLING_RATE: parselmouth.Sound(samples.astype(float), SAMPLING_RATE)}
    # Sixteen samples are a millisecond, so the padded sound has a whole number of samples at each rate.
    size = 16 * fft.next_fast_len(math.ceil(len(samples) / 16), real=True)
    spectrum = fft.rfft(samples, size, norm="forward")
    sounds = {}
    for rate in sampling_rates:
        padded = fft.irfft(spectrum, size * rate // SAMPLING_RATE, norm="forward")
        sounds[rate] = parselmouth.Sound(padded[: len(samples) * rate // SAMPLING_RATE].astype(float), rate)
    return sounds


def _get_pitch_track(pitch: parselmouth.Pitch) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's pitch in Hz, which is NaN where unvoiced, and its autocorrelation."""
    selected = pitch.selected_array
    return np.where(selected["frequency"] > 0, selected["frequency"], np.nan), selected["strength"]


def _remove_jumps(pitch: parselmouth.Pitch) -> None:
    """Correct each outlier frame in place, so that the glottal pulses follow the corrected track."""
    jumps = find_pitch_jumps(*_get_pitch_track(pitch), step=pitch.time_step)
    for index, lowest, highest in zip(jumps.frames, jumps.min_hz, jumps.max_hz, strict=True):
        _reselect_candidate(pitch[index], lowest, min(highest, pitch.ceiling))


def _reselect_candidate(frame: parselmouth.Pitch.Frame, low: float, high: float) -> None:
    """Select the frame's strongest pitch candidate between `low` and `high` Hz, or mark it as unvoiced."""
    candidates = frame.as_array()
    plausible = (candidates["frequency"] > low) & (candidates["frequency"] < high)
    strengths = np.where(plausible, candidates["strength"], 0)
    if strengths.max() > _VOICING_THRESHOLD:
        frame.select(int(strengths.argmax()))
    else:
        frame.unvoice()


def _summarize_contour(contour: np.ndarray) -> list[float]:
    """Return the nine `_STATISTICS`. The ratios divide by the mean magnitude, since a slope averages zero."""
    values = np.sort(contour[np.isfinite(contour)])
    count = len(values)
    if not count:
        return [np.nan] * len(_STATISTICS)
    mean, low, high = values.sum() / count, values[0], values[-1]
    median = (values[(count - 1) // 2] + values[count // 2]) / 2
    deviation = math.sqrt(np.square(values - mean).sum() / count)
    scale = np.abs(values).sum() / count or 1.0
    ratios = [(high - mean) / scale, (mean - low) / scale, deviation / scale]
    return [mean, median, deviation, low, high, high - low, *ratios]


def _compute_slope(contour: np.ndarray, step: float) -> np.ndarray:
    """The derivative per second, smoothed over about 50 ms; NaN where a frame in that window is."""
    half_width = max(1, round(0.02 / step))
    if len(contour) <= 2 * half_width:
        return np.empty(0)
    offsets = np.arange(-half_width, half_width + 1)
    return np.correlate(contour, offsets / (offsets @ offsets * step))


def _fit_trend(contour: np.ndarray, step: float) -> float:
    """The slope per second of the line through the whole contour."""
    frames = np.flatnonzero(np.isfinite(contour))
    if len(frames) < 2:
        return np.nan
    times = (frames - frames.mean()) * step
    return times @ contour[frames] / (times @ times)


def _compute_pitch_statistics(frequencies_hz: np.ndarray, step: float) -> list[float]:
    semitones = 12 * np.log2(frequencies_hz)
    voiced = semitones[np.isfinite(semitones)]
    low, high = compute_quartiles(voiced) if len(voiced) else (np.nan, np.nan)
    movement = _summarize_contour(np.abs(_compute_slope(semitones, step)))[_STATISTICS.index("median")]
    return [
        *_summarize_contour(frequencies_hz),
        *_summarize_contour(_compute_slope(frequencies_hz, step)),
        _fit_trend(semitones, step),
        high - low,
        movement,
    ]


def _compute_intensity_statistics(sound: parselmouth.Sound, step: float) -> list[float]:
    decibels = sound.to_intensity(100, step).values[0]
    # Digital silence reads -300 dB, which would swamp every statistic.
    decibels = np.maximum(decibels, decibels.max() - _INTENSITY_RANGE_DB)
    return [
        *_summarize_contour(decibels),
        *_summarize_contour(_compute_slope(decibels, step)),
        _fit_trend(decibels, step),
    ]


def _track_formants(sound: parselmouth.Sound, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames' times, and four formants x frames in Hz. A formant that was not found is NaN."""
    formant_track = sound.to_formant_burg(step, _FORMANT_COUNT, _FORMANT_CEILING)
    times, frequencies_hz = formant_track.xs(), []
    for formant_number in (1, 2, 3, 4):  # far cheaper than Praat's command "To Matrix"
        frequencies_hz.append([formant_track.get_value_at_time(formant_number, time) for time in times.tolist()])
    return times, np.array(frequencies_hz)


def _track_formants_in_sound(
    sound: parselmouth.Sound, pitch: parselmouth.Pitch, voiced: np.ndarray, stride: int
) -> np.ndarray:
    times, frequencies_hz = _track_formants(sound, stride * pitch.time_step)
    return frequencies_hz[:, np.interp(times, pitch.xs(), voiced) > 0.5]


def _track_formants_in_vowels(
    sound: parselmouth.Sound, pitch: parselmouth.Pitch, voiced: np.ndarray, stride: int
) -> np.ndarray:
    """Concatenate the windows of the voiced frames, so that Praat analyzes no unvoiced ones."""
    times = pitch.xs()[voiced][stride // 2 :: stride]
    if not len(times):
        return np.empty((4, 0))
    rate = sound.sampling_frequency
    width = round(_FORMANT_WINDOW * rate)
    windows = sliding_window_view(np.pad(sound.values[0], width // 2), width)[np.rint(times * rate).astype(int)]
    # One sample of padding at each end prevents the loss of a frame to rounding.
    _, frequencies_hz = _track_formants(parselmouth.Sound(np.pad(windows.ravel(), 1), rate), _FORMANT_WINDOW)
    return frequencies_hz


def _compute_formant_statistics(formants: np.ndarray) -> list[float]:
    statistics = []
    for frequencies_hz in formants:
        statistics += _summarize_contour(frequencies_hz[frequencies_hz > 0])
    return statistics


def _measure_hnr(sound: parselmouth.Sound, step: float, pitch_floor: float) -> np.ndarray:
    decibels = sound.to_harmonicity_cc(step, pitch_floor).values[0]
    return decibels[decibels != _UNDEFINED_HNR]


def _derive_hnr(correlation: np.ndarray) -> np.ndarray:
    """HNR follows from the pitch track's autocorrelation (Boersma 1993), at no further cost."""
    periodic = correlation.clip(1e-6, 1 - 1e-6)
    return 10 * np.log10(periodic / (1 - periodic))


def _compute_hnr_statistics(decibels: np.ndarray) -> list[float]:
    if not len(decibels):
        return [np.nan] * 3
    return [decibels.mean(), decibels.std(), decibels.max()]


def _measure_jitter_and_shimmer(sound: parselmouth.Sound, pulses: parselmouth.Data) -> list[float]:
    _, variables = run([sound, pulses], _JITTER_AND_SHIMMER, return_variables=True)
    return [variables[name] for name in FEATURE_NAMES[-4:]]

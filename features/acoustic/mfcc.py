"""The ANN paper's spectral frames: 13 MFCC and energy, with deltas and accelerations.

The values are those of python-speech-features' `mfcc`, which spends half its time copying frames and building filters.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from python_speech_features import get_filterbanks, lifter
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp import silence
from emovote.audio.dsp.spectrum import compute_deltas, map_frame_spectra

_WINDOW_SAMPLES, _FFT_SIZE, _BAND_COUNT, _CEPSTRUM_COUNT = 400, 512, 26, 13
_PRE_EMPHASIS = 0.97
_ENERGY_RANGE = 1e-7
_HAMMING = np.hamming(_WINDOW_SAMPLES)
# Bins x (1 + bands): the whole energy, then the mel bands.
_FILTERS = (
    np.vstack([np.ones(_FFT_SIZE // 2 + 1), get_filterbanks(_BAND_COUNT, _FFT_SIZE, SAMPLING_RATE)]).T / _FFT_SIZE
)


def compute_mfcc_frames(samples: np.ndarray, *, step: float, normalize_level: bool, trim_silence: bool) -> np.ndarray:
    """Return the features, of shape (n_frames, 42)."""
    if normalize_level:
        samples = silence.normalize_level(samples)
    if trim_silence:
        samples = silence.trim_silence(samples)
    frames = _frame_with_preemphasis(samples, round(step * SAMPLING_RATE))
    static = map_frame_spectra(frames, _compute_static_features, taper=_HAMMING, size=_FFT_SIZE)
    # Digital silence has a log energy of -36, far outside anything that a microphone gives.
    static[:, 0] = np.maximum(static[:, 0], static[:, 0].max() + np.log(_ENERGY_RANGE))
    velocity = compute_deltas(static)
    return np.hstack([static, velocity, compute_deltas(velocity)])


def _frame_with_preemphasis(samples: np.ndarray, hop: int) -> np.ndarray:
    """Apply pre-emphasis and split into frames. The last frame is zero-padded."""
    emphasized = np.concatenate([samples, np.zeros(hop - 1, samples.dtype)])
    emphasized[1 : len(samples)] -= _PRE_EMPHASIS * samples[:-1]
    return sliding_window_view(emphasized, _WINDOW_SAMPLES)[::hop]


def _compute_static_features(power: np.ndarray) -> np.ndarray:
    energies = power @ _FILTERS
    log_energies = np.log(np.where(energies > 0, energies, np.finfo(float).eps))
    cepstra = lifter(fft.dct(log_energies[:, 1:], norm="ortho")[:, : _CEPSTRUM_COUNT + 1])
    cepstra[:, 0] = log_energies[:, 0]
    return cepstra.astype(np.float32)

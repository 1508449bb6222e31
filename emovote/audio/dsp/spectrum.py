"""Short-time spectra and contour derivatives, shared by the spectral extractors."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from python_speech_features import get_filterbanks
from scipy import fft

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp.silence import STEP_SAMPLES

# The spectra of one block fit in the CPU cache, and memory does not grow with the duration.
_BLOCK_FRAMES = 400

# Maps power spectra of shape (frame_count, bin_count) to one row of features per frame.
SpectrumFunction = Callable[[np.ndarray], np.ndarray]


def map_spectra(
    samples: np.ndarray, function: SpectrumFunction, *, window: int, size: int, step: int = STEP_SAMPLES
) -> np.ndarray:
    """Apply `function` to the power spectra of centered Hann frames of `window` samples, zero-padded to `size`."""
    frames = sliding_window_view(np.pad(samples, window // 2), window)[::step]
    return map_frame_spectra(frames[: len(samples) // step], function, taper=_build_hann_window(window), size=size)


def map_frame_spectra(frames: np.ndarray, function: SpectrumFunction, *, taper: np.ndarray, size: int) -> np.ndarray:
    """Apply `function` to the power spectra of the tapered frames, block by block, in the taper's precision."""
    results = []
    for start in range(0, len(frames), _BLOCK_FRAMES):
        block = frames[start : start + _BLOCK_FRAMES]
        padded = np.zeros((len(block), size), np.result_type(block, taper))
        np.multiply(block, taper, out=padded[:, : len(taper)])
        spectra = fft.rfft(padded)
        results.append(function(np.square(spectra.real) + np.square(spectra.imag)))
    return np.concatenate(results)


@cache
def _build_hann_window(window: int) -> np.ndarray:
    return np.hanning(window).astype(np.float32)


@cache
def build_mel_filterbank(band_count: int, size: int) -> np.ndarray:
    """Return triangular mel filters, of shape (bin_count, band_count)."""
    return np.ascontiguousarray(get_filterbanks(band_count, size, SAMPLING_RATE, 30).T, np.float32)


def compute_deltas(frames: np.ndarray) -> np.ndarray:
    """The regression slope over five frames: python-speech-features' `delta`, without its Python loop."""
    padded = np.concatenate([frames[:1], frames[:1], frames, frames[-1:], frames[-1:]])
    return (2 * (padded[4:] - padded[:-4]) + padded[3:-1] - padded[1:-3]) / 10

"""Spectrograms of speech without its silences, and their one-second windows."""

import math
from typing import Literal

import numpy as np

from emovote.audio.dsp.silence import normalize_level, remove_silence
from emovote.audio.dsp.spectrum import build_mel_filterbank, map_spectra
from emovote.features.base import BaseExtractor

BIN_COUNT, WINDOW_FRAMES = 128, 170
_STEP_SAMPLES = 94  # samples, so that 170 frames make a second
_LINEAR_WINDOW = 2 * BIN_COUNT
_MEL_WINDOW, _MEL_SIZE = 640, 1024
_POWER_FLOOR = 1e-6


class Spectrogram(BaseExtractor):
    """The log-power spectrogram of speech without its silences: 128 bins at 170 frames per second.

    The CNN paper specifies only an STFT of speech without silence. The window, the step, the log scale and the
    silence rule are emovote's choices.

    Parameters
    ----------
    scale : {"linear", "mel"}, default="linear"
        A linear STFT of 16 ms frames, or mel bands of 40 ms frames.
    normalize_level : bool, default=False
        Whether to normalize the level, so that the recording gain has no effect.
    subtract_mean : bool, default=False
        Whether to subtract each bin's mean over the segment, which mostly reflects the speaker and the microphone.
    """

    gives = "frames"
    libraries = ("python-speech-features",)

    def __init__(
        self, *, scale: Literal["linear", "mel"] = "linear", normalize_level: bool = False, subtract_mean: bool = False
    ) -> None:
        self.scale = scale
        self.normalize_level = normalize_level
        self.subtract_mean = subtract_mean

    def extract(self, samples: np.ndarray) -> np.ndarray:
        if self.normalize_level:
            samples = normalize_level(samples)
        samples = remove_silence(samples)
        if self.scale == "mel":
            frames = map_spectra(samples, _compute_log_mel, window=_MEL_WINDOW, size=_MEL_SIZE, step=_STEP_SAMPLES)
        else:
            frames = map_spectra(
                samples, _compute_log_spectrum, window=_LINEAR_WINDOW, size=_LINEAR_WINDOW, step=_STEP_SAMPLES
            )
        if self.subtract_mean:
            frames -= frames.mean(0, dtype=np.float32)
        return frames


def _compute_log_mel(power: np.ndarray) -> np.ndarray:
    return np.log(power @ build_mel_filterbank(BIN_COUNT, _MEL_SIZE) + 20 * _POWER_FLOOR).astype(np.float16)


def _compute_log_spectrum(power: np.ndarray) -> np.ndarray:
    return np.log(power[:, 1:] + _POWER_FLOOR).astype(np.float16)


def tile_to_window_length(frames: np.ndarray) -> np.ndarray:
    """Repeat an utterance shorter than a second until it fills one."""
    return frames if len(frames) >= WINDOW_FRAMES else frames[np.arange(WINDOW_FRAMES) % len(frames)]


def compute_window_starts(length: int, *, cover: bool) -> np.ndarray:
    """Return the start frames of non-overlapping windows or, with `cover`, of half-overlapping ones over all frames."""
    last = max(length - WINDOW_FRAMES, 0)
    if cover:
        count = math.ceil(2 * last / WINDOW_FRAMES) + 1
        return np.linspace(0, last, count).round().astype(int)
    return np.arange(0, last + 1, WINDOW_FRAMES)

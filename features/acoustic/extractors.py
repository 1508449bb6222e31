"""The extractors of hand-crafted acoustic features.

Their work is done by functions in modules without scikit-learn, whose import would cost each worker process a second.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le

from emovote.audio.dsp.silence import apply_after_masking
from emovote.core.errors import EmovoteError
from emovote.features.base import BaseExtractor

StepSeconds = Annotated[float, Ge(0.001), Le(0.025)]  # seconds
# In Hz. Jitter counts no period longer than 20 ms, and the fast analysis has no content above 2 kHz.
PitchLimit = Annotated[float, Ge(50), Le(1600)]


class AcousticExtractor(BaseExtractor):
    """An extractor that delegates to a plain function, optionally after noise masking."""

    libraries: tuple[str, ...] = ("python-speech-features",)
    mask_noise: bool

    def as_function(self) -> Callable[[np.ndarray], np.ndarray]:
        return partial(apply_after_masking, self._build_function()) if self.mask_noise else self._build_function()

    def _build_function(self) -> Callable[[np.ndarray], np.ndarray]:
        raise NotImplementedError

    def extract(self, samples: np.ndarray) -> np.ndarray:
        return self.as_function()(samples)


class Prosody(AcousticExtractor):
    """The ANN paper's 85 statistics of pitch, intensity, formants, duration and voice quality, measured by Praat.

    A statistic that is undefined, such as the pitch of a whisper, is NaN; `ZScore` imputes it. The defaults are the
    paper's.

    Parameters
    ----------
    analysis : {"full", "reduced", "fast"}, default="full"
        "full" analyzes the whole band at every step. "reduced" uses the band below 5.5 kHz, measures formants at
        every third step, and derives the HNR from the pitch track. "fast" also tracks pitch and pulses below 2 kHz,
        and measures formants in every fourth voiced frame.
    step : float, default=0.01
        The frame step in seconds.
    pitch_floor, pitch_ceiling : float, default=75.0 and 900.0
        The pitch search range in Hz.
    remove_jumps : bool, default=True
        Whether to correct pitch tracking errors.
    normalize_level : bool, default=False
        Whether to normalize the level, so that the recording gain has no effect.
    trim_silence : bool, default=False
        Whether to remove leading and trailing silence.
    mask_noise : bool, default=False
        Whether to add fixed, faint pink noise, so that the background noise of a quiet room has no effect.
    """

    libraries = ("praat-parselmouth",)

    def __init__(
        self,
        *,
        analysis: Literal["full", "reduced", "fast"] = "full",
        step: StepSeconds = 0.01,
        pitch_floor: PitchLimit = 75.0,
        pitch_ceiling: PitchLimit = 900.0,
        remove_jumps: bool = True,
        normalize_level: bool = False,
        trim_silence: bool = False,
        mask_noise: bool = False,
    ) -> None:
        self.analysis = analysis
        self.step = step
        self.pitch_floor = pitch_floor
        self.pitch_ceiling = pitch_ceiling
        self.remove_jumps = remove_jumps
        self.normalize_level = normalize_level
        self.trim_silence = trim_silence
        self.mask_noise = mask_noise

    def _build_function(self) -> Callable[[np.ndarray], np.ndarray]:
        from emovote.features.acoustic.prosody import ANALYSES, compute_prosody_statistics

        return partial(
            compute_prosody_statistics,
            analysis=ANALYSES[self.analysis],
            step=self.step,
            pitch_range=_validate_pitch_range(self.pitch_floor, self.pitch_ceiling),
            remove_jumps=self.remove_jumps,
            normalize_level=self.normalize_level,
            trim_silence=self.trim_silence,
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        from emovote.features.acoustic.prosody import FEATURE_NAMES

        return np.array(FEATURE_NAMES, object)


class MFCC(AcousticExtractor):
    """42 values per 25 ms Hamming frame: the log energy and c1 to c13, with their deltas and delta-deltas.

    Parameters
    ----------
    step : float, default=0.01
        The frame step in seconds.
    normalize_level : bool, default=False
        Whether to normalize the level, so that the recording gain has no effect.
    trim_silence : bool, default=True
        Whether to remove leading and trailing silence.
    mask_noise : bool, default=False
        Whether to add fixed, faint pink noise, so that the background noise of a quiet room has no effect.
    """

    gives = "frames"

    def __init__(
        self,
        *,
        step: StepSeconds = 0.01,
        normalize_level: bool = False,
        trim_silence: bool = True,
        mask_noise: bool = False,
    ) -> None:
        self.step = step
        self.normalize_level = normalize_level
        self.trim_silence = trim_silence
        self.mask_noise = mask_noise

    def _build_function(self) -> Callable[[np.ndarray], np.ndarray]:
        from emovote.features.acoustic.mfcc import compute_mfcc_frames

        return partial(
            compute_mfcc_frames, step=self.step, normalize_level=self.normalize_level, trim_silence=self.trim_silence
        )


class Contours(AcousticExtractor):
    """Moments and quantiles of log-mel, cepstral, spectral-shape and periodicity contours and of their deltas.

    Parameters
    ----------
    step : float, default=0.01
        The frame step in seconds.
    pitch_floor, pitch_ceiling : float, default=65.0 and 900.0
        The pitch search range in Hz.
    remove_jumps : bool, default=True
        Whether to exclude frames with pitch tracking errors.
    mask_noise : bool, default=False
        Whether to add fixed, faint pink noise, so that the background noise of a quiet room has no effect.
    """

    def __init__(
        self,
        *,
        step: Annotated[float, Ge(0.005), Le(0.016)] = 0.01,  # a longer step would alias the modulation spectrum
        pitch_floor: PitchLimit = 65.0,
        pitch_ceiling: PitchLimit = 900.0,
        remove_jumps: bool = True,
        mask_noise: bool = False,
    ) -> None:
        self.step = step
        self.pitch_floor = pitch_floor
        self.pitch_ceiling = pitch_ceiling
        self.remove_jumps = remove_jumps
        self.mask_noise = mask_noise

    def _build_function(self) -> Callable[[np.ndarray], np.ndarray]:
        from emovote.features.acoustic.contours import compute_contour_statistics

        pitch_range = _validate_pitch_range(self.pitch_floor, self.pitch_ceiling)
        return partial(
            compute_contour_statistics, step=self.step, pitch_range=pitch_range, remove_jumps=self.remove_jumps
        )


def _validate_pitch_range(floor: float, ceiling: float) -> tuple[float, float]:
    if ceiling < 1.25 * floor:
        raise EmovoteError(
            f"pitch_ceiling is {ceiling:g} Hz and pitch_floor {floor:g} Hz, but the ceiling must lie at least "
            "a quarter above the floor. Widen the range."
        )
    return floor, ceiling

"""Detection of tracking errors in a pitch contour.

A search range that covers screams admits fricatives and harmonics into the track of a low voice. These errors are short
or weakly periodic runs that jump away from the voice's range. A scream glides there, or is long and clearly periodic.
"""

from typing import NamedTuple

import numpy as np

# All in octaves: the largest step within a run, the margin beyond the voice's quartiles, and how far a frame may
# lie from the trusted ones around it.
_MAX_STEP, _QUARTILE_MARGIN, _MAX_DEVIATION = 0.25, 0.6, 0.55
_MIN_RUN_SECONDS = 0.06
# A run's evidence is its autocorrelation above a fricative's, times its seconds: 0.1 s at 0.95, or 0.3 s at 0.75.
_FRICATIVE_CORRELATION, _MIN_EVIDENCE = 0.65, 0.03


class PitchJumps(NamedTuple):
    """The frames whose pitch is implausible, and for each the range in Hz in which its true pitch must lie."""

    frames: np.ndarray
    min_hz: np.ndarray
    max_hz: np.ndarray


def find_pitch_jumps(pitch_hz: np.ndarray, correlation: np.ndarray, *, step: float) -> PitchJumps:
    """Find the outlier frames of `pitch_hz`, which has one value per `step` seconds and NaN where unvoiced."""
    octaves = np.log2(pitch_hz)
    reliable = np.flatnonzero(_find_reliable_frames(octaves, correlation, step))
    if not len(reliable):
        return PitchJumps(reliable, np.empty(0), np.empty(0))
    expected = np.interp(np.arange(len(octaves)), reliable, octaves[reliable])
    frames = np.flatnonzero(np.abs(octaves - expected) > _MAX_DEVIATION)
    return PitchJumps(frames, np.exp2(expected[frames] - _MAX_DEVIATION), np.exp2(expected[frames] + _MAX_DEVIATION))


def _find_reliable_frames(octaves: np.ndarray, correlation: np.ndarray, step: float) -> np.ndarray:
    """Mark the runs of smooth pitch that reach the voice's own range, or that have enough evidence at any pitch."""
    is_continuous = np.abs(np.diff(octaves, prepend=np.nan)) < _MAX_STEP
    runs = np.cumsum(~is_continuous)

    def sum_over_run(values: np.ndarray) -> np.ndarray:
        return np.bincount(runs, values)[runs]

    is_long_run = sum_over_run(np.isfinite(octaves)) * step >= _MIN_RUN_SECONDS
    if not is_long_run.any():
        return is_long_run
    low, high = compute_quartiles(octaves[is_long_run])
    in_range = (octaves > low - _QUARTILE_MARGIN) & (octaves < high + _QUARTILE_MARGIN)
    reaches_range = sum_over_run(in_range) > 0
    evidence = sum_over_run(correlation - _FRICATIVE_CORRELATION) * step
    return is_long_run & (reaches_range | (evidence >= _MIN_EVIDENCE))


def compute_quartiles(values: np.ndarray) -> tuple[float, float]:
    """Return the lower and the upper quartile, without interpolation."""
    ordered = np.sort(values)
    return ordered[len(ordered) // 4], ordered[len(ordered) * 3 // 4]

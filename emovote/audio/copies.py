"""Duplicate detection by audio fingerprint, robust to gain, resampling, codecs and leading or trailing silence.

The spectrum of a whole recording, at a resolution of 1 Hz, has a fine structure that depends on the exact timing of
every pitch period, so no two takes share it. Gain and filters only scale it, silence at either end does not change
it, and codecs preserve most of it. The fingerprint (`signature`) is the position of the peak in each of many narrow
windows. It has no level, phase or temporal order, so the speech cannot be reconstructed from it.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from emovote.audio.clip import SAMPLING_RATE

SIGNATURE_SIZE = 192
# The windows cover 200 to 1744 Hz, where speech is strongest and codecs are most faithful.
_MIN_FREQUENCY_HZ = 200
_WINDOW_HZ = 16
_STEP_HZ = 8
# Different recordings agree in about 6% of their windows. A copy in Opus at 12 kbit/s still agrees in about half.
_MIN_AGREEMENT = 0.3
# Tones have nearly all their energy within 40 Hz of one peak, or leave most windows 60 dB down.
_TONE_WIDTH_HZ = 40
_TONE_ENERGY_FRACTION = 0.96
_TONE_FLOOR = 10 ** (-60 / 20)
# The offsets of the non-overlapping windows that form one hash key.
_KEY_OFFSETS = (0, 3, 8, 15, 25, 37)
_MIN_KEY_WINDOWS = 3
_NEIGHBOURS = 3


def signature(samples: np.ndarray) -> np.ndarray:
    """Compute the fingerprint of a recording.

    Parameters
    ----------
    samples : ndarray of shape (sample_count,)
        The recording at 16 kHz.

    Returns
    -------
    ndarray of shape (SIGNATURE_SIZE,), uint8
        Duplicates agree in many elements. A sound without fine structure, such as a tone, gets a hash that only
        exact duplicates share.
    """
    spectrum = np.abs(np.fft.rfft(_sum_one_second_frames(samples)))
    windows = sliding_window_view(spectrum[_MIN_FREQUENCY_HZ:], _WINDOW_HZ)[::_STEP_HZ][:SIGNATURE_SIZE]
    peaks = windows.argmax(axis=1).astype(np.uint8)
    if _is_tonal(spectrum, windows) or _is_peak(peaks).mean() < 0.5:
        digest = hashlib.shake_128(np.ascontiguousarray(samples).data).digest(SIGNATURE_SIZE)
        return np.frombuffer(digest, np.uint8) % np.uint8(_WINDOW_HZ)
    return peaks


def find_copies(signatures: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Group duplicate recordings.

    Parameters
    ----------
    signatures : array-like of shape (recording_count, SIGNATURE_SIZE)
        The results of `signature`.

    Returns
    -------
    ndarray of shape (recording_count,)
        For each recording, the index of its first duplicate, or its own index if no earlier one matches.
    """
    table = np.asarray(signatures, np.uint8).reshape(-1, SIGNATURE_SIZE)
    first_rows = np.arange(len(table))
    for rows, other_rows in _iter_candidate_pairs(table):
        is_unmerged = first_rows[rows] != first_rows[other_rows]
        rows, other_rows = rows[is_unmerged], other_rows[is_unmerged]
        is_duplicate = compute_agreement(table[rows], table[other_rows]) >= _MIN_AGREEMENT
        first_rows = _merge_groups(first_rows, rows[is_duplicate], other_rows[is_duplicate])
    return first_rows


def find_known(signatures: Sequence[np.ndarray] | np.ndarray, known: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return, for each of `signatures`, the first row of `known` that is the same recording, or -1."""
    first_rows = find_copies([*known, *signatures])[len(known) :]
    return np.where(first_rows < len(known), first_rows, -1)


def compute_agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the fraction of windows in which two fingerprints have the same peak, along the last axis."""
    return ((first == second) & _is_peak(first)).mean(axis=-1)


def _sum_one_second_frames(samples: np.ndarray) -> np.ndarray:
    """Sum the 1 s frames of a recording. The sum's spectrum equals the recording's at each integer frequency."""
    complete_length = len(samples) // SAMPLING_RATE * SAMPLING_RATE
    frame_sum = samples[:complete_length].reshape(-1, SAMPLING_RATE).sum(axis=0, dtype=np.float64)
    frame_sum[: len(samples) - complete_length] += samples[complete_length:]
    return frame_sum


def _is_tonal(spectrum: np.ndarray, windows: np.ndarray) -> bool:
    """Detect a tone, whose fine structure depends only on its length."""
    power = np.square(spectrum[_MIN_FREQUENCY_HZ // 2 :])  # excludes mains hum and rumble
    strongest = int(power.argmax())
    near_strongest = power[max(strongest - _TONE_WIDTH_HZ, 0) : strongest + _TONE_WIDTH_HZ + 1]
    is_one_tone = near_strongest.sum() >= _TONE_ENERGY_FRACTION * power.sum()
    return bool(is_one_tone or np.median(windows.max(axis=1)) < _TONE_FLOOR * np.sqrt(power[strongest]))


def _is_peak(positions: np.ndarray) -> np.ndarray:
    """A maximum at a window's edge is only a slope, which similar sounds share."""
    return (positions > 0) & (positions < _WINDOW_HZ - 1)


def _iter_candidate_pairs(table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs of rows that agree in a few windows, for many choices of windows.

    There are at least as many possible keys as rows, so random collisions grow linearly with the table.
    """
    key_windows = max(math.ceil(math.log(len(table) + 1, _WINDOW_HZ)), _MIN_KEY_WINDOWS)
    columns = np.ascontiguousarray(table.T)
    for first_window in range(SIGNATURE_SIZE):
        keys = np.zeros(len(table), np.int64)
        for offset in _KEY_OFFSETS[:key_windows]:
            keys = keys * _WINDOW_HZ + columns[(first_window + offset) % SIGNATURE_SIZE]
        yield _pair_equal_keys(keys)


def _pair_equal_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row with the next `_NEIGHBOURS` rows of equal key. Larger groups are connected transitively."""
    ranked = np.sort(keys << 32 | np.arange(len(keys)))  # several times faster than a stable argsort
    sorted_keys, order = ranked >> 32, ranked & 0xFFFFFFFF
    rows, other_rows = [], []
    for distance in range(1, _NEIGHBOURS + 1):
        equal = np.flatnonzero(sorted_keys[:-distance] == sorted_keys[distance:])
        rows.append(order[equal])
        other_rows.append(order[equal + distance])
    return np.concatenate(rows), np.concatenate(other_rows)


def _merge_groups(first_rows: np.ndarray, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Merge the groups of each pair. Every row points at the first row of its group, before and after."""
    while (first_rows[rows] != first_rows[other_rows]).any():
        groups = np.sort([first_rows[rows], first_rows[other_rows]], axis=0)
        np.minimum.at(first_rows, groups[1], groups[0])
        while (first_rows != first_rows[first_rows]).any():
            first_rows = first_rows[first_rows]
    return first_rows

"""Spectrogram augmentation: pitch and vocal tract length perturbation, random equalization, and SpecAugment masks."""

from itertools import product

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from emovote.cnn_plugin.spectrogram import BIN_COUNT, WINDOW_FRAMES

_MASKED_FRAMES, _MASKED_BINS = 30, 16
# Pairs of factors on frequency: the harmonics move with the pitch, and the envelope with the vocal tract.
WARP_FACTORS = list(product(np.geomspace(1 / 1.2, 1.2, 9), np.geomspace(1 / 1.12, 1.12, 7)))
_ENVELOPE_BINS = 3  # the deviation of the Gaussian that separates the envelope from the harmonics
_MEL_CORNER_HZ, _MAX_FREQUENCY_HZ = 700, 8000
# A frequency response is a sum of a few cosines over the bins, in units of the spectrograms' standard deviation.
_RESPONSE_COUNT, _RESPONSE_TERMS, _RESPONSE_DEVIATION = 256, 5, 0.1


class SpectrogramAugmenter:
    """Augments batches. The parameters are integers, so those of an epoch are sampled and transferred at once."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._warps = torch.tensor(build_warp_matrices(), dtype=dtype, device=device)
        self._responses = torch.tensor(_sample_frequency_responses(), dtype=dtype, device=device)
        self._time, self._bin = torch.arange(WINDOW_FRAMES, device=device), torch.arange(BIN_COUNT, device=device)

    def sample_parameters(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample, per window, a warp, a frequency response, a time mask and a frequency mask (Park et al. 2019)."""
        warp_index, response_index = (
            rng.integers(len(self._warps), size=count),
            rng.integers(_RESPONSE_COUNT, size=count),
        )
        time, band = rng.integers(WINDOW_FRAMES, size=count), rng.integers(BIN_COUNT, size=count)
        duration, width = rng.integers(_MASKED_FRAMES, size=count), rng.integers(_MASKED_BINS, size=count)
        return np.column_stack([warp_index, response_index, time, time + duration, band, band + width])

    def apply_parameters(self, batch: Tensor, parameters: Tensor) -> Tensor:
        """Augment `batch`, of shape (n_windows, n_frames, n_bins)."""
        warps, responses = self._warps[parameters[:, 0]], self._responses[parameters[:, 1], None]
        batch = torch.baddbmm(responses, batch.to(warps.dtype), warps)
        time_from, time_to, bin_from, bin_to = parameters[:, 2:].T[..., None]
        batch *= ((self._time < time_from) | (self._time >= time_to))[:, :, None].to(batch.dtype)
        batch *= ((self._bin < bin_from) | (self._bin >= bin_to))[:, None].to(batch.dtype)
        return batch


def build_warp_matrices() -> np.ndarray:
    """Return the (n_bins, n_bins) matrix that warps a log-power frame, for each of `WARP_FACTORS`."""
    envelope = gaussian_filter1d(np.eye(BIN_COUNT), _ENVELOPE_BINS, axis=1, mode="nearest")
    harmonics = np.eye(BIN_COUNT) - envelope
    return np.array(
        [harmonics @ _build_warp_matrix(pitch) + envelope @ _build_warp_matrix(tract) for pitch, tract in WARP_FACTORS]
    )


def _build_warp_matrix(factor: float) -> np.ndarray:
    """The matrix that moves each mel band's content to `factor` times its frequency."""
    bins, bins_per_unit = np.arange(BIN_COUNT), (BIN_COUNT + 1) / np.log1p(_MAX_FREQUENCY_HZ / _MEL_CORNER_HZ)
    sources = bins_per_unit * np.log1p(np.expm1((bins + 1) / bins_per_unit) / factor) - 1
    return np.maximum(1 - np.abs(bins[:, None] - sources.clip(0, BIN_COUNT - 1)), 0)


def _sample_frequency_responses() -> np.ndarray:
    cosines = np.cos(np.pi * np.outer(np.arange(_RESPONSE_TERMS), (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT))
    return np.random.default_rng(0).normal(0, _RESPONSE_DEVIATION, (_RESPONSE_COUNT, _RESPONSE_TERMS)) @ cosines

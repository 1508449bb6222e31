"""Datasets of one-second spectrogram windows, which are gathered on the device from one tensor of all frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from emovote.cnn_plugin.spectrogram import BIN_COUNT, WINDOW_FRAMES, compute_window_starts, tile_to_window_length
from emovote.core.folds import compute_balanced_weights


class WindowStore:
    """The concatenated frames of utterances, with the start and the utterance index of each window.

    The frames are in a memory-mapped temporary file, so that on a CPU a large corpus need not fit in memory.
    """

    def __init__(
        self, utterances: Iterable[np.ndarray], mean: np.ndarray, scale: float, device: torch.device, *, cover: bool
    ) -> None:
        lengths = []
        with TemporaryFile() as file:
            for frames in map(tile_to_window_length, utterances):
                file.write(((frames - mean) / scale).astype(np.float16).tobytes())
                lengths.append(len(frames))
            file.flush()
            self.frames = torch.from_numpy(np.memmap(file, np.float16, shape=(sum(lengths), BIN_COUNT))).to(device)
        self.lengths = np.array(lengths)
        self.offsets = np.cumsum(self.lengths) - self.lengths
        starts = [compute_window_starts(length, cover=cover) for length in self.lengths]
        self.utterance_indices = np.repeat(np.arange(len(lengths)), list(map(len, starts)))
        self.starts = np.concatenate(starts) + self.offsets[self.utterance_indices]
        self._time = torch.arange(WINDOW_FRAMES, device=device)

    def sample_starts(self, rng: np.random.Generator) -> np.ndarray:
        """Sample one random crop per window, anywhere in the window's utterance."""
        return self.offsets[self.utterance_indices] + rng.integers(
            self.lengths[self.utterance_indices] - WINDOW_FRAMES + 1
        )

    def gather_windows(self, starts: Tensor) -> Tensor:
        """Return the windows at `starts`, of shape (n_windows, n_frames, n_bins)."""
        frame_indices = (starts[:, None] + self._time).ravel()
        return self.frames.index_select(0, frame_indices).view(len(starts), -1, BIN_COUNT)


def as_images(batch: Tensor) -> Tensor:
    """Add a channel axis of size 1, in channels-last memory format."""
    return batch[..., None].permute(0, 3, 1, 2)


class WindowDataset(ABC):
    """Windows with the targets of their utterances, and the loss function."""

    def __init__(self, windows: WindowStore, utterance_targets: np.ndarray) -> None:
        self.windows = windows
        self.targets = torch.from_numpy(utterance_targets[windows.utterance_indices]).to(windows.frames.device)

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def compute_loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Return the mean loss of a network's `outputs` for the windows at the indices `rows`."""


class ClassificationDataset(WindowDataset):
    """Uses the class-balanced cross-entropy."""

    def __init__(self, windows: WindowStore, labels: np.ndarray, smoothing: float = 0.0) -> None:
        super().__init__(windows, labels.astype(np.int64))
        weights = compute_balanced_weights(labels[windows.utterance_indices])
        self._weights = torch.tensor(weights, dtype=torch.float32, device=self.targets.device)
        self._smoothing = smoothing

    def compute_loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        losses = functional.cross_entropy(
            outputs, self.targets[rows], reduction="none", label_smoothing=self._smoothing
        )
        return (losses * self._weights[rows]).mean()


class RegressionDataset(WindowDataset):
    """Uses the mean squared error. `ratings` has the shape (n_utterances, n_targets)."""

    def __init__(self, windows: WindowStore, ratings: np.ndarray) -> None:
        super().__init__(windows, ratings.astype(np.float32))

    def compute_loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return functional.mse_loss(outputs, self.targets[rows])

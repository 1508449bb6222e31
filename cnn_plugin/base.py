"""The base of the CNN classifiers and regressors: hyperparameters, training, and per-window outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from emovote.cnn_plugin.spectrogram import BIN_COUNT
from emovote.core.contracts import Count, Fraction, NonNegative, Positive, Rate, validate_estimator_options
from emovote.core.errors import EmovoteError, require_extra
from emovote.core.folds import assign_folds
from emovote.core.runtime.device import resolve_device

if TYPE_CHECKING:
    from torch import nn

    from emovote.cnn_plugin.dataset import WindowDataset, WindowStore
    from emovote.cnn_plugin.trainer import Schedule

_PAPER_EPOCHS = {"dscnn": 120, "vggish": 30}


class BaseCNN(BaseEstimator):
    """A CNN on one-second windows of `Spectrogram` frames. The defaults are the CNN paper's.

    Parameters
    ----------
    voting : {"majority", "average", "maximum"}, default="average"
        How an utterance's windows are fused. It applies to classification only.
    epochs : int, optional
        The default is 120 for the DSCNN, and 30 for VGGish.
    batch_size : int, default=32
    learning_rate : float, default=0.001
    validation : float, default=1/9
        The fraction of the training utterances, in whole groups, whose loss selects the epoch. At 0, the last is kept.
    width : float, default=1.0
        The width multiplier of every layer.
    batch_norm : bool, default=False
    dropout : float, default=0.0
    one_cycle : bool, default=False
        Whether to use a linear warm-up and cosine decay of the learning rate.
    weight_decay : float, default=0.0
    label_smoothing : float, default=0.0
        It applies to classification only.
    random_crops : bool, default=False
        Whether training windows start at random positions.
    distort : bool, default=False
        Whether to augment pitch, vocal tract length and frequency response, and to mask time and frequency ranges.
    cover : bool, default=False
        Whether to predict on half-overlapping windows that cover the whole utterance.
    device : {"auto", "cpu", "cuda", "mps"}, default="auto"
    random_state : int or None, default=0
    """

    architecture: str
    takes = "frames"
    requires = "torch"
    exclusive = True

    def __init__(
        self,
        *,
        voting: Literal["majority", "average", "maximum"] = "average",
        epochs: Count | None = None,
        batch_size: Count = 32,
        learning_rate: Positive = 1e-3,
        validation: Rate = 1 / 9,
        width: Fraction = 1.0,
        batch_norm: bool = False,
        dropout: Rate = 0.0,
        one_cycle: bool = False,
        weight_decay: NonNegative = 0.0,
        label_smoothing: Rate = 0.0,
        random_crops: bool = False,
        distort: bool = False,
        cover: bool = False,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.voting = voting
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.validation = validation
        self.width = width
        self.batch_norm = batch_norm
        self.dropout = dropout
        self.one_cycle = one_cycle
        self.weight_decay = weight_decay
        self.label_smoothing = label_smoothing
        self.random_crops = random_crops
        self.distort = distort
        self.cover = cover
        self.device = device
        self.random_state = random_state

    def select_validation_rows(self, labels: np.ndarray, groups: Any, speakers: Any = None) -> np.ndarray:
        """Return the mask of validation utterances. No utterance has windows in both sets."""
        if not self.validation:
            return np.zeros(len(labels), bool)
        strata = labels
        if speakers is not None:
            speaker_indices = np.unique(speakers, return_inverse=True)[1]
            strata = speaker_indices * (labels.max() + 1) + labels
        return assign_folds(strata, groups, max(2, round(1 / self.validation)), self.random_state) == 0

    @property
    def _output_count(self) -> int:
        raise NotImplementedError

    def _build_dataset(self, windows: "WindowStore", targets: np.ndarray, *, training: bool) -> "WindowDataset":
        raise NotImplementedError

    def _validate_input(self, X: Sequence[np.ndarray]) -> None:
        require_extra("torch", type(self).__name__)
        validate_estimator_options(self)
        if X[0].shape[1:] != (BIN_COUNT,):
            raise EmovoteError(
                f"{self.architecture} takes the frames of 'spectrogram', not frames of {X[0].shape[1:]}."
            )

    def _fit_network(self, X: Sequence[np.ndarray], targets: np.ndarray, is_validation: np.ndarray) -> None:
        """Fit the weights to the utterances outside `is_validation`."""
        from emovote.cnn_plugin.trainer import Trainer, seed_torch
        from emovote.cnn_plugin.training_loop import TrainingCheckpoint, train_network

        training, validation = self._prepare_datasets(X, targets, is_validation)
        device, rng = training.targets.device, np.random.default_rng(self.random_state)
        seed = int(rng.integers(2**31))
        settings = [type(self).__name__, self.get_params() | {"device": device.type}, self._output_count, seed]
        checkpoint = TrainingCheckpoint(settings, [training, validation] if validation else [training])
        with seed_torch(seed, device):
            with device:
                network = self._build_network()
            trainer = Trainer(network, training, self._build_schedule(), rng)
            self.weights_, self.validation_losses_ = train_network(trainer, validation, checkpoint, self.architecture)

    def _prepare_datasets(
        self, X: Sequence[np.ndarray], targets: np.ndarray, is_validation: np.ndarray
    ) -> tuple["WindowDataset", "WindowDataset | None"]:
        """Fit the input normalization, and return the training and validation datasets."""
        rows, validation_indices = np.flatnonzero(~is_validation).tolist(), np.flatnonzero(is_validation).tolist()
        self.mean_ = np.mean([X[row].mean(0, dtype=np.float32) for row in rows], 0)
        self.scale_ = float(np.sqrt(np.mean([np.square(X[row] - self.mean_).mean() for row in rows]))) or 1.0
        training = self._build_dataset(self._build_window_store(X[row] for row in rows), targets[rows], training=True)
        if not validation_indices:
            return training, None
        return training, self._build_dataset(
            self._build_window_store(X[row] for row in validation_indices), targets[validation_indices], training=False
        )

    def _build_schedule(self) -> "Schedule":
        from emovote.cnn_plugin.trainer import Schedule

        options = {option.name: getattr(self, option.name) for option in fields(Schedule)}
        options["epochs"] = self.epochs or _PAPER_EPOCHS[self.architecture]
        return Schedule(**options)

    def _predict_window_outputs(self, X: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each utterance's (n_windows, n_outputs) array. In float32, batching changes only the last digits."""
        check_is_fitted(self)
        import torch

        from emovote.cnn_plugin.trainer import predict_windows

        with torch.device("meta"):
            network = self._build_network()
        network.load_state_dict({key: torch.from_numpy(value) for key, value in self.weights_.items()}, assign=True)
        windows = self._build_window_store(X, cover=self.cover)
        network.to(windows.frames.device).eval()
        outputs = predict_windows(windows, lambda batch: network(batch.float())).cpu().numpy()
        return np.split(outputs.astype(float), np.cumsum(np.bincount(windows.utterance_indices))[:-1])

    def _build_network(self) -> "nn.Sequential":
        from emovote.cnn_plugin.networks import build_network

        options: dict[str, Any] = {"width": self.width, "batch_norm": self.batch_norm, "dropout": self.dropout}
        return build_network(self.architecture, self._output_count, **options)

    def _build_window_store(self, X: Iterable[np.ndarray], *, cover: bool = False) -> "WindowStore":
        from emovote.cnn_plugin.dataset import WindowStore

        return WindowStore(X, self.mean_, self.scale_, resolve_device(self.device), cover=cover)

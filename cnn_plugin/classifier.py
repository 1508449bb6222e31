"""CNN classifiers, whose one-second windows vote on the label of an utterance."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin

from emovote.cnn_plugin.base import BaseCNN
from emovote.cnn_plugin.regressor import BaseCNNRegressor, DSCNNRegressor, VGGishRegressor
from emovote.fusion.window_voting import fuse_windows

if TYPE_CHECKING:
    from emovote.cnn_plugin.dataset import WindowDataset, WindowStore


class BaseCNNClassifier(ClassifierMixin, BaseCNN):
    """Classifies each window, and fuses an utterance's windows by the rule that `voting` names."""

    regressor: type[BaseCNNRegressor]

    def as_regressor(self) -> BaseCNNRegressor:
        return self.regressor(**self.get_params())

    def fit(self, X: Sequence[np.ndarray], y: Any, groups: Any = None, speakers: Any = None) -> Self:
        """Train the network.

        Parameters
        ----------
        X : sequence of ndarray of shape (n_frames, 128)
            The output of `Spectrogram`.
        y : array-like of shape (n_samples,)
        groups : array-like of shape (n_samples,), optional
            The validation set consists of whole groups.
        speakers : array-like of shape (n_samples,), optional
            If validation may share speakers with training, these stratify it.

        Returns
        -------
        self
        """
        self._validate_input(X)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self._fit_network(X, labels, self.select_validation_rows(labels, groups, speakers))
        return self

    def predict_segments(self, X: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each utterance's window probabilities, of shape (n_windows, n_classes)."""
        return [softmax(outputs, axis=1) for outputs in self._predict_window_outputs(X)]

    def predict_proba(self, X: Sequence[np.ndarray]) -> np.ndarray:
        return fuse_windows(self.predict_segments(X), self.voting)

    def predict(self, X: Sequence[np.ndarray]) -> np.ndarray:
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(1)]

    @property
    def _output_count(self) -> int:
        return len(self.classes_)

    def _build_dataset(self, windows: "WindowStore", targets: np.ndarray, *, training: bool) -> "WindowDataset":
        from emovote.cnn_plugin.dataset import ClassificationDataset

        return ClassificationDataset(windows, targets, self.label_smoothing if training else 0.0)


class DSCNNClassifier(BaseCNNClassifier):
    """The deep stride CNN of Mustaqeem and Kwon (2020): 433,893 parameters for five classes."""

    stored_attributes = ("classes_", "mean_", "scale_", "weights_", "validation_losses_")

    architecture, regressor = "dscnn", DSCNNRegressor


class VGGishClassifier(BaseCNNClassifier):
    """The VGGish network of Hershey et al. (2017): 205,854,981 parameters for five classes."""

    stored_attributes = ("classes_", "mean_", "scale_", "weights_", "validation_losses_")

    architecture, regressor = "vggish", VGGishRegressor

"""CNN regressors, which average the one-second windows of an utterance."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from emovote.cnn_plugin.base import BaseCNN

if TYPE_CHECKING:
    from emovote.cnn_plugin.dataset import WindowDataset, WindowStore


class BaseCNNRegressor(MultiOutputMixin, RegressorMixin, BaseCNN):
    """Learns all targets jointly, as z-scores. An utterance's value is the mean over its windows."""

    def fit(self, X: Sequence[np.ndarray], y: Any, groups: Any = None, speakers: Any = None) -> Self:
        """`y` has one value per utterance, or one row of targets. `speakers` is as for the classifier."""
        self._validate_input(X)
        ratings = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        self.target_mean_, self.target_deviation_ = ratings.mean(0), ratings.std(0)
        z_scores = (ratings - self.target_mean_) / np.where(self.target_deviation_ > 0, self.target_deviation_, 1)
        is_validation = self.select_validation_rows(np.zeros(len(ratings), int), groups, speakers)
        self._fit_network(X, z_scores.reshape(len(ratings), -1), is_validation)
        return self

    def predict(self, X: Sequence[np.ndarray]) -> np.ndarray:
        z_scores = np.array([outputs.mean(0) for outputs in self._predict_window_outputs(X)])
        return self.target_mean_ + self.target_deviation_ * z_scores.reshape(len(X), *np.shape(self.target_mean_))

    @property
    def _output_count(self) -> int:
        return np.size(self.target_mean_)

    def _build_dataset(self, windows: "WindowStore", targets: np.ndarray, *, training: bool) -> "WindowDataset":
        from emovote.cnn_plugin.dataset import RegressionDataset

        return RegressionDataset(windows, targets)


class DSCNNRegressor(BaseCNNRegressor):
    stored_attributes = ("target_mean_", "target_deviation_", "mean_", "scale_", "weights_", "validation_losses_")
    architecture = "dscnn"


class VGGishRegressor(BaseCNNRegressor):
    stored_attributes = ("target_mean_", "target_deviation_", "mean_", "scale_", "weights_", "validation_losses_")
    architecture = "vggish"

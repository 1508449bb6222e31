"""The radial basis function network."""

import numpy as np

from emovote.classifiers.base import EncodedTargets, KernelClassifier, KernelRegressor
from emovote.classifiers.kernel.base import BaseKernelModel
from emovote.classifiers.kernel.solvers import solve_least_squares
from emovote.core.contracts import Count, Positive


class _BaseRBF(BaseKernelModel):
    """A hidden layer of Gaussians around training rows, and a least-squares output layer."""

    def __init__(
        self, *, gamma: Positive = 1.0, alpha: Positive = 0.03, max_centers: Count = 2048, random_state: int | None = 0
    ) -> None:
        self.gamma = gamma
        self.alpha = alpha
        self.max_centers = max_centers
        self.random_state = random_state

    def _fit_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        centers = self._select_centers(X, targets.labels, self.max_centers)
        coefficients, offsets, held_out = solve_least_squares(
            self._build_design_matrix(X), targets, folds, self.alpha, column_folds=folds[centers], precision=np.float64
        )
        self._store_solution(coefficients, offsets)
        return held_out


class RBFRegressor(_BaseRBF, KernelRegressor):
    """A radial basis function network with one output per target. The parameters are those of `RBFClassifier`."""

    stored_attributes = (
        "target_mean_",
        "target_deviation_",
        "mean_",
        "scale_",
        "centers_",
        "coefficients_",
        "offsets_",
    )


class RBFClassifier(_BaseRBF, KernelClassifier):
    """A radial basis function network with one output per class.

    Parameters
    ----------
    gamma : float, default=1.0
        A hidden unit computes exp(-gamma d² / D²), where D² is the mean squared distance between training rows.
    alpha : float, default=0.03
        The L2 penalty of the output layer.
    max_centers : int, default=2048
        The maximum number of hidden units.
    random_state : int or None, default=0
        The seed of center sampling and of the calibration folds.
    """

    stored_attributes = ("classes_", "mean_", "scale_", "centers_", "coefficients_", "offsets_", "sharpness_")
    _regressor_class = RBFRegressor

"""Soft nuisance attribute projection, which makes features less sensitive to noise and to the channel."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from emovote.core.contracts import NonNegative, validate_estimator_options

_FLOATS = [np.float64, np.float32]


class Robust(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Attenuate the directions in which features change when their audio is degraded.

    `fit` takes `shifts`, of shape (n_shifts, n_features): the features of augmented samples minus those of their
    originals. Along each principal direction of the shifts, values are divided by
    sqrt(1 + strength * (mean square of the shifts) / (variance of X)). Without shifts, it is the identity.

    Parameters
    ----------
    strength : float, default=12.0
        The attenuation of a direction in which degradation varies as much as speech does.
    """

    stored_attributes = ("directions_", "removed_")
    takes_shifts = True

    def __init__(self, *, strength: NonNegative = 12.0) -> None:
        self.strength = strength

    def fit(self, X: Any, y: Any = None, shifts: np.ndarray | None = None) -> Self:
        self.fit_transform(X, shifts=shifts)
        return self

    def fit_transform(self, X: Any, y: Any = None, shifts: np.ndarray | None = None) -> np.ndarray:
        validate_estimator_options(self)
        X = validate_data(self, X, dtype=_FLOATS)
        shifts = np.zeros((1, X.shape[1])) if shifts is None else shifts.astype(float)
        eigenvalues, eigenvectors = np.linalg.eigh(shifts @ shifts.T)
        is_nonzero = eigenvalues > 1e-9 * eigenvalues.max()
        self.directions_ = ((eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).T @ shifts).astype(X.dtype)
        coordinates = X @ self.directions_.T
        ratios = eigenvalues[is_nonzero] / len(shifts) / np.maximum(coordinates.var(0), 1e-12)
        self.removed_ = (1 - (1 + self.strength * ratios) ** -0.5).astype(X.dtype)
        return self._attenuate_directions(X, coordinates)

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=_FLOATS)
        return self._attenuate_directions(X, X @ self.directions_.T)

    def _attenuate_directions(self, X: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        attenuated = (coordinates * -self.removed_) @ self.directions_
        attenuated += X
        return attenuated

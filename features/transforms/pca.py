"""PCA that retains a fraction of the variance."""

from typing import Any, Self

import numpy as np
from scipy.linalg import eigh
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.validation import check_is_fitted, validate_data

from emovote.core.contracts import Count, Fraction, validate_estimator_options

_FLOATS = [np.float64, np.float32]
_INITIAL_RANK = 256


class EnergyPCA(TransformerMixin, BaseEstimator):
    """PCA with the fewest components that explain more than a fraction of the variance.

    Parameters
    ----------
    threshold : float, default=0.6
        The fraction of the variance. At 1, the input passes unchanged.
    max_components : int, default=4096
        If both the rows and the columns outnumber it, a randomized SVD finds at most this many components, in time
        linear in the rows. Otherwise, the smaller of the Gram and covariance matrices is decomposed exactly.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features) or None
    n_components_ : int
    """

    stored_attributes = ("mean_", "components_", "n_components_")
    costly = True

    def __init__(self, *, threshold: Fraction = 0.6, max_components: Count = 4096) -> None:
        self.threshold = threshold
        self.max_components = max_components

    def fit(self, X: Any, y: Any = None) -> Self:
        validate_estimator_options(self)
        X = validate_data(self, X, dtype=_FLOATS)
        self.mean_ = X.mean(0)
        self.components_ = None if self.threshold == 1 else self._fit_components(X - self.mean_)
        self.n_components_ = X.shape[1] if self.components_ is None else len(self.components_)
        return self

    def _fit_components(self, centered: np.ndarray) -> np.ndarray:
        components = (
            self._decompose_exactly(centered)
            if min(centered.shape) <= self.max_components
            else self._decompose_randomized(centered)
        )
        largest = components[np.arange(len(components)), np.abs(components).argmax(1)]
        return np.ascontiguousarray(components * np.sign(largest)[:, None])

    def _decompose_exactly(self, centered: np.ndarray) -> np.ndarray:
        is_wide = len(centered) < centered.shape[1]
        variances, vectors = eigh(centered @ centered.T if is_wide else centered.T @ centered, driver="evd")
        variances = variances[::-1].clip(0)
        count = self._count_components(variances, variances.sum(dtype=float))
        components = vectors[:, ::-1][:, :count].T
        if is_wide:
            components = np.ascontiguousarray(components) @ centered
            components /= np.maximum(np.linalg.norm(components, axis=1, keepdims=True), 1e-20)
        return components

    def _decompose_randomized(self, centered: np.ndarray) -> np.ndarray:
        total, rank = np.einsum("ij,ij->i", centered, centered).sum(dtype=float), _INITIAL_RANK
        while True:
            _, values, components = randomized_svd(centered, min(rank, self.max_components), n_iter=3, random_state=0)
            count = self._count_components(values**2, total)
            # The trailing components of a randomized SVD are the least accurate, so 20% must be surplus.
            if count <= 0.8 * rank or rank >= self.max_components:
                return components[:count]
            rank *= 2

    def _count_components(self, variances: np.ndarray, total: float) -> int:
        """Return the number of components that exceed the threshold, or len(variances) + 1 if all fall short."""
        return int(np.searchsorted(variances.cumsum(dtype=float), self.threshold * total, "right")) + 1

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=_FLOATS)
        return X if self.components_ is None else (X - self.mean_) @ self.components_.T

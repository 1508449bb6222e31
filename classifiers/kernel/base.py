"""The base of the kernel models: stored centers, a data-dependent kernel width, and Nystrom features."""

from typing import Literal

import numpy as np
from scipy.linalg import blas

from emovote.classifiers.base import BaseOutOfFoldModel
from emovote.classifiers.kernel.solvers import BLOCK_ROWS, compute_inverse_factor

Kernel = Literal["rbf", "linear"]


def compute_squared_distances(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    distances = rows @ centers.T
    distances *= -2
    distances += np.einsum("ij,ij->i", rows, rows)[:, None]
    distances += np.einsum("ij,ij->i", centers, centers)
    return np.maximum(distances, 0, out=distances)


def sample_rows(labels: np.ndarray, limit: int, seed: int | None) -> np.ndarray:
    """Sample at most `limit` row indices, round-robin over the classes, so that every class is represented."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    class_starts = np.searchsorted(labels[by_class], labels[by_class])
    rank_in_class = np.arange(len(labels)) - class_starts
    interleaved = by_class[np.argsort(rank_in_class, kind="stable")]
    return np.sort(interleaved[: max(limit, labels.max() + 1)])


class BaseKernelModel(BaseOutOfFoldModel):
    """Scores are a weighted sum of kernels around stored centres, plus an offset.

    Inputs are centred and scaled to a mean squared distance of 1 between two rows. So one `gamma` suits 85 values
    and 2688 alike, where a fixed width would underflow.
    """

    gamma: float
    kernel: Kernel = "rbf"

    def _select_centers(self, X: np.ndarray, labels: np.ndarray, limit: int) -> np.ndarray:
        """Set the scale and the centres, and return the rows that became centres."""
        self.mean_ = X.mean(0, dtype=float).astype(np.float32)
        rows = sample_rows(labels, limit, self.random_state)
        self.centers_ = X[rows]
        self.centers_ -= self.mean_
        self.scale_ = float(np.sqrt(2 * np.einsum("ij,ij->i", self.centers_, self.centers_).mean())) or 1.0
        self.centers_ /= self.scale_
        return rows

    def _scale_input(self, X: np.ndarray) -> np.ndarray:
        return (X - self.mean_) / self.scale_

    def _compute_kernel(self, scaled: np.ndarray) -> np.ndarray:
        centers = self.centers_.astype(scaled.dtype, copy=False)
        if self.kernel == "linear":
            return scaled @ centers.T
        distances = compute_squared_distances(scaled, centers)
        distances *= -self.gamma
        return np.exp(distances, out=distances)

    def _build_design_matrix(self, X: np.ndarray) -> np.ndarray:
        """The kernel of each training row with each centre."""
        if len(X) == len(self.centers_):
            return self._compute_kernel(self.centers_)  # BLAS halves the work for a matrix times itself
        design = np.empty((len(X), len(self.centers_)), np.float32)
        for start in range(0, len(X), BLOCK_ROWS):
            design[start : start + BLOCK_ROWS] = self._compute_kernel(self._scale_input(X[start : start + BLOCK_ROWS]))
        return design

    def _build_nystrom_features(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Nystrom features, in which the model is linear, and the map from them to the centers."""
        if self.kernel == "linear" and X.shape[1] <= len(self.centers_):  # the columns themselves serve, exactly
            self.centers_ = np.eye(X.shape[1], dtype=np.float32)
            return self._scale_input(X), self.centers_
        center_kernel = self._compute_kernel(self.centers_).astype(float)
        center_kernel[np.diag_indices_from(center_kernel)] += 1e-4
        whitening = np.asfortranarray(compute_inverse_factor(center_kernel), np.float32)
        design = self._build_design_matrix(X)
        # design @ whitening, in place; the triangular product takes half the time
        return blas.strmm(1.0, whitening, design.T, trans_a=True, overwrite_b=True).T, whitening

    def _store_solution(self, coefficients: np.ndarray, offsets: np.ndarray) -> None:
        """Store the solution. A linear kernel is collapsed to one direction per output."""
        self.coefficients_, self.offsets_ = np.ascontiguousarray(coefficients), offsets
        if self.kernel == "linear":
            self.centers_ = coefficients.T.astype(np.float32) @ self.centers_
            self.coefficients_ = np.eye(len(offsets))

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        return self._compute_kernel(self._scale_input(X)) @ self.coefficients_ + self.offsets_

"""A series expansion of an RBF kernel model, which predicts without storing the training rows.

With t = 2 gamma x·c, the Gaussian exp(-gamma |x - c|²) is exp(-gamma |x|²) exp(-gamma |c|²) (1 + t + t²/2 + r), and
each term can be summed over the rows c in advance. Rows of many columns are nearly orthogonal, so t is small and the
first terms carry almost everything. Each term that is kept is a projection in the kernel's own space.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import qr, solve

_MAX_DIRECTIONS = 512
_MIN_ROWS_PER_DIRECTION = 8
_MAX_LANDMARKS = 512
_LANDMARKS_TIMES_COLUMNS = 2**16  # the more columns there are, the smaller the remainder is


@dataclass(frozen=True)
class KernelExpansion:
    """The `constant` and `linear` terms are exact. The later ones see only the rows' main `directions`.

    The `quadratic` term is outputs x directions x directions, in units of `quadratic_unit`. The remainder is fitted at
    `landmarks`, which are random points with the rows' covariance. The large arrays are in half precision.
    """

    constant: np.ndarray
    linear: np.ndarray
    directions: np.ndarray
    quadratic: np.ndarray
    quadratic_unit: float
    landmarks: np.ndarray
    landmark_coefficients: np.ndarray

    @classmethod
    def from_solution(cls, rows: np.ndarray, coefficients: np.ndarray, gamma: float, seed: int | None) -> Self:
        """Expand the model with these centers (`rows`) and `coefficients`, of shape (n_centers, n_outputs)."""
        rng, log_decay = np.random.default_rng(seed), _compute_log_decay(rows, gamma)
        weights = coefficients * np.exp(log_decay)
        linear = 2 * gamma * (rows.T @ weights.astype(rows.dtype))
        # All arrays are in C order, as a saved model's are, since the order changes the rounding of a product.
        directions = _find_principal_directions(rows, coefficients.shape[1], rng).astype(np.float16, order="C")
        coordinates = rows @ directions.astype(rows.dtype)
        quadratic = 2 * gamma**2 * np.array([_sum_outer_products(coordinates, column) for column in weights.T])
        unit = float(np.abs(quadratic).max()) or 1.0
        landmarks = _draw_landmarks(coordinates, rows.shape[1], rng).astype(np.float16)
        remainder = _fit_landmark_coefficients(
            _compute_remainder(coordinates, log_decay, landmarks, gamma).T @ coefficients, landmarks, gamma
        )
        return cls(
            weights.sum(0), linear, directions, (quadratic / unit).astype(np.float16), unit, landmarks, remainder
        )

    def as_state(self) -> dict[str, Any]:
        """Return the fields under their keys in the model format."""
        return {
            "constant": self.constant,
            "linear": self.linear,
            "directions": self.directions,
            "quadratic": self.quadratic,
            "quadratic_unit": self.quadratic_unit,
            "landmarks": self.landmarks,
            "landmark_coefficients": self.landmark_coefficients,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(
            constant=state["constant"],
            linear=state["linear"],
            directions=state["directions"],
            quadratic=state["quadratic"],
            quadratic_unit=state["quadratic_unit"],
            landmarks=state["landmarks"],
            landmark_coefficients=state["landmark_coefficients"],
        )

    def compute_scores(self, rows: np.ndarray, gamma: float) -> np.ndarray:
        """Return the scores, of shape (n_samples, n_outputs)."""
        log_decay, coordinates = _compute_log_decay(rows, gamma), rows @ self.directions.astype(rows.dtype)
        squares = [np.einsum("ij,ij->i", coordinates @ form.astype(rows.dtype), coordinates) for form in self.quadratic]
        polynomial = self.constant + rows @ self.linear + self.quadratic_unit * np.column_stack(squares)
        remainder = _compute_remainder(coordinates, log_decay, self.landmarks, gamma) @ self.landmark_coefficients
        return np.exp(log_decay) * polynomial + remainder


def _compute_log_decay(rows: np.ndarray, gamma: float) -> np.ndarray:
    """-gamma |x|², as a column."""
    return -gamma * np.einsum("ij,ij->i", rows, rows)[:, None].astype(float)


def _find_principal_directions(rows: np.ndarray, output_count: int, rng: np.random.Generator) -> np.ndarray:
    """Columns x directions, orthonormal, from one step of the power method.

    They are few enough that the quadratic term has at most a quarter as many numbers as the rows have coordinates.
    With one direction per row, the rows could be solved for.
    """
    count = min(_MAX_DIRECTIONS, math.ceil(len(rows) / max(2 * output_count, _MIN_ROWS_PER_DIRECTION)))
    if rows.shape[1] <= count:
        return np.eye(rows.shape[1])
    # Each start is a sum of several rows, since a single row would outlast the step.
    start = np.column_stack([rows[group].sum(0) for group in np.array_split(rng.permutation(len(rows)), count)])
    return qr(rows.T @ (rows @ start), mode="economic", check_finite=False)[0]


def _sum_outer_products(coordinates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The sum over rows of weight x xᵀ. BLAS halves the work for a matrix times itself."""
    scaled = coordinates * np.sqrt(np.abs(weights), dtype=coordinates.dtype)[:, None]
    added, subtracted = scaled[weights > 0], scaled[weights < 0]
    return added.T @ added - subtracted.T @ subtracted


def _draw_landmarks(coordinates: np.ndarray, column_count: int, rng: np.random.Generator) -> np.ndarray:
    covariance = (coordinates.T @ coordinates).astype(float) / len(coordinates)
    covariance[np.diag_indices_from(covariance)] += 1e-6 * covariance.trace() + 1e-12  # outweighs the rounding
    count = min(_MAX_LANDMARKS, math.ceil(len(coordinates) / 2), math.ceil(_LANDMARKS_TIMES_COLUMNS / column_count))
    return rng.multivariate_normal(np.zeros(len(covariance)), covariance, count, method="cholesky")


def _compute_remainder(
    coordinates: np.ndarray, log_decay: np.ndarray, landmarks: np.ndarray, gamma: float
) -> np.ndarray:
    """Rows x landmarks: the Gaussian less its first three terms. So small a difference needs double precision."""
    landmarks = landmarks.astype(float)
    t, landmark_log_decay = coordinates @ (2 * gamma * landmarks.T), _compute_log_decay(landmarks, gamma).T
    return np.exp(log_decay + landmark_log_decay + t) - np.exp(log_decay) * np.exp(landmark_log_decay) * (
        1 + t + t**2 / 2
    )


def _fit_landmark_coefficients(values: np.ndarray, landmarks: np.ndarray, gamma: float) -> np.ndarray:
    """Return the coefficients that interpolate the remainder's `values` at the landmarks."""
    kernel = _compute_remainder(landmarks, _compute_log_decay(landmarks.astype(float), gamma), landmarks, gamma)
    kernel[np.diag_indices_from(kernel)] += 1e-6 * kernel.diagonal().mean() + 1e-12
    return np.ascontiguousarray(solve(kernel, values, assume_a="pos", check_finite=False))

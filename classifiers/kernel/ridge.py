"""Kernel ridge regression in closed form, with out-of-fold scores by block elimination."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular

from emovote.classifiers.base import EncodedTargets, KernelClassifier, KernelRegressor
from emovote.classifiers.kernel.base import BaseKernelModel, Kernel
from emovote.classifiers.kernel.expansion import KernelExpansion
from emovote.classifiers.kernel.solvers import solve_least_squares
from emovote.core.contracts import Count, Positive

# The Nystrom approximation needs several products and factorizations, so it is faster only above twice its centers.
EXACT_ROWS, NYSTROM_CENTERS = 8192, 4096
_MAX_EXPANSION_GAMMA = 2


class _BaseRidge(BaseKernelModel):
    """Solves coefficients = (K + alpha / weights)⁻¹ targets."""

    summary_: dict[str, Any] | None = None

    def __init__(
        self,
        *,
        kernel: Kernel = "rbf",
        gamma: Positive = 0.5,
        alpha: Positive = 0.1,
        max_centers: Count | None = None,
        keep_rows: bool = False,
        random_state: int | None = 0,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.alpha = alpha
        self.max_centers = max_centers
        self.keep_rows = keep_rows
        self.random_state = random_state

    def _fit_out_of_fold(self, X: np.ndarray, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        limit = self.max_centers or (EXACT_ROWS if len(X) <= EXACT_ROWS else NYSTROM_CENTERS)
        centers = self._select_centers(X, targets.labels, limit)
        if len(centers) == len(X):
            held_out = self._solve_exactly(targets, folds)
        else:
            design, whitening = self._build_nystrom_features(X)
            coefficients, offsets, held_out = solve_least_squares(design, targets, folds, self.alpha)
            self._store_solution(whitening @ coefficients, offsets)
        self.summary_ = None
        if self.kernel == "rbf" and not self.keep_rows and self.gamma <= _MAX_EXPANSION_GAMMA:
            self.summary_ = KernelExpansion.from_solution(
                self.centers_, self.coefficients_, self.gamma, self.random_state
            ).as_state()
            del self.centers_, self.coefficients_
        return held_out

    def _solve_exactly(self, targets: EncodedTargets, folds: np.ndarray) -> np.ndarray:
        by_fold, sizes = np.argsort(folds, kind="stable"), np.unique(folds, return_counts=True)[1].tolist()
        self.centers_ = self.centers_[by_fold]
        system = self._compute_kernel(self.centers_)
        system += 1  # the constant stands for the offset
        # The floor outweighs the rounding of float32, whatever `alpha` is.
        penalties = np.maximum(self.alpha / targets.weights[by_fold], 5e-7 * system.trace())
        system[np.diag_indices_from(system)] += penalties
        coefficients, residuals = solve_by_folds(system, targets.values[by_fold], sizes)
        self._store_solution(coefficients.astype(float), coefficients.sum(0, dtype=float))
        return targets.values - residuals[np.argsort(by_fold)]

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        if self.summary_ is None:
            return super()._compute_scores(X)
        return (
            KernelExpansion.from_state(self.summary_).compute_scores(self._scale_input(X), self.gamma) + self.offsets_
        )


class RidgeRegressor(_BaseRidge, KernelRegressor):
    """Kernel ridge regression. The parameters are those of `RidgeClassifier`."""

    stored_attributes = (
        "target_mean_",
        "target_deviation_",
        "mean_",
        "scale_",
        "centers_",
        "coefficients_",
        "offsets_",
        "summary_",
    )


class RidgeClassifier(_BaseRidge, KernelClassifier):
    """Kernel ridge regression on one-hot labels.

    Parameters
    ----------
    kernel : {"rbf", "linear"}, default="rbf"
    gamma : float, default=0.5
        The RBF kernel is exp(-gamma d² / D²), where D² is the mean squared distance between training rows.
    alpha : float, default=0.1
        The L2 penalty.
    max_centers : int, optional
        Up to this many rows, the solution is exact. With more, it is the Nystrom approximation on this many sampled
        rows, in linear time. By default, it is exact up to 8,192 rows, and uses 4,096 centers above that.
    keep_rows : bool, default=False
        By default, an RBF solution with `gamma` up to 2 is converted to a series expansion that contains no training
        row. If true, the model stores the features of its centers.
    random_state : int or None, default=0
        The seed of center sampling and of the calibration folds.
    """

    stored_attributes = (
        "classes_",
        "mean_",
        "scale_",
        "centers_",
        "coefficients_",
        "offsets_",
        "summary_",
        "sharpness_",
    )
    _regressor_class = RidgeRegressor


def solve_by_folds(system: np.ndarray, values: np.ndarray, sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return system⁻¹ values and the out-of-fold residuals. Rows are sorted by fold, and `sizes` are the fold sizes.

    After block elimination of all other folds, a fold's remaining values are its out-of-fold residuals. Bisecting the
    folds shares that work, so the total cost is about twice that of one Cholesky factorization.
    """
    if len(sizes) == 1:
        return cho_solve(cho_factor(system.T, lower=True, check_finite=False), values, check_finite=False), values
    (first, first_sizes), (second, second_sizes) = _split_folds(sizes)
    first_residuals = _compute_fold_residuals(_BlockElimination(system, values, second, first), first_sizes)
    without_first = _BlockElimination(system, values, first, second)
    second_coefficients, second_residuals = solve_by_folds(
        without_first.compute_schur_complement(), without_first.values, second_sizes
    )
    coefficients = np.concatenate([without_first.solve_eliminated(second_coefficients), second_coefficients])
    return coefficients, np.concatenate([first_residuals, second_residuals])


def _compute_fold_residuals(remainder: "_BlockElimination", sizes: Sequence[int]) -> np.ndarray:
    """The held-out residuals of the folds that an elimination has kept."""
    if len(sizes) == 1:
        return remainder.values
    system, ((first, first_sizes), (second, second_sizes)) = remainder.compute_schur_complement(), _split_folds(sizes)
    first_residuals = _compute_fold_residuals(_BlockElimination(system, remainder.values, second, first), first_sizes)
    second_residuals = _compute_fold_residuals(_BlockElimination(system, remainder.values, first, second), second_sizes)
    return np.concatenate([first_residuals, second_residuals])


def _split_folds(sizes: Sequence[int]) -> list[tuple[slice, Sequence[int]]]:
    """Return the row slice and the fold sizes of each half of the folds."""
    earlier, later = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    return [(slice(sum(earlier)), earlier), (slice(sum(earlier), None), later)]


class _BlockElimination:
    """One step of a block Cholesky factorisation. It leaves a `system` and `values` for the `kept` rows alone."""

    def __init__(self, system: np.ndarray, values: np.ndarray, eliminated: slice, remaining: slice) -> None:
        # The system is symmetric, and its transposed blocks lie in the order that LAPACK reads.
        self._factor = cholesky(system[eliminated, eliminated].T, lower=True, check_finite=False)
        self._coupling = solve_triangular(self._factor, system[remaining, eliminated].T, lower=True, check_finite=False)
        self._eliminated_values = solve_triangular(self._factor, values[eliminated], lower=True, check_finite=False)
        self._remaining_block = system[remaining, remaining]
        self.values = values[remaining] - self._coupling.T @ self._eliminated_values

    def compute_schur_complement(self) -> np.ndarray:

        explained = self._coupling.T @ self._coupling
        return np.subtract(self._remaining_block, explained, out=explained)

    def solve_eliminated(self, remaining_coefficients: np.ndarray) -> np.ndarray:
        values = self._eliminated_values - self._coupling @ remaining_coefficients
        return solve_triangular(self._factor, values, lower=True, trans="T", check_finite=False)

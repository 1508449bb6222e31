"""Linear models on the columns of a design matrix, fitted to all rows and without each fold.

Their cost is linear in the number of rows, and they never copy the design: it is centred in place.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, get_blas_funcs, get_lapack_funcs

from emovote.classifiers.base import EncodedTargets, build_fold_masks

BLOCK_ROWS = 2048
_ROUNDING: dict[type, float] = {np.float32: 1e-7, np.float64: 1e-12}


class LinearSolution(NamedTuple):
    """The model fitted to all rows, and each row's out-of-fold scores."""

    coefficients: np.ndarray
    offsets: np.ndarray
    held_out: np.ndarray


def compute_inverse_factor(matrix: np.ndarray) -> np.ndarray:
    """The triangular F for which F @ F.T inverts a positive definite `matrix`. Both are the same upper triangle."""
    lower = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    invert_triangle = get_lapack_funcs("trtri", (lower,))
    inverse, _ = invert_triangle(lower, lower=True, overwrite_c=True)
    return inverse.T


def solve_least_squares(
    design: np.ndarray,
    targets: EncodedTargets,
    folds: np.ndarray,
    alpha: float,
    column_folds: np.ndarray | None = None,
    precision: type = np.float32,
) -> LinearSolution:
    """Weighted ridge regression.

    The normal equations are sums over rows, so each fold's term is computed once. Columns that came from a fold's
    own rows (`column_folds`) are held out with it. Columns that may be nearly equal need their sums in double
    `precision`.
    """
    weights, masks = targets.weights.astype(np.float32), build_fold_masks(folds)
    mean = center_columns(design, weights)
    weighted_targets = targets.values * weights[:, None]
    fold_grams = [compute_weighted_gram(design, (weights * mask).astype(precision)) for mask in masks]
    fold_moments = [design.T @ (weighted_targets * mask[:, None]) for mask in masks]
    total_gram, total_moments = sum(fold_grams, np.float64(0)), sum(fold_moments, np.float64(0))
    held_out = np.empty_like(weighted_targets)
    for mask, fold_gram, fold_moment in zip(masks, fold_grams, fold_moments, strict=True):
        gram, moments = total_gram - fold_gram, total_moments - fold_moment
        if column_folds is not None:
            unused = column_folds == folds[mask][0]
            gram[unused] = gram[:, unused] = moments[unused] = 0
        coefficients = _solve_ridge(gram, moments, alpha, precision)
        held_out[mask] = (design @ coefficients.astype(np.float32))[mask]
        del gram  # or two of these large matrices would be alive at once
    coefficients = _solve_ridge(total_gram, total_moments, alpha, precision)
    return LinearSolution(coefficients, -mean @ coefficients, held_out)


def _solve_ridge(gram: Any, moments: Any, alpha: float, precision: type) -> np.ndarray:
    """`gram` is overwritten."""
    factor = cho_factor(add_penalty(gram, alpha, precision).T, lower=True, overwrite_a=True, check_finite=False)
    return cho_solve(factor, moments, check_finite=False)


def center_columns(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = (weights / weights.sum()) @ design
    design -= mean
    return mean


def compute_weighted_gram(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The upper triangle of design.T @ diag(weights) @ design, in the precision of `weights`."""
    column_count, rows = design.shape[1], np.flatnonzero(weights)
    gram = np.zeros((column_count, column_count), weights.dtype)
    add_products = get_blas_funcs("syrk", (gram,))
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        weighted = design[block] * np.sqrt(weights[block, None])
        gram = add_products(1.0, weighted.T, 1.0, gram.T, lower=True, overwrite_c=True).T
    return gram


def add_penalty(gram: np.ndarray, penalty: float, precision: type = np.float32) -> np.ndarray:
    # The second term outweighs the rounding of the sums, whatever the penalty is.
    gram[np.diag_indices_from(gram)] += penalty + _ROUNDING[precision] * (1000 * gram.diagonal() + gram.trace())
    return gram

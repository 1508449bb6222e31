"""The concordance correlation coefficient (CCC; Lin 1989), and the linear rescaling that maximizes it.

CCC = 2 cov(y_true, y_pred) / (var(y_true) + var(y_pred) + (mean(y_true) - mean(y_pred))²)
"""

import numpy as np


def score_ccc(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Return the CCC along the last axis, over the pairs without NaN.

    Unlike Pearson's r, it penalizes offset and scale. It is 0 for constant values, or if no pair remains.
    """
    y_true, y_pred = np.broadcast_arrays(np.asarray(y_true, float), np.asarray(y_pred, float))
    is_pair = ~(np.isnan(y_true) | np.isnan(y_pred))

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return values.sum(-1, where=is_pair, keepdims=True) / np.maximum(is_pair.sum(-1, keepdims=True), 1)

    true_deviations, predicted_deviations = y_true - compute_mean(y_true), y_pred - compute_mean(y_pred)
    covariance = compute_mean(true_deviations * predicted_deviations)
    variances = compute_mean(true_deviations**2), compute_mean(predicted_deviations**2)
    return compute_ccc(compute_mean(y_true - y_pred), *variances, covariance)[..., 0]


def compute_ccc(
    mean_difference: np.ndarray, true_variance: np.ndarray, predicted_variance: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return the CCC of these moments, elementwise. It is 0 where the denominator is 0, and NaN where a moment is."""
    denominator = true_variance + predicted_variance + mean_difference**2
    ccc = np.divide(2 * covariance, denominator, out=np.zeros_like(denominator), where=denominator != 0)
    return ccc.clip(-1, 1)


def fit_scale(y_pred: np.ndarray, y_true: np.ndarray) -> tuple[float, float]:
    """Return the slope and offset that give out-of-fold predictions the mean and standard deviation of the targets.

    This undoes the shrinkage of least squares. No other line gives a higher CCC, which then equals Pearson's r. Without
    a positive correlation the slope is 1, since scaling would only amplify noise. Pairs with NaN are ignored.
    """
    is_pair = ~(np.isnan(y_pred) | np.isnan(y_true))
    if not is_pair.any():
        return 1.0, 0.0
    y_pred, y_true = y_pred[is_pair].astype(float), y_true[is_pair].astype(float)
    is_correlated = np.ptp(y_pred) > 0 and (y_pred - y_pred.mean()) @ (y_true - y_true.mean()) > 0
    slope = y_true.std() / y_pred.std() if is_correlated else 1.0
    return float(slope), float(y_true.mean() - slope * y_pred.mean())


def fit_scales(y_pred: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return the slopes and the offsets, of shape (2, n_targets), for arrays of shape (n_samples, n_targets)."""
    return np.column_stack([fit_scale(*target) for target in zip(y_pred.T, y_true.T, strict=True)])

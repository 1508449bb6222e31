"""Regression metrics, computed from additive sufficient statistics, with leave-one-group-out jackknife intervals."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from emovote.fusion.regression.concordance import compute_ccc

# Maps sums of shape (len(_SUM_NAMES), ..., n_targets) to scores of shape (..., n_targets).
Metric = Callable[[np.ndarray], np.ndarray]
_SUM_NAMES = ("count", "true", "predicted", "true²", "predicted²", "true*predicted", "absolute error")
_MAX_CORRELATION = 1 - 1e-9


def compute_rating_statistics(
    y_true: np.ndarray, y_pred: np.ndarray, groups: np.ndarray, group_count: int
) -> np.ndarray:
    """Return sums of shape (group_count, n_targets * len(_SUM_NAMES)).

    A rejected row counts as a prediction of the mean rating, which adds no correlation.
    """
    columns = []
    for ratings, predictions in zip(y_true.T, np.asarray(y_pred, float).T, strict=True):
        is_rated = ~np.isnan(ratings)
        x, y = ratings[is_rated], predictions[is_rated]
        y = np.where(np.isnan(y), x.sum() / max(len(x), 1), y)
        terms = (np.ones(len(x)), x, y, x * x, y * y, x * y, np.abs(x - y))
        columns += [np.bincount(groups[is_rated], term, group_count) for term in terms]
    return np.column_stack(columns).astype(float)


def apply_metric(metric: Metric, statistics: np.ndarray) -> np.ndarray:
    """Reduce the last axis of `statistics` to one score per target. A target without ratings scores NaN."""
    sums = np.moveaxis(statistics.reshape(*statistics.shape[:-1], -1, len(_SUM_NAMES)), -1, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return metric(sums)


def score_ccc(sums: np.ndarray) -> np.ndarray:
    """Return Lin's concordance correlation coefficient."""
    return compute_ccc(*_compute_moments(sums))


def score_pearson(sums: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation, or 0 if the ratings or the predictions are constant."""
    _, true_variance, predicted_variance, covariance = _compute_moments(sums)
    denominator = np.sqrt(true_variance * predicted_variance)
    return np.where(denominator == 0, 0, covariance / denominator).clip(-1, 1)


def score_mae(sums: np.ndarray) -> np.ndarray:
    return sums[-1] / sums[0]


def score_mean_ccc(sums: np.ndarray) -> np.ndarray:
    """Average the CCC over the targets that have ratings. The target axis remains, with length 1."""
    cccs = score_ccc(sums)
    return np.nansum(cccs, -1, keepdims=True) / (~np.isnan(cccs)).sum(-1, keepdims=True)


def compute_correlation_intervals(metric: Metric, statistics: np.ndarray) -> np.ndarray:
    """Return 95% intervals of shape (n_targets, 2). Fisher's z-transform keeps them within [-1, 1]."""
    bounds = _compute_jackknife_intervals(
        lambda sums: np.arctanh(metric(sums).clip(-_MAX_CORRELATION, _MAX_CORRELATION)), statistics
    )
    return np.tanh(bounds)


def compute_mae_intervals(statistics: np.ndarray) -> np.ndarray:
    return _compute_jackknife_intervals(score_mae, statistics).clip(0)


def _compute_jackknife_intervals(metric: Metric, statistics: np.ndarray) -> np.ndarray:
    """Return 95% intervals, whose bounds are infinite if fewer than 2 groups have ratings."""
    statistics = statistics[statistics.any(1)]
    total, group_count = statistics.sum(0), len(statistics)
    replicates = apply_metric(metric, total - statistics)
    half_widths = stdtrit(group_count - 1, 0.975) * np.sqrt(replicates.var(0) * (group_count - 1))
    half_widths = np.where(np.isnan(half_widths), np.inf, half_widths)
    return np.nan_to_num(apply_metric(metric, total))[:, None] + half_widths[:, None] * [-1, 1]


def _compute_moments(sums: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the difference of the means, the two variances and the covariance."""
    true_mean, predicted_mean, true_square, predicted_square, product = sums[1:6] / sums[0]
    variances = _compute_variance(true_mean, true_square), _compute_variance(predicted_mean, predicted_square)
    return true_mean - predicted_mean, *variances, product - true_mean * predicted_mean


def _compute_variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Return the variance, which is exactly 0 for constant values despite rounding error."""
    variance = mean_square - mean**2
    return np.where(variance < 1e-13 * mean_square, 0, variance)

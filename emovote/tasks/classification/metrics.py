"""Classification metrics in [0, 1], with confidence intervals that treat groups (speakers) as independent."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from emovote.core.probability import REJECTED, compute_uar

_CALIBRATION_BIN_COUNT = 10


def _compute_confusion_matrix(y_true: np.ndarray, y_pred: np.ndarray, class_count: int) -> np.ndarray:
    """Return the confusion matrix, with true classes as rows. Rejected utterances are not counted."""
    is_accepted = y_pred != REJECTED
    cells = y_true[is_accepted] * class_count + y_pred[is_accepted]
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_classification_metrics(y_true: np.ndarray, y_pred: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """Compute UAR, accuracy, macro-F1, per-class and support-weighted metrics, and the confusion matrix.

    Parameters
    ----------
    y_true, y_pred : ndarray of shape (n_utterances,)
        Class indices. A rejected utterance (-1 in `y_pred`) lowers its class's recall, and no class's precision.
    classes : list of str
        The class names.

    Returns
    -------
    dict
        The metrics, under their keys in `metrics.json`.
    """
    # sklearn.metrics gives the same values, but importing it would more than double the time of `compare`.
    matrix = _compute_confusion_matrix(y_true, y_pred, len(classes))
    correct_counts, predicted_counts = matrix.diagonal(), matrix.sum(0)
    support = np.bincount(y_true, minlength=len(classes))
    by_class = {
        "precision": correct_counts / np.maximum(predicted_counts, 1),
        "recall": correct_counts / np.maximum(support, 1),
        "f1": 2 * correct_counts / np.maximum(support + predicted_counts, 1),
    }
    class_rows = {}
    for index, label in enumerate(classes):
        class_rows[label] = {key: float(values[index]) for key, values in by_class.items()}
        class_rows[label]["count"] = int(support[index])
    return {
        "uar": float(compute_uar(correct_counts, support)),
        "accuracy": float(correct_counts.sum() / support.sum()),
        "macro_f1": float(by_class["f1"][support + predicted_counts > 0].mean()),
        "weighted": {key: float(values @ support / support.sum()) for key, values in by_class.items()},
        "classes": class_rows,
        "confusion": matrix.tolist(),
        "refused": int(np.sum(y_pred == REJECTED)),
    }


def compute_recall_interval(y_true: np.ndarray, is_correct: np.ndarray, groups: np.ndarray) -> list[float]:
    """Compute a 95% confidence interval for UAR, or for accuracy if `y_true` is constant."""
    return compute_uar_interval(
        *count_correct_by_group(y_true, is_correct, groups, (groups.max() + 1, y_true.max() + 1))
    )


def compute_uar_interval(correct_counts: np.ndarray, support: np.ndarray) -> list[float]:
    """Compute a 95% confidence interval for UAR from counts of shape (n_groups, n_classes).

    The leave-one-group-out jackknife variance sets the effective sample size of a Wilson interval (after Korn and
    Graubard 1998), which stays within [0, 1] and has a positive width for a perfect score.
    """
    nonempty = np.ix_(support.any(1), support.any(0))
    correct_counts, support = correct_counts[nonempty], support[nonempty]
    group_count = len(support)
    if group_count < 2:
        return [0.0, 1.0]
    uar = float(compute_uar(correct_counts.sum(0), support.sum(0)))
    variance = _compute_jackknife_variance(correct_counts, support)
    # The effective sample size is at most that of independent utterances.
    sample_size = support.shape[1] ** 2 / (1 / support.sum(0)).sum()
    if variance > 0:
        sample_size = min(sample_size, uar * (1 - uar) / variance)
    return _compute_wilson_interval(uar, sample_size, degrees_of_freedom=group_count - 1)


def count_correct_by_group(
    y_true: np.ndarray, is_correct: np.ndarray, groups: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the correct counts and the support, both of `shape` (n_groups, n_classes)."""
    cells = np.ravel_multi_index((groups, y_true), shape)
    correct_counts = np.bincount(cells, weights=is_correct, minlength=shape[0] * shape[1])
    support = np.bincount(cells, minlength=shape[0] * shape[1])
    return correct_counts.reshape(shape), support.reshape(shape)


def _compute_jackknife_variance(correct_counts: np.ndarray, support: np.ndarray) -> float:
    """Return the jackknife variance of UAR. A class that only the omitted group has keeps its overall recall."""
    total_correct, total_support = correct_counts.sum(0), support.sum(0)
    is_shared = total_support - support > 1e-9
    uars = compute_uar(total_correct - correct_counts * is_shared, total_support - support * is_shared)
    return uars.var() * (len(correct_counts) - 1)


def _compute_wilson_interval(proportion: float, sample_size: float, degrees_of_freedom: int) -> list[float]:
    t_squared_over_n = stdtrit(degrees_of_freedom, 0.975) ** 2 / sample_size
    center = proportion + t_squared_over_n / 2
    half_width = np.sqrt(t_squared_over_n * proportion * (1 - proportion) + t_squared_over_n**2 / 4)
    bounds = np.array([center - half_width, center + half_width]) / (1 + t_squared_over_n)
    return bounds.clip(0, 1).tolist()


def compute_calibration_error(y_true: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """Compute the expected calibration error, and the confidence and accuracy of each of 10 equal-width bins."""
    confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == y_true
    bin_indices = np.minimum(confidence * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    bins = []
    for bin_index in np.unique(bin_indices):
        rows = np.flatnonzero(bin_indices == bin_index)
        bins.append(
            {
                "confidence": float(confidence[rows].mean()),
                "accuracy": float(is_correct[rows].mean()),
                "count": len(rows),
            }
        )
    gaps = [abs(row["confidence"] - row["accuracy"]) * row["count"] for row in bins]
    error = sum(gaps) / len(y_true) if bins else None  # undefined if all utterances were rejected
    return {"error": error, "bins": bins}

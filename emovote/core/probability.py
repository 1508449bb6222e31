"""Softmax, temperature scaling and UAR in plain NumPy, which keeps `emovote.fusion` quick to import."""

import numpy as np

from emovote.core.folds import compute_balanced_weights

REJECTED = -1  # the class index of an utterance without a prediction
_BISECTION_STEPS = 14


def softmax(scores: np.ndarray, axis: int = -1) -> np.ndarray:
    exponentials = np.exp(scores - scores.max(axis, keepdims=True))
    exponentials /= exponentials.sum(axis, keepdims=True)
    return exponentials


def to_class_indices(probabilities: np.ndarray) -> np.ndarray:
    """Return the argmax over the last axis. A row of NaN is a rejection, and equals no label."""
    return np.where(np.isnan(probabilities).any(-1), REJECTED, probabilities.argmax(-1))


def compute_uar(hit_counts: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """Return the mean recall of the classes that occur, or 0 if none does. Classes lie along the last axis."""
    is_present = class_sizes > 0
    recalls = np.divide(hit_counts, class_sizes, out=np.zeros(hit_counts.shape), where=is_present)
    return recalls.sum(-1) / np.maximum(is_present.sum(-1), 1)


def score_uar(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the unweighted average recall, from 0 to 1, along the last axis of `predicted`."""
    order = np.argsort(labels)
    _, class_starts, class_sizes = np.unique(labels[order], return_index=True, return_counts=True)
    hit_counts = np.add.reduceat((predicted == labels)[..., order], class_starts, axis=-1, dtype=int)
    return compute_uar(hit_counts, class_sizes)


def fit_inverse_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor that minimizes the class-balanced log loss of `softmax(factor * scores)` on held-out labels.

    Labels are smoothed by one pseudo-observation, so that error-free scores give a finite factor. The factor is
    positive, so it never changes the predicted class.
    """
    scores = np.ascontiguousarray((scores - scores.max(1, keepdims=True)).T, float)  # classes x utterances
    row_weights, smoothing = compute_balanced_weights(labels), 1 / (len(labels) + 1)
    observed = (1 - smoothing) * scores[labels, np.arange(len(labels))] + smoothing * scores.mean(0)
    spread = -scores.mean() or 1.0
    low, high = np.log(1e-2 / spread), np.log(1e3 / spread)
    for _ in range(_BISECTION_STEPS):  # the loss is convex, so its slope crosses zero once
        middle = (low + high) / 2
        expected = (softmax(np.exp(middle) * scores, 0) * scores).sum(0)
        if row_weights @ (expected - observed) > 0:
            high = middle
        else:
            low = middle
    return float(np.exp((low + high) / 2))

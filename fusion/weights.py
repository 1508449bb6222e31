"""Voter weights from out-of-fold predictions. Accuracy here is UAR, since training weights classes equally."""

import numpy as np

from emovote.core.folds import compute_balanced_weights
from emovote.core.probability import score_uar
from emovote.fusion.rules import PROBABILITY_FLOOR

# The floor keeps the sum of the weights positive when no voter beats chance.
_MIN_WEIGHT = 1e-3
_EM_STEPS = 50


def compute_equal_weights(votes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.ones(len(votes))


def compute_accuracy_weights(votes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.maximum(score_uar(labels, votes.argmax(2)), _MIN_WEIGHT)


def compute_log_odds_weights(votes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """log(p (C - 1) / (1 - p)) for accuracy p and C classes: optimal for independent voters (Kuncheva 2014)."""
    margin = 1 / (len(labels) + 2)
    accuracy = score_uar(labels, votes.argmax(2)).clip(margin, 1 - margin)
    return np.maximum(np.log(accuracy * (votes.shape[2] - 1) / (1 - accuracy)), _MIN_WEIGHT)


def fit_mixture_weights(votes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit by EM the weights that maximize the likelihood of the labels under the mean probability."""
    true_probabilities, row_weights = (
        get_true_class_probabilities(votes, labels),
        compute_balanced_weights(labels) / len(labels),
    )
    weights = np.full(len(votes), 1 / len(votes))
    for _ in range(_EM_STEPS):
        weights *= true_probabilities @ (row_weights / (weights @ true_probabilities))
    return weights


def get_true_class_probabilities(votes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each voter's probability of the true class, of shape (n_voters, n_utterances)."""
    return np.maximum(votes[:, np.arange(len(labels)), labels], PROBABILITY_FLOOR, dtype=float)


# Under these weightings, a voter's weight does not depend on the subset.
INDEPENDENT_WEIGHTINGS = {
    "equal": compute_equal_weights,
    "accuracy": compute_accuracy_weights,
    "log-odds": compute_log_odds_weights,
}
WEIGHTINGS = {**INDEPENDENT_WEIGHTINGS, "fitted": fit_mixture_weights}
